"""Resolve and validate the config keys of `Recommender.fit`, `load` and `update`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from recbole_spectral.checkpoint.format import require_same_options
from recbole_spectral.config.feature_options import FEATURE_KEYS
from recbole_spectral.config.key_validation import KeyValidator, reject_unknown_keys
from recbole_spectral.config.keys import (
    INFERENCE_KEYS,
    PROCESS_KEYS,
    TRAINING_STEP_KEYS,
    PluginOptions,
    RuntimeOptions,
    get_root_key,
    is_known_key,
    merge_settings,
)
from recbole_spectral.config.novelty_options import NOVELTY_KEYS, NoveltyOptions
from recbole_spectral.config.options import Options
from recbole_spectral.config.recbole_files import read_recbole_defaults
from recbole_spectral.config.registry import ModelSpec
from recbole_spectral.config.train_mode import EXPLICIT_KEYS, VALIDATION_KEYS, resolve_train_mode
from recbole_spectral.config.training_options import TrainingOptions, resolve_triple_sampling
from recbole_spectral.config.values import Settings
from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.models.base import ClosedFormModel
from recbole_spectral.runtime.devices import normalize_gpu_ids, select_device

ROLES_BY_FIELD = {
    "USER_ID_FIELD": "user",
    "ITEM_ID_FIELD": "item",
    "TIME_FIELD": "time",
    "WEIGHT_FIELD": "weight",
}


class ServingOptions(RuntimeOptions):
    """The keys that `Recommender` reads for every model."""

    gpu_id: Any

    @property
    def device(self) -> torch.device:
        """The device that `use_gpu` and `gpu_id` select."""
        return select_device(self.use_gpu, normalize_gpu_ids(self.gpu_id))


@dataclass
class ResolvedConfig:
    """The result of merging defaults, stored values and arguments.

    Attributes:
        settings: The values of all keys.
        options: The model's validated options.
        changed_keys: The keys that override a default or a stored value, and can change results.
    """

    settings: Settings
    options: Options
    changed_keys: list[str]

    def reject_unused_keys(
        self, accepted_keys: Collection[str], operation: str, warn_only: Collection[str] = ()
    ) -> None:
        """Require that each changed key takes effect in `operation`. See `KeyValidator`."""
        validator = KeyValidator(
            lambda key: key in accepted_keys, operation, self.options.get_unmet_requirements()
        )
        validator.validate(self.changed_keys, warn_only)


def _resolve_config(
    spec: ModelSpec, stored: Settings, file_values: Settings, keywords: Settings
) -> ResolvedConfig:
    """Merge the defaults and the arguments, in ascending precedence, and reject unknown keys."""
    plugin_defaults = PluginOptions.from_config({}).model_dump() | spec.options_class().model_dump()
    base = merge_settings(read_recbole_defaults(), plugin_defaults, spec.defaults, stored)
    settings = merge_settings(base, file_values, keywords)
    explicit_keys = list(file_values | keywords)
    reject_unknown_keys(explicit_keys, settings, spec.name)
    changed_keys = []
    for key in explicit_keys:
        # `merge_settings` stores a dotted custom key literally, and nests all other dotted keys.
        top_level_key = key if key in settings else get_root_key(key)
        if top_level_key not in PROCESS_KEYS and base.get(top_level_key) != settings[top_level_key]:
            changed_keys.append(key)
    return ResolvedConfig(settings, spec.options_class.from_config(settings), changed_keys)


def resolve_fit_config(
    spec: ModelSpec, file_values: Settings, keywords: Settings
) -> ResolvedConfig:
    """Resolve the config of `Recommender.fit`.

    A config key is unused if it has no effect on this model's fit, such as `rank` for MostPop. An
    unused key in `file_values`, which come from YAML files, is ignored with a warning. So is an
    unused training key or custom key in `keywords`.

    Raises:
        SpectralError: A key is unknown, a value is invalid, or any other keyword is unused.
    """
    config = _resolve_config(spec, {}, file_values, keywords)
    settings = config.settings
    accepted_keys = {
        "model",
        "seed",
        "repeatable",
        "max_per_category",
        *NOVELTY_KEYS,
        *FEATURE_KEYS,
        *ROLES_BY_FIELD,
    }
    accepted_keys.update(FilterOptions.model_fields, spec.options_class.model_fields)
    if not spec.model_class.uses_weights:
        accepted_keys.remove("WEIGHT_FIELD")
    if NoveltyOptions.from_config(settings).needs_validation_data:
        accepted_keys.add("valid_metric")
    if not issubclass(spec.model_class, ClosedFormModel):
        settings |= config.options.model_dump() | TrainingOptions.from_config(settings).model_dump()
        resolve_train_mode(settings, spec.defaults | file_values | keywords, spec.model_class)
        resolve_triple_sampling(spec.name, settings, file_values | keywords)
        # A fit has no validation data, so it ignores those keys like any other unused key.
        settings[EXPLICIT_KEYS] = sorted(set(settings[EXPLICIT_KEYS]).difference(VALIDATION_KEYS))
        config.options = spec.options_class.from_config(settings)
        accepted_keys.update(TrainingOptions.model_fields)
        if settings["debias"] in ("pc", "macr"):
            accepted_keys.add("valid_metric")
    # An unused key only logs a warning if it comes from a file, or is a training key or a custom
    # key, because scripts pass the same such keys to every model.
    warn_only = [
        key
        for key in config.changed_keys
        if key not in keywords or get_root_key(key) in TRAINING_STEP_KEYS or not is_known_key(key)
    ]
    config.reject_unused_keys(accepted_keys, f"a fit of {spec.name}", warn_only)
    return config


def resolve_load_config(spec: ModelSpec, stored: Settings, keywords: Settings) -> ResolvedConfig:
    """Resolve the config of `Recommender.load`.

    Raises:
        SpectralError: A keyword is unknown, invalid or unused, or would require a new fit.
    """
    config = _resolve_config(spec, stored, {}, keywords)
    require_same_options(stored, config.options)
    accepted_keys = {"repeatable", "max_per_category", *NOVELTY_KEYS}
    accepted_keys.update(spec.options_class.model_fields.keys() & INFERENCE_KEYS)
    if NoveltyOptions.from_config(keywords).needs_validation_data:
        accepted_keys.add("valid_metric")
    config.reject_unused_keys(accepted_keys, f"a fitted {spec.name}")
    return config


def resolve_update_config(spec: ModelSpec, stored: Settings, keywords: Settings) -> Settings:
    """Resolve the config of `Recommender.update`, and return all settings.

    Raises:
        SpectralError: A keyword is unknown, invalid or unused.
    """
    config = _resolve_config(spec, stored, {}, keywords)
    uses_gradient_descent = not issubclass(spec.model_class, ClosedFormModel)
    accepted_keys = {
        "val_interval",
        "feature_types",
        *(TrainingOptions.model_fields if uses_gradient_descent else ()),
    }
    # An update keeps the model's device, so the device keys are rejected as unused.
    config.changed_keys += keywords.keys() & {"use_gpu", "gpu_id"}
    config.reject_unused_keys(accepted_keys, f"an update of {spec.name}")
    if uses_gradient_descent:
        config.settings |= TrainingOptions.from_config(config.settings).model_dump()
        resolve_triple_sampling(spec.name, dict(config.settings), keywords)
        # An update keeps the model's mode, which `epochs` and `learning_rate` would change.
        resolve_train_mode(config.settings, [*keywords, "train_mode"], spec.model_class)
    return config.settings
