"""Evaluate a model over the values of one or two keys, with baselines as reference points."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from recbole_spectral.config.options import get_report_k
from recbole_spectral.config.values import ConfigFiles, PathLike, Settings
from recbole_spectral.errors import SpectralError
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution.jobs import FinishedJob, Job
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.plans import EntriesArgument, SweepPlan, SweptModel, parse_entries
from recbole_spectral.experiments.reporting.report import (
    find_accuracy_key,
    list_report_files,
    write_report,
)
from recbole_spectral.experiments.reporting.summary import (
    ExperimentResult,
    build_results_table,
    list_convergence_notes,
    list_failures,
    raise_if_failed,
)
from recbole_spectral.io.output import OutputSet
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label


def sweep(
    model: str | type | None = None,
    param: str | Sequence[str] | None = None,
    values: Iterable[Any] | None = None,
    dataset: str | None = None,
    *,
    curves: Sequence[Mapping[str, Any]] | None = None,
    baselines: EntriesArgument | None = None,
    match_novelty: str | None = None,
    bisect: bool | None = None,
    seeds: int | Sequence[int] | None = None,
    popularity_groups: float | Sequence[float] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Evaluate a model over the values of a config key, like the command `recbole-spectral sweep`.

    Runs that differ only in `rank` or `beta_tilde` share an SVD, and those that differ only in
    `novelty_price` share a fit. Finished runs are reused as in `compare`. An argument that is None
    is read from `config_files`, if they set it.

    These files are written to `out`:

    - `results.csv`, `configs.yaml`, `groups.csv`, `table.md`, `table.tex`, `report.html` and
      `runs/`: as for `compare`, but without checkpoints.
    - `trade-off` and `sweep`: figures as `.pdf` and `.png` of accuracy against novelty, and of
      each metric against the swept key.
    - `match.json`: the result of `match_novelty`.

    Args:
        model: The name of a model, a "module:Class" reference, or a model class.
        param: The config key to sweep, or a list of two keys for a grid.
        values: The values of `param`. For a grid, one list of values per key.
        dataset: The name of the dataset.
        curves: Several sweeps for one report. Each is a dict with a `label`, and may override
            `model`, `param`, `values` and any config key.
        baselines: Models that are shown as reference points, in the format of `compare`'s `models`.
        match_novelty: The label of a baseline, or the name of a model that becomes one. Of the
            settings that reach its Nov on validation data, the most accurate one is selected.
        bisect: Whether to run only the values that a bisection for that Nov needs. The values of
            each curve must be in order of increasing Nov.
        seeds: The number of consecutive seeds starting at the key `seed`, or a list of seeds.
            The default is 1.
        popularity_groups: As in `compare`.
        out: The output directory; required.
        jobs: The number of local worker processes. The default of 1 uses this process.
        scheduler: The address of a Dask scheduler, whose workers execute the runs.
        config_files: One or several YAML files with any of these arguments and config keys.
        **settings: Config keys for all runs.

    Returns:
        One row per seed and setting, followed by the baselines of that seed. The columns and
        `attrs` are those of `compare`, with a column for each swept key and without `checkpoint`.
        `attrs["match"]` is None, or the content of `match.json`: the metrics of the "reference"
        model, of the "matched" setting (None if no setting reaches its Nov), and of the
        "most_accurate" and the "most_novel" setting; the matched setting's loss of test accuracy
        against the most accurate one ("accuracy_cost"); and a "finding" as text. With `curves`,
        there is one such dict per label.

    Raises:
        SpectralError: If an argument or value is invalid, the model does not use `param`, or
            `match_novelty` is set without validation data or full ranking.
        FailedRunsError: If a run failed. It is raised after the other runs are finished and
            reported, and its attribute `results` contains their rows.

    Examples:
        >>> results = sweep("PSGE", "beta_tilde", [0, 0.4], "ml-100k", rank=20, out="out")
        >>> results["nov@10"].is_monotonic_decreasing
        True
    """
    experiment = Sweep(*SweepPlan.from_arguments(locals()))
    with JobRunner(experiment.plan, experiment.jobs[0]) as runner:
        return experiment.run(runner).results


