"""The hyperparameter search of one model, for `tune` and `compare --tune`."""

import json
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from recbole.config import Config

from recbole_spectral.config.options import MetricKey
from recbole_spectral.config.train_mode import FULL_BATCH
from recbole_spectral.config.values import Settings
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import find_pareto_front
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution.jobs import FinishedJob, Job, JobOutcome
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.plans import DEFAULT_TRIALS, MAX_RUNS, TunePlan
from recbole_spectral.experiments.reporting.summary import build_results_table
from recbole_spectral.experiments.search import OptunaSearch, compute_pruning_thresholds
from recbole_spectral.experiments.search_space import (
    find_inner_grid,
    is_on_boundary,
    resolve_defaults,
    resolve_space,
)
from recbole_spectral.io.atomic_writes import write_file
from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.recbole_plugin.config import unused_keys
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label, get_metric_sign
from recbole_spectral.training.early_stopping import MIN_EPOCHS

# Only this many values per key are validated before the search, because each needs a new config.
_MAX_VALIDATED_VALUES = 100
# A Gaussian process needs far fewer trials than TPE, but its time grows cubically with their count.
_MAX_GP_TRIALS = 100


@dataclass(frozen=True)
class SearchResult:
    """The trials of a search.

    Attributes:
        trials: All trials, including the failed ones.
        table: The results of the trials that did not fail.
        best_parameters: The parameters of the best trial, or None if every trial failed, was
            pruned or violates the constraint.
    """

    trials: list[FinishedJob]
    table: pd.DataFrame
    best_parameters: Settings | None


