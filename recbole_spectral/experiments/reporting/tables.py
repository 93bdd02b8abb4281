"""Format the summary table of a report for the terminal, Markdown, HTML and LaTeX."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, product

import pandas as pd
from markupsafe import Markup, escape

from recbole_spectral import text
from recbole_spectral.evaluation.paired_tests import SIGNIFICANCE_LEVEL
from recbole_spectral.experiments.reporting.summary import SeedSummary
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label, get_metric_sign

# LaTeX widths in points, for a table at \footnotesize in a 10-point document of class article.
_TEXT_WIDTH = 345
_MAX_LABEL_WIDTH = 170
_COLUMN_PADDING = 6


@dataclass(frozen=True)
class Style:
    """The markup of a table in one output format.

    Attributes:
        escape: Converts plain text to the format.
        highlights: The templates for the best and the second best value of a column.
        arrows: The header suffix by metric sign, which is 1 if higher is better.
        significance_marks: The suffix of a value that is better (1) or worse (-1) than the
            baseline's, or that has no test (None).
        std_template: The template for the standard deviation after a mean.
        minus: The minus sign.
    """

    escape: Callable[[str], str]
    highlights: tuple[str, str]
    arrows: Mapping[int, str]
    significance_marks: Mapping[int | None, str]
    std_template: str = " ± {}"
    minus: str = "-"


_UNICODE_ARROWS = {1: " ↑", -1: " ↓"}
_UNICODE_MARKS = {1: "⁺", -1: "⁻", None: "°"}
TERMINAL_STYLE = Style(str, ("{} *", "{}"), arrows={}, significance_marks={})
MARKDOWN_STYLE = Style(text.escape_markdown, ("**{}**", "*{}*"), _UNICODE_ARROWS, _UNICODE_MARKS)
HTML_STYLE = Style(
    escape, (Markup("<strong>{}</strong>"), Markup("<u>{}</u>")), _UNICODE_ARROWS, _UNICODE_MARKS
)
LATEX_STYLE = Style(
    text.escape_latex,
    highlights=(r"\textbf{{{}}}", r"\underline{{{}}}"),
    arrows={1: r" $\uparrow$", -1: r" $\downarrow$"},
    significance_marks={1: "$^{+}$", -1: "$^{-}$", None: r"$^{\circ}$"},
    std_template=r"{{\scriptsize$\pm${}}}",
    minus="$-$",
)


def _format_heading(key: str, style: Style, prefix: str = "") -> str:
    arrow = style.arrows.get(get_metric_sign(key), "")
    return style.escape(prefix + format_metric_label(key)) + arrow


def _estimate_width(label: str) -> float:
    """Return an upper bound of the width in points of `label` in Computer Modern at 8 points."""
    width = 0.0
    for character in label:
        if character in "MW" or not character.isascii():
            width += 8.8
        elif character.isdigit() or (character.islower() and character not in "mw"):
            width += 4.8
        elif character in " .,:()[]-":
            width += 3.4
        else:
            width += 7.2
    return width


class ReportTable:
    """A table with a row per model and setting, and a column per dataset and metric.

    Args:
        summaries: The summary of each dataset, by label.
        paired_tests: The content of significance.csv, if there is one.

    Attributes:
        names: The name of each row.
        columns: The (dataset, metric key) of each column.
        tests: The rows of `paired_tests`, by (dataset, model, metric key).
        baseline: The label of the model that the others are tested against.
    """

    def __init__(
        self, summaries: Mapping[str, SeedSummary], paired_tests: pd.DataFrame | None
    ) -> None:
        self.summaries = summaries
        self.names = list(
            dict.fromkeys(name for summary in summaries.values() for name in summary.names)
        )
        self.columns = [
            (dataset, key) for dataset, summary in summaries.items() for key in summary.mean
        ]
        rows = [] if paired_tests is None else paired_tests.to_dict("records")
        self.tests = {(row["dataset"], row["model"], row["metric"]): row for row in rows}
        self.baseline = rows[0]["baseline"] if rows else None

    def get_significance_sign(self, dataset: str, name: str, key: str) -> int | None:
        """Return 1 if a model is significantly better than the baseline, -1 if worse, or else 0.

        The result is None for a cell that lacks a test, in a table that has tests.
        """
        if not self.tests or name == self.baseline:
            return 0
        test = self.tests.get((dataset, name, key))
        if test is None or math.isnan(test["p_holm"]):
            return None
        if test["p_holm"] < SIGNIFICANCE_LEVEL:
            return get_metric_sign(key) * (1 if test["difference"] > 0 else -1)
        return 0

    def _format_cell(self, dataset: str, name: str, key: str, style: Style) -> str:
        summary = self.summaries[dataset]
        if name not in summary.names:
            return ""
        row = summary.names.index(name)
        mean = summary.mean.loc[row, key]
        std = summary.std.loc[row, key]
        cell = f"{mean:.{summary.decimals}f}".replace("-", style.minus) if pd.notna(mean) else ""
        if pd.notna(std):
            cell += style.std_template.format(f"{std:.{summary.decimals}f}")
        scores = summary.mean[key].round(summary.decimals) * get_metric_sign(key)
        rank = scores[scores > scores[row]].nunique()
        # Highlight the best value (rank 0). The second best is highlighted only with over two rows.
        if rank == 0 or (rank == 1 and len(scores) > 2):
            cell = style.highlights[rank].format(cell)
        sign = self.get_significance_sign(dataset, name, key)
        return cell + style.significance_marks.get(sign, "")

    def format_header(self, style: Style, with_datasets: bool = False) -> list[str]:
        """Return the column headings. `with_datasets` prefixes each with its dataset."""
        return ["model"] + [
            _format_heading(key, style, f"{dataset} " if with_datasets else "")
            for dataset, key in self.columns
        ]

    def format_rows(self, style: Style) -> list[list[str]]:
        """Return the cells of each row, starting with its name."""
        return [
            [
                style.escape(name),
                *(self._format_cell(dataset, name, key, style) for dataset, key in self.columns),
            ]
            for name in self.names
        ]

    def format_legend(self, second_best_style: str) -> str:
        """Explain the markup. `second_best_style` is a word such as "italic"."""
        legend = f"The best value of each metric is bold, and the second best {second_best_style}."
        if any(summary.std.notna().any(axis=None) for summary in self.summaries.values()):
            legend = f"Mean and standard deviation over the seeds. {legend}"
        if self.tests:
            legend += (
                f" A superscript + or - marks a value that is better or worse than {self.baseline}"
                f" at p < {SIGNIFICANCE_LEVEL}, after Holm's correction."
            )
        cells = product(self.names, self.columns)
        if any(self.get_significance_sign(data, name, key) is None for name, (data, key) in cells):
            legend += (
                " A superscript circle marks a value without a test: its metric has no value per"
                " user, or a stochastic model has only one seed."
            )
        return legend

    def to_markdown(self) -> str:
        """Return the table and its legend as Markdown."""
        rows = [
            self.format_header(MARKDOWN_STYLE, with_datasets=True),
            ["---", *["---:"] * len(self.columns)],
            *self.format_rows(MARKDOWN_STYLE),
        ]
        legend = text.escape_markdown(self.format_legend("italic"))
        return "".join(f"| {' | '.join(cells)} |\n" for cells in rows) + f"\n{legend}\n"

    def _estimate_column_width(self, dataset: str, key: str) -> float:
        """Return the width in points of a LaTeX column: its widest cell or its heading, padded."""
        summary = self.summaries[dataset]
        cell_width = 8.0  # Start with the width of the significance mark.
        for values in (summary.mean[key].dropna(), summary.std[key].dropna()):
            widths = (_estimate_width(f"{value:.{summary.decimals}f}") for value in values)
            cell_width += max(widths, default=0)
            cell_width += 4 if (values < 0).any() else 0  # The width of a minus sign.
        # A cell gets a margin of 3 points. In the heading, "0" stands in for the arrow's width.
        return (
            max(cell_width + 3, _estimate_width(f"{format_metric_label(key)} 0")) + _COLUMN_PADDING
        )

    def to_latex(self) -> str:
        """Return a tabular with a panel for each dataset, wrapped to an article's text width."""
        label_width = max(map(_estimate_width, [*self.names, *self.summaries]))
        label_column = "l"
        if label_width > _MAX_LABEL_WIDTH:
            label_width = _MAX_LABEL_WIDTH
            label_column = f"p{{{_MAX_LABEL_WIDTH}pt}}"
        column_width = max(self._estimate_column_width(*column) for column in self.columns)
        max_column_count = max(1, int((_TEXT_WIDTH - label_width) // column_width))
        panels = []
        for dataset, summary in self.summaries.items():
            keys = list(summary.mean)
            panel_count = math.ceil(len(keys) / max_column_count)
            for panel_keys in batched(keys, math.ceil(len(keys) / panel_count)):
                panels.append((dataset, panel_keys))
        column_count = max(len(keys) for _, keys in panels)
        lines = [
            f"% {text.escape_latex(self.format_legend('underlined'))}",
            "% Requires the package booktabs.",
            rf"{{\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_PADDING // 2}pt}}%",
            rf"\begin{{tabular}}{{@{{}}{label_column}{'r' * column_count}@{{}}}}",
        ]
        for index, (dataset, panel_keys) in enumerate(panels):
            lines.append(r"\midrule" if index else r"\toprule")
            lines += self._format_latex_panel(dataset, panel_keys)
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])

    def _format_latex_panel(self, dataset: str, keys: Sequence[str]) -> list[str]:
        header = [text.escape_latex(dataset), *(_format_heading(key, LATEX_STYLE) for key in keys)]
        lines = [" & ".join(header) + r" \\", r"\midrule"]
        for name in self.summaries[dataset].names:
            cells = [self._format_cell(dataset, name, key, LATEX_STYLE) for key in keys]
            lines.append(" & ".join([text.escape_latex(name), *cells]) + r" \\")
        return lines
