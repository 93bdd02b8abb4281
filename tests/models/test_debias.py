"""Each debiasing baseline matches its dense formula, and its strength reduces popularity bias."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from recbole_spectral import Recommender, SpectralError, evaluate, run
from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.math.propagation import drop_edges
from tests import reference
from tests.datasets import write_dataset
from tests.model_helpers import (
    build_model,
    compute_all_scores,
    fit_trainer,
    get_edge_matrix,
    get_small_settings,
    sample_triples,
)

BACKBONES = ["AdjNormLightGCN", "AdjNormLRGCCF", "AdjNormSGL"]
METHODS = ["ns", "reg", "ppnw", "pc", "degdrop", "macr"]

# The reference formulas below use these values.
STRENGTH = 0.6
SETTINGS_BY_METHOD = {
    "ppnw": {"ppnw_exponent": 2, "ppnw_width": 3},
    "pc": {"pc_preference": 0.3},
    "macr": {"macr_item_weight": 0.2, "macr_user_weight": 0.4},
}


class ReferenceModel:
    """The dense float64 formulas of a backbone with a debiasing method.

    Attributes:
        weights: Copies of the user weights, the item weights and, for MACR, the gates.
    """

    def __init__(self, name, method, model, history):
        self.is_lrgccf = name == "AdjNormLRGCCF"
        self.method = method
        self.history = history
        self.weights = [weight.detach().double().requires_grad_() for weight in model.parameters()]

    def compute_embeddings(self, edges):
        graphs = [reference.compute_adjacency(edges, 0.75, self_loops=self.is_lrgccf)] * 3
        weights = torch.cat(self.weights[:2])
        embeddings = reference.compute_embeddings(weights, graphs, concatenate=self.is_lrgccf)
        return embeddings.split(self.history.shape)

    @torch.no_grad()
    def compute_scores(self):
        edges = self.history
        if self.method == "degdrop":
            edges = edges * reference.compute_keep_probabilities(self.history, STRENGTH)
        user_embeddings, item_embeddings = self.compute_embeddings(edges)
        scores = user_embeddings @ item_embeddings.T
        if self.method == "macr":
            user_gate, item_gate = self.weights[2]
            scores = (scores - STRENGTH) * torch.outer(
                (user_embeddings @ user_gate).sigmoid(), (item_embeddings @ item_gate).sigmoid()
            )
        if self.method == "pc":
            return reference.compute_pc_scores(scores.numpy(), self.history, STRENGTH, 0.3)
        return scores.numpy()

    def compute_loss(self, embeddings, batch):
        users, positives, negatives = batch.interaction.values()
        user_embeddings = embeddings[0][users]
        item_embeddings = embeddings[1][torch.stack([positives, negatives])]
        scores = (user_embeddings * item_embeddings).sum(2)
        bpr_losses = softplus(scores[1] - scores[0])
        if self.method == "reg":
            degrees = torch.tensor(self.history.sum(0))[positives]
            correlation = torch.stack([scores[0], degrees]).corrcoef()[0, 1]
            return bpr_losses.mean() + STRENGTH * correlation**2
        if self.method == "ppnw":
            triple_weights = reference.compute_ppnw_weights(
                self.history, users, positives, negatives, STRENGTH, exponent=2, width=3
            )
            return (bpr_losses * triple_weights).mean()
        if self.method == "macr":
            user_gate, item_gate = self.weights[2]
            user_logits = user_embeddings @ user_gate
            item_logits = item_embeddings @ item_gate
            return (
                compute_cross_entropy(scores * user_logits.sigmoid() * item_logits.sigmoid())
                + 0.2 * compute_cross_entropy(item_logits)
                + 0.4 * compute_cross_entropy(user_logits)
            )
        return bpr_losses.mean()


def compute_cross_entropy(logits):
    """Broadcast `logits` to a row of positives and a row of negatives, and return their loss."""
    labels = torch.tensor([[1.0], [0.0]]).expand(2, logits.shape[-1]).double()
    return binary_cross_entropy_with_logits(logits.expand_as(labels), labels)


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("method", METHODS)
def test_scores_loss_and_gradients_match_reference(cold_start_settings, name, method):
    settings = {"debias": method, "debias_strength": STRENGTH, "reg_weight": 0, "embedding_size": 6}
    settings |= SETTINGS_BY_METHOD.get(method, {})
    if name == "AdjNormSGL":
        settings["ssl_weight"] = 0
    _, loaders, model = build_model(name, **settings, **cold_start_settings)
    torch.nn.init.normal_(model.user_embedding.weight)
    torch.nn.init.normal_(model.item_embedding.weight)
    history = reference.to_dense_matrix(loaders.train.dataset)
    reference_model = ReferenceModel(name, method, model, history)

    expected_scores = reference_model.compute_scores()
    np.testing.assert_allclose(compute_all_scores(model), expected_scores, atol=2e-5)
    pairs = sample_triples(model, 30)
    expected_pair_scores = expected_scores[pairs["user_id"], pairs["item_id"]]
    np.testing.assert_allclose(model.predict(pairs), expected_pair_scores, atol=2e-5)

    training_edges = history
    if method == "degdrop":
        training_edges = get_edge_matrix(model.train().get_training_graphs()[0])
        assert (training_edges <= history).all()
        assert training_edges.sum() == int((1 - STRENGTH) * history.sum())
    embeddings = reference_model.compute_embeddings(training_edges)
    for batch_size in (5, 2100):
        batch = sample_triples(model, batch_size)
        expected_loss = reference_model.compute_loss(embeddings, batch)
        expected_gradients = torch.autograd.grad(
            expected_loss, reference_model.weights, retain_graph=True
        )

        loss = model.calculate_loss(batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()))

        torch.testing.assert_close(
            (loss, *gradients),
            (expected_loss, *expected_gradients),
            check_dtype=False,
            atol=1e-5,
            rtol=1e-4,
        )


def test_ns_samples_unseen_items_by_training_degree(toy_settings):
    _, loaders, _ = build_model("AdjNormLightGCN", debias="NS", debias_strength=0.7, **toy_settings)
    history = reference.to_dense_matrix(loaders.train.dataset)

    batches = [batch for _ in range(30) for batch in loaders.train]

    users = np.concatenate([batch["user_id"] for batch in batches])
    negatives = np.concatenate([batch["neg_item_id"] for batch in batches])
    assert not history[users, negatives].any()
    weights = (1 - history[users]) * history.sum(0) ** 0.7
    expected_counts = (weights / weights.sum(1, keepdims=True)).sum(0)
    counts = np.bincount(negatives, minlength=len(expected_counts))
    assert chisquare(counts[1:], expected_counts[1:]).pvalue > 0.001


def build_degdrop_model(**settings):
    return build_model("AdjNormLightGCN", debias="degdrop", **settings)[2]


@pytest.fixture
def skewed_history():
    """Seven edges of three items, with degrees 4, 2 and 1."""
    return build_binary_matrix([1, 2, 3, 4, 1, 2, 3], [1, 1, 1, 1, 2, 2, 3], (5, 4))


def test_degdrop_matches_numpy_sampling_without_replacement(toy_settings, skewed_history):
    debias = build_degdrop_model(debias_strength=0.5, **toy_settings).debias
    sample_count = 3000
    weights = 1 / skewed_history.sum(0)[skewed_history.indices]
    random = np.random.default_rng(0)
    expected_edges = [
        random.choice(7, 3, replace=False, p=weights / weights.sum()) for _ in range(sample_count)
    ]
    expected_frequencies = np.bincount(np.ravel(expected_edges)) / sample_count

    samples = [debias.sample_training_edges(skewed_history).toarray() for _ in range(sample_count)]

    frequencies = np.mean(samples, axis=0)[skewed_history.nonzero()]
    np.testing.assert_allclose(frequencies, expected_frequencies, atol=0.04)


def test_weighted_edge_dropout_can_drop_all_edges(skewed_history):
    weights = 1 / skewed_history.sum(0)[skewed_history.indices]

    assert drop_edges(skewed_history, 0.99, weights).nnz == 0


def test_degdrop_resamples_graph_each_epoch(toy_settings):
    model = build_degdrop_model(debias_strength=0.5, **toy_settings)

    first_edges = get_edge_matrix(model.train().get_training_graphs()[0])
    second_edges = get_edge_matrix(model.train().get_training_graphs()[0])

    assert (first_edges != second_edges).any()


def test_degdrop_keep_probabilities_match_mean_sampled_degrees(toy_settings):
    model = build_degdrop_model(**toy_settings)
    expected_degrees = model.debias.keep_probabilities * model.history.sum(0)

    degrees = [model.debias.sample_training_edges(model.history).sum(0) for _ in range(1000)]

    np.testing.assert_allclose(np.mean(degrees, axis=0), expected_degrees, atol=0.3)


def measure_metric_change(method, strength, metric):
    """Return the test metric on ml-100k with `strength`, minus that with a strength of 0."""
    settings = {
        "debias": method,
        "epochs": 6,
        "eval_step": 0,
        "train_batch_size": 8192,
        "learning_rate": 0.06,
        "embedding_size": 16,
        "r": 0.5,
        "n_layers": 3 if method == "degdrop" else 1,  # DegDrop acts only through propagation.
    }
    baseline = run("AdjNormLightGCN", "ml-100k", debias_strength=0, **settings)
    if method in ("pc", "macr"):  # Their strengths apply only at inference.
        debiased = evaluate(baseline.checkpoint, debias_strength=strength)
    else:
        debiased = run("AdjNormLightGCN", "ml-100k", debias_strength=strength, **settings)
    return debiased.test_result[metric] - baseline.test_result[metric]


@pytest.mark.parametrize(
    ("method", "strength"), [("ns", 0.5), ("ppnw", 1), ("pc", 1), ("macr", 15), ("degdrop", 0.4)]
)
def test_strength_increases_novelty(method, strength):
    assert measure_metric_change(method, strength, "nov@10") > 0.003


def fit_converged_model(method, **settings):
    # Novelty grows with the epochs, so they are fixed. MACR's loss converges more slowly than BPR.
    epochs = 260 if method == "macr" else 110
    settings |= {"r": 0.5, "embedding_size": 32, "debias": method, "valid_metric": "NDCG@10"}
    settings |= {"train_mode": "full_batch", "epochs": epochs, "eval_step": epochs}
    return run("AdjNormLightGCN", "ml-100k", **settings)


@pytest.fixture(scope="module")
def fit_baseline(tmp_path_factory):
    """A function that fits the converged model without debiasing once, and returns its result."""
    return cache(
        partial(fit_converged_model, None, checkpoint_dir=str(tmp_path_factory.mktemp("baseline")))
    )


@pytest.mark.parametrize("method", METHODS)
def test_default_strength_reduces_bias_of_converged_model(method, fit_baseline):
    baseline = fit_baseline().test_result

    if method == "pc":  # PC does not affect training.
        debiased = evaluate(fit_baseline().checkpoint, debias="pc").test_result
    else:
        debiased = fit_converged_model(method).test_result

    gains = debiased["nov@10"] - baseline["nov@10"], baseline["pru@10"] - debiased["pru@10"]
    assert max(gains) > 0.005
    assert debiased["ndcg@10"] > 0.8 * baseline["ndcg@10"]


def test_reg_strength_decreases_pru():
    assert measure_metric_change("reg", 1, "pru@10") < -0.03


@pytest.mark.parametrize(("method", "max_cost"), [("pc", 0.02), ("macr", 0.05)])
def test_calibration_selects_largest_strength_within_cost(method, max_cost):
    settings = {
        "epochs": 10,
        "eval_step": 10,
        "train_batch_size": 8192,
        "learning_rate": 0.03,
        "embedding_size": 16,
        "valid_metric": "NDCG@10",
        "metric_decimal_place": 8,
    }

    result = run("AdjNormLightGCN", "ml-100k", debias=method, **settings)

    strength = result.chosen["debias_strength"]
    baseline = evaluate(result.checkpoint, debias_strength=0)
    stronger = evaluate(result.checkpoint, debias_strength=1.3 * strength)
    assert (
        stronger.best_valid_score
        < (1 - max_cost) * baseline.best_valid_score
        <= result.best_valid_score
    )
    assert result.test_result["nov@10"] > baseline.test_result["nov@10"]
    assert evaluate(result.checkpoint).test_result == result.test_result
    assert Recommender.load(result.checkpoint).model.fit_state.debias_strength == strength


@pytest.mark.parametrize("method", METHODS)
def test_recommender_serves_checkpoint_with_trained_scores(toy_settings, method):
    trainer, _ = fit_trainer(
        "AdjNormLRGCCF", debias=method, refit=True, **toy_settings, **get_small_settings("AdjNorm")
    )

    recommender = Recommender.load(trainer.saved_model_file)

    scores = compute_all_scores(recommender.model)
    torch.testing.assert_close(scores, compute_all_scores(trainer.model))
    assert len(recommender.recommend_for({"new": ["i1", "i2"]}, 3)) == 3
    assert len(recommender.similar_items("i1", 3)) == 3
    if method == "pc":
        with pytest.raises(SpectralError, match="has no vectors"):
            recommender.export("vectors.npz")
    else:
        recommender.export("vectors.npz")
        vectors = np.load("vectors.npz")
        exported_scores = vectors["user_vectors"] @ vectors["item_vectors"].T
        np.testing.assert_allclose(exported_scores, scores[1:, 1:], atol=1e-5)


def test_evaluate_can_change_only_inference_time_debiasing(toy_settings):
    settings = toy_settings | get_small_settings("AdjNorm") | {"eval_step": 0}
    baseline_checkpoint = run("AdjNormLightGCN", debias="None", **settings).checkpoint
    macr_checkpoint = run("AdjNormLightGCN", debias="macr", **settings).checkpoint

    for checkpoint, method in ((baseline_checkpoint, "pc"), (macr_checkpoint, "macr")):
        overrides = {"debias": method, "debias_strength": 0.4}
        expected = run("AdjNormLightGCN", **settings, **overrides).test_result
        assert evaluate(checkpoint, **overrides).test_result == expected
    with pytest.raises(SpectralError, match="checkpoint's debias is None, not reg"):
        evaluate(baseline_checkpoint, debias="reg")


@pytest.mark.parametrize("method", METHODS)
def test_scores_are_finite_with_equal_degrees_and_complete_history(method):
    pairs = [
        (user, item) for user in range(9) for item in range(12) if user == 8 or (user + item) % 2
    ]
    settings = write_dataset(pairs, [(0, 0)], [(1, 1)])

    trainer, _ = fit_trainer("AdjNormLightGCN", debias=method, epochs=2, **settings)

    assert compute_all_scores(trainer.model).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"debias": "ips"}, "'ns', 'reg'"),
        ({"debias_strength": 1}, "must be unset unless debias"),
        ({"debias": "degdrop", "debias_strength": 1}, "less than 1"),
        ({"debias": "ns", "train_neg_sample_args.distribution": "popularity"}, "uniform"),
    ],
    ids=["unknown_method", "strength_without_method", "all_edges_dropped", "conflicting_sampler"],
)
def test_invalid_settings_are_rejected(toy_settings, settings, message):
    with pytest.raises(SpectralError, match=message):
        build_model("AdjNormLightGCN", **toy_settings, **settings)
