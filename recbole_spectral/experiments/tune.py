"""Tune a model on validation data, and test the best trial once."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import yaml

from recbole_spectral.config.train_mode import remove_implicit_keys
from recbole_spectral.config.values import (
    ConfigFiles,
    PathLike,
    Settings,
    overlay_settings,
    to_path_list,
)
from recbole_spectral.errors import FailedRunsError, SpectralError
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution.jobs import FinishedJob, Job
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.plans import MetricConstraint, ModelArgument, TunePlan
from recbole_spectral.experiments.reporting.summary import (
    RESULT_FILES,
    list_failures,
    raise_if_failed,
    save_results,
)
from recbole_spectral.experiments.tuner import SearchResult, Tuner
from recbole_spectral.io.output import OutputSet
from recbole_spectral.recbole_plugin.config import unused_keys
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label

logger = logging.getLogger(__name__)


def tune(
    model: str | type | None = None,
    dataset: str | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    constraint: str | None = None,
    baseline: ModelArgument | None = None,
    space: PathLike | Mapping[str, Any] | None = None,
    search: Literal["gp", "tpe", "random", "exhaustive"] | None = None,
    trials: int | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Tune a model on validation data, like the command `recbole-spectral tune`.

    The first trial has the model's defaults, and no trial is repeated. Only the best trial is
    evaluated on the test split. A search for one metric prunes trials by the median rule, unless
    it is exhaustive. A repeated call resumes from the stored trials. An argument that is None is
    read from `config_files`, if they set it.

    These files are written to `out`:

    - `results.csv`: the returned frame.
    - `configs.yaml`: the library versions and the full config of each trial.
    - `best.yaml`: the config of the best trial, for the `config_files` of `run`.
    - `test.json`: its parameters ("best"), "test_result", "protocol" and "checkpoint".
    - `runs/`: the stored outcome of each trial, and the checkpoint of the best one.

    Args:
        model: The name of a model, a "module:Class" reference, or a model class; required.
        dataset: The name of the dataset.
        metric: The metric to optimize, such as "NDCG@10", or two metrics for a Pareto front, on
            which the best trial is that with the best first metric. The default is `valid_metric`.
        constraint: A limit that the best trial must satisfy on validation data. It is absolute,
            as in "Nov@20 >= 0.58", or relative to `baseline`, as in "NDCG@20 >= 98%".
        baseline: The model that a relative constraint refers to: a name, a class, or a dict with
            `model` and config keys. The default is `model` without tuning.
        space: The path of a file in the format of RecBole's `hyper.test`, or a dict from each key
            to a list of choices or a distribution such as "loguniform -8,0". The default is the
            model's search space without the keys that are set explicitly.
        search: The search algorithm. The default is "exhaustive" if `trials` covers the space,
            and otherwise "gp" (a Gaussian process) for up to 100 trials and "tpe" for more.
        trials: The maximum number of trials. The default is 50, or the size of the space if
            `search` is "exhaustive".
        out: The output directory; required.
        jobs: The number of local worker processes. The default of 1 uses this process.
        scheduler: The address of a Dask scheduler, whose workers execute the trials.
        config_files: One or several YAML files with any of these arguments and config keys.
        **settings: Config keys for all trials.

    Returns:
        One row per trial. The columns are those of `compare` without the test metrics and
        `checkpoint`, the searched keys, and the flags `pruned`, `eligible` (complete and within
        the constraint), `best` and, for two metrics, `pareto`. `attrs` contains the "best"
        parameters, their "valid" and "test" metrics, the test "protocol", the optimized "metrics"
        and "out".

    Raises:
        SpectralError: If an argument or the search space is invalid, there is no validation data,
            or the baseline fails.
        FailedRunsError: If a trial or the final test failed, or no trial satisfies the
            constraint. Its attribute `results` contains the trials that finished.

    Examples:
        >>> tune("PureSVD", "ml-100k", space={"rank": [2, 20]}, out="out").attrs["best"]
        {'rank': 20}
    """
    plan, shared_settings = TunePlan.from_arguments(locals())
    tuner = Tuner(plan, shared_settings)
    planning.warn_unused_keys(shared_settings, [(config, tuner.space) for config in tuner.configs])
    baseline_job = _create_baseline_job(plan, tuner)
    input_paths = to_path_list(config_files)
    with JobRunner(plan, tuner.untuned_job) as runner:
        trials_output = OutputSet(runner.output_directory, "experiment", RESULT_FILES, input_paths)
        best_output = OutputSet(
            runner.output_directory, "best", ["best.yaml", "test.json"], input_paths
        )
        if plan.constraint and plan.constraint.is_relative:
            tuner.constraint = _resolve_constraint(plan.constraint, baseline_job, runner)
        result = tuner.run(runner)
        # Delete the best.yaml and test.json of an earlier search, which the new results replace.
        best_output.publish({})
        save_results(trials_output, result.table, result.trials, {})
        test_run = _evaluate_best_trial(tuner, result, runner, best_output)
    return raise_if_failed(result.table, list_failures([*result.trials, test_run]))


