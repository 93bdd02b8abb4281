"""Compose the rerankers that a novelty setting and category caps require."""

from dataclasses import dataclass, replace
from functools import cached_property

from numpy.typing import NDArray

from recbole_spectral.data.item_features import CategoryCaps
from recbole_spectral.ranking.rerankers.base import Reranker
from recbole_spectral.ranking.rerankers.ordering import OrderWeight, PruOrderReranker
from recbole_spectral.ranking.rerankers.selection import UtilitySelector, compute_item_novelty


@dataclass(frozen=True)
class RerankerFactory:
    """Creates rerankers from the degrees of a model's training data."""

    user_degrees: NDArray
    item_degrees: NDArray

    @cached_property
    def item_novelty(self) -> NDArray:
        """The novelty of each item."""
        return compute_item_novelty(self.user_degrees, self.item_degrees)

    @cached_property
    def _float_degrees(self) -> NDArray:
        return self.item_degrees.astype("f4")  # A kernel would convert integers at each call.

    def create_reranker(
        self, weight: float, order_weight: OrderWeight, caps: CategoryCaps | None
    ) -> Reranker | None:
        """Return None if nothing is reranked. See `NoveltySetting` for the arguments."""
        selector = UtilitySelector(weight, self.item_novelty, caps)
        if order_weight == 0 or (order_weight == "auto" and not weight):
            return selector if weight or caps else None
        base_selector = replace(selector, weight=0)
        return PruOrderReranker(selector, base_selector, self._float_degrees, order_weight)
