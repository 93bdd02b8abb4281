"""Fit, validate and test one model on one dataset, or evaluate a checkpoint."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from torch import Tensor

from recbole_spectral.checkpoint import pickles
from recbole_spectral.checkpoint.format import Checkpoint
from recbole_spectral.config.keys import PROCESS_KEYS
from recbole_spectral.config.train_mode import EXPLICIT_KEYS, is_full_batch
from recbole_spectral.config.values import ConfigFiles, PathLike
from recbole_spectral.errors import InvalidCheckpointError, SpectralError, wrap_memory_errors
from recbole_spectral.experiments.pipeline import PhaseTimer, Pipeline, create_run_result
from recbole_spectral.experiments.results import RunResult
from recbole_spectral.io.fingerprint import compute_fingerprint, compute_package_fingerprint
from recbole_spectral.io.locks import lock_file
from recbole_spectral.io.output import open_staging_directory, require_writable
from recbole_spectral.recbole_plugin.checkpoint.state import read_run_checkpoint
from recbole_spectral.recbole_plugin.config import unused_keys
from recbole_spectral.recbole_plugin.config.building import build_config, serialize_config
from recbole_spectral.recbole_plugin.data.fingerprints import compute_split_fingerprint
from recbole_spectral.recbole_plugin.data.preparation import Loaders, load_data
from recbole_spectral.recbole_plugin.evaluation import collection
from recbole_spectral.recbole_plugin.evaluation.calibration import calibrate_on_loader
from recbole_spectral.recbole_plugin.evaluation.recommender import (
    LoaderRecommender,
    supports_batch_ranking,
)
from recbole_spectral.recbole_plugin.evaluation.trainer import (
    BatchEvaluationTrainer,
    evaluate_split,
)
from recbole_spectral.recbole_plugin.training.model_building import load_model
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class
from recbole_spectral.runtime.code_fingerprint import compute_class_fingerprint
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.shards import ShardRunner, ShardStore
from recbole_spectral.runtime.threads import make_slices
from recbole_spectral.training.calibration import is_novelty_stale

logger = logging.getLogger(__name__)
_USERS_PER_SHARD = 8192
# A checkpoint belongs to the same run even if these keys differ.
_KEYS_IGNORED_ON_RESUME = {
    "epochs",
    "stopping_step",
    "show_progress",
    "state",
    "checkpoint_dir",
    "fast_baselines",
    EXPLICIT_KEYS,
}


def run(
    model: str | type | None = None,
    dataset: str | None = None,
    config_files: ConfigFiles = (),
    resume: PathLike | bool = False,
    **settings: Any,
) -> RunResult:
    """Fit, validate and test one model, like the command `recbole-spectral run`.

    The checkpoint is written to the directory in the config key `checkpoint_dir`.

    Args:
        model: The name of a model, a reference such as "module:Class", or a model class.
            It is required unless `config_files` or the resumed checkpoint sets it.
        dataset: The name of a dataset under `data_path`. It is required like `model`.
        config_files: One or several YAML files of config keys. Later files take precedence.
        resume: A checkpoint from which to resume training. True selects the newest checkpoint
            in `checkpoint_dir` that has the same config; without one, training starts at epoch 0.
        **settings: Config keys, which take precedence over `config_files`.

    Returns:
        The validation and test metrics, with the path of the checkpoint.

    Raises:
        SpectralError: If a key is unknown or invalid, the dataset or checkpoint cannot be read,
            or the run needs more memory than is available.

    Examples:
        >>> result = run("PSGE", "ml-100k", rank=20, metrics=["NDCG", "Nov"], topk=10)
        >>> list(result.test_result)
        ['ndcg@10', 'nov@10']
    """
    names = {key: value for key, value in (("model", model), ("dataset", dataset)) if value}
    return execute_run(*build_run_config(names | settings, config_files, resume))


def build_run_config(
    settings: Mapping[str, Any], config_files: ConfigFiles, resume: PathLike | bool = False
) -> tuple[Config, Path | None]:
    """Return the config of a run and the checkpoint to resume from. See `run` for the arguments."""
    if isinstance(resume, bool):
        config = build_config(settings, config_files)
        return config, _find_latest_checkpoint(config) if resume else None
    checkpoint = read_run_checkpoint(resume, trust_pickle=settings.get("trust_pickle") is True)
    config = build_config(settings, config_files, checkpoint["settings"])
    if checkpoint["settings"].get("refit") and not config["refit"]:
        raise SpectralError("refit must be True to resume a checkpoint that has refit, got False")
    return config, Path(resume)


def _find_latest_checkpoint(config: Config) -> Path | None:
    """Return the newest checkpoint in `checkpoint_dir` whose settings match `config`."""
    expected = serialize_config(config)
    compared_keys = expected.keys() - _KEYS_IGNORED_ON_RESUME
    if "train_mode" not in expected.get(EXPLICIT_KEYS, ()):
        compared_keys.discard("train_mode")  # The run continues in the mode of its checkpoint.
    paths = Path(config["checkpoint_dir"]).glob(f"{config['model']}-*.pth")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        try:
            stored = read_run_checkpoint(path, config["trust_pickle"])["settings"]
        except InvalidCheckpointError as error:
            logger.warning("%s; the file is skipped", error)
            continue
        # In full-batch training, an unset key differs from one that is set to RecBole's default.
        differing_keys = set(stored.get(EXPLICIT_KEYS, ())) ^ set(expected.get(EXPLICIT_KEYS, ()))
        if is_full_batch(stored) and differing_keys - _KEYS_IGNORED_ON_RESUME - {"train_mode"}:
            continue
        if all(stored.get(key) == expected[key] for key in compared_keys):
            return path
    logger.warning(
        "%s has no checkpoint of this run, so training starts at epoch 0", config["checkpoint_dir"]
    )
    return None


@wrap_memory_errors()
def execute_run(config: Config, resume: Path | None = None) -> RunResult:
    """Load the data, then fit, validate and test. `resume` is a checkpoint to continue from."""
    require_writable(Path(config["checkpoint_dir"], "checkpoint.pth"))
    timer = PhaseTimer()
    with timer.measure_phase("load"):
        loaders = load_data(config)
    return Pipeline(config, loaders, timer).run(resume)[0]


@wrap_memory_errors()
def evaluate(
    checkpoint: PathLike,
    config_files: ConfigFiles = (),
    *,
    jobs: int = 1,
    scheduler: str | None = None,
    **settings: Any,
) -> RunResult:
    """Evaluate a saved model without fitting it, like the command `recbole-spectral evaluate`.

    The dataset is loaded and split as in the original run. A model that was refitted on
    train + valid is evaluated on the test split only.

    With `jobs` above 1 or a `scheduler`, the users are ranked in shards. Finished shards are
    stored in `checkpoint_dir` until the evaluation ends, so an interrupted call resumes.

    Args:
        checkpoint: The path of a checkpoint that a run wrote.
        config_files: One or several YAML files that override the checkpoint's config.
        jobs: The number of local worker processes.
        scheduler: The address of a Dask scheduler, whose workers rank the shards.
        **settings: Config keys that override the checkpoint and `config_files`, such as
            `metrics`, `topk`, `beta_tilde` or `novelty_price`.

    Returns:
        The validation and test metrics.

    Raises:
        SpectralError: If the checkpoint cannot be read, the dataset no longer yields its split,
            a key only affects training, or `jobs` or `scheduler` is set for anything but the
            top-K metrics of a general model under full ranking.

    Examples:
        >>> result = run("PSGE", "ml-100k", rank=20)
        >>> novel = evaluate(result.checkpoint, beta_tilde=0)
        >>> novel.test_result["nov@10"] > result.test_result["nov@10"]
        True
    """
    timer = PhaseTimer()
    content, trainer, loaders = load_run(checkpoint, config_files, settings, timer)
    show_progress = trainer.config["show_progress"]
    if jobs != 1 or scheduler:
        _require_shardable(trainer, loaders)
        trainer.run_sharded = partial(_rank_in_shards, trainer, Path(checkpoint), jobs, scheduler)
    valid_metrics = None
    with timer.measure_phase("valid"):
        _recalibrate(trainer, loaders.valid, content["settings"])
        if not trainer.model.fit_state.is_refitted:  # A refitted model was trained on that split.
            valid_metrics = trainer.evaluate(
                loaders.valid, load_best_model=False, show_progress=show_progress
            )
    with timer.measure_phase("test"):
        test = evaluate_split(
            trainer, loaders.test, load_best_model=False, show_progress=show_progress
        )
    trainer.tensorboard.close()
    return create_run_result(
        trainer,
        loaders,
        timer,
        valid_metrics,
        test,
        best_epoch=content.get("best_epoch"),
        checkpoint=str(Path(checkpoint).absolute()),
    )


def _recalibrate(trainer: Any, valid_data: Any, stored_settings: Mapping[str, Any]) -> None:
    """Calibrate the debiasing strength and the novelty setting again if their inputs changed.

    PC (popularity compensation) depends on `pc_preference`.
    """
    state = trainer.model.fit_state
    changed_keys = unused_keys.list_changed_keys(trainer.config)
    if "pc_preference" in changed_keys:
        state.debias_strength = None
    if state.needs_debias_strength and (state.is_refitted or not valid_data):
        raise SpectralError(
            "debias_strength must be set: calibrating it requires validation data "
            "that the model was not fitted on, and there is none"
        )
    is_stale = is_novelty_stale(
        state, stored_settings, trainer.config, "beta_tilde" in changed_keys
    )
    if is_stale:
        state.novelty = None
    if is_stale or state.needs_debias_strength:
        calibrate_on_loader(trainer, valid_data)


def load_run(
    path: PathLike, config_files: ConfigFiles, settings: Mapping[str, Any], timer: PhaseTimer
) -> tuple[Checkpoint, Any, Loaders]:
    """Return a checkpoint's content, a trainer with its model, and the loaders of its dataset."""
    with timer.measure_phase("load"):
        checkpoint = read_run_checkpoint(path, trust_pickle=settings.get("trust_pickle") is True)
        config = build_config(settings, config_files, checkpoint["settings"])
        unused_keys.reject_training_keys(config)
        loaders = load_data(config)
    with timer.measure_phase("build"):
        trainer = get_trainer_class(config)(config, load_model(checkpoint, config, loaders.splits))
    return checkpoint, trainer, loaders


