"""LightGCN and LR-GCCF on the r-AdjNorm graph."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.config.model_options import AdjNormOptions
from recbole_spectral.config.options import Options
from recbole_spectral.data.csr import compute_degree_power, scale_matrix
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.math.propagation import Graph, NodeRows, compute_weighted_degrees, propagate
from recbole_spectral.math.sparse import select_rows
from recbole_spectral.models.base import TrainableModel
from recbole_spectral.models.graph.debias import METHODS
from recbole_spectral.models.graph.triple_batch import TripleBatch
from recbole_spectral.models.objective import Embeddings, TrainingBatch
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer
from recbole_spectral.runtime.memory import require_memory


class AdjNormLightGCN(TrainableModel):
    """LightGCN with r-AdjNorm, a normalization whose exponent r controls popularity bias.

    With the adjacency matrix `A = [[0, R], [R^T, 0]]`, its degree matrix D, and L = `n_layers`,

        S = D^-r A D^-(1-r)
        E^(l) = S E^(l-1)                  each of shape (n_users + n_items, embedding_size)
        E = mean(E^(0), ..., E^(L))
        y_ui = E_u . E_i

    The weights are E^(0). r = 0.5 is standard LightGCN, and novelty increases with r.

    Args:
        interactions: The training rows.
        options: The keys `r`, `n_layers`, `embedding_size`, `reg_weight` and `train_sampling`, and
            `debias` with the keys of its methods.
        device: The device of the training.
        seed: The seed of the initial weights and of the sampling in `Recommender.fit`.

    Attributes:
        user_embedding: The users' rows of E^(0), of shape (n_users, embedding_size).
        item_embedding: The items' rows of E^(0), of shape (n_items, embedding_size).
    """

    options_class: ClassVar[type[Options]] = AdjNormOptions
    checkpoint_attributes = TrainableModel.checkpoint_attributes | {
        "pc_strength": "fit_state.debias_strength",
        "whole_graph": "scores_on_full_graph",
    }
    self_loops: ClassVar[bool] = False
    # The names in `get_or_compute` of the random graphs, which are resampled in each epoch.
    per_epoch_cache_keys: ClassVar[tuple[str, ...]] = ("training_graphs",)
    # Whether DegDrop scores with edge weights of 1, instead of each edge's probability of being
    # kept. It is True only for a checkpoint of format 1.
    scores_on_full_graph = False

    @override
    def build(self) -> None:
        """Create `user_embedding`, `item_embedding` and the debiasing method.

        Raises:
            SpectralError: Training does not fit in the available memory, or a degree to the power
                `r` is beyond float32 range.
        """
        self.validate_exponents(self.options.r, self.options.r)
        self.require_training_memory(batch_size=0)
        self.user_embedding, self.item_embedding = (
            torch.nn.Embedding.from_pretrained(  # The constructor would draw random numbers.
                torch.zeros(count, self.options.embedding_size), freeze=False
            )
            for count in (self.n_users, self.n_items)
        )
        final_row = self.combine([self.user_embedding.weight[:1]] * (self.options.n_layers + 1))
        self.debias = METHODS[self.options.debias](self.options, self.history, final_row.shape[1])
        self.other_parameter_name.append("epoch_counts")
        self.has_vectors = not self.debias.reranks
        if self.debias.strength_search:
            self.strength_search = self.debias.strength_search
            self.fit_state.calibrates_debias = self.options.debias_strength is None
            self.other_parameter_name.append("pc_strength")
        if self.debias.drops_edges:
            self.resamples_graphs = True
            self.other_parameter_name.append("whole_graph")

    @override
    @torch.no_grad()
    def initialize_weights(self, generator: torch.Generator | None = None) -> None:
        self.generator = generator
        embeddings = (self.user_embedding.weight, self.item_embedding.weight)
        # The normal draws are overwritten below. They only advance the generator as RecBole's
        # LightGCN does, so that a seed produces the same weights in both models.
        for weights in embeddings:
            weights.normal_(generator=generator)
        for weights in (*embeddings, *self.debias.parameters()):
            torch.nn.init.xavier_uniform_(weights, generator=generator)
        if self.previous_model:
            self._copy_previous_weights()

    def _copy_previous_weights(self) -> None:
        """Copy the weights of `previous_model`. New users and items keep their initial weights."""
        user_counts = ((self.n_users,), (self.previous_model.n_users,))
        for weights, source in zip(
            self.parameters(), self.previous_model.parameters(), strict=True
        ):
            # A subclass's parameter with one row per user is recognized by its shape.
            is_per_user = (weights.shape[:1], source.shape[:1]) == user_counts
            if is_per_user and weights is not self.item_embedding.weight:
                source = source[self.previous_user_rows]
            weights[tuple(slice(size) for size in source.shape)] = source

    def estimate_memory(self, batch_size: int) -> float:
        """Estimate the peak memory of training, in bytes.

        Args:
            batch_size: The number of triples per step.
        """
        layer_count = self.options.n_layers + 1
        # Per node, there are 6 embedding rows for the weights, Adam's moments and temporaries, and
        # 2 for each layer and its gradient. A triple needs about 9 rows per layer.
        node_rows = (self.n_users + self.n_items) * (6 + 2 * layer_count)
        batch_rows = 9 * min(batch_size, self.history.nnz) * layer_count
        # An embedding row is float32. The graph and the triples need 160 bytes per pair.
        return 4 * self.options.embedding_size * (node_rows + batch_rows) + 160 * self.history.nnz

    @override
    def require_training_memory(self, batch_size: int) -> None:
        hint = "lower embedding_size, n_layers or train_batch_size"
        require_memory(self.estimate_memory(batch_size), self.device, type(self).__name__, hint)

    @override
    def replace_history(self, interactions: Interactions) -> None:
        super().replace_history(interactions)
        self.debias.build_statistics(self.history)

    @override
    def train(self, mode: bool = True) -> Self:
        if mode:  # Trainers call `train()` at the start of each epoch.
            for name in self.per_epoch_cache_keys:
                self._cache.pop(name, None)
        return super().train(mode)

    @property
    @override
    def is_in_custom_training_step(self) -> bool:
        return (
            self.training
            and torch.is_grad_enabled()
            and self.has_override("forward", "compute_objective", "loss", "calculate_loss")
        )

    # Propagation

    @property
    def keep_probabilities(self) -> np.ndarray | None:
        """By item, the weight of its edges in the graph that is used for scoring. None means 1."""
        return None if self.scores_on_full_graph else self.debias.keep_probabilities

    def compute_normalization(self, degrees: NDArray) -> tuple[NDArray, NDArray]:
        """Compute the diagonals of L and R in `S = L A R`, for the users or for the items.

        Args:
            degrees: The degrees of those nodes, including self-loops. Some are 0.

        Returns:
            The finite factor on the messages that each node receives, `degrees ** -r`, and on
                those that it sends, `degrees ** (r - 1)`.
        """
        r = self.options.r
        return compute_degree_power(degrees, -r), compute_degree_power(degrees, r - 1)

    def build_graph(
        self, history: sp.csr_array, keep_probabilities: np.ndarray | None = None
    ) -> Graph:
        """Build S on the device and in the dtype of the model.

        Args:
            history: The edges: R, or a subgraph of it.
            keep_probabilities: By item, the weight of each of its edges. The default is 1.
        """
        weight = self.user_embedding.weight
        return Graph(
            history,
            self.compute_normalization,
            self.self_loops,
            weight.device,
            weight.dtype,
            keep_probabilities,
        )

    def get_graphs(self) -> list[Graph]:
        """Return the graph of each layer of `forward`."""
        if self.debias.drops_edges and self.is_in_custom_training_step:
            return self.get_training_graphs()
        return self.get_or_compute(
            "graphs",
            lambda: (
                [self.build_graph(self.history, self.keep_probabilities)] * self.options.n_layers
            ),
            self.scores_on_full_graph,
        )

    def get_training_graphs(self) -> list[Graph]:
        """Return the graph of each layer in this epoch's loss."""
        if not self.debias.drops_edges:
            return self.get_graphs()
        return self.get_or_compute("training_graphs", self._sample_training_graphs)

    def _sample_training_graphs(self) -> list[Graph]:
        edges = self.debias.sample_training_edges(self.history, self.generator)
        return [self.build_graph(edges)] * self.options.n_layers

    def layers(
        self, graphs: list[Graph], rows: NodeRows = (None, None)
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Propagate the weights E^(0) through `E^(l) = S_l E^(l-1)`, differentiably.

        Args:
            graphs: The normalized adjacency matrices S_1 to S_L.
            rows: The user indices and the item indices to return. None selects all.

        Returns:
            E^(0) to E^(L) for the users, and the same for the items. Each tensor has shape
                (row_count, embedding_size).
        """
        return propagate(graphs, self.user_embedding.weight, self.item_embedding.weight, rows)

    def combine(self, layers: list[Tensor]) -> Tensor:
        """Combine the layers of the users, or of the items, into the final embeddings.

        Args:
            layers: E^(0) to E^(L), each of shape (row_count, embedding_size).

        Returns:
            Their mean, of shape (row_count, embedding_size).
        """
        total = layers[0].clone()  # Accumulating in place avoids a stacked copy of all layers.
        for layer in layers[1:]:
            total += layer
        return total.div_(len(layers))

    @override
    def forward(self) -> tuple[Tensor, Tensor]:
        """Compute the final embeddings E by applying `combine` to the result of `layers`.

        Returns:
            Tensors of shapes (n_users, dimension) and (n_items, dimension), where `combine`
                determines the dimension.
        """
        user_layers, item_layers = self.layers(self.get_graphs())
        return self.combine(user_layers), self.combine(item_layers)

    # Scoring

    @property
    def _inference_strength(self) -> float | None:
        """The key `debias_strength`, or else its calibrated value."""
        explicit_strength = self.options.debias_strength
        return self.fit_state.debias_strength if explicit_strength is None else explicit_strength

    @override
    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        return self.forward()

    @override
    def compute_similarity_vectors(self) -> Tensor:
        return self.forward()[1]

    @override
    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Compute the factors: the result of `forward`, gated and extended under `debias: macr`.

        Returns:
            Tensors of shapes (n_users, dimension) and (n_items, dimension).
        """
        user_embeddings, item_embeddings = self.forward()
        return (
            self.debias.transform_user_embeddings(user_embeddings, self._inference_strength),
            self.debias.transform_item_embeddings(item_embeddings),
        )

    @override
    def get_factors(self) -> tuple[Tensor, Tensor]:
        """Return the cached factors, or differentiable ones for a subclass's loss."""
        return self.compute_factors() if self.is_in_custom_training_step else super().get_factors()

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        scorer = super().create_user_scorer(users)
        if not self.debias.reranks:
            return scorer
        return self._add_reranking(scorer, self.history[users.cpu().numpy()])

    @override
    def create_history_scorer(self, histories: sp.csr_array) -> Scorer:
        scorer = super().create_history_scorer(histories)
        return self._add_reranking(scorer, histories) if self.debias.reranks else scorer

    def _add_reranking(self, scorer: Scorer, histories: sp.csr_array) -> Scorer:
        return FunctionScorer(
            lambda rows: self.debias.rerank(
                scorer.compute_scores(rows), histories[rows], self._inference_strength
            ),
            scorer.batch_size,
        )

    @override
    @torch.no_grad()
    def embed_histories(self, histories: sp.csr_array) -> Tensor:
        """Approximate the factors of new users by propagating the fitted item layers to them.

        A new user's layer 0 is zero, and the item layers and degrees stay fixed. With
        `n_layers = 0`, one propagation step replaces the user's embedding.

        Args:
            histories: A binary matrix of shape (history_count, n_items).

        Returns:
            Factors of shape (history_count, dimension).
        """
        user_layers, _ = self._compute_fold_in_layers(histories)
        return self.debias.transform_user_embeddings(
            self.combine(user_layers), self._inference_strength
        )

    @override
    def create_fold_in_methods(self, histories: sp.csr_array) -> dict[str, Callable[..., Any]]:
        user_layers, item_layers = self._compute_fold_in_layers(histories)
        return {"layers": lambda *args, **kwargs: (list(user_layers), list(item_layers))}

    def _compute_fold_in_layers(self, histories: sp.csr_array) -> tuple[list[Tensor], list[Tensor]]:
        """Return the equivalent of `layers` in which `histories` replace the fitted users."""
        edge_weights = self.keep_probabilities
        item_layers, item_degrees = self.get_or_compute(
            "item_layers",
            lambda: (
                self.layers(self.get_graphs())[1],
                compute_weighted_degrees(self.history, edge_weights)[1],
            ),
            self._get_tensor_versions(),
        )
        user_degrees = compute_weighted_degrees(histories, edge_weights)[0] + self.self_loops
        user_scale, loop_scale = self.compute_normalization(user_degrees)
        _, item_scale = self.compute_normalization(item_degrees + self.self_loops)
        if edge_weights is not None:
            item_scale = item_scale * edge_weights
        # `block` and `diagonal` form the new users' rows of S.
        block = self.to_sparse_matrix(scale_matrix(histories, user_scale, item_scale))
        if self.options.n_layers == 0:
            return [block @ item_layers[0]], item_layers
        diagonal = item_layers[0].new_tensor(self.self_loops * user_scale * loop_scale)[:, None]
        user_layers = [item_layers[0].new_zeros(len(user_degrees), self.options.embedding_size)]
        for item_layer in item_layers[:-1]:
            user_layers.append(block @ item_layer + diagonal * user_layers[-1])
        return user_layers, item_layers

    # Training

    @override
    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        """Compute the loss of one step of either trainer, without the L2 penalty.

        It is BPR, the mean of `softplus(y_uj - y_ui)`, or the loss of the `debias` method.

        Args:
            batch: The scores of the step's triples, with methods that average over them.

        Returns:
            A differentiable scalar.
        """
        return self.debias.compute_objective(batch)

    @override
    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Compute the loss of a mini-batch of triples (u, i, j), including the L2 penalty.

        With the default objective, and e as the rows of E^(0), it is the batch mean of

            softplus(y_uj - y_ui) + reg_weight (|e_u|^2 + |e_i|^2 + |e_j|^2) / 2

        Args:
            users: The indices u, of shape (batch_size,).
            positives: For each user, the index i of an item in their history.
            negatives: For each user, the index j of an item outside their history.

        Returns:
            A differentiable scalar.
        """
        self.clear_factor_cache()
        items = torch.stack([positives, negatives])
        batch = TripleBatch(users, items, self.history.shape, self.embed_training_nodes)
        return self.compute_objective(batch) + self.options.reg_weight * batch.compute_l2_penalty()

    @override
    def embed_training_nodes(self, rows: NodeRows) -> tuple[Embeddings, Embeddings]:
        if self.has_override("forward"):
            weights = (self.user_embedding.weight, self.item_embedding.weight)
            final, initial = (
                (select_rows(users, rows[0]), select_rows(items, rows[1]))
                for users, items in (self.forward(), weights)
            )
            return final, initial
        user_layers, item_layers = self.layers(self.get_training_graphs(), rows)
        final = self.combine(user_layers), self.combine(item_layers)
        return final, (user_layers[0], item_layers[0])


class AdjNormLRGCCF(AdjNormLightGCN):
    """LR-GCCF with r-AdjNorm: self-loops and concatenated layers, without weight matrices.

    With A, D and L as in `AdjNormLightGCN`,

        S = (D + I)^-r (A + I) (D + I)^-(1-r)
        E^(l) = S E^(l-1)
        E = concat(E^(0), ..., E^(L))      of shape (n_users + n_items, (L + 1) embedding_size)

    Args:
        interactions: The training rows.
        options: The keys of `AdjNormLightGCN`.
        device: The device of the training.
        seed: The seed of the initial weights and of the sampling in `Recommender.fit`.
    """

    self_loops = True

    @override
    def combine(self, layers: list[Tensor]) -> Tensor:
        """Concatenate the layers of the users, or of the items, into the final embeddings.

        Args:
            layers: E^(0) to E^(L), each of shape (row_count, embedding_size).

        Returns:
            A tensor of shape (row_count, (L + 1) embedding_size).
        """
        return torch.cat(layers, 1)
