"""Make RecBole's `Collector` and `case_study` produce the rankings of `BatchRecommender`.

This includes the order of ties and the popularity fallback for cold users. As in RecBole,
`positive_u` and `positive_i` are the batch rows and the item indices of the relevant pairs.
"""

import copy
import inspect
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader, FullSortEvalDataLoader
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.evaluator import Collector
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.utils import case_study
from torch import Tensor

from recbole_spectral.config.feature_options import CapOptions
from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.data.csr import build_binary_matrix, compute_degrees
from recbole_spectral.data.item_features import build_category_caps
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import compute_rank_sums
from recbole_spectral.evaluation.results import LabeledItems
from recbole_spectral.math.dense import is_cpu_float32
from recbole_spectral.models.base import compute_item_scale
from recbole_spectral.ranking.request import TopKRequest, rank_scores
from recbole_spectral.ranking.rerankers.factory import RerankerFactory
from recbole_spectral.ranking.top_k import require_finite, select_top_k
from recbole_spectral.recbole_plugin.data.extraction import create_fallback, extract_known_pairs
from recbole_spectral.recbole_plugin.data.item_features import get_item_features, get_item_map
from recbole_spectral.recbole_plugin.data.splits import get_splits
from recbole_spectral.recbole_plugin.evaluation.adapter import LABELED_BATCHES_KEY, encode_items
from recbole_spectral.recbole_plugin.evaluation.metrics import DEGREES_KEY, FEATURES_KEY
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

_ITEM_KEYS = ("rec.items", "rec.topk")
_SCORE_KEYS = ("rec.meanrank", "rec.score", "data.label")


def needs_items(collector: Collector) -> bool:
    """Return whether a metric reads the top-K items."""
    return any(map(collector.register.need, _ITEM_KEYS))


def needs_scores(collector: Collector) -> bool:
    """Return whether a metric reads the scores of all items."""
    return any(map(collector.register.need, _SCORE_KEYS))


def enable_details(collector: Collector) -> None:
    """Collect the top-K items and the degrees from now on, even if no metric reads them."""
    for key in (*_ITEM_KEYS, DEGREES_KEY):
        setattr(collector.register, key, True)
    # If the degrees were not collected, make `prepare_evaluation` collect the training data again.
    collector.has_training_data &= DEGREES_KEY in collector.data_struct


def create_requests(
    collector: Collector, model: AbstractRecommender | None = None
) -> list[TopKRequest]:
    """Return the rankings that an evaluation requires.

    The first is the baseline: the largest K without novelty reranking. If `model` has a novelty
    setting, a request with it follows for each K, in ascending order. Category caps apply to all.
    """
    k_values = sorted(set(collector.topk or [0]))
    setting = None if model is None else model.fit_state.novelty
    if not (setting or collector.caps):
        return [TopKRequest(k_values[-1])]
    factory = RerankerFactory(*collector.data_struct.get(DEGREES_KEY))
    requests = [TopKRequest(k_values[-1], reranker=factory.create_reranker(0, 0, collector.caps))]
    if model is not None and setting:
        reranker = factory.create_reranker(setting.weight, setting.order_weight, collector.caps)
        item_scale = compute_item_scale(model, setting.beta_tilde)
        requests += [TopKRequest(k, item_scale, reranker) for k in k_values]
    return requests


def collect_items(collector: Collector, labeled: Sequence[LabeledItems]) -> None:
    """Store the recommendations of a batch of users in the collector.

    `labeled` has one entry per request of `create_requests`, in the same order.
    """
    data = collector.data_struct
    # `get_data_struct` deletes the item keys after each evaluation, so their absence means that
    # this is the first batch of a new one.
    if not any(key in data for key in _ITEM_KEYS):
        data.set(LABELED_BATCHES_KEY, [])
    data.get(LABELED_BATCHES_KEY).append(labeled)
    for key, tensor in encode_items(labeled[-1], labeled[-1].items.shape[1]).items():
        if collector.register.need(key):
            data.update_tensor(key, tensor)


def collect_scores(
    collector: Collector,
    scores: Tensor,
    interaction: Interaction,
    positive_u: Tensor,
    positive_i: Tensor,
) -> None:
    """Add what GAUC and the value metrics need from a batch, with RecBole's code."""
    keys = set(filter(collector.register.need, _SCORE_KEYS))
    # `compute_rank_sums` counts the higher scores, which is faster than RecBole's full sort.
    if "rec.meanrank" in keys and is_cpu_float32(scores):
        keys.remove("rec.meanrank")
        relevant = build_binary_matrix(positive_u, positive_i, (len(scores), scores.shape[1]))
        sums = torch.from_numpy(compute_rank_sums(scores, relevant))
        collector.data_struct.update_tensor("rec.meanrank", sums)
    # Run RecBole's unpatched method for the remaining keys only.
    proxy = copy.copy(collector)
    proxy.register = SimpleNamespace(need=keys.__contains__)
    inspect.unwrap(Collector.eval_batch_collect)(proxy, scores, interaction, positive_u, positive_i)