def _create_baseline_job(plan: TunePlan, tuner: Tuner) -> Job:
    """Create the job whose validation metrics a relative constraint refers to."""
    if not plan.baseline:
        return tuner.create_job({}, splits=("valid",))
    if len(plan.baseline) > 1 or not (plan.constraint and plan.constraint.is_relative):
        raise SpectralError(
            "baseline must be one model, and requires a relative constraint "
            "such as 'NDCG@10 >= 98%'"
        )
    (entry,) = plan.baseline
    settings = overlay_settings(tuner.shared_settings, entry.file_settings, entry.settings)
    job = Job.from_config(entry.label, planning.build_job_config(settings), splits=("valid",))
    planning.require_comparable([tuner.untuned_job, job])
    return job


def _resolve_constraint(
    constraint: MetricConstraint, baseline_job: Job, runner: JobRunner
) -> MetricConstraint:
    """Run the baseline, and convert the relative `constraint` to an absolute one."""
    outcome = runner.run([baseline_job])[0].outcome
    if not outcome.valid:
        raise SpectralError(f"the baseline {baseline_job.label} failed: {outcome.error}")
    constraint = constraint.to_absolute(outcome.valid)
    logger.info(
        "with the baseline %s, the constraint is %s %s %.4f",
        baseline_job.label,
        constraint.metric,
        constraint.relation,
        constraint.limit,
    )
    return constraint


def _evaluate_best_trial(
    tuner: Tuner, search: SearchResult, runner: JobRunner, output: OutputSet
) -> FinishedJob:
    """Test the best trial, write best.yaml and test.json, and set `search.table.attrs`."""
    parameters = search.best_parameters
    if parameters is None:
        causes = list_failures(search.trials)
        if constraint := tuner.constraint:
            label = format_metric_label(str(constraint.metric))
            causes.append(f"none satisfies {label} {constraint.relation} {constraint.limit:g}")
        cause = next(iter(causes), "none has validation metrics")
        raise FailedRunsError(f"no trial is eligible: {cause}", search.table)
    job = tuner.create_job(parameters, keeps_checkpoint=True)
    if boundary_note := tuner.describe_boundary_values(parameters):
        logger.warning("%s", boundary_note)
    files = {"best.yaml": _format_config(job.settings, parameters)}
    output.publish(files)  # Write best.yaml now, so that it exists even if the test fails.
    (test_run,) = runner.run([job])
    result = test_run.outcome.result
    if not test_run.outcome.error:
        summary = {
            "best": parameters,
            "test_result": result.test_result,
            "protocol": result.protocol_counts,
            "checkpoint": result.checkpoint,
        }
        output.publish(files | {"test.json": json.dumps(summary, indent=2) + "\n"})
        search.table.attrs |= {
            "best": parameters,
            "valid": result.best_valid_result,
            "test": result.test_result,
            "metrics": tuner.metrics,
            "out": str(runner.output_directory),
            "protocol": result.protocol_counts,
        }
    return test_run


def _format_config(settings: Settings, parameters: Settings) -> str:
    """Format `settings` as YAML, starting with the model, the dataset and the tuned keys.

    The keys that `run` would ignore with a warning are omitted, such as `epochs` for PSGE.
    """
    settings = remove_implicit_keys(settings)
    config = planning.build_job_config(settings)
    validator = unused_keys.create_run_validator(config)
    used_keys = settings.keys() - filter(
        validator.explain_unused, unused_keys.list_changed_keys(config)
    )
    keys = ["model", "dataset", *(key.partition(".")[0] for key in parameters), *settings]
    return yaml.safe_dump({key: settings[key] for key in keys if key in used_keys}, sort_keys=False)
