"""Patch `Config` to parse values without `eval`, merge nested keys and validate the result."""

import logging
import re
import sys
from pathlib import Path
from typing import Any

from recbole.config import Config
from recbole.utils import ModelType

from recbole_spectral.checkpoint import pickles
from recbole_spectral.config.flags import split_flags
from recbole_spectral.config.keys import merge_settings
from recbole_spectral.config.train_mode import EXPLICIT_KEYS, record_explicit_keys
from recbole_spectral.config.values import (
    ConfigFiles,
    Settings,
    get_nested_value,
    is_temporal_split,
    parse_list,
    parse_settings,
    read_config_files,
)
from recbole_spectral.recbole_plugin.compat.recbole_1_2_0 import require_recbole_version
from recbole_spectral.recbole_plugin.config import unused_keys, validation
from recbole_spectral.recbole_plugin.config.building import find_builtin_base
from recbole_spectral.recbole_plugin.evaluation.metrics import resolve_metric
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

logger = logging.getLogger(__name__)
# The keys with which a user selects the columns to load.
_COLUMN_KEYS = {"load_col", "load_col.inter", "unload_col"}


@patch(Config, "__init__")
def _initialize_config(
    original: AnyCallable,
    config: Config,
    *args: Any,
    stored: Settings | None = None,
    is_shared: bool = False,
    **kwargs: Any,
) -> None:
    """Accept `stored` and `is_shared`, which only `build_config` passes, and validate the keys."""
    config.requested = stored is not None  # Whether `build_config` is the caller.
    config.stored = stored or {}
    config.repeated_keys = []  # A message for each duplicate key in a config file.
    original(config, *args, **kwargs)
    unused_keys.validate_config(config, is_shared)


@patch(Config, "__setitem__")
def _record_assigned_key(original: AnyCallable, config: Config, key: str, value: object) -> None:
    """Count a key that a program assigns as explicit, even if its value equals the default."""
    original(config, key, value)
    if EXPLICIT_KEYS in config:
        record_explicit_keys(config.final_config_dict, [key])


@patch(Config, "_load_config_files")
def _load_config_files(_: AnyCallable, config: Config, file_list: ConfigFiles | None) -> Settings:
    return read_config_files(file_list, on_duplicate=config.repeated_keys.append)


@patch(Config, "_convert_config_dict")
def _convert_config_dict(_: AnyCallable, config: Config, config_dict: Settings) -> Settings:
    return parse_settings(config_dict)


@patch(Config, "_load_cmd_line")
def _load_cmd_line(_: AnyCallable, config: Config) -> Settings:
    """Read only `--key=value`, as RecBole does. Other arguments belong to the user's script."""
    if config.requested or "ipykernel_launcher" in sys.argv[0]:
        return {}
    ignored_args = [argument for argument in sys.argv[1:] if not re.match(r"--[^=]+=", argument)]
    if ignored_args:
        logger.warning("command line args [%s] will not be used in RecBole", " ".join(ignored_args))
    return split_flags([flag for flag in sys.argv[1:] if flag not in ignored_args]).settings


@patch(Config, "_get_final_config_dict")
def _resolve_settings(_: AnyCallable, config: Config) -> Settings:
    """Merge all sources of settings, validate the result, and derive the unset values."""
    settings = merge_settings(
        config.internal_config_dict,
        config.stored,
        config.file_config_dict,
        config.variable_config_dict,
        config.cmd_config_dict,
    )
    _require_recbole_support(config, settings)
    _resolve_metrics(config, settings)
    validation.validate_settings(config, settings)
    if _needs_extra_columns(config, settings):
        _extend_load_col(settings)
    if settings["worker"]:
        # Disable the data loader's subprocesses. Each would sample negatives from a separate
        # random generator, which changes the result.
        # Also, every start method except fork pickles the loaders, which RecBole does not support.
        logger.warning("worker is ignored: batches are built in the training process")
        settings["worker"] = 0
    if settings.get("refit") is None:
        settings["refit"] = len(settings["benchmark_filename"] or ()) == 2
    if settings.get("trust_pickle") is True:
        _trust_configured_files(settings)
    return settings


