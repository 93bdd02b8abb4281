"""Adapt a `SpectralModel` class to RecBole's `GeneralRecommender` interface."""

import logging
from functools import cache
from typing import Any, ClassVar, SupportsIndex, override

import torch
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender, GeneralRecommender
from recbole.utils import InputType, ModelType
from torch import Tensor

from recbole_spectral.data.holdouts import HoldoutStrategy
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.dense import matmul
from recbole_spectral.models.base import ClosedFormModel, SpectralModel
from recbole_spectral.models.fit_state import FitState
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, UserRows, compute_batch_size
from recbole_spectral.recbole_plugin.config.building import has_spectral_model
from recbole_spectral.recbole_plugin.data.extraction import extract_interactions
from recbole_spectral.recbole_plugin.data.item_features import get_item_features, get_item_map
from recbole_spectral.recbole_plugin.data.splits import infer_dataset_holdout_type
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch
from recbole_spectral.runtime.memory import configure_allocator
from recbole_spectral.runtime.threads import make_slices


def ensure_fit_state(model: AbstractRecommender) -> None:
    """Add an empty `fit_state` to `model`, unless it has one."""
    vars(model).setdefault("fit_state", FitState())


@patch(AbstractRecommender, "__init__")
def _add_fit_state(original: AnyCallable, model: AbstractRecommender) -> None:
    """Add `fit_state`, in which a refit and calibration are recorded, to every RecBole model."""
    original(model)
    ensure_fit_state(model)


def score_pairs(model: SpectralModel, users: Tensor, items: Tensor) -> Tensor:
    """Return the score of each pair `(users[i], items[i])`, scoring each distinct user once."""
    distinct_users, user_positions = users.unique(return_inverse=True)
    scorer = model.create_user_scorer(distinct_users)
    scores = next(model.parameters()).new_empty(len(users))
    for rows in make_slices(len(distinct_users), compute_batch_size(model.n_items, users.device)):
        is_in_batch = (user_positions >= rows.start) & (user_positions < rows.stop)
        batch_rows = user_positions[is_in_batch] - rows.start
        scores[is_in_batch] = scorer.compute_scores(rows)[batch_rows, items[is_in_batch]]
    return scores


class RecBoleModel(GeneralRecommender):
    """A mixin that implements RecBole's model interface with the methods of a `SpectralModel`.

    Attributes:
        unwrapped_class: The model's class without this mixin.
    """

    unwrapped_class: ClassVar[type[SpectralModel]]

    @override
    def calculate_loss(self, interaction: Interaction) -> Tensor:
        if isinstance(self, ClosedFormModel):
            self.fit()
            # Return a differentiable zero, because RecBole's Trainer calls `backward` on the loss.
            return 0 * self.placeholder.sum()
        return self.loss(
            interaction[self.USER_ID], interaction[self.ITEM_ID], interaction[self.NEG_ITEM_ID]
        )

    @override
    def predict(self, interaction: Interaction) -> Tensor:
        users = interaction[self.USER_ID]
        items = interaction[self.ITEM_ID]
        if not self._should_use_factors():
            return score_pairs(self, users, items)
        user_factors, item_factors = self.get_factors()
        return (user_factors[users] * item_factors[items]).sum(1)

    @override
    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        users = interaction[self.USER_ID]
        if not self._should_use_factors():
            return self.create_user_scorer(users).compute_scores(slice(None)).view(-1)
        user_factors, item_factors = self.get_factors()
        multiply = torch.matmul if user_factors.requires_grad else matmul
        return multiply(user_factors[users], item_factors.T).view(-1)

    def _should_use_factors(self) -> bool:
        """Return whether to score with dot products of the factors, which are differentiable."""
        return self.is_in_custom_training_step or (
            self.has_vectors and not self.has_override("create_user_scorer")
        )

    def create_evaluation_scorer(self, users: Tensor) -> Scorer:
        """Return `create_user_scorer(users)`, or the scorer of a subclass's `full_sort_predict`."""
        if not self.has_override("full_sort_predict"):
            return self.create_user_scorer(users)

        def compute_scores(rows: UserRows) -> Tensor:
            scores = self.full_sort_predict(Interaction({self.USER_ID: users[rows]}))
            return scores.view(-1, self.n_items)

        batch_size = compute_batch_size(self.n_items, users.device)
        return FunctionScorer(compute_scores, batch_size, is_thread_safe=False)


@cache
def create_recbole_class(model_class: Any) -> type:
    """Return a subclass of `model_class` that RecBole can construct from a config and a dataset.

    A class that already derives from `AbstractRecommender` is returned unchanged.
    """
    if issubclass(model_class, AbstractRecommender):
        return model_class
    is_closed_form = issubclass(model_class, ClosedFormModel)
    default_input_type = InputType.POINTWISE if is_closed_form else InputType.PAIRWISE

    class WrappedModel(model_class, RecBoleModel):
        unwrapped_class = model_class
        type = ModelType.TRADITIONAL if is_closed_form else ModelType.GENERAL
        input_type = getattr(model_class, "input_type", default_input_type)

        def __init__(self, config: Config, dataset: Dataset) -> None:
            if not has_spectral_model(config) and config.model == model_class.__name__:
                raise SpectralError(
                    f"RecBole resolved the name {config.model} to the plugin's model instead of "
                    "your class: construct the model directly, or rename the class"
                )
            # The inherited `calculate_loss` reads (user, positive, negative) triples, which RecBole
            # provides only for PAIRWISE. A closed-form model does not read its batches.
            needs_custom_loss = not is_closed_form and self.input_type != InputType.PAIRWISE
            if needs_custom_loss and not self.has_override("calculate_loss"):
                raise SpectralError(
                    f"{self.__class__.__name__} has input_type {self.input_type.name}, but the "
                    "inherited loss is PAIRWISE: override calculate_loss"
                )
            configure_allocator()
            options = self.options_class.from_config(config)
            super().__init__(
                extract_interactions(dataset), options, config["device"], config["seed"]
            )
            self.USER_ID = config["USER_ID_FIELD"]
            self.ITEM_ID = config["ITEM_ID_FIELD"]
            self.NEG_ITEM_ID = config["NEG_PREFIX"] + self.ITEM_ID
            self.logger = logging.getLogger()
            self.holdout_strategy = HoldoutStrategy(
                infer_dataset_holdout_type(config, dataset), bool(config["repeatable"])
            )
            if features := get_item_features(dataset):
                self.set_item_features(features, get_item_map(dataset))
            self.initialize_weights()

        @override
        def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
            # Pickle a call of `create_recbole_class` instead of a reference to this class, which
            # may not exist in the process that unpickles the model.
            if self.__class__ is not WrappedModel:
                return super().__reduce_ex__(protocol)
            return _create_uninitialized_model, (model_class,), self.__getstate__()

    WrappedModel.__name__ = WrappedModel.__qualname__ = model_class.__name__
    # Make the class a global of this module, because pickle finds a class by module and name.
    globals().setdefault(model_class.__name__, WrappedModel)
    return WrappedModel


def _create_uninitialized_model(model_class: type) -> RecBoleModel:
    return object.__new__(create_recbole_class(model_class))
