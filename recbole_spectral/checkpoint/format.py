"""The checkpoint format (docs/checkpoints.md), and the migration of older files."""

from typing import Any

import torch

from recbole_spectral.checkpoint import pickles
from recbole_spectral.config.options import Options
from recbole_spectral.config.registry import find_bundled_spec
from recbole_spectral.config.values import PathLike, Settings, get_nested_value
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.interactions import SPLIT_NAMES, Interactions
from recbole_spectral.data.item_features import FeatureColumn, ItemFeatures
from recbole_spectral.errors import InvalidCheckpointError, SpectralError
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.models.fit_state import NoveltySetting
from recbole_spectral.models.serialization import (
    deserialize_matrix,
    serialize_interactions,
    serialize_matrix,
)
from recbole_spectral.version import __version__

FORMAT = "recbole-spectral"
FORMAT_VERSION = 3
Checkpoint = dict[str, Any]


def serialize_model(model: SpectralModel, settings: Settings) -> Checkpoint:
    """Return the checkpoint entries for the format header, the model's state and its config."""
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "state_dict": model.state_dict(),
        "other_parameter": model.other_parameter(),
        "refitted": model.fit_state.is_refitted,
        "novelty": serialize_novelty(model),
        "config": settings,
    }


def serialize_novelty(model: SpectralModel) -> dict[str, Any] | None:
    """Return the value of the checkpoint key "novelty"."""
    setting = model.fit_state.novelty
    return setting.to_dict() if setting else None


def serialize_data(
    user_ids: list[Any], item_ids: list[Any], splits: dict[str, Interactions]
) -> Checkpoint:
    """Return the checkpoint entries for the splits and the raw IDs, whose index 0 is padding."""
    histories = {name: serialize_interactions(split) for name, split in splits.items()}
    return {"user_ids": user_ids, "item_ids": item_ids, "histories": histories}


def serialize_item_features(features: ItemFeatures | None) -> dict[str, Any] | None:
    """Return the value of the checkpoint key "item_features"."""
    if features is None:
        return None
    columns = {
        label: {"type": column.feature_type, "tokens": list(column.tokens)}
        | serialize_matrix(column.values)
        for label, column in features.columns.items()
    }
    return {
        "item_ids": features.items.to_padded_list(),
        "columns": columns,
        "ignored": list(features.ignored_labels),
    }


def deserialize_item_features(stored: dict[str, Any] | None) -> ItemFeatures | None:
    """Invert `serialize_item_features`."""
    if stored is None:
        return None
    columns = {
        label: FeatureColumn(column["type"], deserialize_matrix(column), column["tokens"])
        for label, column in stored["columns"].items()
    }
    return ItemFeatures(IdMap(stored["item_ids"][1:]), columns, stored["ignored"])


def read_checkpoint(
    path: PathLike, trust_pickle: bool = False, weights_only: bool = False
) -> Checkpoint:
    """Read a checkpoint of this package or of unpatched RecBole, and migrate an older format.

    See `pickles.load_file` for the arguments.

    Returns:
        The content of the file. If "config" is a dict and not a pickled `Config`, the additional
        key "settings" contains it, with defaults for absent model options.

    Raises:
        InvalidCheckpointError: The file is missing, damaged or not a checkpoint.
        SpectralError: The file is an untrusted pickle, or its format version is unsupported.
    """
    content = pickles.load_file(path, trust_pickle=trust_pickle, weights_only=weights_only)
    checkpoint = content if isinstance(content, dict) else {}
    is_versioned = checkpoint.get("format") == FORMAT
    version = checkpoint.get("format_version")
    if is_versioned and version not in range(1, FORMAT_VERSION + 1):
        raise SpectralError(
            f"{path} has format version {version}, and this release reads "
            f"up to version {FORMAT_VERSION}: upgrade recbole-spectral to a newer one"
        )
    config = checkpoint.get("config")
    has_dict_config = is_versioned and isinstance(config, dict)
    has_config = has_dict_config or hasattr(config, "final_config_dict")
    if "state_dict" not in checkpoint or not has_config:
        raise InvalidCheckpointError(f"{path} is not a checkpoint of RecBole or recbole-spectral")
    if has_dict_config:
        checkpoint["settings"] = _add_option_defaults(checkpoint["config"])
    if is_versioned:
        _require_format_keys(checkpoint, path)
        for migrate in _MIGRATIONS[checkpoint["format_version"] - 1 :]:
            migrate(checkpoint)
        checkpoint["format_version"] = FORMAT_VERSION
    return checkpoint