class Tuner:
    """A search on validation data. The constructor validates it without running a trial.

    The first trial has the model's defaults. If the trials cannot cover the space of an SVD model,
    each further trial searches `rank` and `beta_tilde` exhaustively, and only the other keys are
    proposed.

    Args:
        plan: The model, objectives and search space.
        settings: The config keys of all trials.
        label: The model's label in the results. The default is its name.
        dataset_label: The dataset's label in the results. The default is its name.

    Attributes:
        constraint: The limit on eligible trials. It must be absolute when `run` is called.
        shared_settings: `settings` with the model and the metrics that the search needs.
        metrics: The result keys of the one or two objectives.
        space: The search dimension of each key.
        trial_count: The number of trials that `run` executes.
        untuned_job: The job without parameters, whose labels, seed and split all trials have.
        configs: The untuned config for each debiasing method that a trial can use. Keys such as
            `ppnw_width` take effect under only one of them.
    """

    def __init__(
        self, plan: TunePlan, settings: Settings, label: str = "", dataset_label: str = ""
    ) -> None:
        config = _build_base_config(plan, settings)
        self._plan = plan
        self.constraint = plan.constraint
        self.shared_settings = settings | {
            key: config[key] for key in ("model", "metrics", "topk", "valid_metric")
        }
        self.metrics = list(map(str, plan.metric or [MetricKey.parse(config["valid_metric"])]))
        self.space = resolve_space(plan, self.shared_settings, config)
        if mode_settings := planning.select_search_mode(self.shared_settings, self.space):
            self.shared_settings |= mode_settings
            config = planning.build_job_config(self.shared_settings)
        self._defaults = resolve_defaults(self.space, config)
        self._grid = {key: dimension.list_values() or [] for key, dimension in self.space.items()}
        self.untuned_job = Job.from_config(
            label or config["model"], planning.build_job_config(self.shared_settings), dataset_label
        )
        self._validate_values()
        self._plan_trials(config)
        methods = self.space["debias"].values if "debias" in self.space else [config["debias"]]
        self.configs = [
            planning.build_job_config(self.shared_settings | {"debias": method})
            if method
            else config
            for method in methods
        ]
        validators = list(map(unused_keys.create_run_validator, self.configs))
        unused = [
            key
            for key in self.space
            if all(validator.explain_unused(key) for validator in validators)
        ]
        unused_keys.create_run_validator(config).validate(unused)

    def _validate_values(self) -> None:
        """Reject discrete values that are invalid or that would change the split or metrics."""
        for key, values in self._grid.items():
            for value in values[:_MAX_VALIDATED_VALUES]:
                planning.require_comparable([self.untuned_job, self.create_job({key: value})])

    def create_job(self, parameters: Settings, **job_fields: Any) -> Job:
        """Create the job that runs the model with `parameters`."""
        config = planning.build_job_config(self.shared_settings | parameters)
        return Job.from_config(
            self.untuned_job.label,
            config,
            self.untuned_job.dataset,
            parameters=parameters,
            **job_fields,
        )

    def _plan_trials(self, config: Config) -> None:
        """Set the inner grid, the method, the points of an exhaustive search and `trial_count`."""
        plan = self._plan
        budget = plan.trials or (MAX_RUNS if plan.search == "exhaustive" else DEFAULT_TRIALS)
        point_count = planning.count_grid_points(self._grid)
        if plan.search == "exhaustive" and point_count > budget:
            raise SpectralError(
                f"the space of an exhaustive search must have at most {budget:,} points, "
                f"got {point_count:,}"
            )
        self._inner_grid = find_inner_grid(plan, self.space, config) if point_count > budget else {}
        # With an inner grid, the trial of the defaults is additional to the proposed ones.
        initial_count = 1 if self._inner_grid else 0
        budget -= initial_count
        grid = {key: values for key, values in self._grid.items() if key not in self._inner_grid}
        point_count = planning.count_grid_points(grid)
        self._first_point = {key: self._defaults[key] for key in grid}
        sampler = "gp" if budget <= _MAX_GP_TRIALS else "tpe"
        self._method = plan.search or ("exhaustive" if point_count <= budget else sampler)
        if point_count <= budget:
            points = planning.list_grid_points(grid)
            # The user's own grid gets the defaults as an extra point only if `trials` has room.
            has_room = point_count < budget and (plan.trials or plan.space is None)
            is_included = has_room or self._first_point in points
            self._points = [self._first_point] if is_included else []
            self._points += [point for point in points if point != self._first_point]
            budget = len(self._points)
        self.trial_count = initial_count + budget

    def _run_trials(
        self, runner: JobRunner, points: list[Settings], **job_fields: Any
    ) -> list[FinishedJob]:
        """Run a trial for each point. Its parameters include its values from the inner grid."""
        jobs = [
            self.create_job(point, splits=("valid",), inner_grid=self._inner_grid, **job_fields)
            for point in points
        ]
        trials = []
        for job, outcome in runner.run(jobs):
            inner_values = {key: outcome.result.chosen.get(key) for key in self._inner_grid}
            values = job.parameters | inner_values
            parameters = {key: values[key] for key in self.space}
            trials.append(FinishedJob(replace(job, parameters=parameters), outcome))
        return trials

    def run(self, runner: JobRunner) -> SearchResult:
        """Run the trials, and select the best one."""
        trials = []
        if self._inner_grid:
            trials += runner.run([self.create_job(self._defaults, splits=("valid",))])
        if self._method == "exhaustive":
            trials += self._run_trials(runner, self._points)
        else:
            trials += self._sample_trials(runner, self.trial_count - len(trials))
        table = self._build_trial_table(trials)
        best_keys = table.loc[table["best"], "run"].tolist() if len(table) else []
        best_parameters = next((job.parameters for job, _ in trials if job.key in best_keys), None)
        return SearchResult(trials, table, best_parameters)

    def _sample_trials(self, runner: JobRunner, trial_count: int) -> list[FinishedJob]:
        """Run the trials that Optuna proposes, in batches of one trial per worker.

        The parameters of each trial are stored in a JSON file, the journal. A resumed search
        replays them, so it finds its stored outcomes even with a different number of workers.
        """
        search = OptunaSearch(
            {key: self.space[key] for key in self._first_point},
            self.metrics,
            self.constraint,
            self._method,
            self.untuned_job.settings["seed"],
            self._first_point,
        )
        fingerprint = compute_fingerprint(
            self.untuned_job.training_key,
            list(self.space.items()),
            self.metrics,
            self.constraint,
            self._method,
            self._inner_grid,
        )
        journal_path = runner.output_directory / "runs" / f"search-{fingerprint[:20]}.json"
        journal = json.loads(journal_path.read_text()) if journal_path.is_file() else []
        trials: list[FinishedJob] = []
        for start in range(0, trial_count, runner.worker_count):
            stop = min(trial_count, start + runner.worker_count)
            proposals = [
                search.ask(journal[index] if index < len(journal) else None)
                for index in range(start, stop)
            ]
            journal[start:stop] = [trial.params for trial, _ in proposals]
            write_file(journal_path, json.dumps(journal))
            trials += self._run_trials(
                runner,
                [values for _, values in proposals],
                pruning_thresholds=self._compute_thresholds(trials),
            )
            for (trial, _), (_, outcome) in zip(proposals, trials[start:], strict=True):
                search.tell(trial, outcome)
        return trials

    def _compute_thresholds(self, trials: list[FinishedJob]) -> dict[int, float]:
        # With two metrics nothing is pruned: a trial that is poor in one can be Pareto-optimal.
        if len(self.metrics) > 1:
            return {}
        curves = [outcome.curve for _, outcome in trials if self._is_eligible(outcome)]
        is_full_batch = any(outcome.result.train_mode == FULL_BATCH for _, outcome in trials)
        return compute_pruning_thresholds(
            curves, get_metric_sign(self.metrics[0]), MIN_EPOCHS if is_full_batch else 0
        )

    def _is_eligible(self, outcome: JobOutcome) -> bool:
        """Return whether a trial is complete and satisfies the constraint."""
        if not outcome.valid or outcome.pruned:
            return False
        return not self.constraint or self.constraint.is_satisfied(outcome.valid)

    def _build_trial_table(self, trials: list[FinishedJob]) -> pd.DataFrame:
        """Return the results table with the flags `pruned`, `eligible`, `best` and `pareto`.

        The best trial is the eligible one with the best first metric. The second metric breaks
        ties. With a single metric there is no `pareto` column.
        """
        outcomes = [outcome for _, outcome in trials if not outcome.error]
        table = build_results_table(trials).assign(
            pruned=[outcome.pruned for outcome in outcomes],
            eligible=list(map(self._is_eligible, outcomes)),
            pareto=False,
            best=False,
        )
        if table["eligible"].any():
            columns = [f"valid_{metric}" for metric in self.metrics]
            signs = list(map(get_metric_sign, self.metrics))
            scores = table.loc[table["eligible"], columns] * signs  # Higher is better.
            table.loc[scores.index, "pareto"] = find_pareto_front(scores.to_numpy())
            best_row = scores.sort_values(columns, ascending=False, kind="stable").index[0]
            table.loc[best_row, "best"] = True
        return table if len(self.metrics) > 1 else table.drop(columns="pareto")

    def describe_boundary_values(self, parameters: Settings) -> str:
        """Name the parameters whose optimum may be outside the space, or return ""."""
        assignments = ", ".join(
            f"{key}={parameters[key]:g}"
            for key, dimension in self.space.items()
            if is_on_boundary(parameters[key], dimension)
        )
        return f"on the boundary of the search space: {assignments}" if assignments else ""


def _build_base_config(plan: TunePlan, settings: Settings) -> Config:
    """Build a config that computes all metrics of the search, and stops early on the first."""
    required_metrics = plan.metric + ([plan.constraint.metric] if plan.constraint else [])
    settings = settings | {"model": plan.model}
    if plan.metric:
        settings.pop("valid_metric", None)
    config = planning.build_job_config(settings, *required_metrics)
    settings |= {"metrics": config["metrics"], "topk": config["topk"]}
    # Using a metric as `valid_metric` validates that the results contain its key.
    metric_configs = [
        planning.build_job_config(settings | {"valid_metric": format_metric_label(str(metric))})
        for metric in required_metrics
    ]
    if config["eval_step"] <= 0:
        raise SpectralError(f"eval_step must be at least 1 for tuning, got {config['eval_step']}")
    return metric_configs[0] if plan.metric else config
