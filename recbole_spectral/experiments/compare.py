"""Compare several models on the same splits, with paired tests and a report."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from recbole_spectral.config.values import ConfigFiles, PathLike, Settings, overlay_settings
from recbole_spectral.errors import SpectralError, format_suggestion
from recbole_spectral.evaluation.paired_tests import (
    PerUserMetrics,
    apply_holm_correction,
    compare_with_baseline,
)
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution.jobs import FinishedJob, Job
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.execution.worker import capture_warnings, get_loaders
from recbole_spectral.experiments.plans import ComparePlan, EntriesArgument, PlanEntry, TunePlan
from recbole_spectral.experiments.reporting.report import list_report_files, write_report
from recbole_spectral.experiments.reporting.summary import (
    ExperimentResult,
    list_convergence_notes,
    list_failures,
    raise_if_failed,
)
from recbole_spectral.experiments.search_space import get_default_search_space
from recbole_spectral.experiments.tuner import SearchResult, Tuner
from recbole_spectral.io.output import OutputSet
from recbole_spectral.io.writers import encode_csv
from recbole_spectral.recbole_plugin.data.fingerprints import compute_test_fingerprint

logger = logging.getLogger(__name__)


def compare(
    models: EntriesArgument | None = None,
    dataset: str | None = None,
    *,
    seeds: int | Sequence[int] | None = None,
    baseline: str | None = None,
    datasets: EntriesArgument | None = None,
    tune: int | None = None,
    popularity_groups: float | Sequence[float] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Compare models on the same splits, like the command `recbole-spectral compare`.

    Each finished run is stored under `out`, so a repeated call runs only what is missing or has
    changed. An argument that is None is read from `config_files`, if they set it.

    These files are written to `out`:

    - `results.csv`: the returned frame.
    - `configs.yaml`: the library versions and the full config of each run.
    - `significance.csv`: paired tests over users and seeds against `baseline`, with Holm's
      correction.
    - `groups.csv`: the test metrics by item popularity and by user activity.
    - `trials.csv`: the trials, if `tune` is set.
    - `table.md`, `table.tex`: the mean and standard deviation over the seeds.
    - `trade-off`, `popularity`: figures of accuracy against novelty, and of the metrics by item
      popularity. Each figure is written as `.pdf` and `.png`.
    - `response`: a figure of AutoPSGE's spectral response, which is the fitted coefficient of its
      graph filter for each band of singular values.
    - `report.html`: the tables and figures on one self-contained page.
    - `runs/`: the stored outcome and the checkpoint of each run.

    Args:
        models: The models to compare; required. Each is a name, a "module:Class" reference,
            a class, or a dict with `model` and optionally `label`, `config_files`, a search
            `space` for `tune`, and config keys for that model alone.
        dataset: The name of the dataset.
        seeds: The number of consecutive seeds starting at the key `seed`, or a list of seeds.
            The default is 1. For each seed, all models use the same split.
        baseline: The label of the model that the others are tested against. The default is the
            last model.
        datasets: Several datasets instead of `dataset`. Each is a name, or a dict with `dataset`
            and optionally `label`, `config_files` and config keys.
        tune: The number of trials with which each model is tuned on validation data, separately
            for each test split. By default nothing is tuned.
        popularity_groups: The ascending fractions of the items, from the most popular, at which
            the groups of `groups.csv` end. By default, three groups each have a third of the
            training interactions.
        out: The output directory; required.
        jobs: The number of local worker processes. The default of 1 uses this process.
        scheduler: The address of a Dask scheduler, whose workers execute the runs.
        config_files: One or several YAML files with any of these arguments and config keys.
        **settings: Config keys for all models. A model ignores those that it does not use.

    Returns:
        One row per dataset, seed and model. The columns are `model`, `seed`, `dataset`, the test
        metrics such as `ndcg@10`, the validation metrics as `valid_*`, `fit_seconds`,
        `eval_seconds`, `peak_memory_mb`, the test entry of `RunResult.protocol`, `run` (the key
        in `configs.yaml`) and `checkpoint`. Where they apply, there are also `tuned_*`,
        calibrated values as `chosen_*`, the accuracy cost of reranking as `novelty_*_cost`, and
        AutoPSGE's `scoring` and `gain_*`. `attrs` contains the printed table ("summary"), the
        "protocol" as text, notes on tuning and convergence ("findings"), and "out".

    Raises:
        SpectralError: If an argument or key is invalid, the models would be evaluated on
            different splits or metrics, or another process is writing to `out`.
        FailedRunsError: If a run failed. It is raised after the other runs are finished and
            reported, and its attribute `results` contains their rows.

    Examples:
        >>> results = compare([{"model": "PSGE", "rank": 20}, "MostPop"], "ml-100k", out="out")
        >>> results["model"].tolist()
        ['PSGE', 'MostPop']
    """
    experiment = Comparison(*ComparePlan.from_arguments(locals()))
    jobs_to_run = experiment.list_expected_jobs()
    with JobRunner(experiment.plan, jobs_to_run[0]) as runner:
        runner.progress.add_pending(jobs_to_run)
        return experiment.run(runner).results


