"""The model registry: one `ModelSpec` for each bundled, builtin and user-defined model.

Throughout the package, a *builtin* model is one of RecBole's (BPR), a *bundled* model is one of
this package's (PSGE), and a *user-defined* or *custom* model is one that a user registers.

A spec names its class by a `module:Class` reference, so reading the registry imports neither torch
nor RecBole.

To add a bundled model, add one entry to `_BUNDLED_SPECS`.
"""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, overload

from recbole_spectral.config import model_options
from recbole_spectral.config.class_references import (
    find_class_keys,
    format_class_reference,
    get_importable_reference,
    import_class,
)
from recbole_spectral.config.options import Options
from recbole_spectral.config.recbole_files import list_builtin_models, read_yaml_keys
from recbole_spectral.config.search_spaces import BUILTIN_SEARCH_SPACES
from recbole_spectral.config.values import PathLike, Settings, parse_settings, read_config_files
from recbole_spectral.errors import SpectralError, format_suggestion

_MODELS_PACKAGE = "recbole_spectral.models"


class Origin(Enum):
    """Who defines a model: this package, RecBole, or a user through `register_model`."""

    BUNDLED = auto()
    BUILTIN = auto()
    USER_DEFINED = auto()


@dataclass(frozen=True)
class ModelSpec:
    """The description of one model.

    Attributes:
        name: The value of the config key `model`.
        origin: Who defines the model.
        class_reference: The class as `module:Class`. For a builtin model, it names this
            package's implementation, which `Recommender` uses, and is empty if there is none.
        options_class: The types, ranges and defaults of the model's keys.
        description: The summary that `recbole-spectral models` prints.
        defaults: Values that override the defaults of `options_class` and of RecBole.
        search_space: The default search space of `tune`, in RecBole's hyper.test notation.
        is_servable: Whether `Recommender` can fit and load the model. That requires a class that
            works without RecBole.
        user_class: The class of a user-defined model, and otherwise None. It is stored because
            `class_reference` may not be importable, as for a class that a function defines.
        source_keys: The keys that the source of `user_class` reads from the config.
    """

    name: str
    origin: Origin
    class_reference: str = ""
    options_class: type[Options] = Options
    description: str = ""
    defaults: Settings = field(default_factory=dict)
    search_space: Settings = field(default_factory=dict)
    is_servable: bool = False
    user_class: type | None = None
    source_keys: frozenset[str] = frozenset()

    @cached_property
    def model_class(self) -> Any:
        """The class that `class_reference` names. The first access imports it."""
        return self.user_class or pkgutil.resolve_name(self.class_reference)

    @property
    def reference(self) -> str:
        """The value of `model` by which a checkpoint or another process finds the model."""
        return (
            get_importable_reference(self.user_class, self.name) if self.user_class else self.name
        )

    @property
    def keys(self) -> set[str]:
        """The config keys that the model declares."""
        if self.origin is Origin.BUILTIN:
            return read_yaml_keys(f"model/{self.name}")
        return set().union(
            self.options_class.model_fields, self.defaults, self.search_space, self.source_keys
        )

    def is_match(self, model: str | type) -> bool:
        """Return whether `model` is the class, or its name or `module:Class` in any letter case."""
        if isinstance(model, str):
            return model.lower() in (self.name.lower(), self.class_reference.lower())
        return model is self.model_class


def _create_spec(reference: str, options_class: type[Options], description: str = "") -> ModelSpec:
    """Describe a class of this package; `reference` is relative to the models package."""
    return ModelSpec(
        name=reference.partition(":")[2],
        origin=Origin.BUNDLED,
        class_reference=f"{_MODELS_PACKAGE}.{reference}",
        options_class=options_class,
        description=description,
        search_space=options_class.search_space,
        is_servable=True,
    )


