"""The debiasing baselines of the r-AdjNorm paper. Each replaces one step of a graph model.

In the formulas, y_ui is the dot product of the final embeddings e_u and e_i, and d_i is the degree
of item i.
"""

from typing import ClassVar, override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from recbole_spectral.config.model_options import DebiasOptions
from recbole_spectral.data.csr import compute_degrees, expand_row_indices
from recbole_spectral.math.losses import compute_squared_correlation
from recbole_spectral.math.propagation import compute_keep_probabilities, drop_edges
from recbole_spectral.models.fit_state import StrengthSearch
from recbole_spectral.models.objective import ScoredPairs, TrainingBatch

# PPNW divides by at least this variance, which is 0 for a user whose items have equal degrees.
_MIN_NOVELTY_VARIANCE = 1e-6


class Debias(torch.nn.Module):
    """The steps that a debiasing method can replace. The defaults apply no debiasing.

    Args:
        options: The debiasing keys.
        history: R, of shape (n_users, n_items).
        dimension: The size of the final embeddings.

    Attributes:
        drops_edges: Whether training uses `sample_training_edges`.
        reranks: Whether scoring uses `rerank`.
        strength_search: Set if the strength acts only at inference, and has no default.
        keep_probabilities: By item, the weight of its edges outside training. None means 1.
    """

    drops_edges: ClassVar[bool] = False
    reranks: ClassVar[bool] = False
    strength_search: ClassVar[StrengthSearch | None] = None
    keep_probabilities: np.ndarray | None = None

    def __init__(self, options: DebiasOptions, history: sp.csr_array, dimension: int) -> None:
        super().__init__()
        self.options = options
        self.build_statistics(history)

    def build_statistics(self, history: sp.csr_array) -> None:
        """Compute and store the statistics of R that the method needs."""

    def register_statistics(self, **arrays: np.ndarray) -> None:
        """Store `arrays` as buffers, which move with the model but are not in its checkpoints."""
        like = next(self.buffers(), torch.empty(0))  # A replacement keeps the device and dtype.
        for name, array in arrays.items():
            self.register_buffer(name, like.new_tensor(array), persistent=False)

    def sample_training_edges(
        self, history: sp.csr_array, generator: torch.Generator | None = None
    ) -> sp.csr_array:
        """Return the edges of `history` that one epoch propagates over."""
        return history

    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        """Compute the mean ranking loss of `batch`, by default BPR."""
        return batch.compute_bpr_loss()

    def transform_user_embeddings(self, embeddings: Tensor, strength: float | None) -> Tensor:
        """Convert final user embeddings to the user factors. `strength` is as in `rerank`."""
        return embeddings

    def transform_item_embeddings(self, embeddings: Tensor) -> Tensor:
        """Convert final item embeddings to the item factors of the scores."""
        return embeddings

    def rerank(self, scores: Tensor, histories: sp.csr_array, strength: float | None) -> Tensor:
        """Adjust the scores of a batch of users, possibly in place.

        Args:
            scores: Shape (batch_size, n_items).
            histories: The users' binary histories, with the same shape.
            strength: The explicit or calibrated strength, or None before calibration.
        """
        return scores


class Reg(Debias):
    """Regularization: adds strength * Pearson(y_ui, d_i)^2 over the batch's positives to BPR."""

    item_degrees: Tensor

    @override
    def build_statistics(self, history: sp.csr_array) -> None:
        self.register_statistics(item_degrees=compute_degrees(history)[1])

    @override
    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        pairs = batch.positives
        degrees = self.item_degrees[pairs.items]
        penalty = compute_squared_correlation(pairs.scores, degrees, pairs.weights)
        return super().compute_objective(batch) + self.options.strength * penalty


class PPNW(Debias):
    """Personalized pairwise novelty weighting of the BPR loss.

    An item's novelty is theta_i = log(pair_count / d_i). With theta_u and sigma_u^2 as its mean and
    variance over the history of user u, the weight of a triple (u, i, j) is

        1 + strength (pi_ui - pi_uj)
        pi_ui = minmax(theta_i)^ppnw_exponent exp(-(theta_u - theta_i)^2 / (2 ppnw_width sigma_u^2))
    """

    item_novelty: Tensor  # theta_i
    scaled_novelty: Tensor  # minmax(theta_i)^ppnw_exponent
    user_novelty: Tensor  # theta_u
    bandwidths: Tensor  # 2 ppnw_width sigma_u^2

    @override
    def build_statistics(self, history: sp.csr_array) -> None:
        user_degrees, item_degrees = compute_degrees(history)
        pair_users = expand_row_indices(history)

        def compute_user_means(pair_values: np.ndarray) -> np.ndarray:
            return np.bincount(pair_users, pair_values, len(user_degrees)) / user_degrees.clip(1)

        item_novelty = np.log(history.nnz / item_degrees.clip(1))
        pair_novelty = item_novelty[history.indices]
        user_novelty = compute_user_means(pair_novelty)
        variances = compute_user_means((pair_novelty - user_novelty[pair_users]) ** 2)
        scaled_novelty = (item_novelty - pair_novelty.min()) / (np.ptp(pair_novelty) or 1)
        self.register_statistics(
            item_novelty=item_novelty,
            scaled_novelty=scaled_novelty.clip(max=1) ** self.options.ppnw_exponent,
            user_novelty=user_novelty,
            bandwidths=2 * self.options.ppnw_width * variances.clip(_MIN_NOVELTY_VARIANCE),
        )

    @override
    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        offsets = self._compute_offsets(batch.positives), self._compute_offsets(batch.negatives)
        return batch.compute_bpr_loss(offsets)

    def _compute_offsets(self, pairs: ScoredPairs) -> Tensor:
        """Compute strength * pi for each pair."""
        distances = (self.user_novelty[pairs.users] - self.item_novelty[pairs.items]).square_()
        similarities = distances.div_(-self.bandwidths[pairs.users]).exp_()
        return similarities.mul_(self.options.strength * self.scaled_novelty[pairs.items])