def _require_shardable(trainer: Any, loaders: Loaders) -> None:
    if (
        not isinstance(trainer, BatchEvaluationTrainer)
        or not supports_batch_ranking(loaders.test)
        or collection.needs_scores(trainer.eval_collector)
    ):
        raise SpectralError(
            "jobs and scheduler support only the top-K metrics of a general model "
            "under full ranking"
        )


def _rank_in_shards(
    trainer: BatchEvaluationTrainer,
    checkpoint: Path,
    jobs: int,
    scheduler: str | None,
    recommender: LoaderRecommender,
) -> list[Tensor]:
    """Run `recommender` on shards of its users, and return the top-K items of each request."""
    config = trainer.config
    fingerprint = compute_fingerprint(
        checkpoint,
        {key: value for key, value in serialize_config(config).items() if key not in PROCESS_KEYS},
        compute_split_fingerprint(config),
        compute_package_fingerprint(),
        compute_class_fingerprint(config.model_class),
        (recommender.masked.indptr, recommender.masked.indices, recommender.users.cpu().numpy()),
    )
    lock_path = Path(config["checkpoint_dir"], f"lists-{fingerprint[:16]}")
    staging_path = lock_path.with_name(f".{lock_path.name}.unfinished")
    recommender.move_to(CPU)
    with (
        ShardRunner(jobs, scheduler, config["use_gpu"]) as runner,
        lock_file(lock_path),
        open_staging_directory(staging_path, fingerprint) as directory,
    ):
        shards = make_slices(len(recommender.users), _USERS_PER_SHARD)
        store = ShardStore(directory, ".pth", pickles.save_file)
        items_by_shard = [
            pickles.load_file(path) for path in runner.map_to_files(recommender, shards, store)
        ]
    recommender.move_to(trainer.device)
    return [torch.cat(items) for items in zip(*items_by_shard, strict=True)]
