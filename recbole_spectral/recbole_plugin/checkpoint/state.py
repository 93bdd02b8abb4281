"""Write a trainer's state to a checkpoint, and validate a checkpoint before it is loaded."""

import dataclasses
import random
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.trainer import Trainer

from recbole_spectral.checkpoint import pickles
from recbole_spectral.checkpoint.format import (
    Checkpoint,
    read_checkpoint,
    require_same_options,
    serialize_data,
    serialize_item_features,
    serialize_model,
)
from recbole_spectral.config.registry import resolve_checkpoint_model
from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import InvalidCheckpointError, SpectralError
from recbole_spectral.io.schema import InputSchema
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.recbole_plugin.acceleration.baselines.item_based import has_delegate
from recbole_spectral.recbole_plugin.config.building import (
    find_model_spec,
    has_spectral_model,
    serialize_config,
)
from recbole_spectral.recbole_plugin.data.item_features import get_item_features, read_run_schema
from recbole_spectral.recbole_plugin.data.splits import DatasetSplits, get_splits


def write_checkpoint(trainer: Trainer, epoch: int, path: PathLike) -> None:
    """Write the model and everything that is required to resume training after `epoch`.

    The checkpoint contains only tensors and builtin Python values if the model is in the registry
    or is servable, which means that `Recommender` can load it. For any other model, the checkpoint
    is compatible with RecBole: "config" is the pickled `Config`, and "settings" contains the same
    values as a dict.
    """
    model = trainer.model
    loader = trainer.train_data
    splits = None if loader is None else get_splits(loader.dataset)
    result = trainer.best_valid_result
    checkpoint = serialize_model(model, serialize_config(trainer.config)) | {
        "fingerprint": splits and splits.fingerprint,
        "epoch": epoch,
        "best_epoch": trainer.best_epoch,
        "cur_step": trainer.cur_step,
        "best_valid_score": float(trainer.best_valid_score),
        "best_valid_result": result and {key: float(value) for key, value in result.items()},
        "optimizer": trainer.optimizer and trainer.optimizer.state_dict(),
        "random_state": _get_random_state(trainer.device),
        "loader_state": None if loader is None else loader.generator.get_state(),
    }
    is_servable = isinstance(model, SpectralModel) or has_delegate(model)
    if not (is_servable or find_model_spec(trainer.config)):
        checkpoint |= {"config": trainer.config, "settings": checkpoint["config"]}
    elif is_servable and splits is not None:
        checkpoint |= serialize_data(*splits.raw_ids, splits.interactions)
        checkpoint["reading"] = _read_input_schema(trainer.config).to_dict()
        checkpoint["item_features"] = serialize_item_features(get_item_features(splits.train))
    save_checkpoint_file(checkpoint, path)


def save_checkpoint_file(checkpoint: Checkpoint, path: PathLike) -> None:
    """Save atomically, with RecBole's pickle protocol if `checkpoint` has a pickled `Config`."""
    options = {"pickle_protocol": 4} if "settings" in checkpoint else {}
    pickles.save_file(checkpoint, path, **options)


def _read_input_schema(config: Config) -> InputSchema:
    """Return the schema of the log that `convert` wrote the dataset from, or an empty schema.

    The schema's `weight` is the log's column that `WEIGHT_FIELD` refers to, or None.
    """
    schema = read_run_schema(config) or InputSchema()
    column_by_field = {"rating": schema.rating, "weight": schema.weight}
    return dataclasses.replace(schema, weight=column_by_field.get(config["WEIGHT_FIELD"]))


def read_checkpoint_with_settings(path: PathLike, trust_pickle: bool = False) -> Checkpoint:
    """Read any checkpoint, with its config as a plain dict under the key "settings"."""
    checkpoint = read_checkpoint(path, trust_pickle)
    settings = checkpoint.get("settings") or serialize_config(checkpoint["config"])
    return checkpoint | {"settings": settings}


def read_run_checkpoint(path: PathLike, trust_pickle: bool = False) -> Checkpoint:
    """Read a checkpoint that can be evaluated and resumed.

    Raises:
        InvalidCheckpointError: A `Recommender` saved the file, not a trainer.
    """
    checkpoint = read_checkpoint_with_settings(path, trust_pickle)
    if "epoch" not in checkpoint:
        raise InvalidCheckpointError(
            f"{path} comes from Recommender.fit, and has no dataset to evaluate on"
        )
    return checkpoint


def require_same_splits(checkpoint: Checkpoint, splits: DatasetSplits | None) -> None:
    """Raise SpectralError if the checkpoint records a fingerprint other than that of `splits`."""
    stored = checkpoint.get("fingerprint")
    if splits and stored is not None and not splits.matches_fingerprint(stored):
        raise SpectralError(
            f"the data in {splits.full_dataset.dataset_path} no longer produces the split that the "
            "checkpoint was trained on: a file, the seed or a data key has changed"
        )


def require_same_model(checkpoint: Checkpoint, config: Config) -> None:
    """Raise SpectralError if the model or a fit option differs from the checkpoint's."""
    resolve_checkpoint_model(checkpoint["settings"]["model"], config["model"], trusted=False)
    if has_spectral_model(config):
        require_same_options(
            checkpoint["settings"], config.model_class.options_class.from_config(config)
        )


def _get_random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the global generators, in types that `weights_only=True` can load."""
    algorithm, state_vector, *remaining_state = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(state_vector).tolist(), *remaining_state),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Set the global generators to a checkpoint's "random_state"."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
