"""Results on a GPU match those on a CPU. All tests are skipped without a GPU."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from recbole.trainer import Trainer

from recbole_spectral import Recommender, compare, evaluate, run, sweep
from recbole_spectral.data.csr import build_binary_matrix, normalize_by_degrees
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.math.svd import compute_truncated_svd
from recbole_spectral.models.graph.debias import METHODS
from recbole_spectral.ranking.top_k import select_top_k
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class
from recbole_spectral.training.estimator import NEGATIVES_PER_USER, FullBatchEstimator
from tests.datasets import generate_pairs, write_dataset
from tests.model_helpers import (
    BUNDLED_MODELS,
    COLLABORATIVE_MODELS,
    build_model,
    compute_all_scores,
    fit_trainer,
    get_small_settings,
    sample_triples,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")
BACKBONES = [name for name in BUNDLED_MODELS if name.startswith("AdjNorm")]
METRIC_SETTINGS = {"metrics": ["Recall", "NDCG", "MAP", "Nov", "PRU", "AveragePopularity", "GAUC"]}
TRAINED_MODELS = [
    *((name, {}) for name in BACKBONES),
    *(("AdjNormLightGCN", {"debias": method}) for method in METHODS if method),
    ("AdjNormLightGCN", {"n_layers": 0}),
    ("AdjNormLRGCCF", {"debias": "degdrop"}),
    ("AdjNormSGL", {"type": "ND"}),
    ("AdjNormSGL", {"type": "RW", "debias": "degdrop"}),
]
TRAINING_OVERRIDES = [
    {"learner": "sgd"},
    {"learner": "rmsprop"},
    {"weight_decay": 0.01, "clip_grad_norm": {"max_norm": 0.01}},
    {"train_sampling": "interaction"},
    {"train_neg_sample_args": {"sample_num": 2, "distribution": "popularity"}},
    {"train_neg_sample_args": {"dynamic": True, "candidate_num": 3}},
]


def create_settings(name, toy_settings, *, use_gpu, **overrides):
    return toy_settings | get_small_settings(name) | overrides | {"use_gpu": use_gpu}


def fit_and_score(name, **settings):
    trainer, _ = fit_trainer(name, **settings)
    return compute_all_scores(trainer.model)


def load_and_score(checkpoint, **settings):
    return compute_all_scores(Recommender.load(checkpoint, **settings).model)


def assert_tensors_close(gpu_tensors, cpu_tensors):
    for expected, actual in zip(cpu_tensors, gpu_tensors, strict=True):
        # The rounding error of a sum is proportional to its largest terms.
        tolerance = 1e-5 * float(expected.detach().abs().max())
        torch.testing.assert_close(actual, expected, check_device=False, atol=tolerance, rtol=0)


def read_optimizer_step(checkpoint):
    return int(torch.load(checkpoint)["optimizer"]["state"][0]["step"])


@pytest.mark.parametrize("name", [name for name in BUNDLED_MODELS if name != "AutoPSGE"])
def test_initial_scores_match_cpu(name, toy_settings):
    _, _, cpu_model = build_model(name, **create_settings(name, toy_settings, use_gpu=False))
    _, _, gpu_model = build_model(name, **create_settings(name, toy_settings, use_gpu=True))

    torch.testing.assert_close(
        compute_all_scores(cpu_model), compute_all_scores(gpu_model).cpu(), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("scoring", ["exact", "local"])
def test_autopsge_metrics_match_cpu(scoring):
    cpu_result = run("AutoPSGE", "ml-100k", use_gpu=False, eval_step=0, scoring=scoring)

    gpu_result = run("AutoPSGE", "ml-100k", use_gpu=True, eval_step=0, scoring=scoring)
    reevaluated = evaluate(cpu_result.checkpoint, use_gpu=True)

    expected = cpu_result.test_result
    for metric in ("recall@10", "ndcg@10"):
        assert gpu_result.test_result[metric] == pytest.approx(expected[metric], abs=0.01)
    # Rounding selects among the fit's many nearly equal optima: PRU differs by 0.03 between one
    # CPU thread and two. The other metrics are therefore compared on a single fit.
    assert reevaluated.test_result == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("scoring", ["exact", "local"])
def test_autopsge_top_scores_match_cpu(scoring):
    result = run("AutoPSGE", "ml-100k", use_gpu=False, head=False, eval_step=0, scoring=scoring)

    cpu_scores = load_and_score(result.checkpoint, use_gpu=False).topk(50).values
    gpu_scores = load_and_score(result.checkpoint, use_gpu=True).topk(50).values

    torch.testing.assert_close(cpu_scores, gpu_scores, check_device=False, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("batch_size", [8, 200])
@pytest.mark.parametrize(("name", "overrides"), TRAINED_MODELS, ids=str)
def test_loss_and_gradients_match_cpu(name, overrides, batch_size, toy_settings):
    def compute_loss_and_gradients(use_gpu):
        settings = create_settings(name, toy_settings, use_gpu=use_gpu, **overrides)
        _, _, model = build_model(name, **settings)
        model.train()
        torch.manual_seed(0)
        loss = model.calculate_loss(sample_triples(model, batch_size).to(model.device))
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    cpu_tensors = compute_loss_and_gradients(use_gpu=False)
    gpu_tensors = compute_loss_and_gradients(use_gpu=True)

    assert_tensors_close(gpu_tensors, cpu_tensors)


@pytest.mark.parametrize(("name", "overrides"), TRAINED_MODELS, ids=str)
def test_full_batch_gradients_match_cpu(name, overrides):
    # The losses are not compared. On a CPU, the loss value is estimated from a subset of the (user,
    # positive, negative) triples, whereas the gradient uses all of them.
    def compute_gradients(use_gpu):
        _, _, model = build_model(name, **settings | overrides | {"use_gpu": use_gpu})
        model.train()
        model.generator = torch.Generator().manual_seed(0)
        estimator = FullBatchEstimator(model, 0.5 if model.options.debias == "ns" else None)
        assert estimator.group_count > 1
        loss = estimator.compute_loss(torch.Generator().manual_seed(1))
        return torch.autograd.grad(loss, list(model.parameters()))

    settings = write_dataset(generate_pairs(n_items=3 * NEGATIVES_PER_USER))

    assert_tensors_close(compute_gradients(use_gpu=True), compute_gradients(use_gpu=False))


@pytest.mark.parametrize(("name", "overrides"), TRAINED_MODELS, ids=str)
def test_full_batch_fit_matches_cpu(name, overrides, toy_settings):
    settings = {"train_mode": "full_batch", "epochs": 10, "eval_step": 0, "embedding_size": 8}
    settings |= toy_settings | overrides

    cpu_scores = fit_and_score(name, **settings)
    gpu_scores = fit_and_score(name, **settings | {"use_gpu": True})

    assert gpu_scores.is_cuda
    assert (gpu_scores.cpu() - cpu_scores).norm() < 0.01 * cpu_scores.norm()


def test_full_batch_fit_selects_epochs_on_holdout():
    frame = pd.DataFrame(generate_pairs(), columns=["user", "item"])

    recommender = Recommender.fit(frame, "AdjNormLightGCN", embedding_size=8, use_gpu=True)

    assert recommender.model.user_embedding.weight.is_cuda
    assert recommender.model.epoch_counts[0] > 0
    assert len(recommender.recommend("u1", 3)) == 3


@pytest.mark.parametrize(
    ("name", "overrides"),
    TRAINED_MODELS + [("AdjNormLightGCN", overrides) for overrides in TRAINING_OVERRIDES],
    ids=str,
)
def test_cuda_graph_training_matches_eager_training(name, overrides, toy_settings):
    settings = create_settings(
        name, toy_settings, use_gpu=True, train_batch_size=64, epochs=3, **overrides
    )

    graph_scores = fit_and_score(name, cuda_graphs=True, **settings)
    eager_scores = fit_and_score(name, cuda_graphs=False, **settings)

    torch.testing.assert_close(graph_scores, eager_scores, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", BACKBONES)
def test_mixed_precision_training_approximates_float32(name, toy_settings):
    settings = create_settings(name, toy_settings, use_gpu=True)

    mixed_scores = fit_and_score(name, enable_amp=True, enable_scaler=True, **settings)
    float32_scores = fit_and_score(name, enable_amp=False, enable_scaler=False, **settings)

    assert (mixed_scores - float32_scores).norm() < 0.05 * float32_scores.norm()


@pytest.mark.parametrize("name", [*BUNDLED_MODELS, "BPR", "LightGCN", "EASE"])
def test_gpu_checkpoint_has_equal_metrics_on_cpu(name, toy_settings):
    model_settings = get_small_settings(name) if name in BUNDLED_MODELS else {"epochs": 2}
    settings = toy_settings | model_settings | METRIC_SETTINGS | {"use_gpu": True}
    gpu_result = run(name, refit=True, **settings)

    cpu_result = evaluate(gpu_result.checkpoint, use_gpu=False, trust_pickle=True)

    assert cpu_result.test_result == pytest.approx(gpu_result.test_result, abs=2e-4)


def test_evaluation_matches_recbole_trainer(toy_settings):
    settings = create_settings("PSGE", toy_settings, use_gpu=True, **METRIC_SETTINGS)
    config, loaders, model = build_model("PSGE", **settings)
    plugin_trainer = get_trainer_class(config)(config, model)
    recbole_trainer = Trainer(config, model)

    metrics = plugin_trainer.evaluate(loaders.test, False)

    assert metrics == recbole_trainer.evaluate(loaders.test, False)


@pytest.mark.parametrize("name", BACKBONES)
def test_resumed_run_matches_uninterrupted_run(name, toy_settings):
    settings = create_settings(name, toy_settings, use_gpu=True, train_batch_size=64, eval_step=0)
    uninterrupted = run(name, **settings | {"epochs": 4})

    resumed = run(resume=run(name, **settings).checkpoint, epochs=4)

    scores = load_and_score(resumed.checkpoint)
    expected = load_and_score(uninterrupted.checkpoint)
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("use_gpu", [False, True], ids=["cpu_to_gpu", "gpu_to_cpu"])
def test_run_resumes_on_different_device(use_gpu, toy_settings):
    name = "AdjNormLightGCN"
    settings = create_settings(name, toy_settings, use_gpu=use_gpu, train_batch_size=64)
    checkpoint = run(name, eval_step=0, **settings).checkpoint
    step_count = read_optimizer_step(checkpoint)

    resumed = run(resume=checkpoint, epochs=4, use_gpu=not use_gpu)

    assert read_optimizer_step(resumed.checkpoint) == 2 * step_count


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(name, {}) for name in COLLABORATIVE_MODELS]
    + [("AdjNormLightGCN", {"debias": method}) for method in ("pc", "macr")],
    ids=str,
)
def test_serving_results_match_cpu(name, overrides, toy_settings):
    def iter_results(recommender):
        users = [*recommender.users, "new"]
        yield recommender.recommend(users, 3, deny=["i1"], on_unknown="popular")
        yield recommender.recommend_for({"new": ["i1", "i7"]}, 3)
        yield recommender.similar_items("i3", 3)
        if name not in BACKBONES:
            yield recommender.recommend("u1", 3, beta_tilde=0.1)
            yield recommender.explain("u1", "i3")
        if recommender.model.has_vectors:
            recommender.export("vectors.npz")
            yield pd.DataFrame(np.load("vectors.npz")["item_vectors"])

    result = run(name, **create_settings(name, toy_settings, use_gpu=True, **overrides))

    on_cpu = Recommender.load(result.checkpoint, use_gpu=False)
    on_gpu = Recommender.load(result.checkpoint, use_gpu=True)

    assert on_gpu.model.device.type == "cuda"
    for expected, actual in zip(iter_results(on_cpu), iter_results(on_gpu), strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4, rtol=1e-4)


def test_experiment_metrics_match_cpu(toy_settings):
    def iter_results(use_gpu):
        directory = Path("gpu" if use_gpu else "cpu")
        settings = create_settings("PSGE", toy_settings, use_gpu=use_gpu, out=directory)
        yield sweep("PSGE", "beta_tilde", [0, 0.5], **settings)
        yield compare(["PSGE", "GFCF"], **settings)

    results = zip(iter_results(use_gpu=False), iter_results(use_gpu=True), strict=True)

    for expected, actual in results:
        metrics = [column for column in expected if "@" in column]
        pd.testing.assert_frame_equal(actual[metrics], expected[metrics], atol=2e-4)


def test_iterative_svd_matches_dense_svd():
    rng = np.random.default_rng(0)
    shape = (1500, 2000)
    users, items = ((size * rng.random(40_000) ** 2).astype(int) for size in shape)
    matrix = normalize_by_degrees(build_binary_matrix(users, items, shape), 0.3, 0.4)
    expected = torch.linalg.svd(torch.from_numpy(matrix.toarray()), full_matrices=False)

    svd = compute_truncated_svd(SparseMatrix(matrix, GPU), rank=200, seed=0)

    torch.testing.assert_close(svd.values.cpu(), expected.S[:200].float())
    # These are the cosines of the principal angles between the two subspaces.
    cosines = torch.linalg.svdvals(expected.Vh[:200].float() @ svd.right_vectors.cpu())
    assert cosines.min() > 0.999


@pytest.mark.parametrize("use_triton", [True, False], ids=["triton", "cusparse"])
@pytest.mark.parametrize("width", [1, 7, 64, 200])
def test_sparse_product_handles_empty_and_long_rows(width, use_triton, monkeypatch):
    if not use_triton:
        monkeypatch.setattr("recbole_spectral.math.sparse._supports_triton", lambda device: False)
    rng = np.random.default_rng(width)
    row_lengths = np.array([0, 1, 63, 64, 65, 128, 0, 3000, 17, 0])
    matrix = rng.normal(size=(10, 3000)) * (rng.permutation(3000) < row_lengths[:, None])
    block = torch.from_numpy(rng.normal(size=(width, 3000))).T
    expected = torch.tensor(matrix) @ block

    product = SparseMatrix(sp.csr_array(matrix), GPU) @ block.float().to(GPU)

    torch.testing.assert_close(product.cpu().double(), expected, atol=1e-4, rtol=0)


def test_ties_break_by_item_id():
    scores = torch.randint(300, (50, 9000), generator=torch.Generator().manual_seed(0)).float()
    expected = scores.sort(descending=True, stable=True).indices[:, :20]

    ranking = select_top_k(scores.to(GPU), 20)

    assert torch.equal(ranking.items.cpu(), expected)
