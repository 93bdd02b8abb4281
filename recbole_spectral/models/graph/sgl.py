"""SGL on the r-AdjNorm graph."""

from typing import override

from torch import Tensor

from recbole_spectral.config.model_options import SGLOptions
from recbole_spectral.math.propagation import Graph, drop_edges, drop_nodes
from recbole_spectral.models.graph.adjnorm import AdjNormLightGCN
from recbole_spectral.models.objective import TrainingBatch


class AdjNormSGL(AdjNormLightGCN):
    """Self-supervised graph learning (SGL): `AdjNormLightGCN` with a contrastive loss.

    Each epoch samples two views of the graph, and normalizes each with r on its degrees. Let z' and
    z'' be their L2-normalized final embeddings, of shape (n_users + n_items, embedding_size). With
    m ranging over all nodes of the same type as n, users or items,

        InfoNCE(n) = log sum_m exp(z'_n . z''_m / ssl_tau) - z'_n . z''_n / ssl_tau

    The key `type` selects how a view drops the fraction `drop_ratio` of the graph: "ED" drops
    edges, "ND" drops nodes, and "RW" (random walk) drops different edges in each layer.

    The scores are those of `AdjNormLightGCN`, and do not use the views.

    Args:
        interactions: The training rows.
        options: The keys of `AdjNormLightGCN`, and `type`, `drop_ratio`, `ssl_tau` and
            `ssl_weight`.
        device: The device of the training.
        seed: The seed of the initial weights and of the sampling in `Recommender.fit`.
    """

    options_class = SGLOptions
    resamples_graphs = True
    per_epoch_cache_keys = (*AdjNormLightGCN.per_epoch_cache_keys, "views")

    @override
    def estimate_memory(self, batch_size: int) -> float:
        graph_count = 2 * (self.options.n_layers if self.options.type == "RW" else 1)
        # The views need 8 more float32 embedding matrices, and each graph 32 bytes per pair.
        matrix_bytes = 8 * 4 * self.options.embedding_size * (self.n_users + self.n_items)
        return (
            super().estimate_memory(batch_size) + matrix_bytes + 32 * graph_count * self.history.nnz
        )

    def get_views(self) -> tuple[list[Graph], list[Graph]]:
        """Return this epoch's two views, each as one graph per layer."""
        return self.get_or_compute("views", lambda: (self._sample_view(), self._sample_view()))

    def _sample_view(self) -> list[Graph]:
        if self.options.type == "RW":
            return [self._sample_graph() for _ in range(self.options.n_layers)]
        return [self._sample_graph()] * self.options.n_layers

    def _sample_graph(self) -> Graph:
        drop = drop_nodes if self.options.type == "ND" else drop_edges
        return self.build_graph(
            drop(self.history, self.options.drop_ratio, generator=self.generator)
        )

    @override
    def get_training_graphs(self) -> list[Graph]:
        """Return the graph of each layer in this epoch's ranking loss."""
        self.get_views()  # They are sampled first, which fixes the order of the random draws.
        return super().get_training_graphs()

    @override
    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        """Add the mean of `ssl_weight (InfoNCE(u) + InfoNCE(i))` to the inherited loss.

        Args:
            batch: The scores of the step's triples, with methods that average over them.

        Returns:
            A differentiable scalar.
        """
        anchors, targets = (
            (self.combine(user_layers), self.combine(item_layers))
            for user_layers, item_layers in map(self.layers, self.get_views())
        )
        info_nce = batch.compute_info_nce(anchors, targets, self.options.ssl_tau)
        return super().compute_objective(batch) + self.options.ssl_weight * info_nce