def apply_fallback(collector: Collector, scores: Tensor, interaction: Interaction) -> None:
    """Replace the scores of cold users with item popularity, in place."""
    if collector.fallback:
        users = interaction[collector.config["USER_ID_FIELD"]]
        if len(users) > len(scores):  # Sampled evaluation has a row for each candidate.
            users = users.unique_consecutive()
        collector.fallback.overwrite_scores(scores, users)


def rank_and_label(
    scores: Tensor, requests: Sequence[TopKRequest], positive_u: Tensor, positive_i: Tensor
) -> list[LabeledItems]:
    """Return the labeled items of each request, for a batch of RecBole's evaluation loop."""
    is_relevant = torch.zeros_like(scores, dtype=torch.bool)
    is_relevant[positive_u, positive_i] = True
    counts = is_relevant.sum(1).cpu().numpy()
    return [
        LabeledItems(items.int().cpu(), is_relevant.gather(1, items).cpu(), counts)
        for _, items in rank_scores(scores, requests)
    ]


@patch(Collector, "__init__")
def _initialize_ranking_state(original: AnyCallable, collector: Collector, config: Config) -> None:
    """Add the attributes that the other patches of `Collector` read."""
    original(collector, config)
    collector.has_training_data = False
    collector.fallback = None
    collector.caps = None
    collector.requests = create_requests(collector)
    if NoveltyOptions.from_config(config).get_explicit_values() or config["max_per_category"]:
        enable_details(collector)


@patch(Collector, "data_collect")
def _collect_degrees_and_fallback(
    original: AnyCallable, collector: Collector, train_data: AbstractDataLoader
) -> None:
    """Collect the degrees and the popularity fallback, in addition to RecBole's counts."""
    original(collector, train_data)
    collector.has_training_data = True
    fallback = create_fallback(train_data.dataset)
    previous = collector.fallback
    if fallback and previous and fallback.is_cold.shape == previous.is_cold.shape:
        fallback.is_cold.logical_and_(previous.is_cold)  # A user of an earlier fit is not cold.
    collector.fallback = fallback
    if collector.register.need(DEGREES_KEY):
        collector.data_struct.set(
            DEGREES_KEY, compute_degrees(extract_known_pairs(train_data.dataset))
        )
    _collect_item_features(collector, train_data.dataset)


def _collect_item_features(collector: Collector, dataset: Dataset) -> None:
    """Collect the category caps and the feature matrix, if the config requires them."""
    if limits := CapOptions.from_config(collector.config).max_per_category:
        features = get_item_features(dataset)
        collector.caps = build_category_caps(limits, features, get_item_map(dataset))
    if collector.register.need(FEATURES_KEY):
        features = get_item_features(dataset)
        if features is None:
            raise SpectralError("the metric IntraListDiversity requires item_features")
        collector.data_struct.set(FEATURES_KEY, features.encode_items(get_item_map(dataset)))


@patch(Collector, "eval_batch_collect")
def _rank_and_collect_batch(
    _original: AnyCallable,
    collector: Collector,
    scores_tensor: Tensor,
    interaction: Interaction,
    positive_u: Tensor,
    positive_i: Tensor,
) -> None:
    """Rank with `rank_scores`, after applying the popularity fallback.

    RecBole's `torch.topk` orders ties arbitrarily, ranks NaN first, and returns masked items if a
    user has fewer than K candidates. It also ranks cold users by their untrained embeddings.
    """
    if scores_tensor.dim() == 2 and positive_u is not None:
        apply_fallback(collector, scores_tensor, interaction)
    if needs_items(collector):
        labeled = rank_and_label(scores_tensor, collector.requests, positive_u, positive_i)
        collect_items(collector, labeled)
    if needs_scores(collector):
        # Clamping excludes -inf, the score of a masked item, from the check.
        require_finite(scores_tensor.clamp_min(0))
        collect_scores(collector, scores_tensor, interaction, positive_u, positive_i)


@patch(case_study, "full_sort_scores")
def _apply_fallback_in_case_study(
    original: AnyCallable,
    uid_series: Sequence[int],
    model: AbstractRecommender,
    test_data: FullSortEvalDataLoader,
    device: torch.device | None = None,
) -> Tensor:
    """Score cold users by popularity, as evaluation does; RecBole uses untrained embeddings."""
    scores = original(uid_series, model, test_data, device)
    splits = get_splits(test_data.dataset)
    fallback = splits and splits.get_fallback(model.fit_state.is_refitted)
    if fallback:
        fallback.overwrite_scores(scores, torch.as_tensor(uid_series))
    return scores


@patch(case_study, "full_sort_topk")
def _select_deterministic_top_k(
    _original: AnyCallable,
    uid_series: Sequence[int],
    model: AbstractRecommender,
    test_data: FullSortEvalDataLoader,
    k: int,
    device: torch.device | None = None,
) -> torch.return_types.topk:
    """Rank as evaluation does; `torch.topk` orders ties arbitrarily and returns masked items."""
    scores = case_study.full_sort_scores(uid_series, model, test_data, device)
    return torch.return_types.topk(select_top_k(scores, k))
