"""Write the result files, tables, figures and HTML page of an experiment."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader

from recbole_spectral import text
from recbole_spectral.config.model_options import PSGEOptions
from recbole_spectral.config.options import get_report_k
from recbole_spectral.config.registry import find_bundled_spec
from recbole_spectral.evaluation.groups import ACTIVITY_GROUPS, name_popularity_groups
from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.experiments.execution.jobs import (
    FinishedJob,
    Job,
    JobOutcome,
    get_library_versions,
)
from recbole_spectral.experiments.reporting import plots, tables
from recbole_spectral.experiments.reporting.summary import (
    RESULT_FILES,
    FileContents,
    SeedSummary,
    build_identifying_columns,
    build_results_table,
    describe_job_protocol,
    list_failures,
    save_results,
)
from recbole_spectral.experiments.results import describe_gains
from recbole_spectral.io.output import OutputSet
from recbole_spectral.io.writers import encode_csv
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.models.fit_state import NoveltySetting

_TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)


class _DatasetSection:
    """What the report shows about one dataset.

    Attributes:
        name: The label of the dataset.
        summary: The test metrics over the seeds.
        example_run: The run whose sizes, split and seed are shown.
        split: A description of the split.
        protocol: A description of the evaluation protocol.
        is_tuned: Whether any model was tuned.
        model_settings: A description of the settings of each model's first run, by label.
        figures: The content of each figure's files, by name and suffix.
    """

    def __init__(self, name: str, results: pd.DataFrame, all_runs: Sequence[FinishedJob]) -> None:
        runs = [run for run in all_runs if run.job.dataset == name and not run.outcome.error]
        self.name = name
        self.summary = SeedSummary.from_results(results[results["dataset"] == name], runs)
        # Prefer a general model, because the row counts of a sequential one are of sequences.
        self.example_run = min(runs, key=lambda run: run.job.sets_mask_history)
        self.split = _describe_split(self.example_run.job.settings)
        self.protocol = describe_job_protocol(runs)
        self.is_tuned = any(job.tuned_settings for job, _ in runs)
        self.model_settings = {
            job.label: _describe_model_settings(job, outcome) for job, outcome in reversed(runs)
        }
        self.figures = _render_figures(self.summary, runs, [job.label for job, _ in all_runs])


def find_accuracy_key(settings: dict[str, Any]) -> str | None:
    """Return the result key of the first computed accuracy metric, which the figures show."""
    computed = [metric.lower() for metric in settings["metrics"]]
    return next(
        (f"{name}@{get_report_k(settings)}" for name in ACCURACY_METRICS if name in computed), None
    )


def list_report_files(jobs: Sequence[Job]) -> list[str]:
    """Return the files that `write_report` may write, except significance.csv and `extra_files`."""
    figures = ["trade-off", "sweep" if any(job.parameters for job in jobs) else "popularity"]
    if any(map(_has_response_curves, jobs)):
        figures.append("response")
    figure_files = [
        f"{prefix}{name}.{suffix}"
        for prefix in _create_file_prefixes(jobs).values()
        for name in figures
        for suffix in plots.FILE_FORMATS
    ]
    return [*RESULT_FILES, "table.md", "table.tex", "groups.csv", "report.html", *figure_files]


def _create_file_prefixes(jobs: Sequence[Job]) -> dict[str, str]:
    """Return the prefix of each dataset's figure files: its number, if there are several."""
    datasets = dict.fromkeys(job.dataset for job in jobs)
    return {
        dataset: f"{number}-" if len(datasets) > 1 else ""
        for number, dataset in enumerate(datasets, start=1)
    }


def _has_response_curves(job: Job) -> bool:
    spec = job.custom_code.model or find_bundled_spec(job.settings["model"])
    model_class = spec.model_class if spec else SpectralModel
    return issubclass(model_class, SpectralModel) and model_class.has_response_curves


