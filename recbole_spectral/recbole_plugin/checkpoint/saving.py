"""Make every RecBole trainer write and read the plugin's checkpoint format."""

import secrets
from pathlib import Path
from typing import Any

import torch.distributed as dist
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.quick_start import quick_start
from recbole.trainer import Trainer
from recbole.utils import init_logger

from recbole_spectral.checkpoint import pickles
from recbole_spectral.config.values import PathLike
from recbole_spectral.recbole_plugin.checkpoint.state import read_run_checkpoint, write_checkpoint
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.preparation import load_data
from recbole_spectral.recbole_plugin.models import ensure_fit_state
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch
from recbole_spectral.recbole_plugin.training.model_building import load_model, prepare_evaluation


@patch(Trainer, "__init__")
def _initialize_checkpoint_state(
    original: AnyCallable, trainer: Trainer, config: Config, model: AbstractRecommender
) -> None:
    """Make the checkpoint's name unique, and add the attributes that a checkpoint is built from.

    RecBole's name contains only the model and the time in seconds, so concurrent runs collide.
    """
    original(trainer, config, model)
    ensure_fit_state(model)  # A custom model need not derive from AbstractRecommender.
    path = Path(trainer.saved_model_file)
    paths = [str(path.with_stem(f"{path.stem}-{secrets.token_hex(4)}"))]
    if not config["single_spec"]:
        dist.broadcast_object_list(paths)  # Every process uses the path of rank 0.
    trainer.saved_model_file = paths[0]
    trainer.train_data = trainer.best_epoch = trainer.resumed_checkpoint = None


@patch(Trainer, "_save_checkpoint")
def _save_checkpoint_atomically(
    _original: AnyCallable, trainer: Trainer, epoch: int, verbose: bool = True, **kwargs: Any
) -> None:
    """Replace the checkpoint atomically, so that an interrupted write keeps the previous one.

    RecBole overwrites the file in place. In distributed training, one process per node writes the
    file, and the others wait for it.
    """
    path = kwargs.get("saved_model_file", trainer.saved_model_file)
    if trainer.config["local_rank"] == 0:
        # RecBole passes the epoch -1 if no epoch remains to be trained. A resumed run must then
        # store the last epoch that it has completed.
        write_checkpoint(trainer, max(epoch, trainer.start_epoch - 1), path)
        if verbose:
            trainer.logger.debug("saved %s", path)
    if not trainer.config["single_spec"]:
        dist.barrier()
        if Path(path).exists():
            pickles.trust_file(path)  # A process of this run wrote it, so it is safe to load.


@patch(Trainer, "evaluate")
def _prepare_and_evaluate(
    original: AnyCallable,
    trainer: Trainer,
    eval_data: AbstractDataLoader | None,
    load_best_model: bool = True,
    model_file: PathLike | None = None,
    show_progress: bool = False,
) -> dict[str, float] | None:
    """Call `prepare_evaluation`, then evaluate with RecBole's loop.

    `prepare_evaluation` loads the checkpoint, and rejects one that was trained on different splits.
    RecBole loads the checkpoint without that check.
    """
    if not eval_data:
        return None
    prepare_evaluation(trainer, eval_data, load_best_model, model_file)
    return original(trainer, eval_data, load_best_model=False, show_progress=show_progress)


@patch(quick_start, "load_data_and_model")
def _load_run(
    _original: AnyCallable, model_file: PathLike, trust_pickle: bool = False, **settings: object
) -> tuple[Any, ...]:
    """Rebuild the config from the stored settings; RecBole requires a pickled `Config`.

    Args:
        model_file: The checkpoint of a run.
        trust_pickle: Allow a pickle that this process did not write.
        **settings: Overrides of the stored keys. `model` and `metrics` can name classes to import.

    Returns:
        The config, the model, the full dataset, and the train, valid and test loaders.
    """
    checkpoint = read_run_checkpoint(model_file, trust_pickle)
    config = build_config(settings | {"trust_pickle": trust_pickle}, stored=checkpoint["settings"])
    init_logger(config)
    loaders = load_data(config)
    model = load_model(checkpoint, config, loaders.splits)
    return config, model, loaders.splits.full_dataset, *loaders
