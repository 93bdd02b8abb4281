"""The results table of an experiment, and its summary over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, override

import pandas as pd
import yaml

from recbole_spectral.config.train_mode import remove_implicit_keys
from recbole_spectral.errors import FailedRunsError
from recbole_spectral.evaluation.protocol import describe_protocol
from recbole_spectral.experiments.execution.jobs import (
    FinishedJob,
    Job,
    JobOutcome,
    get_library_versions,
)
from recbole_spectral.io.output import OutputSet
from recbole_spectral.io.writers import encode_csv
from recbole_spectral.recbole_plugin.evaluation.metrics import get_metric_sign
from recbole_spectral.training.full_batch import MAX_EPOCHS

type FileContents = Mapping[str, str | bytes]  # By file name.
RESULT_FILES = ("results.csv", "configs.yaml")


class ExperimentResult(NamedTuple):
    """The frame that `compare` or `sweep` returns, and the runs that it describes."""

    results: pd.DataFrame
    runs: list[FinishedJob]


def build_results_table(runs: Sequence[FinishedJob]) -> pd.DataFrame:
    """Return the content of results.csv, which has a row for each run that did not fail."""
    keys = list(dict.fromkeys(key for job, _ in runs for key in job.parameters))
    rows = [_build_row(job, outcome, keys) for job, outcome in runs if not outcome.error]
    table = pd.DataFrame(rows, columns=None if rows else ["model", *keys, "seed"])
    integer_keys = [
        key for key in keys if all(type(job.parameters.get(key, 0)) is int for job, _ in runs)
    ]
    # Use nullable integers. Otherwise a baseline's missing value would convert a column to float.
    return table.astype(dict.fromkeys(integer_keys, "Int64"))


def build_identifying_columns(job: Job, parameter_keys: Sequence[str]) -> dict[str, Any]:
    """Return the leading columns of a job's row: model, parameters, seed and dataset."""
    return {
        "model": job.label,
        **{key: _to_cell(job.parameters.get(key)) for key in parameter_keys},
        "seed": job.settings["seed"],
        "dataset": job.dataset,
    }


def _build_row(job: Job, outcome: JobOutcome, parameter_keys: Sequence[str]) -> dict[str, Any]:
    """Return a run's row of results.csv. A metric without a prefix is a test metric.

    `chosen_*` are the values that the run calibrated, and `tuned_*` those that `compare --tune`
    selected. `gain_*` is the relative NDCG gain of each AutoPSGE component that was selected, which
    the result stores as "admitted".
    """
    result = outcome.result
    chosen_values = {
        key: value for key, value in result.chosen.items() if key not in job.inner_grid
    }
    return {
        **build_identifying_columns(job, parameter_keys),
        **(result.test_result or {}),
        **{f"valid_{key}": value for key, value in (outcome.valid or {}).items()},
        "fit_seconds": round(outcome.fit_seconds, 3),
        "eval_seconds": round(outcome.eval_seconds, 3),
        "peak_memory_mb": outcome.peak_memory_mb,
        **(result.protocol_counts or {}),
        **{
            f"{segment}_{key}": value
            for segment, values in result.segments.items()
            for key, value in values.items()
        },
        **{f"chosen_{key}": value for key, value in chosen_values.items()},
        **{f"tuned_{key}": _to_cell(value) for key, value in job.tuned_settings.items()},
        **({"scoring": result.scoring} if result.scoring else {}),
        **({"train_mode": result.train_mode} if result.train_mode else {}),
        **_build_novelty_columns(result.novelty or {}),
        **{f"gain_{name}": gain["gain"] for name, gain in result.gains.items() if gain["admitted"]},
        "run": job.key,
        **({"checkpoint": result.checkpoint} if result.checkpoint else {}),
    }


def _build_novelty_columns(novelty: dict[str, Any]) -> dict[str, Any]:
    """Return the columns of `RunResult.novelty`: its calibrated values and its accuracy losses.

    Only a calibration stores "expected_cost". Without it, the values were set by the user.
    """
    calibrated_keys = (
        ("novelty_price", "beta_tilde", "order_weight") if "expected_cost" in novelty else ()
    )
    return {
        **{
            f"chosen_{key}": novelty[key] for key in calibrated_keys if novelty.get(key) is not None
        },
        **{f"novelty_{key}": value for key, value in novelty.items() if "_cost" in key},
    }


def _to_cell(value: object) -> object:
    """Convert a collection to text, so that pandas can group by it, and keep any other value."""
    return str(value) if isinstance(value, list | tuple | dict) else value


class _NoAliasDumper(yaml.SafeDumper):
    """Repeats shared values, so that each run's config can be copied on its own."""

    @override
    def ignore_aliases(self, data: object) -> bool:
        return True