class Comparison:
    """The runs and the report of `compare`. The constructor validates them without running any.

    Args:
        plan: The models, datasets and seeds.
        shared_settings: The config keys of all runs.
        keeps_checkpoints: If False, a run equals that of a validated `Sweep` with its settings.
    """

    def __init__(
        self, plan: ComparePlan, shared_settings: Settings, keeps_checkpoints: bool = True
    ) -> None:
        self.plan = plan
        self._baseline = _resolve_baseline(plan)
        if plan.datasets and "dataset" in shared_settings:
            raise SpectralError("dataset and datasets are mutually exclusive")
        # Without `datasets`, one empty entry stands for the dataset that `shared_settings` or the
        # entries of `models` name.
        datasets = plan.datasets or [PlanEntry("", {}, {})]
        seeds = plan.list_seeds(shared_settings)
        runs_per_seed = len(datasets) * len(plan.models) * (1 + (plan.tune or 0))
        planning.validate_run_count(len(seeds) * runs_per_seed)
        with capture_warnings() as self._warnings:
            self._comparisons = [
                _DatasetComparison(plan, dataset, shared_settings, seeds, keeps_checkpoints)
                for dataset in datasets
            ]

    def list_expected_jobs(self) -> list[Job]:
        """Return the untuned jobs and a placeholder for each trial, for the progress estimate."""
        jobs = []
        for comparison in self._comparisons:
            jobs += comparison.untuned_jobs
            for tuner in comparison.tuners.values():
                jobs += [tuner.untuned_job] * tuner.trial_count
        return jobs

    def run(self, runner: JobRunner) -> ExperimentResult:
        """Execute the jobs and write the report.

        Raises:
            FailedRunsError: If a run or a trial failed.
        """
        comparisons = self._comparisons
        file_names = _list_output_files(comparisons)
        output = OutputSet(Path(self.plan.out).absolute(), "experiment", file_names)
        runs = [run for comparison in comparisons for run in comparison.run(runner)]
        results = _report_comparisons(output, comparisons, runs, self._baseline, self._warnings)
        return ExperimentResult(results, runs)