class Sweep:
    """The runs and the report of `sweep`. The constructor validates them without running any.

    Args:
        plan: The curves and the baselines.
        shared_settings: The config keys of all runs.
        validates: Whether the results have validation metrics, also without `match_novelty`.

    Attributes:
        jobs: A job for each seed and setting, including those that a bisection skips.
    """

    def __init__(self, plan: SweepPlan, shared_settings: Settings, validates: bool = False) -> None:
        self.plan = plan
        self._curves = plan.list_swept_models()
        if plan.bisect and not (
            plan.match_novelty and all(len(curve.grid) == 1 for curve in self._curves)
        ):
            raise SpectralError("bisect requires match_novelty, and one swept key for each curve")
        splits = ("valid", "test") if validates or plan.match_novelty else ("test",)
        self.jobs = _create_jobs(plan, self._curves, shared_settings, splits)
        settings = self.jobs[0].settings
        self._accuracy_key = find_accuracy_key(settings)
        self._novelty_key = f"nov@{get_report_k(settings)}"
        if plan.match_novelty and not (
            self._accuracy_key and "nov" in map(str.lower, settings["metrics"])
        ):
            raise SpectralError("match_novelty requires eval_args.mode full and an accuracy metric")

    def list_expected_jobs(self) -> list[Job]:
        """Return as many jobs of each label as `run` executes, for the progress estimate."""
        if not self.plan.bisect:
            return self.jobs
        expected_jobs = [job for job in self.jobs if not job.parameters]
        for curve in self._curves:
            settings = self._group_by_setting(curve)
            expected_jobs += chain(*settings[: len(settings).bit_length()])
        return expected_jobs

    def _group_by_setting(self, curve: SweptModel) -> list[list[Job]]:
        """Return the jobs of all seeds, for each setting of `curve`."""
        curve_jobs = [job for job in self.jobs if job.label == curve.entry.label]
        setting_count = int(planning.count_grid_points(curve.grid))
        return [curve_jobs[index::setting_count] for index in range(setting_count)]

    def _run_bisections(self, runner: JobRunner) -> list[FinishedJob]:
        """Search each curve for its first setting that reaches the target, until a run fails."""
        runs = runner.run([job for job in self.jobs if not job.parameters])

        def compute_mean_novelty(jobs: Sequence[Job]) -> float:
            results = build_results_table([run for run in runs if run.job in jobs])
            return _get_valid_column(results, self._novelty_key).mean()

        references = [job for job in self.jobs if job.label == self.plan.match_novelty]
        intervals = list(map(self._group_by_setting, self._curves))
        while intervals and not list_failures(runs):
            midpoints = [settings[len(settings) // 2] for settings in intervals]
            runs += runner.run(list(chain(*midpoints)))
            if list_failures(runs):
                break
            target = compute_mean_novelty(references)
            halves = (
                settings[: len(settings) // 2]
                if compute_mean_novelty(midpoint) >= target
                else settings[len(settings) // 2 + 1 :]
                for settings, midpoint in zip(intervals, midpoints, strict=True)
            )
            intervals = list(filter(None, halves))
        return sorted(runs, key=lambda run: self.jobs.index(run.job))

    def run(self, runner: JobRunner) -> ExperimentResult:
        """Execute the jobs and write the report.

        Raises:
            FailedRunsError: If a run failed.
        """
        plan = self.plan
        file_names = list_report_files(self.jobs) + (["match.json"] if plan.match_novelty else [])
        output = OutputSet(Path(plan.out).absolute(), "experiment", file_names)
        runs = self._run_bisections(runner) if plan.bisect else runner.run(self.jobs)
        failures = list_failures(runs)
        matches = {}
        if plan.match_novelty and self._accuracy_key and not failures:
            results = build_results_table(runs)
            matches = {
                curve.entry.label: _match_novelty(
                    results, curve, plan.match_novelty, self._accuracy_key, self._novelty_key
                )
                for curve in self._curves
            }
        labels = [curve.entry.label for curve in self._curves]
        swept_keys = dict.fromkeys(key for curve in self._curves for key in curve.grid)
        match = matches if plan.curves else matches.get(labels[0])
        results = write_report(
            output,
            f"{', '.join(labels)} over {' and '.join(swept_keys)} on {self.jobs[0].dataset}",
            runs,
            findings=[f"{label}: {entry['finding']}" for label, entry in matches.items()]
            + list_convergence_notes(runs),
            extra_files={"match.json": json.dumps(match, indent=2) + "\n"} if match else {},
        )
        results.attrs["match"] = match or None
        return ExperimentResult(raise_if_failed(results, failures), runs)


def _create_jobs(
    plan: SweepPlan, curves: Sequence[SweptModel], shared_settings: Settings, splits: Sequence[str]
) -> list[Job]:
    baselines = {entry.label: entry for entry in plan.baselines}
    if plan.match_novelty and plan.match_novelty not in baselines:
        (baselines[plan.match_novelty],) = parse_entries([plan.match_novelty])
    for curve in curves:
        if curve.entry.label in baselines:
            raise SpectralError(
                f"the baseline {curve.entry.label} must have a different `label` "
                "than the swept model"
            )
    seeds = plan.list_seeds(shared_settings)
    point_count = sum(planning.count_grid_points(curve.grid) for curve in curves)
    planning.validate_run_count(len(seeds) * (point_count + len(baselines)))
    variants = [
        (curve.entry, parameters)
        for curve in curves
        for parameters in planning.list_grid_points(curve.grid)
    ]
    variants += [(entry, {}) for entry in baselines.values()]
    return planning.create_jobs(
        variants, shared_settings, seeds, splits=splits, popularity_groups=plan.popularity_groups
    )


def _get_valid_column(results: pd.DataFrame, key: str) -> pd.Series:
    if f"valid_{key}" not in results:
        raise SpectralError("match_novelty requires validation data and an eval_step above 0")
    return results[f"valid_{key}"]


def _match_novelty(
    results: pd.DataFrame, curve: SweptModel, reference: str, accuracy_key: str, novelty_key: str
) -> dict[str, Any]:
    """Select the most accurate setting that reaches the Nov of the model labeled `reference`.

    As in the r-AdjNorm paper, the selection uses validation metrics, averaged over the seeds. The
    cost is the loss of test accuracy against the setting with the best validation accuracy.
    """
    valid_accuracy_key = f"valid_{accuracy_key}"
    valid_novelty_key = f"valid_{novelty_key}"
    is_reference = results["model"] == reference
    target_novelty = _get_valid_column(results, novelty_key)[is_reference].mean()
    columns = [accuracy_key, novelty_key, valid_accuracy_key, valid_novelty_key]
    reference_metrics = results.loc[is_reference, columns].mean()
    means = (
        results[results["model"] == curve.entry.label]
        .groupby(list(curve.grid), dropna=False)[columns]  # A swept value can be None.
        .mean()
        .sort_values(valid_accuracy_key, ascending=False, kind="stable")
        .reset_index()
    )
    # The settings by descending accuracy. NaN is converted back to None, because JSON has no NaN.
    ranked = means.astype(object).mask(means.isna(), None).to_dict("records")
    matched = next((row for row in ranked if row[valid_novelty_key] >= target_novelty), None)
    most_novel = max(ranked, key=lambda row: row[valid_novelty_key])

    def format_setting(row: Mapping[Any, Any]) -> str:
        return ", ".join(f"{key}={row[key]}" for key in curve.grid)

    target = (
        f"{reference}'s {format_metric_label(novelty_key)} of {target_novelty:.4f} "
        "on validation data"
    )
    cost = ranked[0][accuracy_key] - matched[accuracy_key] if matched else None
    if matched:
        finding = (
            f"{format_setting(matched)} reaches {target}. Its test "
            f"{format_metric_label(accuracy_key)} is {matched[accuracy_key]:.4f}: a cost of "
            f"{cost:.4f} against the most accurate setting ({format_setting(ranked[0])}). "
            f"{reference} has {reference_metrics[accuracy_key]:.4f}."
        )
    else:
        finding = (
            f"No setting reaches {target}; "
            f"{format_setting(most_novel)} has {most_novel[valid_novelty_key]:.4f}."
        )
    return {
        "reference": {"model": reference, **reference_metrics.to_dict()},
        "matched": matched,
        "most_accurate": ranked[0],
        "most_novel": most_novel,
        "accuracy_cost": cost,
        "finding": finding,
    }
