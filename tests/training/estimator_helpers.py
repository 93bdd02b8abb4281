"""Small graph models, the exact mean of their full-batch estimator, and their dense objective."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from recbole_spectral.data.interactions import Interactions
from recbole_spectral.math import history_losses
from recbole_spectral.models import AdjNormLRGCCF, AdjNormSGL
from recbole_spectral.training import estimator as estimator_module
from tests import reference
from tests.model_helpers import get_edge_matrix
from tests.numerics import assert_relatively_close

# The sampler rounds the probabilities of popularity negatives, which limits float64.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-5}
parametrize_dtype = pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32], ids=["float64_torch", "float32_kernel"]
)


def generate_history(n_items=14, *, has_cold_item=True):
    """Return a dense R in which user 3 has no item, and user 1 has each item of nonzero degree.

    With `has_cold_item`, item 5 has degree 0, and is the only negative of user 1.
    """
    history = np.random.default_rng(0).random((11, n_items)) < np.linspace(0.7, 0.1, n_items)
    history[1] = True
    history[[0, 3]] = False
    history[:, [0, 5] if has_cold_item else 0] = False
    return history.astype(float)


def create_model(model_class, history, dtype, **keys):
    """Return a model in training mode, with standard normal weights."""
    defaults = {"r": 0.8, "n_layers": 2, "embedding_size": 4, "reg_weight": 0.05}
    options = model_class.options_class(**defaults | keys)
    interactions = Interactions(*history.nonzero(), history.shape)
    model = model_class(interactions, options, torch.device("cpu"), seed=0).to(dtype)
    model.replace_history(interactions)  # Recomputes the debiasing statistics in `dtype`.
    model.generator = torch.Generator().manual_seed(0)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, generator=model.generator)
    return model.train()


def use_small_groups(monkeypatch):
    """Divide 14 items among 3 groups of 2 slices, with one task per group and unused slots."""
    monkeypatch.setattr(estimator_module, "NEGATIVES_PER_USER", 6)
    monkeypatch.setattr(estimator_module, "NEGATIVES_PER_POSITIVE", 3)
    monkeypatch.setattr(estimator_module, "_SLICE_COUNT", 2)
    monkeypatch.setattr(history_losses, "_ROWS_PER_TASK", 1)
    # The kernel then estimates the loss from 2 of a slice's 3 items.
    monkeypatch.setattr(history_losses, "_MIN_LOSS_TRIPLES", int(1.5 * generate_history().sum()))


def compute_loss_and_gradients(loss, parameters):
    """Return the loss, followed by its gradient for each parameter."""
    return [loss.detach(), *torch.autograd.grad(loss, list(parameters))]


def compute_estimator_mean(estimator):
    """Return the exact expectation of `compute_loss_and_gradients` on the estimator's loss.

    The loss is a sum of terms that each depend on the slot of at most one item. The cyclic shifts
    of one permutation assign each item to each slot once, as a uniform permutation does on average.
    """
    permute = estimator_module._FullBatch._permute

    def compute_estimate(shift):
        def permute_and_shift(batch, count):
            return (permute(batch, count) + shift) % count

        with patch.object(estimator_module._FullBatch, "_permute", permute_and_shift):
            loss = estimator.compute_loss(torch.Generator().manual_seed(0))
        return compute_loss_and_gradients(loss, estimator.model.parameters())

    assert estimator.group_count > 1
    slot_count = estimator.group_count * estimator_module.NEGATIVES_PER_USER
    estimates = map(compute_estimate, range(slot_count))
    return [torch.stack(values).double().mean(0) for values in zip(*estimates, strict=True)]


def assert_all_close(actual, expected, dtype):
    """Compare two results of `compute_loss_and_gradients`, within the precision of `dtype`."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_relatively_close(actual_tensor, expected_tensor, TOLERANCES[dtype])


