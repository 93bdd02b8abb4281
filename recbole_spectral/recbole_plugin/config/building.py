"""Build a RecBole `Config` from settings, inspect its model, and serialize it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from recbole.config import Config

from recbole_spectral.checkpoint import pickles
from recbole_spectral.config.recbole_files import RECBOLE_DIRECTORY, list_builtin_models
from recbole_spectral.config.registry import (
    ModelSpec,
    find_plugin_spec,
    is_recbole_class,
    resolve_checkpoint_model,
)
from recbole_spectral.config.values import ConfigFiles, Settings, read_config_files, to_path_list
from recbole_spectral.errors import SpectralError
from recbole_spectral.models import SpectralModel
from recbole_spectral.recbole_plugin.evaluation.metrics import METRIC_REFERENCES

logger = logging.getLogger(__name__)
_EXAMPLE_DATA_DIRECTORY = RECBOLE_DIRECTORY.resolve() / "dataset_example"
# The keys that `Config` derives, or that describe one process. A checkpoint omits them.
_TRANSIENT_KEYS = {
    *("MODEL_TYPE", "MODEL_INPUT_TYPE", "eval_type", "valid_metric_bigger"),
    *("valid_neg_sample_args", "test_neg_sample_args", "device", "gpu_id", "single_spec"),
    *("local_rank", "nproc", "world_size", "ip", "port", "offset", "verbose"),
    *("trust_pickle", "log_wandb"),
}


def build_config(
    values: Mapping[str, Any],
    files: ConfigFiles = (),
    stored: Mapping[str, Any] | None = None,
    is_shared: bool = False,
) -> Config:
    """Build a validated `Config` without reading `sys.argv`.

    Args:
        values: Explicit settings, which override `files`.
        files: YAML config files, which override `stored`.
        stored: The settings of a checkpoint or job, as `serialize_config` returns them.
        is_shared: Whether the settings apply to several models. The caller then reports unused
            keys itself.

    Raises:
        SpectralError: A setting is invalid, or names another model or dataset than `stored`.
    """
    stored = {key: value for key, value in (stored or {}).items() if key not in _TRANSIENT_KEYS}
    if "dataset" in stored and values.get("dataset", stored["dataset"]) != stored["dataset"]:
        raise SpectralError(
            f"the checkpoint's dataset is {stored['dataset']}, not {values['dataset']}"
        )
    model = None
    if "model" in stored:
        requested_model = values.get("model") or read_config_files(files).get("model")
        is_trusted = values.get("trust_pickle") is True or pickles.is_trust_enabled()
        model = resolve_checkpoint_model(stored["model"], requested_model, is_trusted)
    # The patch of `Config.__init__` in `parsing` adds the two keywords.
    return Config(
        model,
        stored.get("dataset"),
        to_path_list(files),
        dict(values),
        stored=stored,
        is_shared=is_shared,
    )


def is_plugin_config(config: Config) -> bool:
    """Return whether `build_config` created `config`, as opposed to a RecBole program."""
    # The patch of `Config.__init__` sets `requested` to True for a call from `build_config`.
    # A `Config` that was pickled without the plugin lacks the attribute.
    return vars(config).get("requested", False)


def has_spectral_model(config: Config) -> bool:
    """Return whether the model class of `config` is a subclass of `SpectralModel`."""
    return issubclass(config.model_class, SpectralModel)


def find_model_spec(config: Config) -> ModelSpec | None:
    """Find the spec of a bundled or user-defined model; None for a builtin model."""
    # The registry contains a model's class without RecBole's interface, `unwrapped_class`.
    # `vars` excludes an inherited value of it, which would identify a base class instead.
    return find_plugin_spec(vars(config.model_class).get("unwrapped_class", config.model_class))


def find_builtin_base(model_class: type) -> str | None:
    """Find the name of the first builtin model in the method resolution order of `model_class`."""
    names = (base.__name__ for base in model_class.__mro__ if is_recbole_class(base))
    return next((name for name in names if name in list_builtin_models()), None)


def get_base_model_name(config: Config) -> str:
    """Return the name by which RecBole selects the model's defaults, dataset class and loaders.

    For a registered subclass of a builtin model, it is the name of that builtin model.
    """
    return (find_model_spec(config) and find_builtin_base(config.model_class)) or config.model


def get_builtin_name(config: Config) -> str | None:
    """Return the model's name if RecBole defines its class, and None otherwise."""
    return config.model if is_recbole_class(config.model_class) else None


def is_strict_config(config: Config) -> bool:
    """Return whether an invalid setting in `config` raises an error instead of a warning.

    A config is strict if `build_config` created it or its model is a `SpectralModel`. All others
    are lenient, so that importing the plugin breaks no program that runs under unpatched RecBole.
    """
    return is_plugin_config(config) or has_spectral_model(config)


def raise_or_warn(config: Config, message: str) -> None:
    """Raise `SpectralError` if `config` is strict, and log a warning otherwise."""
    if is_strict_config(config):
        raise SpectralError(message)
    logger.warning("%s", message)


def serialize_config(config: Config) -> Settings:
    """Return builtin Python values from which `build_config` restores `config` in any directory."""
    settings = {
        key: _to_builtin_types(value)
        for key, value in config.final_config_dict.items()
        if key not in _TRANSIENT_KEYS
    }
    spec = find_model_spec(config)
    if spec:
        settings["model"] = spec.reference
    settings["metrics"] = [
        METRIC_REFERENCES.get(metric.lower(), metric) for metric in settings["metrics"]
    ]
    # Store the parent of the dataset's directory, because RecBole appends the dataset's name to
    # `data_path` again. Store no path for RecBole's example dataset, which it locates itself.
    dataset_directory = Path(settings.pop("data_path"))
    if dataset_directory.resolve().parent != _EXAMPLE_DATA_DIRECTORY:
        settings["data_path"] = str(dataset_directory.absolute().parent)
    if is_strict_config(config) and settings.get("item_features"):
        settings["item_features"] = str(Path(settings["item_features"]).absolute())
    if settings["train_neg_sample_args"]["distribution"] == "none":
        settings["train_neg_sample_args"] = None
    return settings


def _to_builtin_types(value: object) -> Any:
    """Convert NumPy values and containers recursively, and any other object to a string."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_to_builtin_types(key): _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        elements = list(map(_to_builtin_types, value))
        return tuple(elements) if isinstance(value, tuple) else elements
    return value if value is None or type(value) in (str, int, float, bool) else str(value)
