"""The space of a hyperparameter search, its first point, and the keys that each trial selects."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from recbole.config import Config

from recbole_spectral.config.model_options import AUTO_RANK, SVDOptions
from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.config.options import MetricKey
from recbole_spectral.config.registry import find_builtin_spec, find_bundled_spec
from recbole_spectral.config.train_mode import is_full_batch
from recbole_spectral.config.values import Settings, get_nested_value, is_full_ranking
from recbole_spectral.data.csr import compute_degrees
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.experiments.execution import worker
from recbole_spectral.experiments.plans import TunePlan
from recbole_spectral.models.rank_search import list_default_ranks
from recbole_spectral.recbole_plugin.config.building import (
    find_model_spec,
    get_base_model_name,
    has_spectral_model,
)
from recbole_spectral.recbole_plugin.config.search_spaces import (
    SearchDimension,
    parse_dimension,
    read_search_space,
)

type SearchSpace = dict[str, SearchDimension]

_INNER_KEYS: tuple[str, ...] = ("rank", "beta_tilde")  # One SVD serves all their values.
_BOUNDARY_MARGIN = 0.02  # The fraction at each end of a continuous range that counts as boundary.


def get_default_search_space(config: Config) -> Settings:
    """Return the model's search space, or else that of its builtin base class."""
    for spec in (find_model_spec(config), find_builtin_spec(get_base_model_name(config))):
        if spec and spec.search_space:
            return spec.search_space
    return {}


def resolve_space(plan: TunePlan, settings: Settings, config: Config) -> SearchSpace:
    """Return `plan.space`, or else the model's default space without the keys of `settings`."""
    if not worker.get_loaders(config).valid:
        raise SpectralError("tuning requires validation data, but the validation split is empty")
    if plan.space is None:
        space = {
            key: parse_dimension(key, text)
            for key, text in get_default_search_space(config).items()
            if key not in settings
        }
        if is_full_batch(config.final_config_dict) and "learning_rate" in space:
            del space["learning_rate"]  # Its values are meant for mini-batches.
        if "rank" in space and _has_spectrum(config):
            ranks = list_default_ranks(_compute_full_rank(config), space["rank"].values)
            space["rank"] = SearchDimension("choice", ranks)
    elif isinstance(plan.space, Mapping):
        space = {str(key): parse_dimension(key, text) for key, text in plan.space.items()}
    else:
        space = read_search_space(plan.space)
    if not space:
        raise SpectralError(f"the search space of {config['model']} is empty: set --space FILE")
    if "seed" in space:
        raise SpectralError("space must not contain seed, which selects the split")
    return space


def _has_spectrum(config: Config) -> bool:
    return has_spectral_model(config) and config.model_class.has_spectrum


def _compute_full_rank(config: Config) -> int:
    degrees = compute_degrees(worker.get_loaders(config).splits.matrices["train"])
    return int(min(map(np.count_nonzero, degrees)))


def resolve_defaults(space: SearchSpace, config: Config) -> Settings:
    """Return the untuned value of each key of `space`.

    A key that has no value in `config`, and a rank that is too large for the data, get the last
    value of their dimension instead.
    """
    settings = config.final_config_dict
    defaults = {key: settings.get(key, get_nested_value(settings, key)) for key in space}
    invalid_keys = [key for key in space if key not in settings and defaults[key] is None]
    rank = defaults.get("rank")
    if _has_spectrum(config) and isinstance(rank, int) and rank >= _compute_full_rank(config):
        invalid_keys.append("rank")
    return defaults | {key: _get_last_value(space[key]) for key in invalid_keys}


def _get_last_value(dimension: SearchDimension) -> Any:
    value = (dimension.list_values() or dimension.values)[-1]
    return math.exp(value) if dimension.distribution == "loguniform" else value


def find_inner_grid(plan: TunePlan, space: SearchSpace, config: Config) -> dict[str, list[Any]]:
    """Return the values of `rank` and `beta_tilde`, if each trial can select the best of them.

    That requires a bundled SVD model, and a search that only maximizes the accuracy of its scores.
    The result is also empty if the user's space has no other key, because the search would then
    have a single trial.
    """
    settings = config.final_config_dict
    spec = find_bundled_spec(config["model"])
    grid = {key: space[key].list_values() or [] for key in _INNER_KEYS if key in space}
    is_supported = (
        spec is not None
        and issubclass(spec.options_class, SVDOptions)
        and all(grid.values())
        and AUTO_RANK not in map(str.lower, map(str, grid.get("rank", [config["rank"]])))
    )
    maximizes_accuracy = (
        MetricKey.parse(config["valid_metric"]).name in ACCURACY_METRICS
        and len(plan.metric) < 2
        and not plan.constraint
        and is_full_ranking(settings)
        and not NoveltyOptions.from_config(settings).get_explicit_values()
    )
    has_trials = plan.space is None or len(grid) < len(space)
    return grid if is_supported and maximizes_accuracy and has_trials else {}


def is_on_boundary(value: Any, dimension: SearchDimension) -> bool:
    """Return whether `value` is at or beyond an end of a numeric dimension.

    The result is False for 0, because most keys cannot be extended below it.
    """
    if not value or type(value) not in (int, float):
        return False
    choices = dimension.list_values()
    if choices:
        is_numeric = all(type(choice) in (int, float) for choice in choices)
        return is_numeric and len(choices) > 1 and not min(choices) < value < max(choices)
    low, high = dimension.values
    position = math.log(value) if dimension.distribution == "loguniform" else value
    margin = _BOUNDARY_MARGIN * (high - low)
    return not low + margin < position < high - margin
