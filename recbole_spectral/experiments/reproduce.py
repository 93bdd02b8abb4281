"""Run the experiments of a paper, and test its claims."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from recbole_spectral.config.values import ConfigFiles, PathLike, Settings
from recbole_spectral.errors import FailedRunsError, SpectralError, format_suggestion
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.plans import ReproductionPlan
from recbole_spectral.experiments.reproduction.adjnorm import AdjNormStudy
from recbole_spectral.experiments.reproduction.psge import PSGEStudy
from recbole_spectral.experiments.reproduction.report import format_report
from recbole_spectral.experiments.reproduction.study import Study, read_dataset_config
from recbole_spectral.io.output import OutputSet
from recbole_spectral.io.writers import encode_csv
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.atomic_files import require_dataset_files

logger = logging.getLogger(__name__)
_STUDY_CLASSES: dict[str, type[Study]] = {"psge": PSGEStudy, "adjnorm": AdjNormStudy}
_LEADING_COLUMNS = ["dataset", "experiment", "claim", "verdict"]


def reproduce(
    paper: Literal["psge", "adjnorm"],
    *,
    datasets: str | Sequence[str] | None = None,
    experiments: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Reproduce a paper, like the command `recbole-spectral reproduce`.

    Each experiment is a `compare` or a `sweep` with a bundled config, on each of the paper's
    datasets that is in `data_path`. Finished runs are stored, so a repeated call resumes.

    These files are written to `out`, and updated after each experiment:

    - `claims.csv`: the returned frame.
    - `report.md`: all tables, figures and claims.
    - `DATASET/EXPERIMENT/`: the files of `compare` or `sweep`.
    - `runs/`: the stored outcome of each run, without checkpoints.

    Args:
        paper: "psge" or "adjnorm".
        datasets: The datasets to run, which must then exist. By default, a missing dataset is
            skipped with a warning.
        experiments: The experiments to run, in addition to those whose results they need. The
            default is all.
        out: The output directory. The default is `results/PAPER`.
        jobs: The number of local worker processes. The default of 1 uses this process.
        scheduler: The address of a Dask scheduler, whose workers execute the runs.
        config_files: One or several YAML files with any of these arguments and config keys.
        **settings: Config keys for all runs, such as `data_path`.

    Returns:
        One row per contrast of a claim. A contrast states that `metric` is higher in the table row
        `higher` than `factor` times its value in the row `lower`. Their means over the `seeds` are
        `higher_value` and `lower_value`, and `difference` is `higher_value - factor * lower_value`,
        with a 95% interval from `ci_low` to `ci_high`. The other columns are the `dataset`, the
        `experiment`, the `claim`, and its `verdict`: "reproduced", "partly reproduced", "not
        reproduced" or "inconclusive".
        `attrs["out"]` is the output directory.

    Raises:
        SpectralError: If an argument or key is invalid, or no dataset is present.
        FailedRunsError: If a run failed. It is raised after the experiments that do not depend on
            that run are finished and reported.

    Examples:
        The datasets are not bundled. The error for a missing one names its expected files:

        >>> reproduce("psge", datasets="ml-1m", data_path="empty")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        recbole_spectral.errors.SpectralError: dataset ml-1m was not found (tried ...ml-1m.inter)...
    """
    plan, shared_settings = ReproductionPlan.from_arguments(locals())
    plan = plan.model_copy(update={"out": plan.out or f"results/{plan.paper}"})
    studies = _create_studies(plan, shared_settings)
    steps = [
        (study, name) for study in studies for name in study.list_experiments(plan.experiments)
    ]
    if not steps:
        raise SpectralError(f"no available dataset has the experiments {plan.experiments}")
    # Planning all experiments now validates them before hours of runs.
    expected_jobs = [
        job for study, name in steps for job in study.create_experiment(name).list_expected_jobs()
    ]
    claim_rows: list[dict[str, Any]] = []
    claims = pd.DataFrame(columns=_LEADING_COLUMNS)
    failures = []
    with JobRunner(plan, expected_jobs[0]) as runner:
        output = OutputSet(runner.output_directory, "reproduction", ["claims.csv", "report.md"])
        runner.progress.add_pending(expected_jobs)
        for study, name in steps:
            if not study.results.keys() >= set(study.prerequisites.get(name, ())):
                continue
            logger.info("%s: %s", study.dataset, name)
            try:
                study.results[name] = study.create_experiment(name).run(runner)
            except FailedRunsError as error:
                failures.append(f"{study.dataset}, {name}: {error}")
                continue
            claim_rows += study.iter_claim_rows(name)
            claims = pd.DataFrame(claim_rows) if claim_rows else claims
            output.publish(
                {"claims.csv": encode_csv(claims), "report.md": format_report(studies, claims)}
            )
    claims.attrs["out"] = str(runner.output_directory)
    if failures:
        raise FailedRunsError("\n".join(failures), claims)
    return claims


def _create_studies(plan: ReproductionPlan, settings: Settings) -> list[Study]:
    """Create a study for each requested dataset whose files exist."""
    study_class = _STUDY_CLASSES[plan.paper]
    experiments_by_dataset = study_class.experiments_by_dataset
    if "dataset" in settings:
        raise SpectralError("unknown key dataset; did you mean datasets?")
    _require_known("datasets", plan.datasets, list(experiments_by_dataset))
    experiments = [name for names in experiments_by_dataset.values() for name in names]
    _require_known("experiments", plan.experiments, list(dict.fromkeys(experiments)))
    studies = []
    errors = []
    for dataset in dict.fromkeys(plan.datasets or experiments_by_dataset):
        dataset_settings = read_dataset_config(dataset) | settings | {"model": "MostPop"}
        config = build_config(dataset_settings, is_shared=True)
        try:
            require_dataset_files(config)
        except SpectralError as error:
            errors.append(str(error))
        else:
            studies.append(study_class(dataset, settings, Path(plan.out, dataset)))
    if errors and (plan.datasets or not studies):
        raise SpectralError("\n".join(errors))
    for message in errors:
        logger.warning("skipping a dataset: %s", message)
    return studies


def _require_known(key: str, names: Sequence[str], known_names: Sequence[str]) -> None:
    for name in names:
        if name not in known_names:
            hint = format_suggestion(name, known_names)
            raise SpectralError(f"{key} must be among {', '.join(known_names)}, got {name}{hint}")