class ReferenceObjective:
    """The dense float64 objective of a model, conditional on the graphs that it has sampled.

    Attributes:
        parameters: Copies of the user weights, the item weights and, for MACR, the gates.
        weights: The layer-0 embeddings of the users, followed by those of the items.
    """

    def __init__(self, model):
        self.model = model
        self.options = model.options
        self.history = model.history.toarray().astype(float)
        self.parameters = [
            weights.detach().double().requires_grad_() for weights in model.parameters()
        ]
        self.weights = torch.cat(self.parameters[:2])

    def compute_expected_loss_and_gradients(self, negative_exponent=None):
        """Compute the loss and its gradients over all triples."""
        sampling = self.options.train_sampling
        triples = reference.enumerate_triples(self.history, sampling, negative_exponent)
        return compute_loss_and_gradients(self.compute_loss(*triples), self.parameters)

    def compute_loss(self, users, positives, negatives, probabilities):
        """Compute the weighted mean of the losses of the triples, including the L2 penalty."""
        n_users = len(self.history)
        nodes = torch.stack([users, positives + n_users, negatives + n_users])
        embeddings = self.compute_embeddings()[nodes]
        scores = (embeddings[0] * embeddings[1:]).sum(2)
        losses = self.compute_ranking_losses(*scores)
        options = self.options
        if options.debias == "reg":
            degrees = torch.from_numpy(self.history.sum(0))[positives]
            correlation = reference.compute_weighted_correlation(scores[0], degrees, probabilities)
            losses = losses + options.strength * correlation**2
        elif options.debias == "ppnw":
            keys = options.strength, options.ppnw_exponent, options.ppnw_width
            triples = users, positives, negatives
            losses = losses * reference.compute_ppnw_weights(self.history, *triples, *keys)
        elif options.debias == "macr":
            losses = self.compute_macr_losses(embeddings, scores)
        penalties = options.reg_weight * self.weights[nodes].square().sum((0, 2)) / 2
        return (losses + penalties + self.compute_contrastive_losses(*nodes[:2])) @ probabilities

    def compute_adjacency(self, edges):
        is_lrgccf = isinstance(self.model, AdjNormLRGCCF)
        return reference.compute_adjacency(edges, self.options.r, self_loops=is_lrgccf)

    def propagate(self, edges_by_layer):
        graphs = map(self.compute_adjacency, edges_by_layer)
        is_lrgccf = isinstance(self.model, AdjNormLRGCCF)
        return reference.compute_embeddings(self.weights, graphs, concatenate=is_lrgccf)

    def compute_embeddings(self):
        edges = self.history
        if self.options.debias == "degdrop":
            edges = get_edge_matrix(self.model.get_training_graphs()[0])
            assert edges.sum() < self.history.sum()
        return self.propagate([edges] * self.options.n_layers)

    def compute_ranking_losses(self, positive_scores, negative_scores):
        return -logsigmoid(positive_scores - negative_scores)

    def compute_macr_losses(self, embeddings, scores):
        def compute_cross_entropies(logits):
            positive_logits, negative_logits = logits.expand_as(scores)
            return -(logsigmoid(positive_logits) + logsigmoid(-negative_logits)) / 2

        user_gate, item_gate = self.parameters[2]
        user_logits = embeddings[0] @ user_gate
        item_logits = embeddings[1:] @ item_gate
        return (
            compute_cross_entropies(scores * user_logits.sigmoid() * item_logits.sigmoid())
            + self.options.macr_item_weight * compute_cross_entropies(item_logits)
            + self.options.macr_user_weight * compute_cross_entropies(user_logits)
        )

    def compute_contrastive_losses(self, user_nodes, item_nodes):
        if not isinstance(self.model, AdjNormSGL):
            return 0
        views = [self.propagate(map(get_edge_matrix, view)) for view in self.model.get_views()]
        return self.options.ssl_weight * reference.compute_contrastive_losses(
            views, len(self.history), user_nodes, item_nodes, self.options.ssl_tau
        )