_BUNDLED_SPECS = [
    _create_spec(
        "psge:PSGE",
        model_options.PSGEOptions,
        "a closed-form spectral recommender with an adjustable popularity exponent",
    ),
    _create_spec("psge:SGMC", model_options.SVDOptions, "PSGE with alpha = beta = 0.5"),
    _create_spec("psge:PureSVD", model_options.SVDOptions, "PSGE with alpha = beta = 0"),
    _create_spec(
        "autopsge.model:AutoPSGE",
        model_options.AutoPSGEOptions,
        "PSGE with a fitted spectral response, which needs no tuning",
    ),
    _create_spec(
        "gfcf:GFCF",
        model_options.GFCFOptions,
        "a linear graph filter plus an ideal low-pass filter",
    ),
    _create_spec(
        "graph.adjnorm:AdjNormLightGCN",
        model_options.AdjNormOptions,
        "LightGCN on the r-AdjNorm graph S = D^-r A D^-(1-r)",
    ),
    _create_spec(
        "graph.adjnorm:AdjNormLRGCCF",
        model_options.AdjNormOptions,
        "LR-GCCF on the r-AdjNorm graph of A + I",
    ),
    _create_spec(
        "graph.sgl:AdjNormSGL",
        model_options.SGLOptions,
        "AdjNormLightGCN with a contrastive InfoNCE loss between two random views of the graph",
    ),
    _create_spec(
        "mostpop:MostPop",
        model_options.MostPopOptions,
        "the most popular items, with optional time decay",
    ),
    _create_spec(
        "personal_frequency:PersonalFrequency",
        model_options.PersonalFrequencyOptions,
        "each user's most frequent items, for repeatable data",
    ),
    _create_spec(
        "content:ContentCosine", Options, "the cosine similarity of item features to the history"
    ),
]
# The builtin models that this package also implements, so that they can be served.
_SERVABLE_BUILTIN_SPECS = {
    "EASE": _create_spec("item_based:EASE", model_options.EASEOptions),
    "ItemKNN": _create_spec("item_based:ItemKNN", model_options.ItemKNNOptions),
}


def _create_builtin_spec(name: str) -> ModelSpec:
    spec = _SERVABLE_BUILTIN_SPECS.get(name, ModelSpec(name, Origin.BUILTIN))
    return replace(spec, origin=Origin.BUILTIN, search_space=BUILTIN_SEARCH_SPACES.get(name, {}))


MODEL_SPECS = {name: _create_builtin_spec(name) for name in list_builtin_models()}
MODEL_SPECS |= {spec.name: spec for spec in _BUNDLED_SPECS}


def list_specs(*origins: Origin) -> list[ModelSpec]:
    """Return the specs that have one of `origins`, in order of registration."""
    return [spec for spec in MODEL_SPECS.values() if spec.origin in origins]


def find_plugin_spec(model: str | type) -> ModelSpec | None:
    """Find a bundled or user-defined model. An unregistered `module:Class` is not imported."""
    specs = list_specs(Origin.BUNDLED, Origin.USER_DEFINED)
    return next((spec for spec in specs if spec.is_match(model)), None)


def find_builtin_spec(name: str) -> ModelSpec | None:
    """Find one of RecBole's models by its name in any letter case."""
    specs = list_specs(Origin.BUILTIN)
    return next((spec for spec in specs if spec.name.lower() == name.lower()), None)


def find_bundled_spec(name: str) -> ModelSpec | None:
    """Find one of this package's models by its exact name."""
    return next((spec for spec in _BUNDLED_SPECS if spec.name == name), None)


def is_recbole_class(cls: type) -> bool:
    """Return whether RecBole defines `cls`."""
    return cls.__module__.startswith("recbole.")


@overload
def register_model[Model: type](
    cls: Model,
    *,
    name: str | None = None,
    defaults: Mapping[str, Any] | PathLike | None = None,
    search_space: Mapping[str, Any] | None = None,
) -> Model: ...
@overload
def register_model[Model: type](
    *,
    name: str | None = None,
    defaults: Mapping[str, Any] | PathLike | None = None,
    search_space: Mapping[str, Any] | None = None,
) -> Callable[[Model], Model]: ...
def register_model(
    cls: Any = None,
    *,
    name: str | None = None,
    defaults: Mapping[str, Any] | PathLike | None = None,
    search_space: Mapping[str, Any] | None = None,
) -> Any:
    """Register a model class, so that every entry point, including RecBole's, accepts its name.

    A subclass of a builtin model inherits that model's defaults, trainer and data loaders.

    Args:
        cls: A subclass of a RecBole model or of a class in `recbole_spectral.models`.
        name: The value of the config key `model` that selects the class. Defaults to the class
            name.
        defaults: Default config values, as a dict or the path of a YAML file. Defaults to the
            class attribute `defaults`.
        search_space: The default search space of `tune`, as a dict from config key to a
            distribution such as `"choice [1,2]"`. Defaults to the class attribute `search_space`.

    Returns:
        `cls`, or a class decorator if `cls` is omitted.

    Raises:
        SpectralError: `cls` is not a model class, or `name` is invalid or in use.

    Examples:
        >>> from recbole.model.general_recommender import BPR
        >>> from recbole_spectral import run
        >>> @register_model(defaults={"embedding_size": 8})
        ... class Tiny(BPR):
        ...     pass
        >>> run("Tiny", "ml-100k", epochs=1).model
        'Tiny'
    """
    if cls is None:
        return partial(register_model, name=name, defaults=defaults, search_space=search_space)
    # The bases are compared by name, because importing them would import torch and RecBole.
    base_names = {base.__name__ for base in getattr(cls, "__mro__", ())}
    if base_names.isdisjoint({"AbstractRecommender", "SpectralModel"}):
        raise SpectralError(
            f"model must be a subclass of a model class of RecBole or of {_MODELS_PACKAGE}, "
            f"got {cls!r}"
        )
    name = name or cls.__name__
    if not re.fullmatch(r"\w+", name) or _is_name_in_use(name, cls):
        raise SpectralError(
            "a model name must be unique and contain only letters, digits and underscores, "
            f"got {name!r}"
        )
    options_class = getattr(cls, "options_class", Options)
    if defaults is None:
        defaults = getattr(cls, "defaults", {})
    if isinstance(defaults, Mapping):
        default_settings = parse_settings(defaults)
    else:
        default_settings = read_config_files(defaults)
    if search_space is None:
        search_space = getattr(cls, "search_space", options_class.search_space)
    MODEL_SPECS[name] = ModelSpec(
        name=name,
        origin=Origin.USER_DEFINED,
        class_reference=format_class_reference(cls),
        options_class=options_class,
        defaults=default_settings,
        search_space=dict(search_space),
        # A class that overrides RecBole's `predict` can score only under RecBole.
        is_servable="SpectralModel" in base_names and not hasattr(cls, "predict"),
        user_class=cls,
        source_keys=frozenset(find_class_keys(cls)),
    )
    return cls