class _DatasetComparison:
    """The runs of all models on one dataset.

    Attributes:
        label: The label of the dataset.
        untuned_jobs: A job for each seed and model.
        tuners: The search of each model that has keys to tune, by search seed and label.
        notes: Findings about the searches, for the report.
        searches: The result of each tuner. Set by `run`.
    """

    def __init__(
        self,
        plan: ComparePlan,
        dataset: PlanEntry,
        shared_settings: Settings,
        seeds: list[int],
        keeps_checkpoints: bool,
    ) -> None:
        spaces = {entry.label: entry.settings.get("space") for entry in plan.models}
        if any(spaces.values()) and not plan.tune:
            raise SpectralError("a model's space requires tune, the number of trials")
        self._entries, self._settings = planning.align_ground_truth(
            [entry._replace(settings=_drop_key(entry.settings, "space")) for entry in plan.models],
            overlay_settings(shared_settings, dataset.file_settings, dataset.settings),
        )
        first_config = planning.build_entry_config(self._entries[0], self._settings, seeds[0])
        self.label = dataset.label or first_config["dataset"]
        self._job_fields = {
            "keeps_checkpoint": keeps_checkpoints,
            "dataset": self.label,
            "popularity_groups": plan.popularity_groups,
        }
        self.untuned_jobs = self._create_jobs(self._entries, {}, seeds)
        self.tuners: dict[tuple[int, str], Tuner] = {}
        self.notes: list[str] = []
        self.searches: list[SearchResult] = []
        self._seed_groups = self._group_by_test_split(seeds) if plan.tune else []
        for search_seed, *_ in self._seed_groups:
            for entry in self._entries:
                self._add_tuner(plan, entry, spaces[entry.label], search_seed)

    def _group_by_test_split(self, seeds: list[int]) -> list[list[int]]:
        """Group the seeds that have the same test pairs, as they do under a temporal split.

        A group shares the search of its first seed, which then reads none of its test rows.
        """
        groups: dict[object, list[int]] = {}
        for seed in seeds:
            config = planning.build_entry_config(self._entries[0], self._settings, seed)
            fingerprint = compute_test_fingerprint(get_loaders(config).test)
            groups.setdefault(fingerprint or seed, []).append(seed)
        return list(groups.values())

    def _add_tuner(self, plan: ComparePlan, entry: PlanEntry, space: object, seed: int) -> None:
        """Add a search to `tuners`, or a note if there is nothing to tune."""
        settings = planning.merge_entry_settings(entry, self._settings) | {"seed": seed}
        config = planning.build_entry_config(entry, self._settings, seed)
        # The default space excludes the keys that are set explicitly, so it can be empty.
        if not (space or get_default_search_space(config).keys() - settings.keys()):
            self.notes.append(f"{self.label}, {entry.label}: the model has no keys to tune.")
            return
        tune_plan = TunePlan.from_config(
            {"model": settings.pop("model"), "space": space, "trials": plan.tune, "out": plan.out}
        )
        self.tuners[seed, entry.label] = Tuner(tune_plan, settings, entry.label, self.label)

    def _create_jobs(
        self, entries: Sequence[PlanEntry], tuned_settings: dict[str, Settings], seeds: list[int]
    ) -> list[Job]:
        """Create the jobs that test the models. `tuned_settings` is keyed by label."""
        tuned_entries = {}
        for entry in entries:
            parameters = tuned_settings.get(entry.label, {})
            settings = planning.merge_entry_settings(entry, self._settings)
            mode_settings = planning.select_search_mode(settings, parameters)
            tuned_entries[entry.label] = entry.with_settings(mode_settings | parameters)
        jobs = planning.create_jobs(
            [(entry, {}) for entry in tuned_entries.values()],
            self._settings,
            seeds,
            **self._job_fields,
        )
        return [
            dataclasses.replace(
                job,
                entry_settings=_drop_key(tuned_entries[job.label].settings, "model"),
                tuned_settings=tuned_settings.get(job.label, {}),
            )
            for job in jobs
        ]

    def run(self, runner: JobRunner) -> list[FinishedJob]:
        """Tune the models, then test each with the parameters of its best trial."""
        if not self.tuners:
            return runner.run(self.untuned_jobs)
        return [run for seeds in self._seed_groups for run in self._tune_and_test(runner, seeds)]

    def _tune_and_test(self, runner: JobRunner, seeds: list[int]) -> list[FinishedJob]:
        """Run one group of seeds. A model is not tested if none of its trials completed."""
        tuned_settings = {}
        entries = []
        seed_suffix = f", seed {seeds[0]}" if len(self._seed_groups) > 1 else ""
        for entry in self._entries:
            if tuner := self.tuners.get((seeds[0], entry.label)):
                search = tuner.run(runner)
                self.searches.append(search)
                subject = f"{self.label}, {entry.label}{seed_suffix}"
                if search.best_parameters is None:
                    self.notes.append(f"{subject}: not tested, because no trial completed.")
                    continue
                tuned_settings[entry.label] = search.best_parameters
                if boundary_note := tuner.describe_boundary_values(search.best_parameters):
                    self.notes.append(f"{subject}: {boundary_note}.")
            entries.append(entry)
        return runner.run(self._create_jobs(entries, tuned_settings, seeds))


