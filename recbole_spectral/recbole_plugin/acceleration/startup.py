"""Reduce the work that RecBole does in each run before the first epoch."""

import copy
from pathlib import Path
from types import SimpleNamespace

import torch
from recbole.config import Config
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import trainer
from recbole.utils import utils

from recbole_spectral.config.values import Settings
from recbole_spectral.math import optimizers
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

_defaults_by_content: dict[bytes, Settings | None] = {}

# Make RecBole's trainers use the optimizers of `math.optimizers`. Those of `torch.optim` import
# torch's compiler on first use, which is slow.
_members = {name: getattr(optimizers, name, value) for name, value in vars(torch.optim).items()}
replace_attribute(trainer, "optim", SimpleNamespace(**_members))


@patch(Config, "_update_internal_config_dict")
def _load_cached_defaults(original: AnyCallable, config: Config, file: str) -> Settings | None:
    """Parse each YAML file once per process; RecBole parses it again for every `Config`."""
    content = Path(file).read_bytes()
    if content not in _defaults_by_content:
        _defaults_by_content[content] = original(config, file)
    defaults = copy.deepcopy(_defaults_by_content[content])
    config.internal_config_dict.update(defaults or {})
    return defaults


@patch(utils, "get_flops")
def _skip_flop_count(
    original: AnyCallable, model: AbstractRecommender, *args: object, **kwargs: object
) -> float:
    """Return 0 for a `SpectralModel`, which has no layer that RecBole can count.

    RecBole calls `predict` on a deep copy of the model, which would fit the copy.
    """
    return 0 if isinstance(model, SpectralModel) else original(model, *args, **kwargs)