def _add_option_defaults(settings: Settings) -> Settings:
    spec = find_bundled_spec(settings.get("model", ""))
    options_class = spec.options_class if spec else Options
    return options_class().model_dump() | settings


def _require_format_keys(checkpoint: Checkpoint, path: PathLike) -> None:
    """Raise an error that names `path` if a key of the format is missing or has another type."""
    required_types: dict[str, type] = {"state_dict": dict, "settings": dict, "settings.model": str}
    if checkpoint.keys() & {"user_ids", "item_ids", "histories"}:
        required_types |= {"user_ids": list, "item_ids": list}
        split_keys = [f"histories.{name}" for name in SPLIT_NAMES]
        for key in ("other_parameter.stored_history", *split_keys):
            required_types |= {f"{key}.offsets": torch.Tensor, f"{key}.items": torch.Tensor}
    for key, expected_type in required_types.items():
        if not isinstance(get_nested_value(checkpoint, key), expected_type):
            raise InvalidCheckpointError(f"{path} is damaged: its key {key} is missing or invalid")


def _migrate_format_1(checkpoint: Checkpoint) -> None:
    """Add the model state that format 1 implies, so that the recommendations stay the same."""
    settings = checkpoint["settings"]
    if not find_bundled_spec(settings["model"]):
        return
    # In format 1, popularity compensation had a default strength of 1, and DegDrop scored on the
    # graph with all edges.
    state_by_debias = {"pc": {"pc_strength": 1.0}, "degdrop": {"whole_graph": True}}
    checkpoint["other_parameter"] |= state_by_debias.get(settings.get("debias"), {})
    if settings["model"] == "AutoPSGE":
        checkpoint["other_parameter"]["learned"] = {}


def _migrate_format_2(checkpoint: Checkpoint) -> None:
    """Convert "reading", which has only the explicit read options as text, to an input schema.

    Also add the values that format 2 implies: `train_mode`, the default strength of MACR, and a
    fallback for unknown users without decay.
    """
    checkpoint["fallback_popularity"] = None
    schema = checkpoint.setdefault("reading", {})
    # "True" is not a column label, but the argument that selected the values of a sparse matrix.
    if schema.get("weight") == "True":
        del schema["weight"]
    settings = checkpoint["settings"]
    if "train_sampling" in settings and isinstance(checkpoint["config"], dict):  # A graph model.
        implied_values: Settings = {"train_mode": "mini_batch"}
        if settings.get("debias") == "macr" and settings.get("debias_strength") is None:
            implied_values["debias_strength"] = 5.0
        checkpoint["config"] |= implied_values
        settings |= implied_values


_MIGRATIONS = (_migrate_format_1, _migrate_format_2)  # Each converts to the next format, in place.


def require_same_options(stored: Settings, options: Options) -> None:
    """Raise SpectralError if an option that affects the fit differs from its `stored` value."""
    requested = options.dump_fit_values()
    for key, value in options.from_config(stored).dump_fit_values().items():
        if value != requested[key]:
            raise SpectralError(f"the checkpoint's {key} is {value}, not {requested[key]}")


def load_weights(model: SpectralModel, checkpoint: Checkpoint) -> None:
    """Restore "state_dict", "novelty" and "other_parameter" in `model`, on its device.

    Raises:
        SpectralError: The names or shapes of the stored tensors do not match the model.
    """
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise SpectralError(f"the checkpoint does not fit this model and config: {cause}") from None
    novelty = checkpoint.get("novelty")
    model.fit_state.novelty = NoveltySetting.from_dict(novelty) if novelty else None
    device = next(model.parameters()).device
    # The item-item "weights" of EASE and ItemKNN stay on the CPU, as in RecBole.
    model.load_other_parameter(
        {
            key: value.to(device) if isinstance(value, torch.Tensor) and key != "weights" else value
            for key, value in (checkpoint.get("other_parameter") or {}).items()
        }
    )