def _require_recbole_support(config: Config, settings: Settings) -> None:
    """Reject a model, split method or key that the installed version of RecBole lacks."""
    features = [find_builtin_base(config.model_class) or ""]
    split = get_nested_value(settings, "eval_args.split")
    if isinstance(split, dict):
        features.extend(map(str, split))
    if settings.get("knn_method") == "user":
        features.append("knn_method")
    require_recbole_version(*features)


def _resolve_metrics(config: Config, settings: Settings) -> None:
    """Register each `module:Class` in `settings["metrics"]`, and replace it with its name.

    Importing a module executes it, so a metric that only a checkpoint names needs `trust_pickle`.
    """
    may_import = (
        "metrics" in config.external_config_dict
        or settings.get("trust_pickle") is True
        or pickles.is_trust_enabled()
    )
    settings["metrics"] = [
        resolve_metric(metric, may_import=may_import) for metric in parse_list(settings["metrics"])
    ]


def _has_presplit_sequences(settings: Settings) -> bool:
    return settings["MODEL_TYPE"] == ModelType.SEQUENTIAL and bool(settings["benchmark_filename"])


def _needs_timestamps_for_model(settings: Settings) -> bool:
    return bool(settings.get("half_life")) or settings.get("hold_out") not in (None, "random")


def _needs_extra_columns(config: Config, settings: Settings) -> bool:
    """Return whether to extend the default `load_col`, which has only the two ID columns.

    A column selection of the user or of a checkpoint is never extended. In a RecBole program, the
    default is extended only for the listed features, which need another column.
    """
    return _COLUMN_KEYS.isdisjoint([*config.external_config_dict, *config.stored]) and bool(
        config.requested
        or get_nested_value(settings, "eval_args.split.DS")
        or _has_presplit_sequences(settings)
        or _needs_timestamps_for_model(settings)
        or settings.get("WEIGHT_FIELD")
    )


def _extend_load_col(settings: Settings) -> None:
    """Extend `load_col.inter` with the columns that the other keys require."""
    eval_args = {"order": "RO", "split": None} | settings["eval_args"]
    columns = list(settings["load_col"]["inter"])
    for key in ("val_interval", "threshold", "normalize_field", "numerical_features"):
        columns.extend(settings[key] or ())
    if (
        is_temporal_split(eval_args)
        or settings["benchmark_filename"]
        or _needs_timestamps_for_model(settings)
    ):
        columns.append(settings["TIME_FIELD"])
    columns.append(settings.get("WEIGHT_FIELD"))
    if "labeled" in str(eval_args.get("mode")) or settings["MODEL_TYPE"] == ModelType.CONTEXT:
        columns.append(settings["LABEL_FIELD"])
    if _has_presplit_sequences(settings):
        columns.append(settings["ITEM_ID_FIELD"] + settings["LIST_SUFFIX"])
    id_fields = {"user_id": settings["USER_ID_FIELD"], "item_id": settings["ITEM_ID_FIELD"]}
    names = (id_fields.get(column, column) for column in columns)
    settings["load_col"]["inter"] = list(dict.fromkeys(filter(None, names)))


def _trust_configured_files(settings: Settings) -> None:
    """Allow unpickling the files that keys name, such as caches and pretrained weights."""
    for key, value in settings.items():
        if key.endswith(("_path", "warm_up")) and isinstance(value, str) and Path(value).is_file():
            pickles.trust_file(value)


@patch(Config, "_set_default_parameters")
def _set_default_parameters(original: AnyCallable, config: Config) -> None:
    """Prefer an ml-100k under `data_path`. RecBole always substitutes its example dataset."""
    data_path = Path(config["data_path"])
    original(config)
    if config.dataset != "ml-100k":
        return
    is_changed = data_path != Path(config.internal_config_dict["data_path"])
    # An explicit data_path that does not exist is used too, so that loading the dataset reports it.
    if (data_path / "ml-100k").is_dir() or (is_changed and not data_path.is_dir()):
        config["data_path"] = str(data_path / "ml-100k")
    elif is_changed:
        logger.warning("%s has no ml-100k, so RecBole's copy is used", data_path)