class PC(Debias):
    """Popularity compensation, which adjusts the scores of a trained model.

    With s = sigmoid(y_u), b as `pc_preference`, and norms over the items outside u's history,

        scores = s + strength C |s| / |C|          C_i = (b s_i + 1 - b) / d_i

    The strength has no default. The scores are unchanged until it is set or calibrated.
    """

    reranks = True
    strength_search = StrengthSearch(max_strength=4, max_cost=0.02)
    inverse_degrees: Tensor

    @override
    def build_statistics(self, history: sp.csr_array) -> None:
        self.register_statistics(inverse_degrees=1 / compute_degrees(history)[1].clip(1))

    @override
    def rerank(self, scores: Tensor, histories: sp.csr_array, strength: float | None) -> Tensor:
        if strength is None:
            return scores
        preference = self.options.pc_preference
        scores.sigmoid_()
        compensation = torch.addcmul(
            (1 - preference) * self.inverse_degrees, scores, preference * self.inverse_degrees
        )
        seen_pairs = tuple(
            torch.from_numpy(indices).long().to(scores.device) for indices in histories.nonzero()
        )

        def compute_unseen_norms(matrix: Tensor) -> Tensor:
            seen_values = matrix[seen_pairs]  # Restoring them is faster than a masked copy.
            matrix[seen_pairs] = 0
            norms = torch.linalg.vector_norm(matrix[:, 1:], dim=1, keepdim=True)
            matrix[seen_pairs] = seen_values
            return norms

        # Both norms are 0 for a user whose history contains all items.
        ratios = compute_unseen_norms(scores) / compute_unseen_norms(compensation).clamp_min(1e-30)
        return scores.addcmul_(compensation, ratios, value=strength)


class DegDrop(Debias):
    """Degree-based edge dropout.

    Each epoch drops the fraction `strength` of the edges, and samples the remaining ones in
    proportion to 1 / d_i. The scores use the expectation of that graph, because the full graph
    would restore the edges of popular items.
    """

    drops_edges = True

    @override
    def build_statistics(self, history: sp.csr_array) -> None:
        self.keep_probabilities = compute_keep_probabilities(
            compute_degrees(history)[1], self.options.strength
        )

    @override
    def sample_training_edges(
        self, history: sp.csr_array, generator: torch.Generator | None = None
    ) -> sp.csr_array:
        edge_weights = 1 / compute_degrees(history)[1][history.indices]
        return drop_edges(history, self.options.strength, edge_weights, generator)


class MACR(Debias):
    """Model-agnostic counterfactual reasoning.

    With the gate g_ui = sigmoid(w_U . e_u) sigmoid(w_I . e_i), the loss is the binary cross-entropy
    of the logits y_ui g_ui, plus the weighted cross-entropies of w_I . e_i and of w_U . e_u. The
    scores are (y_ui - strength) g_ui. The strength has no default, because the scale of y_ui varies
    tenfold between datasets.

    Attributes:
        gates: The rows w_U and w_I, of shape (2, dimension).
    """

    # At strength 0 the item gate favors popular items, so the cost limit is above that of PC.
    strength_search = StrengthSearch(max_strength=256, max_cost=0.05)

    def __init__(self, options: DebiasOptions, history: sp.csr_array, dimension: int) -> None:
        super().__init__(options, history, dimension)
        self.gates = torch.nn.Parameter(torch.zeros(2, dimension))

    @override
    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        user_logits = batch.embeddings[0] @ self.gates[0]
        item_logits = batch.embeddings[1] @ self.gates[1]

        def compute_cross_entropy(pairs: ScoredPairs, sign: int) -> Tensor:
            """Compute the three terms for the label 1 if `sign` is -1, or 0 if it is 1."""
            users = user_logits.take(pairs.user_rows)
            items = item_logits.take(pairs.item_rows)
            return pairs.compute_mean(
                softplus(pairs.scores * (sign * items.sigmoid()) * users.sigmoid())
                + self.options.macr_item_weight * softplus(sign * items)
                + self.options.macr_user_weight * softplus(sign * users)
            )

        positive_loss = compute_cross_entropy(batch.positives, sign=-1)
        return (positive_loss + compute_cross_entropy(batch.negatives, sign=1)) / 2

    @override
    def transform_user_embeddings(self, embeddings: Tensor, strength: float | None) -> Tensor:
        return _apply_gate(embeddings, self.gates[0], -(strength or 0))

    @override
    def transform_item_embeddings(self, embeddings: Tensor) -> Tensor:
        return _apply_gate(embeddings, self.gates[1], 1)


def _apply_gate(embeddings: Tensor, gate: Tensor, bias: float) -> Tensor:
    """Append `bias` to each row and scale it by its gate, so that MACR's score is a dot product."""
    return pad(embeddings, (0, 1), value=bias) * (embeddings @ gate).sigmoid()[:, None]


# By value of the key `debias`.
METHODS: dict[str | None, type[Debias]] = {
    None: Debias,
    "ns": Debias,  # Only the sampler differs: it draws negatives in proportion to d_i^strength.
    "reg": Reg,
    "ppnw": PPNW,
    "pc": PC,
    "degdrop": DegDrop,
    "macr": MACR,
}
