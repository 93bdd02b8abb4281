"""The config keys of RecBole, the plugin and their models, and the merging of settings."""

import copy
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import Field

from recbole_spectral.config.feature_options import CapOptions, FeatureOptions
from recbole_spectral.config.novelty_options import EXCLUSIVE_NOVELTY_KEYS, NoveltyOptions
from recbole_spectral.config.recbole_files import (
    RECBOLE_DIRECTORY,
    read_source_keys,
    read_yaml_keys,
)
from recbole_spectral.config.registry import Origin, list_specs
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.config.values import Settings

# The keys that configure the batches and the optimizer.
TRAINING_STEP_KEYS = (*TrainingOptions.model_fields, "transform")
# The keys that take effect only when a model is fitted.
TRAINING_KEYS = (*TRAINING_STEP_KEYS, "stopping_step", "eval_step", "refit")
# The model keys that can change without a new fit.
INFERENCE_KEYS = ("beta_tilde", "debias", "debias_strength", "pc_preference")
# The keys that configure the process and do not affect results. Every operation accepts them.
PROCESS_KEYS = (
    "use_gpu",
    "gpu_id",
    "cuda_graphs",
    "worker",
    "reproducibility",
    "show_progress",
    "state",
    "trust_pickle",
    "extra_keys",
    "checkpoint_dir",
)
# Maps the name of a user-defined class that has no `ModelSpec` to the config keys that it reads.
# Such a class is a metric or, in a worker, a model that only the parent process has registered.
CUSTOM_KEYS: dict[str, set[str]] = {}


class PluginOptions(NoveltyOptions, FeatureOptions, CapOptions):
    """The keys that the plugin adds for every model."""

    refit: bool | None = Field(
        None,
        description="fit the model again on train + valid before the test; "
        "if unset, True only when benchmark_filename lists two files",
    )
    WEIGHT_FIELD: str | None = Field(
        None, description="name of the column with interaction weights, such as play counts"
    )
    trust_pickle: bool = Field(
        False, description="allow loading pickled checkpoints and caches, which can execute code"
    )
    cuda_graphs: bool = Field(
        True, description="on a GPU, capture the training step as a CUDA graph and replay it"
    )
    mask_history: bool | None = Field(
        None,
        description="exclude a user's history items from the recommendations of a sequential "
        "model, as for general models",
    )
    fast_baselines: bool = Field(
        True,
        description="use the plugin's faster implementations of builtin models; "
        "False runs RecBole's code",
    )
    extra_keys: list[str] = Field(
        [], description="names of custom config keys, which are then not reported as unknown"
    )


class RuntimeOptions(PluginOptions):
    """The plugin's keys, and RecBole's keys that a run and a `Recommender` both read."""

    seed: int = Field(ge=0, lt=2**32)
    use_gpu: bool
    show_progress: bool
    repeatable: bool


def get_root_key(key: str) -> str:
    """Return the first component of a dotted key: `eval_args` for `eval_args.mode`."""
    return key.partition(".")[0]


@cache
def read_common_keys() -> frozenset[str]:
    """Return the keys of RecBole's pipeline and of the plugin that apply to every model."""
    argument_list = (RECBOLE_DIRECTORY / "utils/argument_list.py").read_text("utf-8")
    # require_pow and loss_type are excluded, because they affect only some models.
    return frozenset().union(
        read_yaml_keys("overall", "dataset/sample") - {"require_pow"},
        re.findall(r"""["'](\w+)["']""", argument_list),
        read_source_keys("config/*.py") - {"loss_type"},
        PluginOptions.model_fields,
        ("encoding", "tail_ratio", "config_files"),
    )


@cache
def read_model_keys() -> frozenset[str]:
    """Return the keys that any builtin or bundled model declares (see `config.registry`)."""
    bundled_keys = (spec.keys for spec in list_specs(Origin.BUNDLED))
    return frozenset().union(read_yaml_keys("model/*", "quick_start_config/*"), *bundled_keys)


def collect_custom_keys() -> dict[str, set[str]]:
    """Return the keys of each user-defined model and metric, by its name."""
    return CUSTOM_KEYS | {spec.name: spec.keys for spec in list_specs(Origin.USER_DEFINED)}


def is_known_key(key: str) -> bool:
    """Return whether RecBole, the plugin, or any registered model or metric reads `key`."""
    root_key = get_root_key(key)
    return (
        root_key in read_common_keys()
        or root_key in read_model_keys()
        or any(root_key in keys for keys in collect_custom_keys().values())
        or root_key in read_source_keys("**/*.py")  # Last, because it reads all of RecBole.
    )


def merge_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers` into nested settings, so that later layers override earlier ones.

    A dict replaces an earlier dict, as in RecBole, whereas the dotted key `a.b` sets only `b` in
    `a`. If `a` is neither a known key nor already set, the value is stored under the literal key
    `a.b`. One of the novelty keys that exclude each other resets the others.
    """
    settings: Settings = {}
    for layer in layers:
        if any(layer.get(key) is not None for key in EXCLUSIVE_NOVELTY_KEYS):
            settings |= dict.fromkeys(EXCLUSIVE_NOVELTY_KEYS)
        for key, value in layer.items():
            can_nest = get_root_key(key) in settings or is_known_key(key)
            _set_nested_value(settings, key.split(".") if can_nest else [key], value)
    return settings


def _set_nested_value(settings: Settings, path: list[str], value: object) -> None:
    """Set `settings["a"]["b"]` for the `path` ["a", "b"], and create the missing parent dicts."""
    *parents, name = path
    target = settings
    for parent in parents:
        if parent == "mode" and not isinstance(target.get(parent, {}), dict):
            # Expand a single eval_args.mode to a dict, so that the other split keeps that mode.
            target[parent] = dict.fromkeys(("valid", "test"), target[parent])
        elif not isinstance(target.get(parent), dict):
            target[parent] = {}
        target = target[parent]
    if parents == ["eval_args", "split"]:
        target.clear()  # The split methods are mutually exclusive.
    target[name] = copy.deepcopy(value) if isinstance(value, dict | list) else value
