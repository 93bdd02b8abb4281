"""The result of evaluating a model on one split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.math.sparse import has_entries

Metrics = dict[str, float]


@dataclass(frozen=True)
class LabeledItems:
    """Ranked items with their relevance labels, on the CPU.

    Attributes:
        items: Item IDs of shape (users, K), with PADDING in empty slots.
        hits: The same shape: whether each item is relevant.
        relevant_counts: Each user's total number of relevant items.
    """

    items: Tensor
    hits: Tensor
    relevant_counts: NDArray

    @classmethod
    def from_matrix(cls, items: Tensor, relevant: sp.csr_array, users: NDArray) -> Self:
        """Mark `items[r, c]` as a hit if it is an entry of row `users[r]` of `relevant`."""
        counts = np.diff(relevant.indptr)[users].astype(np.int64)
        return cls(items.cpu(), has_entries(relevant, users, items).cpu(), counts)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches of users."""
        return cls(
            torch.cat([batch.items for batch in batches]),
            torch.cat([batch.hits for batch in batches]),
            np.concatenate([batch.relevant_counts for batch in batches]),
        )

    def select_rows(self, rows: NDArray) -> Self:
        """Return the users that an index array or a mask selects."""
        return type(self)(self.items[rows], self.hits[rows], self.relevant_counts[rows])

    def truncate(self, k: int) -> Self:
        """Return a view of the first `k` items of each user."""
        return type(self)(self.items[:, :k], self.hits[:, :k], self.relevant_counts)

    def compute_accuracy(self, metric: str) -> NDArray:
        """Return each user's value of a metric in ACCURACY_METRICS, at the full list length."""
        return ACCURACY_METRICS[metric](self.hits.numpy(), self.relevant_counts)[:, -1]


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one split, and the recommendations that they were computed from.

    Attributes:
        metrics: The value of each metric key, such as "ndcg@10".
        items_by_k: The recommendations at each K, if a metric needs them. After reranking, a
            shorter list need not be a prefix of a longer one.
        baseline_items: The recommendations without reranking, if the model reranks.
        resources: The other inputs of the metrics, such as the degrees, by RecBole's keys.
    """

    metrics: Metrics = field(default_factory=dict)
    items_by_k: Mapping[int, LabeledItems] = field(default_factory=dict)
    baseline_items: LabeledItems | None = None
    resources: Mapping[str, Any] = field(default_factory=dict)

    def compute_reranking_cost(self, metric: str, k: int) -> float:
        """Return the fraction of `metric` at `k` that reranking loses."""
        assert self.baseline_items
        accuracy = self.items_by_k[k].compute_accuracy(metric).mean()
        baseline_accuracy = self.baseline_items.truncate(k).compute_accuracy(metric).mean()
        return compute_relative_loss(float(accuracy), float(baseline_accuracy))


def compute_relative_loss(accuracy: float, baseline_accuracy: float) -> float:
    """Return 1 - accuracy / baseline_accuracy to 4 decimals, or 0 if the baseline is 0."""
    return round(1 - accuracy / baseline_accuracy, 4) if baseline_accuracy else 0.0