def write_report(
    output: OutputSet,
    title: str,
    runs: Sequence[FinishedJob],
    *,
    findings: list[str],
    extra_files: FileContents,
    paired_tests: pd.DataFrame | None = None,
    warnings: Sequence[str] = (),
) -> pd.DataFrame:
    """Write all files of an experiment. If every run failed, there are no tables or figures.

    Args:
        output: The files to replace.
        title: The title of the HTML page.
        runs: All runs, including the failed ones.
        findings: Notes for the reader.
        extra_files: Further files to write with the report.
        paired_tests: The content of significance.csv.
        warnings: Messages to show in addition to those that the runs logged.

    Returns:
        The content of results.csv. Its `attrs` contain what the command line prints.
    """
    results = build_results_table(runs)
    contents = dict(extra_files)
    if paired_tests is not None:
        contents["significance.csv"] = encode_csv(paired_tests)
    if not results.empty:
        sections = [_DatasetSection(name, results, runs) for name in results["dataset"].unique()]
        table = tables.ReportTable(
            {section.name: section.summary for section in sections}, paired_tests
        )
        has_several_datasets = len(sections) > 1
        protocols = [
            f"{section.name}: {section.protocol}" if has_several_datasets else section.protocol
            for section in sections
            if section.protocol
        ]
        contents |= _collect_figure_files(sections, runs)
        contents |= _format_table_files(table, protocols, runs)
        contents["report.html"] = _render_page(
            results, runs, warnings, title=title, table=table, sections=sections, findings=findings
        )
        results.attrs = {
            "protocol": " ".join(protocols),
            "summary": [
                table.format_header(tables.TERMINAL_STYLE, has_several_datasets),
                *table.format_rows(tables.TERMINAL_STYLE),
            ],
            "markdown": table.to_markdown(),
            "out": str(output.directory),
        }
    save_results(output, results, runs, contents)
    results.attrs["findings"] = findings
    return results


def _collect_figure_files(
    sections: Sequence[_DatasetSection], runs: Sequence[FinishedJob]
) -> FileContents:
    prefixes = _create_file_prefixes([job for job, _ in runs])
    return {
        f"{prefixes[section.name]}{name}.{suffix}": content
        for section in sections
        for name, contents in section.figures.items()
        for suffix, content in contents.items()
    }


def _format_table_files(
    table: tables.ReportTable, notes: Sequence[str], runs: Sequence[FinishedJob]
) -> FileContents:
    markdown_notes = "".join(f"\n{text.escape_markdown(note)}\n" for note in notes)
    latex_comments = "".join(f"% {text.to_printable(note)}\n" for note in notes)
    contents: dict[str, str | bytes] = {
        "table.md": table.to_markdown() + markdown_notes,
        "table.tex": latex_comments + table.to_latex(),
    }
    group_rows = [_build_group_row(job, outcome) for job, outcome in runs if outcome.groups]
    if group_rows:
        contents["groups.csv"] = encode_csv(pd.DataFrame(group_rows))
    return contents


def _render_page(
    results: pd.DataFrame, runs: Sequence[FinishedJob], warnings: Sequence[str], **context: object
) -> str:
    """Render report.html. `context` has the variables that are not derived from the runs."""
    run_warnings = [
        f"{job.dataset}: {message}" for job, outcome in runs for message in outcome.warnings
    ]
    cost_columns = ["fit_seconds", "eval_seconds", "peak_memory_mb"]
    return _TEMPLATES.get_template("report.html").render(
        context,
        seeds=sorted(set(results["seed"])),
        style=tables.HTML_STYLE,
        b64encode=base64.b64encode,
        costs=results.groupby(["dataset", "model"], sort=False)[cost_columns].mean(),
        gains=[
            f"{job.dataset}, {job}. {describe_gains(outcome.result.gains)}"
            for job, outcome in runs
            if outcome.result.gains
        ],
        warnings=list(dict.fromkeys([*warnings, *run_warnings])),
        failures=list_failures(runs),
        versions=get_library_versions(),
    )


