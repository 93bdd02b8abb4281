"""Format the tables and the claims of a reproduction as one Markdown page."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from tabulate import tabulate

from recbole_spectral.experiments.reproduction.study import Study
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label

_CLAIM_HEADERS = ("claim", "verdict", "metric", "contrast", "values", "difference", "95% interval")


def _format_contrast(row: Any) -> list[str]:
    factor = "" if row.factor == 1 else f"{row.factor:g} x "
    statement = [format_metric_label(row.metric), f"{row.higher} > {factor}{row.lower}"]
    if pd.isna(row.difference):
        return [*statement, "no such row", "", ""]
    return [
        *statement,
        f"{row.higher_value:.4f}, {row.lower_value:.4f}",
        f"{row.difference:+.4f}",
        f"{row.ci_low:+.4f} to {row.ci_high:+.4f}",
    ]


def _format_claims(contrasts: pd.DataFrame) -> str:
    """Format a row for each contrast. A claim and its verdict are only in its first row."""
    rows = []
    for _, group in contrasts.groupby("claim", sort=False):
        for index, row in enumerate(group.itertuples()):
            heading = ["", ""] if index else [str(row.claim), f"**{row.verdict!s}**"]
            rows.append(heading + _format_contrast(row))
    return tabulate(rows, _CLAIM_HEADERS, "github", disable_numparse=True)


def _iter_sections(study: Study, claims: pd.DataFrame) -> Iterator[str]:
    yield f"## {study.dataset}"
    for experiment, (results, runs) in study.results.items():
        directory = f"{study.dataset}/{experiment}"
        yield f"### {experiment}"
        yield f"Seeds: {results['seed'].nunique()}. [Full report]({directory}/report.html)."
        yield results.attrs["markdown"].strip()
        yield from results.attrs["findings"]
        figure = (
            "sweep" if len({tuple(job.parameters) for job, _ in runs} - {()}) == 1 else "trade-off"
        )
        yield f"![{experiment} on {study.dataset}]({directory}/{figure}.png)"
        contrasts = claims[
            (claims["dataset"] == study.dataset) & (claims["experiment"] == experiment)
        ]
        if len(contrasts):
            yield _format_claims(contrasts)


def format_report(studies: Sequence[Study], claims: pd.DataFrame) -> str:
    """Return report.md, with the finished experiments of `studies` and the rows of claims.csv."""
    sections = [f"# The {studies[0].title} paper"]
    for study in studies:
        if study.results:
            sections += _iter_sections(study, claims)
    return "\n\n".join(sections) + "\n"
