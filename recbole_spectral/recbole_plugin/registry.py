"""Make RecBole's lookups by model name find the bundled and the registered models."""

import copy
import pkgutil
import sys

import recbole.trainer
import torch
from recbole.config import Config
from recbole.data import utils as data_utils
from recbole.model import general_recommender
from recbole.utils import ModelType, utils

from recbole_spectral.config.keys import merge_settings
from recbole_spectral.config.recbole_files import RECBOLE_DIRECTORY
from recbole_spectral.config.registry import (
    MODEL_SPECS,
    Origin,
    find_builtin_spec,
    find_plugin_spec,
    list_specs,
    resolve_plugin_spec,
)
from recbole_spectral.errors import SpectralError, format_suggestion
from recbole_spectral.models.base import ClosedFormModel, SpectralModel, TrainableModel
from recbole_spectral.recbole_plugin.compat.recbole_1_2_0 import (
    CORRECTED_DEFAULTS,
    require_recbole_version,
)
from recbole_spectral.recbole_plugin.compat.torch_load import install_torch_proxy
from recbole_spectral.recbole_plugin.config.building import (
    find_builtin_base,
    find_model_spec,
    get_base_model_name,
)
from recbole_spectral.recbole_plugin.models import create_recbole_class
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute
from recbole_spectral.recbole_plugin.training.trainers import get_plugin_trainer_class
from recbole_spectral.recbole_plugin.training.triple_loader import TripleLoader

# Enables `from recbole.model.general_recommender import PSGE`.
for _spec in list_specs(Origin.BUNDLED):
    if _spec.name not in vars(general_recommender):
        replace_attribute(general_recommender, _spec.name, create_recbole_class(_spec.model_class))


@patch(utils, "get_model")
def _resolve_model_class(original: AnyCallable, model_name: str) -> type:
    """Look in the plugin's registry too; RecBole searches only the `recbole.model` package.

    A module that the user has added to that package takes precedence over the registry.
    """
    spec = resolve_plugin_spec(model_name)
    if spec and not any(RECBOLE_DIRECTORY.glob(f"model/*_recommender/{spec.name.lower()}.py")):
        return create_recbole_class(spec.model_class)
    return _import_builtin_model(original, model_name)


def _import_builtin_model(get_model: AnyCallable, name: str) -> type:
    """Return the class that RecBole's unpatched `get_model` finds for `name`.

    For an unknown name, RecBole can raise an ImportError of an unrelated model's dependency,
    because it imports every model package while it searches.

    Raises:
        SpectralError: The model is unknown, or a package that it requires is not installed.
    """
    require_recbole_version(name)
    try:
        # Restore the anomaly detection mode after the import. Importing any sequential model
        # imports RecBole's SINE model, which enables that slow mode globally.
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            model_class = get_model(name)
    except (ModuleNotFoundError, ValueError, AttributeError) as error:
        modules = pkgutil.iter_modules(map(str, RECBOLE_DIRECTORY.glob("model/*_recommender")))
        is_builtin = any(module.name == name.lower() for module in modules)
        if isinstance(error, ModuleNotFoundError) and is_builtin:
            raise SpectralError(f"{name} needs the package {error.name}") from error
        hint = format_suggestion(name, MODEL_SPECS) or "; specify a custom model as module:Class"
        raise SpectralError(f"unknown model {name}{hint}") from None
    if model_class.__module__.startswith("recbole.model."):
        install_torch_proxy(sys.modules[model_class.__module__])  # for pretrained weights
    return model_class


@patch(Config, "_get_model_and_dataset")
def _normalize_model_name(
    original: AnyCallable, config: Config, model: str | type | None, dataset: str | None
) -> tuple[str, type, str]:
    """Replace a model reference or class with its name in the registry.

    RecBole accepts only an exact name or a class, and raises KeyError if there is neither.
    """
    for key, value in (("model", model), ("dataset", dataset)):
        if value is None and config.external_config_dict.get(key) is None:
            raise SpectralError(f"{key} is required: pass --{key}, or set {key} in a config file")
    model = model or config.external_config_dict["model"]
    if isinstance(model, type):
        model = vars(model).get("unwrapped_class", model)
        # `requested` is True if the plugin created the config, which registers an unknown class.
        # Under RecBole's entry points, the class stays unregistered.
        spec = resolve_plugin_spec(model) if config.requested else find_plugin_spec(model)
    else:
        model = str(model)
        spec = resolve_plugin_spec(model) or find_builtin_spec(model)
    return original(config, spec.name if spec else model, dataset)


@patch(Config, "_load_internal_config_dict")
def _load_model_defaults(
    original: AnyCallable, config: Config, _model_name: str, model_class: type, dataset: str
) -> None:
    """Load a model's defaults from its builtin base class, its options and its registry entry.

    A later source overrides an earlier one. RecBole reads only `properties/model/NAME.yaml`, which
    exists only for builtin models.
    """
    base_name = get_base_model_name(config)
    original(config, base_name, model_class, dataset)
    defaults = config.internal_config_dict
    defaults.update(CORRECTED_DEFAULTS.get(base_name, {}))
    if issubclass(model_class, SpectralModel):
        defaults.update(model_class.options_class().model_dump())
    if issubclass(model_class, ClosedFormModel):
        defaults["train_neg_sample_args"] = None
    if spec := find_model_spec(config):
        defaults.update(merge_settings(defaults, spec.defaults))


@patch(utils, "get_trainer")
def _resolve_trainer_class(original: AnyCallable, model_type: ModelType, model_name: str) -> type:
    """Return the plugin's trainer, or that of the builtin base class, for a registered model.

    RecBole looks up `recbole.trainer.<model_name>Trainer`, which still takes precedence, and
    otherwise selects by `model_type` alone.
    """
    spec = find_plugin_spec(model_name)
    if not spec or hasattr(recbole.trainer, f"{model_name}Trainer"):
        return original(model_type, model_name)
    if issubclass(spec.model_class, SpectralModel):
        return get_plugin_trainer_class(spec.model_class)
    return original(model_type, find_builtin_base(spec.model_class) or model_name)


@patch(data_utils, "get_dataloader")
def _resolve_loader_class(original: AnyCallable, config: Config, phase: str) -> type:
    """Return `TripleLoader` to train a `TrainableModel`, else the builtin base class's loader.

    RecBole selects by model name, so a subclass of an autoencoder would get the wrong loader.
    """
    if issubclass(config.model_class, TrainableModel) and phase == "train":
        return TripleLoader
    base_config = copy.copy(config)
    base_config.final_config_dict = config.final_config_dict | {
        "model": get_base_model_name(config)
    }
    return original(base_config, phase)