def _describe_split(settings: dict[str, Any]) -> str:
    eval_args = settings["eval_args"]
    if settings["benchmark_filename"]:
        split = f"predefined files {', '.join(settings['benchmark_filename'])}"
    else:
        split = ", ".join(f"{key} {eval_args[key]}" for key in ("split", "order", "group_by"))
    refit = "; refitted on train + valid" if settings["refit"] else ""
    return f"{split}; evaluation mode {eval_args['mode']['test']}{refit}"


def _describe_model_settings(job: Job, outcome: JobOutcome) -> str:
    """Describe the keys that were set, tuned or calibrated for this model alone."""
    result = outcome.result
    values = job.entry_settings | result.chosen
    if result.scoring:
        values["scoring"] = result.scoring
    if result.train_mode:
        values["train_mode"] = result.train_mode
    descriptions = [
        f"{key}={value} (tuned)" if key in job.tuned_settings else f"{key}={value}"
        for key, value in values.items()
    ]
    if result.novelty and not job.parameters:
        descriptions.append(str(NoveltySetting.from_dict(result.novelty)))
    return ", ".join(descriptions) or "none"


def _build_group_row(job: Job, outcome: JobOutcome) -> dict[str, Any]:
    """Return a row of groups.csv, with columns such as `recall_tail` and `ndcg_light`."""
    row = build_identifying_columns(job, list(job.parameters))
    for key, values in outcome.groups.items():
        metric = key.removesuffix("_by_activity")
        groups = name_popularity_groups(len(values)) if metric == key else ACTIVITY_GROUPS
        for group, value in zip(groups, values, strict=True):
            row[f"{metric}_{group}"] = round(value, 4)
    return row


def _compute_mean_group_metrics(runs: Sequence[FinishedJob]) -> dict[str, dict[str, np.ndarray]]:
    """Return the mean of `JobOutcome.groups` over the seeds, by model label."""
    groups_by_label: dict[str, list[dict[str, list[float]]]] = {}
    for job, outcome in runs:
        if outcome.groups:
            groups_by_label.setdefault(job.label, []).append(outcome.groups)
    return {
        label: {key: np.mean([groups[key] for groups in seeds], axis=0) for key in seeds[0]}
        for label, seeds in groups_by_label.items()
    }


def _render_figures(
    summary: SeedSummary, runs: Sequence[FinishedJob], labels: Sequence[str]
) -> dict[str, dict[str, bytes]]:
    """Render the figures that the runs of one dataset have data for, by name and suffix.

    `labels` lists the models of all datasets, so that each has the same color in every figure.
    """
    settings = runs[0].job.settings
    k = get_report_k(settings)
    accuracy_key = find_accuracy_key(settings)
    novelty_key = f"nov@{k}"
    figures = {}
    if accuracy_key and novelty_key in summary.mean:
        figures["trade-off"] = plots.plot_trade_off(summary, novelty_key, accuracy_key, labels)
    swept_keys = set(summary.swept_key_by_model.values())
    if len(swept_keys) == 1:
        keys = [
            key for key in (accuracy_key, novelty_key, f"pru@{k}") if key and key in summary.mean
        ]
        figures["sweep"] = plots.plot_sweep(summary, keys or list(summary.mean)[:3], labels)
    elif not swept_keys and (group_metrics := _compute_mean_group_metrics(runs)):
        figures["popularity"] = plots.plot_group_metrics(group_metrics, k, labels)
    if curves := next((outcome.response for _, outcome in runs if outcome.response), None):
        ranks = (
            outcome.result.chosen.get("rank", job.settings["rank"])
            for job, outcome in runs
            if job.settings["model"] == "PSGE"
        )
        psge_rank = int(next(ranks, PSGEOptions.from_config({}).rank))
        figures["response"] = plots.plot_responses(curves, psge_rank)
    return {name: plots.render_figure(figure) for name, figure in figures.items()}
