"""The filter and the statistics that AutoPSGE derives from one set of interactions.

`history_features` defines the feature groups, and `response` defines the filter and its bands.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from recbole_spectral.data.csr import (
    compute_degrees,
    filter_entries,
    select_users,
    to_count_matrix,
    with_values,
)
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import TimeScale, drop_repeats
from recbole_spectral.math.content import ContentSimilarity
from recbole_spectral.math.dense import DotProducts
from recbole_spectral.math.graph_filters import GraphFilter
from recbole_spectral.math.row_products import compute_product_at, keep_largest_entries
from recbole_spectral.models.autopsge.history_features import (
    CONTENT_GROUPS,
    HistoryFeatures,
    compute_transitions,
    compute_trends,
)
from recbole_spectral.models.autopsge.local import LocalBasis, PoolSelector
from recbole_spectral.models.autopsge.response import FilterBasis, compute_band_edges
from recbole_spectral.progress import track_progress
from recbole_spectral.ranking.scorer import compute_batch_size
from recbole_spectral.runtime.threads import make_slices, map_in_threads

# The reranker has a norm and a cosine for the singular vectors of the first 2, 4 and 6 bands.
LEADING_BAND_COUNTS = (2, 4, 6)
_MAX_BATCH_SIZE = 256  # Users.
# The reranker's candidates are selected with only the leading bands. Their (items, rank) matrix
# may have this many entries, or `_MIN_APPROXIMATE_RANK` columns if that is more.
_APPROXIMATE_ENTRY_LIMIT = 1 << 22
_MIN_APPROXIMATE_RANK = 128
_SUCCESSOR_COUNT = 400  # The number of successors, and of predecessors, that are stored per item.
_MIN_SOURCE_WEIGHT = 1e-3  # A history item with a lower recency weight starts no transitions.
_RECENT_AGE_SCALE = 0.05  # The decay scale of `recent_matrix`, as a fraction of the time span.
# This count is added to both sides of an item's repeat rate, to keep it near 1 for a rare item.
_REPEAT_PSEUDOCOUNT = 3


@dataclass(frozen=True)
class InteractionStatistics:
    """The data that scoring needs. Each property is computed at its first use.

    Attributes:
        interactions: The training rows.
        basis: The filter basis of those rows.
        response: The coefficients of the filter. It also determines the device and the dtype.
        beta_tilde: The popularity exponent of the filter.
        time_scale: The current time, and the units of ages and weights.
        groups: The feature groups in use.
        counts_repeats: Whether trends, transitions and repeat rates count every row of a (user,
            item) pair, instead of each pair once. It is True only for checkpoint formats 1 and 2.
        feature_matrix: The encoded item features, if there are any.
    """

    interactions: Interactions
    basis: FilterBasis
    response: Tensor
    beta_tilde: float
    time_scale: TimeScale
    groups: Collection[str]
    counts_repeats: bool = False
    feature_matrix: sp.csr_array | None = None

    @property
    def batch_size(self) -> int:
        """The number of users that are scored together."""
        if isinstance(self.basis, LocalBasis):
            return _MAX_BATCH_SIZE
        return min(
            _MAX_BATCH_SIZE, compute_batch_size(self.interactions.shape[1], self.response.device)
        )

    @cached_property
    def graph_filter(self) -> GraphFilter:
        """The filter of `response` and `beta_tilde`."""
        return self.basis.build_filter(self.response, self.beta_tilde)

    @cached_property
    def content(self) -> ContentSimilarity:
        """The similarity of the items' features."""
        return ContentSimilarity(self.basis.gram.matrix.create_like(self.feature_matrix))

    @cached_property
    def approximate_band_count(self) -> int:
        """The number of leading bands with which the reranker's candidates are generated."""
        item_count, rank = self.basis.svd.right_vectors.shape
        max_rank = max(_MIN_APPROXIMATE_RANK, _APPROXIMATE_ENTRY_LIMIT // item_count)
        if isinstance(self.basis, LocalBasis):
            max_rank = rank
        return max(1, sum(edge <= max_rank for edge in compute_band_edges(rank)[1:]))

    @cached_property
    def approximate_products(self) -> DotProducts:
        """The dot products with the item vectors of the first `approximate_band_count` bands."""
        vectors = self.graph_filter.item_vectors
        rank = compute_band_edges(vectors.shape[1])[self.approximate_band_count]
        return DotProducts(vectors[:, :rank].contiguous(), _MAX_BATCH_SIZE)

    @cached_property
    def _counted_interactions(self) -> Interactions:
        """The last row of each pair, or all rows if `counts_repeats` is set.

        With one row per pair, a single user's repeats cannot dominate a statistic of all users.
        """
        return self.interactions if self.counts_repeats else drop_repeats(self.interactions)

    @cached_property
    def trends(self) -> Tensor:
        """The features of the group "trend", shape (items, 4)."""
        return self.to_tensor(
            compute_trends(self.interactions, self.time_scale, self.counts_repeats)
        )

    @cached_property
    def _transition_matrices(self) -> list[sp.csr_array]:
        """Each item's top successors and top predecessors, multiplied by their d_i^beta_tilde."""
        counts = compute_transitions(self._counted_interactions)
        item_scale = self.graph_filter.output_scale.cpu().numpy()
        matrices = []
        for directed_counts in (counts, counts.T.tocsr()):
            largest = keep_largest_entries(directed_counts, _SUCCESSOR_COUNT)
            matrices.append(with_values(largest, largest.data * item_scale[largest.indices]))
        return matrices

    @cached_property
    def _identity(self) -> sp.csr_array:
        return sp.eye_array(self.interactions.shape[1], format="csr", dtype="f4")

    @cached_property
    def item_features(self) -> Tensor:
        """The reranker's item features, shape (items, 5 or 6).

        The first three columns are the log norm of the item's vector in the first n bands, for
        each n in `LEADING_BAND_COUNTS`. Then follow the log of its degree d_i, the mean log degree
        of its users and, with the group "repeats", the log of its repeat rate, which is
        (d_i + repeats) / d_i with pseudocounts.
        """
        user_degrees, item_degrees = compute_degrees(self.basis.history)
        vectors = self.basis.svd.right_vectors
        edges = compute_band_edges(vectors.shape[1])
        log_norms = [
            (vectors[:, : edges[count]].norm(dim=1) + 1e-4).log() for count in LEADING_BAND_COUNTS
        ]
        columns = [
            np.log(item_degrees.clip(1)),
            self.basis.history.T @ np.log(user_degrees.clip(1)) / item_degrees.clip(1),
        ]
        if "repeats" in self.groups:
            smoothed_degrees = item_degrees + _REPEAT_PSEUDOCOUNT
            columns.append(
                np.log((smoothed_degrees + self._compute_item_repeats()) / smoothed_degrees)
            )
        return torch.stack([*log_norms, *map(self.to_tensor, columns)], 1)

    def _compute_item_repeats(self) -> NDArray:
        """For each item, count the users who have it in more than one row.

        If `counts_repeats` is set, count all of those users' rows after the first instead.
        """
        row_counts = to_count_matrix(self.interactions)
        repeats = row_counts.data - 1 if self.counts_repeats else row_counts.data > 1
        return np.bincount(row_counts.indices, repeats, row_counts.shape[1])

    @cached_property
    def item_log_ages(self) -> Tensor:
        """The log ages of each item's oldest and newest rows, shape (items, 2)."""
        ages = self.time_scale.compute_ages(self.interactions)
        oldest = np.zeros(self.interactions.shape[1])
        newest = np.ones(self.interactions.shape[1])
        np.maximum.at(oldest, self.interactions.items, ages)
        np.minimum.at(newest, self.interactions.items, ages)
        return self.to_tensor(np.log(np.stack([oldest, newest], 1) + 1e-3))

    @cached_property
    def recent_matrix(self) -> sp.csr_array:
        """The normalized matrix D_U^-alpha R D_I^-beta, with each entry decayed by its age."""
        rows = self._counted_interactions
        decays = np.exp(-self.time_scale.compute_ages(rows) / _RECENT_AGE_SCALE).astype("f4")
        decay_matrix = sp.csr_array((decays, (rows.users, rows.items)), rows.shape)
        return self.basis.gram.matrix.scipy_matrix.multiply(decay_matrix).tocsr()

    def to_tensor(self, values: ArrayLike) -> Tensor:
        """Copy `values` to the device and dtype of the model."""
        return self.response.new_tensor(values)

    def create_pool_selector(self, trend: Tensor | None) -> PoolSelector | None:
        """Create the selector of pools under the factors `trend`, or None if scoring is exact."""
        return PoolSelector(self.basis, trend) if isinstance(self.basis, LocalBasis) else None

    def build_histories(
        self, users: NDArray, interactions: Interactions | None = None
    ) -> HistoryFeatures:
        """Build the histories of `users` from `interactions`, by default the training rows."""
        rows = select_users(self.interactions if interactions is None else interactions, users)
        return HistoryFeatures.from_interactions(rows, self.time_scale, self.groups)

    def compute_successor_scores(
        self, histories: HistoryFeatures, weights: NDArray
    ) -> sp.csr_array:
        """Score the items that follow or precede the last items of each history.

        Args:
            histories: Must have the group "transitions".
            weights: The weights of that group's two columns, shape (2, 2). Row 0 applies to the
                successors, and row 1 to the predecessors.

        Returns:
            Shape (users, items).
        """
        sources, source_features = _select_transition_sources(histories)
        forward, backward = (
            with_values(sources, source_features @ direction_weights) @ matrix
            for direction_weights, matrix in zip(weights, self._transition_matrices, strict=True)
        )
        return forward + backward

    def compute_content_scores(self, histories: sp.csr_array) -> Tensor:
        """Compute the similarity of each item to weighted histories, times d_i^beta_tilde."""
        return self.content.compute_scores(histories).mul_(self.graph_filter.output_scale)

    def compute_additive_features(
        self, histories: HistoryFeatures, group: str, candidates: Tensor
    ) -> Tensor:
        """Compute the features of a group that is added to the filter's score.

        Args:
            histories: Must have `group`.
            group: "transitions", which scores the successors and predecessors of the history's
                items; one of `CONTENT_GROUPS`, which score similar items; or "repeats" or "habits",
                which score the history's items themselves.
            candidates: Item indices, shape (users, candidates).

        Returns:
            Shape (users, candidates, features of the group).
        """
        if group in CONTENT_GROUPS:
            weights = histories.features[group]
            similarities = self.content.compute_scores_at(histories.matrix, weights, candidates)
            return similarities * self.graph_filter.output_scale[candidates][..., None]
        if group != "transitions":
            features = self.gather_entries(histories.matrix, histories.features[group], candidates)
            return features.to(self.response)
        sources, source_features = _select_transition_sources(histories)
        by_direction = [
            compute_product_at(sources, source_features, matrix, candidates)
            for matrix in self._transition_matrices
        ]
        return torch.cat(by_direction, 2).to(self.response)

    def gather_entries(self, matrix: sp.csr_array, values: NDArray, items: Tensor) -> Tensor:
        """Look up values of a sparse matrix's entries.

        Args:
            matrix: The sparsity pattern, shape (users, all items).
            values: Shape (entries of `matrix`, columns).
            items: Item indices, shape (users, selected items).

        Returns:
            Shape (users, selected items, columns), with 0 where `matrix` has no entry.
        """
        return compute_product_at(matrix, values, self._identity, items)

    def map_batches[Result](
        self, function: Callable[[NDArray], Result | None], users: NDArray, description: str
    ) -> Iterator[Result]:
        """Apply `function` to batches of `users` in threads, and drop the results that are None.

        Args:
            function: Receives the user indices of one batch.
            users: The user indices of all batches.
            description: The label of the progress bar.
        """
        batches = [users[rows] for rows in make_slices(len(users), self.batch_size)]
        results = map_in_threads(function, batches, self.response.device)
        tracked_results = track_progress(results, description, len(batches))
        return (result for result in tracked_results if result is not None)


def _select_transition_sources(histories: HistoryFeatures) -> tuple[sp.csr_array, NDArray]:
    """Select the recent pairs and their features of the group "transitions"."""
    features = histories.features["transitions"]
    is_recent = features[:, -1] >= _MIN_SOURCE_WEIGHT
    return filter_entries(histories.matrix, is_recent), features[is_recent]