def save_results(
    output: OutputSet, table: pd.DataFrame, runs: Sequence[FinishedJob], extra_files: FileContents
) -> None:
    """Replace all files of `output` with results.csv, configs.yaml and `extra_files`."""
    configs = {
        job.key: {
            "label": job.label,
            "data": job.split_fingerprint,
            "config": remove_implicit_keys(job.settings),
        }
        for job, _ in runs
    }
    text = yaml.dump(
        {"versions": get_library_versions(), "runs": configs},
        Dumper=_NoAliasDumper,
        sort_keys=False,
    )
    output.publish({"results.csv": encode_csv(table), "configs.yaml": text, **extra_files})


def describe_job_protocol(runs: Sequence[FinishedJob]) -> str:
    """Describe the evaluation protocol of the first run, and note if the other runs differ."""
    counts_by_run = [
        (job.settings["seed"], outcome.result.protocol_counts)
        for job, outcome in runs
        if outcome.result.protocol_counts
    ]
    if not counts_by_run:
        return ""
    seed, first_counts = counts_by_run[0]
    description = describe_protocol(first_counts)
    if any(counts != first_counts for _, counts in counts_by_run):
        description += f" These counts are for seed {seed}; results.csv has those of each run."
    return description


def list_failures(runs: Sequence[FinishedJob]) -> list[str]:
    """Return a message for each failed run."""
    return [f"{job}: {outcome.error}" for job, outcome in runs if outcome.error]


def list_convergence_notes(runs: Sequence[FinishedJob]) -> list[str]:
    """Return a note for each model that was still improving when it reached `epochs`."""
    notes = (
        f"{job.dataset}, {job.label}: "
        f"still improving at the limit of {_get_epoch_limit(job)} epochs."
        for job, outcome in runs
        if _is_still_improving(job, outcome)
    )
    return list(dict.fromkeys(notes))


def _get_epoch_limit(job: Job) -> int:
    return remove_implicit_keys(job.settings).get("epochs", MAX_EPOCHS)


def _is_still_improving(job: Job, outcome: JobOutcome) -> bool:
    """Return whether training reached `epochs` with its best score near the end.

    Near means within the last 10% of the epochs or the last `eval_step` epochs, whichever is more.
    """
    epoch_limit = _get_epoch_limit(job)
    eval_step = job.settings["eval_step"]
    scores = dict(outcome.curve)
    if len(scores) < 2 or max(scores) + eval_step < epoch_limit:
        return False
    sign = get_metric_sign(job.settings["valid_metric"])
    best_epoch = max(scores, key=lambda epoch: sign * scores[epoch])
    return best_epoch + max(eval_step, epoch_limit / 10) >= epoch_limit


def raise_if_failed(results: pd.DataFrame, failures: Sequence[str]) -> pd.DataFrame:
    """Return `results`, or raise a FailedRunsError that carries them if there are `failures`."""
    if failures:
        raise FailedRunsError(
            f"{len(failures)} of the runs failed; the first was {failures[0]}", results
        )
    return results


@dataclass
class SeedSummary:
    """The test metrics of one dataset over the seeds, with one row per model and setting.

    Attributes:
        names: The display name of each row, such as "PSGE rank=20".
        settings: The column `model`, and a column for each swept key.
        mean: The mean of each metric.
        std: The standard deviation of each metric, which is NaN for a single seed.
        decimals: The number of decimal places to display.
        swept_key_by_model: The first swept key of each swept model.
    """

    names: list[str]
    settings: pd.DataFrame
    mean: pd.DataFrame
    std: pd.DataFrame
    decimals: int
    swept_key_by_model: dict[str, str]

    @classmethod
    def from_results(cls, table: pd.DataFrame, runs: Sequence[FinishedJob]) -> Self:
        """Summarize the rows of the results table that belong to the successful `runs`."""
        metrics = list(runs[0].outcome.result.test_result or ())
        keys = list(table.columns[: table.columns.get_loc("seed")])
        groups = table.groupby(keys, sort=False, dropna=False)[metrics]
        mean = groups.mean().reset_index()
        names = [
            row["model"] + "".join(f" {key}={row[key]}" for key in keys[1:] if pd.notna(row[key]))
            for row in mean[keys].to_dict("records")
        ]
        return cls(
            names,
            settings=mean[keys],
            mean=mean[metrics],
            std=groups.std().reset_index()[metrics],
            decimals=runs[0].job.settings["metric_decimal_place"],
            swept_key_by_model={
                job.label: next(iter(job.parameters)) for job, _ in runs if job.parameters
            },
        )