def _drop_key(settings: Settings, dropped_key: str) -> Settings:
    return {key: value for key, value in settings.items() if key != dropped_key}


def _resolve_baseline(plan: ComparePlan) -> str:
    """Return the baseline's label. `baseline="Class"` also selects the label "module:Class"."""
    labels = [entry.label for entry in plan.models]
    if not labels:
        raise SpectralError("models must not be empty")
    baseline = plan.baseline or labels[-1]
    if baseline in labels:
        return baseline
    matches = [label for label in labels if label.rpartition(":")[2] == baseline]
    if len(matches) > 1:
        raise SpectralError(f"baseline {baseline} is ambiguous: pass one of {', '.join(matches)}")
    if not matches:
        raise SpectralError(
            f"the baseline {baseline} is not among the models{format_suggestion(baseline, labels)}"
        )
    return matches[0]


def _list_output_files(comparisons: Sequence[_DatasetComparison]) -> list[str]:
    jobs = [job for comparison in comparisons for job in comparison.untuned_jobs]
    is_tuned = any(comparison.tuners for comparison in comparisons)
    return [*list_report_files(jobs), "significance.csv", *(["trials.csv"] if is_tuned else [])]


def _report_comparisons(
    output: OutputSet,
    comparisons: Sequence[_DatasetComparison],
    runs: Sequence[FinishedJob],
    baseline: str,
    warnings: Sequence[str],
) -> pd.DataFrame:
    """Write the report and return its results, or raise FailedRunsError if a run failed."""
    searches = [search for comparison in comparisons for search in comparison.searches]
    trial_failures = [message for search in searches for message in list_failures(search.trials)]
    if not runs:  # Every model's trials failed, so this raises FailedRunsError.
        return raise_if_failed(pd.DataFrame(), trial_failures)
    paired_tests = _run_paired_tests(runs, baseline)
    failures = list_failures(runs) + trial_failures
    if paired_tests.empty and not failures and any(job.label != baseline for job, _ in runs):
        logger.warning("there are no paired tests, because no metric has per-user values")
    notes = list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))
    trial_tables = [search.table for search in searches]
    results = write_report(
        output,
        f"Comparison on {', '.join(comparison.label for comparison in comparisons)}",
        runs,
        paired_tests=paired_tests,
        findings=notes + list_convergence_notes(runs),
        extra_files={"trials.csv": encode_csv(pd.concat(trial_tables))} if trial_tables else {},
        warnings=[*warnings, *(f"a trial failed: {message}" for message in trial_failures)],
    )
    return raise_if_failed(results, failures)


def _run_paired_tests(runs: Sequence[FinishedJob], baseline: str) -> pd.DataFrame:
    """Test each model against the baseline. Holm's correction covers all datasets together."""
    # The per-user metrics are keyed by dataset, then by model label, then by seed.
    per_user: dict[str, dict[str, dict[int, PerUserMetrics]]] = {job.dataset: {} for job, _ in runs}
    for job, outcome in runs:
        if outcome.per_user:
            per_user[job.dataset].setdefault(job.label, {})[job.settings["seed"]] = outcome.per_user
    deterministic_labels = {job.label for job, outcome in runs if outcome.is_deterministic}
    tests = pd.concat(
        [
            compare_with_baseline(metrics, baseline, deterministic_labels).assign(dataset=dataset)
            for dataset, metrics in per_user.items()
        ],
        ignore_index=True,
    )
    return tests.assign(p_holm=apply_holm_correction(tests["p"].to_numpy(float)))