def _is_name_in_use(name: str, cls: type) -> bool:
    """Return whether a model other than `cls` is registered as `name`, in any letter case.

    A user-defined class with the same `module:Class` counts as `cls`, so that a notebook can
    redefine and register it again.
    """
    spec = find_plugin_spec(name) or find_builtin_spec(name)
    if spec is None:
        return False
    has_same_reference = spec.class_reference == format_class_reference(cls)
    return spec.origin is not Origin.USER_DEFINED or not has_same_reference


def resolve_plugin_spec(model: str | type) -> ModelSpec | None:
    """Find the model that the user requests, and register a new class or `module:Class`.

    Returns:
        The spec of a bundled or user-defined model; None for a builtin model or an unknown name.
    """
    if isinstance(model, str) and ":" in model and not find_plugin_spec(model):
        model = import_class(model)
    spec = find_plugin_spec(model)
    if spec or isinstance(model, str) or is_recbole_class(model):
        return spec
    name = getattr(model, "__name__", "")
    if _is_name_in_use(name, model):  # Register it as `module_Class` instead.
        name = re.sub(r"\W", "_", format_class_reference(model))
    return find_plugin_spec(register_model(model, name=name))


def resolve_servable_spec(model: str | type) -> ModelSpec:
    """Find or register the model that `Recommender` is to fit or load.

    Raises:
        SpectralError: The model is unknown or needs RecBole.
    """
    name = model.__name__ if isinstance(model, type) else str(model)
    builtin = find_builtin_spec(name)
    refers_to_recbole = isinstance(model, str) or is_recbole_class(model)
    if builtin and builtin.is_servable and (refers_to_recbole or builtin.is_match(model)):
        return builtin
    spec = resolve_plugin_spec(model)
    if spec and spec.is_servable:
        return spec
    candidates = [*_BUNDLED_SPECS, *list_specs(Origin.BUILTIN)]
    servable_names = ", ".join(other.name for other in candidates if other.is_servable)
    hint = "" if spec or name in MODEL_SPECS else format_suggestion(name, MODEL_SPECS)
    hint = hint or f"; model must be one of {servable_names}, or a subclass of one"
    raise SpectralError(f"{model} cannot be served{hint}")


def resolve_checkpoint_model(
    stored: str, requested: str | type | None, trusted: bool
) -> str | type:
    """Return the model with which a checkpoint is loaded.

    Args:
        stored: The checkpoint's value of `model`.
        requested: The user's value of `model`, if any.
        trusted: Whether a module that only the checkpoint names may be imported.

    Raises:
        SpectralError: `requested` is another model than `stored`; or `stored` is an unregistered
            `module:Class`, `requested` is None and `trusted` is False.
    """
    if requested is None:
        if ":" in stored and not (trusted or find_plugin_spec(stored)):
            raise SpectralError(
                f"the checkpoint's model is {stored}: to allow the import of its module, "
                f"pass --model {stored} (in Python, model=)"
            )
        return stored
    names = [requested.__name__ if isinstance(requested, type) else requested]
    spec = resolve_plugin_spec(requested)
    if spec:
        names = [spec.name, spec.class_reference.rpartition(":")[2]]
    if stored.rpartition(":")[2].lower() not in map(str.lower, names):
        raise SpectralError(f"the checkpoint's model is {stored}, not {requested}")
    return requested
