"""A subclass's normalization, layer combination, forward pass or objective serves both trainers."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

from recbole_spectral import Recommender
from recbole_spectral.models import AdjNormLightGCN
from recbole_spectral.training.estimator import FullBatchEstimator
from tests import reference
from tests.datasets import generate_pairs
from tests.model_helpers import sample_triples
from tests.training.estimator_helpers import (
    ReferenceObjective,
    assert_all_close,
    compute_estimator_mean,
    compute_loss_and_gradients,
    create_model,
    generate_history,
    parametrize_dtype,
    use_small_groups,
)


class LogNormalized(AdjNormLightGCN):
    def compute_normalization(self, degrees):
        return 1 / np.log(2 + degrees), 1 / (1 + degrees)


class LogNormalizedReference(ReferenceObjective):
    def compute_adjacency(self, edges):
        adjacency = reference.build_bipartite_matrix(edges)
        degrees = adjacency.sum(1)
        return torch.from_numpy(adjacency / np.outer(np.log(2 + degrees), 1 + degrees))


class LayerProduct(AdjNormLightGCN):
    def combine(self, layers):
        return torch.cat([layers[0] * layers[1], layers[2]], 1)


class LayerProductReference(ReferenceObjective):
    def compute_embeddings(self):
        adjacency = self.compute_adjacency(self.history)
        first_layer = adjacency @ self.weights
        return torch.cat([self.weights * first_layer, adjacency @ first_layer], 1)


class Cosine(AdjNormLightGCN):
    def forward(self):
        return tuple(map(normalize, super().forward()))


class CosineReference(ReferenceObjective):
    def compute_embeddings(self):
        return normalize(super().compute_embeddings())


class Hinge(AdjNormLightGCN):
    def compute_objective(self, batch):
        return batch.compute_pairwise_loss(
            lambda positive, negative: (0.5 + negative - positive).relu()
        )


class HingeReference(ReferenceObjective):
    def compute_ranking_losses(self, positive_scores, negative_scores):
        return (0.5 - (positive_scores - negative_scores)).clamp_min(0)


class LayerContrast(AdjNormLightGCN):
    """Contrasts each node's final embedding with its layer-0 embedding."""

    def compute_objective(self, batch):
        weights = self.user_embedding.weight, self.item_embedding.weight
        info_nce = batch.compute_info_nce(self.forward(), weights, temperature=0.3)
        return 2 * super().compute_objective(batch) + info_nce


class LayerContrastReference(ReferenceObjective):
    def compute_ranking_losses(self, positive_scores, negative_scores):
        return 2 * super().compute_ranking_losses(positive_scores, negative_scores)

    def compute_contrastive_losses(self, user_nodes, item_nodes):
        views = self.compute_embeddings(), self.weights
        return reference.compute_contrastive_losses(
            views, len(self.history), user_nodes, item_nodes, temperature=0.3
        )


parametrize_subclass = pytest.mark.parametrize(
    ("model_class", "reference_class", "debias"),
    [
        pytest.param(LogNormalized, LogNormalizedReference, None, id="normalization"),
        pytest.param(LogNormalized, LogNormalizedReference, "degdrop", id="normalization_degdrop"),
        pytest.param(LayerProduct, LayerProductReference, None, id="combine"),
        pytest.param(Cosine, CosineReference, None, id="forward"),
        pytest.param(Cosine, CosineReference, "degdrop", id="forward_degdrop"),
        pytest.param(Hinge, HingeReference, None, id="pairwise_loss"),
        pytest.param(LayerContrast, LayerContrastReference, None, id="info_nce"),
    ],
)


@parametrize_dtype
@parametrize_subclass
def test_full_batch_mean_matches_reference(
    model_class, reference_class, debias, dtype, monkeypatch
):
    use_small_groups(monkeypatch)
    model = create_model(model_class, generate_history(), dtype, debias=debias)

    mean = compute_estimator_mean(FullBatchEstimator(model, None))

    assert_all_close(mean, reference_class(model).compute_expected_loss_and_gradients(), dtype)


@pytest.mark.parametrize("batch_size", [3, 40], ids=["selected_rows", "all_rows"])
@parametrize_subclass
def test_mini_batch_loss_matches_reference(model_class, reference_class, debias, batch_size):
    model = create_model(model_class, generate_history(), torch.float64, debias=debias)
    triples = list(sample_triples(model, batch_size).interaction.values())
    objective = reference_class(model)
    probabilities = torch.full((batch_size,), 1 / batch_size, dtype=torch.float64)
    expected = compute_loss_and_gradients(
        objective.compute_loss(*triples, probabilities), objective.parameters
    )

    actual = compute_loss_and_gradients(model.loss(*triples), model.parameters())

    assert_all_close(actual, expected, torch.float64)


@pytest.mark.parametrize("train_mode", ["full_batch", "mini_batch"])
def test_recommend_for_uses_overridden_normalization(train_mode):
    frame = pd.DataFrame(generate_pairs(), columns=["user", "item"])
    recommender = Recommender.fit(
        frame, LogNormalized, train_mode=train_mode, epochs=2, n_layers=2, use_gpu=False
    )
    new_items = ["i1", "i7", "i30"]
    item_ids = pd.Index([None, *recommender.items])
    objective = LogNormalizedReference(recommender.model)
    n_users = len(objective.history)
    # The new user has the layer 0 of zero, and receives the fitted item layers 0 and 1.
    weights = objective.weights.detach()
    item_layer_sum = (weights + objective.compute_adjacency(objective.history) @ weights)[n_users:]
    edge_weights = item_ids.isin(new_items) / (1 + objective.history.sum(0)) / np.log(2 + 3)
    user_embedding = torch.from_numpy(edge_weights) @ item_layer_sum / 3
    scores = objective.compute_embeddings().detach()[n_users:] @ user_embedding
    expected = pd.Series(scores.numpy(), item_ids).iloc[1:].drop(new_items).nlargest(5)

    result = recommender.recommend_for({"new": new_items}, 5)

    assert result["item_id"].tolist() == expected.index.tolist()
    np.testing.assert_allclose(result["score"], expected, rtol=1e-4)
