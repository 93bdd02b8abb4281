"""The mean of the full-batch estimator equals the dense objective, in value and in gradient."""

import pytest
import torch

from recbole_spectral import SpectralError
from recbole_spectral.config.recbole_files import read_recbole_defaults
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.models import AdjNormLightGCN, AdjNormLRGCCF, AdjNormSGL
from recbole_spectral.training.estimator import NEGATIVES_PER_USER, FullBatchEstimator
from recbole_spectral.training.sampling import get_negative_exponent
from tests.numerics import use_threads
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

STRENGTH = 0.6
KEYS_BY_METHOD = {
    "ns": {},
    "reg": {},
    "ppnw": {"ppnw_exponent": 2, "ppnw_width": 3},
    "pc": {},
    "degdrop": {},
    "macr": {"macr_item_weight": 0.2, "macr_user_weight": 0.4},
}
# The user with the most items has one negative in the first history, and none in the second.
parametrize_history = pytest.mark.parametrize(
    "history",
    [generate_history(has_cold_item=True), generate_history(has_cold_item=False)],
    ids=["cold_item", "complete_user"],
)


@pytest.fixture(autouse=True)
def group_size_patch():
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_groups(monkeypatch)
        yield monkeypatch


def assert_unbiased(model, negative_exponent=None, **negative_sampling):
    """Compare the estimator that the keys select with the objective for `negative_exponent`."""
    settings = {**read_recbole_defaults(), "train_neg_sample_args": negative_sampling}
    training = TrainingOptions.from_config(settings)
    estimator = FullBatchEstimator(model, get_negative_exponent(model.options, training))

    mean = compute_estimator_mean(estimator)

    expected = ReferenceObjective(model).compute_expected_loss_and_gradients(negative_exponent)
    assert_all_close(mean, expected, model.user_embedding.weight.dtype)


@parametrize_dtype
@parametrize_history
@pytest.mark.parametrize(
    ("model_class", "keys"),
    [
        pytest.param(AdjNormLightGCN, {"n_layers": 0}, id="depth_0"),
        pytest.param(AdjNormLightGCN, {"n_layers": 3, "r": -0.5}, id="lightgcn"),
        pytest.param(AdjNormLRGCCF, {"r": 1.25}, id="lrgccf"),
        pytest.param(AdjNormSGL, {"type": "ED"}, id="sgl_edge_dropout"),
        pytest.param(AdjNormSGL, {"type": "ND", "drop_ratio": 0.3}, id="sgl_node_dropout"),
        pytest.param(
            AdjNormSGL, {"type": "RW", "train_sampling": "interaction"}, id="sgl_random_walk"
        ),
    ],
)
def test_backbone_estimate_is_unbiased(model_class, keys, history, dtype):
    assert_unbiased(create_model(model_class, history, dtype, **keys))


@parametrize_dtype
@parametrize_history
@pytest.mark.parametrize("train_sampling", ["user", "interaction"])
@pytest.mark.parametrize("alpha", [None, 0.75], ids=["uniform", "popularity"])
def test_estimate_is_unbiased_for_sampling_distribution(alpha, train_sampling, history, dtype):
    model = create_model(AdjNormLightGCN, history, dtype, train_sampling=train_sampling)
    negative_sampling = {} if alpha is None else {"distribution": "popularity", "alpha": alpha}

    assert_unbiased(model, alpha, **negative_sampling)


@parametrize_dtype
@pytest.mark.parametrize(
    ("model_class", "train_sampling", "has_cold_item"),
    [
        pytest.param(AdjNormLightGCN, "user", True, id="lightgcn"),
        pytest.param(AdjNormLRGCCF, "interaction", True, id="lrgccf"),
        pytest.param(AdjNormSGL, "user", False, id="sgl"),
    ],
)
@pytest.mark.parametrize("method", KEYS_BY_METHOD)
def test_debiasing_estimate_is_unbiased(method, model_class, train_sampling, has_cold_item, dtype):
    keys = {"debias": method, "debias_strength": STRENGTH, **KEYS_BY_METHOD[method]}
    history = generate_history(has_cold_item=has_cold_item)
    model = create_model(model_class, history, dtype, train_sampling=train_sampling, **keys)

    assert_unbiased(model, STRENGTH if method == "ns" else None)


@parametrize_dtype
def test_estimate_is_unbiased_with_default_group_size(dtype, group_size_patch):
    group_size_patch.undo()
    history = generate_history(n_items=NEGATIVES_PER_USER + 9)

    assert_unbiased(create_model(AdjNormLightGCN, history, dtype, n_layers=0))


@parametrize_dtype
@pytest.mark.parametrize("thread_count", [1, 2])
def test_estimate_is_unbiased_with_thread_count(thread_count, dtype):
    with use_threads(thread_count):
        assert_unbiased(create_model(AdjNormSGL, generate_history(), dtype))


@parametrize_dtype
@pytest.mark.parametrize(
    ("scale", "offset"),
    [(1, 1024), (1, -1024), (4, 0), (16, 0)],
    ids=["all_high", "all_low", "wide_range", "extreme_range"],
)
def test_estimate_is_unbiased_for_scores_beyond_float32_exp_range(scale, offset, dtype):
    model = create_model(AdjNormLightGCN, generate_history(), dtype, n_layers=0, reg_weight=0)
    users, items = (weights.detach() for weights in model.parameters())
    for weights in (users, items):
        weights.mul_(4 * scale).round_().div_(4)  # The scores are then exact in float32.
    # The first feature adds `offset` to each score.
    users[:, 0] = offset / 8
    items[:, 0] = 8
    assert (users @ items.T).abs().max().float().exp().isinf()

    assert_unbiased(model)


@parametrize_dtype
@pytest.mark.parametrize("attribute", ["triple_weights", "item_weights", "group_user_weights"])
def test_comparison_detects_one_wrong_weight(attribute, dtype):
    model = create_model(AdjNormLightGCN, generate_history(), dtype)
    estimator = FullBatchEstimator(model, None)
    weights = getattr(estimator, attribute).view(-1)
    weights[weights.argmax()] *= 1.05

    mean = compute_estimator_mean(estimator)

    expected = ReferenceObjective(model).compute_expected_loss_and_gradients()
    for actual_tensor, expected_tensor in zip(mean, expected, strict=True):
        with pytest.raises(AssertionError):
            assert_all_close([actual_tensor], [expected_tensor], dtype)


def test_kernel_matches_torch_in_single_step_on_small_data(group_size_patch):
    def compute_step_loss_and_gradients(dtype):
        estimator = FullBatchEstimator(model.to(dtype), None)
        loss = estimator.compute_loss(torch.Generator().manual_seed(1))
        return compute_loss_and_gradients(loss, model.parameters())

    group_size_patch.undo()
    model = create_model(AdjNormLightGCN, generate_history(), torch.float32)

    actual = compute_step_loss_and_gradients(torch.float32)

    assert_all_close(actual, compute_step_loss_and_gradients(torch.float64), torch.float32)


def test_history_without_negatives_is_rejected():
    history = generate_history(has_cold_item=False)[:2]
    model = create_model(AdjNormLightGCN, history, torch.float32)

    with pytest.raises(SpectralError, match="no negative item"):
        FullBatchEstimator(model, None)
