"""Faster implementations of builtin models, with RecBole's formulas and random draws.

`fast_baselines: False` disables every patch in this package.
"""

from collections.abc import Callable

import torch
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.trainer import Trainer
from torch import Tensor

from recbole_spectral.math import optimizers
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


def is_acceleration_enabled(config: Config) -> bool:
    """Return the value of `fast_baselines`, which is True by default."""
    return config["fast_baselines"] is not False


def _is_accelerated(model: torch.nn.Module) -> bool:
    """Return whether `fast_baselines` applies to `model`.

    It does not apply to a model that has not called `GeneralRecommender.__init__`.
    """
    return getattr(model, "is_accelerated", False)


@patch(GeneralRecommender, "__init__")
def _store_acceleration_flag(
    original: AnyCallable, model: GeneralRecommender, config: Config, dataset: Dataset
) -> None:
    """Store `fast_baselines` on the model, which keeps no reference to its config."""
    original(model, config, dataset)
    model.is_accelerated = is_acceleration_enabled(config)


def patch_if_accelerated(
    model_class: type, name: str, include_subclasses: bool = False
) -> Callable[[AnyCallable], AnyCallable]:
    """Return a decorator like `patch`, whose patch applies only under `fast_baselines`.

    Args:
        model_class: A builtin model class.
        name: The method to replace.
        include_subclasses: Apply the patch to subclasses too. They are excluded by default, because
            they can depend on the original's intermediate results.
    """

    def should_apply(model: GeneralRecommender) -> bool:
        return _is_accelerated(model) and (include_subclasses or type(model) is model_class)

    return patch(model_class, name, only_if=should_apply)


def sample_dropout_mask(like: Tensor, shape: tuple[int, int], probability: float) -> Tensor:
    """Return 1 where `dropout` would keep a value and 0 elsewhere, using the same random draws.

    Args:
        like: A tensor with the mask's dtype and device.
        shape: The shape of the tensor that RecBole passes to `dropout`.
        probability: The probability of a 0.
    """
    if like.device.type == "cpu" and 0 < probability < 1:
        return like.new_empty(shape).bernoulli_(1 - probability)
    return torch.nn.functional.dropout(like.new_ones(shape), probability).sign_()


@patch(Trainer, "_build_optimizer")
def _use_fused_adam(original: AnyCallable, trainer: Trainer, **kwargs: object) -> object:
    """Use fused Adam or AdamW: one pass over the weights per step instead of one per operation."""
    optimizer = original(trainer, **kwargs)
    is_adam = type(optimizer) in (optimizers.Adam, optimizers.AdamW)
    if not (is_adam and _is_accelerated(trainer.model)) or trainer.config["enable_scaler"]:
        return optimizer
    group, *other_groups = optimizer.param_groups
    if other_groups or not all(
        parameter.is_floating_point() and parameter.is_contiguous() for parameter in group["params"]
    ):
        return optimizer
    return type(optimizer)(
        group["params"], lr=group["lr"], weight_decay=group["weight_decay"], fused=True
    )


def clear_evaluation_cache(model: GeneralRecommender) -> None:
    """Free the value that `cache_for_evaluation` has stored."""
    vars(model).pop("evaluation_cache", None)


def cache_for_evaluation[T](model: GeneralRecommender, compute: Callable[[], T]) -> T:
    """Return `compute()`, cached until a parameter of `model` changes.

    In training mode or with gradients enabled, the cache is cleared and not used.
    """
    if model.training or torch.is_grad_enabled():
        clear_evaluation_cache(model)
        return compute()
    versions = [(parameter.data_ptr(), parameter._version) for parameter in model.parameters()]
    cached_versions, value = vars(model).get("evaluation_cache", (None, None))
    if cached_versions != versions:
        value = compute()
        model.evaluation_cache = versions, value
    return value
