"""AutoPSGE's fit on holdouts of its training data: the filter, the features, the reranker."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.data.holdouts import (
    MAX_HOLDOUT_COUNT,
    Holdout,
    HoldoutStrategy,
    iter_holdouts,
)
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import TimeScale
from recbole_spectral.models.autopsge.cold_item_fit import fit_cold_items, hide_items
from recbole_spectral.models.autopsge.components import FittedComponents
from recbole_spectral.models.autopsge.feature_selection import (
    fit_feature_weights,
    list_feature_groups,
)
from recbole_spectral.models.autopsge.objective import (
    HoldoutSample,
    LabeledCandidates,
    sample_holdout_users,
)
from recbole_spectral.models.autopsge.reranker import fit_reranker, has_enough_users
from recbole_spectral.models.autopsge.response import FilterBasis
from recbole_spectral.models.autopsge.response_fit import (
    BasisFactory,
    Exponents,
    fit_response,
    search_exponents,
)
from recbole_spectral.models.autopsge.scoring import CANDIDATE_COUNT, ScoringPipeline
from recbole_spectral.models.autopsge.statistics import InteractionStatistics
from recbole_spectral.runtime.memory import release_freed_memory

logger = logging.getLogger(__name__)

# Under exact scoring, the number of users of all holdouts is `_WORK_BUDGET` / row count, clipped
# to `_USER_COUNT_RANGE`, because scoring one user takes a pass over all rows.
_WORK_BUDGET = 3e10
_USER_COUNT_RANGE = (4_000, 28_000)
_LOCAL_USER_COUNT = 16_000  # The number of users of all holdouts under local scoring.
# The maximum numbers of those users in the exponent search, the response fit and the feature fit.
_SEARCH_USER_COUNT = 1_500
_RESPONSE_USER_COUNT = 4_000
_LOCAL_RESPONSE_USER_COUNT = 2_000
_FEATURE_USER_COUNT = 12_000


@dataclass(frozen=True)
class FitRequest:
    """The inputs of `fit_components`.

    Attributes:
        interactions: The training rows, sorted by user so that their holdouts are sorted too.
        strategy: How rows are held out.
        build_basis: Computes the SVD of a holdout's training data.
        rank: The rank of that SVD.
        seed: The seed of the holdouts and of the reranker.
        is_local: Whether scoring is local.
        tries_reranker: Whether a reranker is trained and tested.
        fixed_exponents: By name, the exponents that are not searched.
        fixed_response: The response, if it is not fitted.
        feature_matrix: The encoded item features, if there are any.
    """

    interactions: Interactions
    strategy: HoldoutStrategy
    build_basis: BasisFactory
    rank: int
    seed: int
    is_local: bool
    tries_reranker: bool
    fixed_exponents: dict[str, float]
    fixed_response: Tensor | None
    feature_matrix: sp.csr_array | None


@dataclass(frozen=True)
class FitResult:
    """The fitted values, which do not include the SVD of all training data.

    Attributes:
        exponents: The exponents of the user and item degrees in the normalized matrix.
        beta_tilde: The popularity exponent.
        response: None if it is neither fixed nor fitted, because no user could be held out.
        initial_vectors: Singular vectors of similar data, as a warm start of that SVD.
        components: The feature weights and the reranker.
    """

    exponents: Exponents
    beta_tilde: float
    response: Tensor | None
    initial_vectors: Tensor | None
    components: FittedComponents


def _compute_user_budget(row_count: int) -> int:
    return int(np.clip(_WORK_BUDGET / row_count, *_USER_COUNT_RANGE))


def estimate_fit_memory(history: sp.csr_array) -> int:
    """Estimate the bytes that the candidates' features and their gradients occupy in the fit."""
    user_count = min(_compute_user_budget(history.nnz), MAX_HOLDOUT_COUNT * history.shape[0])
    # Per candidate, about 50 floats for the reranker and 150 for the fit of the response.
    float_count = 50 * user_count + 150 * min(user_count, _RESPONSE_USER_COUNT)
    return 4 * min(CANDIDATE_COUNT, history.shape[1]) * float_count


def compute_time_scale(interactions: Interactions, components: FittedComponents) -> TimeScale:
    """Return the time span and median weight of the fit, with the current time of `interactions`.

    Only the holdout type "future" has a current time that all users have in common. For the other
    types it is NaN, which means the time of each user's newest row.
    """
    now = np.nan
    if components.holdout_strategy.holdout_type == "future":
        now = TimeScale.from_interactions(
            interactions, has_global_now=True, counts_repeats=components.counts_repeats
        ).now
    return TimeScale(components.time_span, now, components.median_weight)


def fit_components(request: FitRequest) -> FitResult:
    """Fit the exponents, the response, the feature weights and the reranker, in that order."""
    units = TimeScale.from_interactions(request.interactions, has_global_now=False)
    components = FittedComponents(
        is_local=request.is_local,
        holdout_strategy=request.strategy,
        time_span=units.span,
        median_weight=units.median_weight,
    )
    user_count = (
        _LOCAL_USER_COUNT if request.is_local else _compute_user_budget(len(request.interactions))
    )
    holdouts = _draw_holdouts(request, user_count)

    # Local scoring skips the search by passing no users, because each trial costs an SVD, which is
    # too slow on data of that size.
    exponents = search_exponents(
        [] if request.is_local else sample_holdout_users(holdouts[:1], _SEARCH_USER_COUNT),
        request.build_basis,
        request.rank,
        request.fixed_exponents,
        request.fixed_response,
    )
    if not holdouts:
        return FitResult(exponents, exponents.beta, request.fixed_response, None, components)

    bases = _build_bases(request, holdouts, exponents)
    samples = sample_holdout_users(
        holdouts, _LOCAL_RESPONSE_USER_COUNT if request.is_local else _RESPONSE_USER_COUNT
    )
    fit = fit_response(samples, bases, request.fixed_response)
    logger.info(
        "AutoPSGE fitted alpha=%g, beta=%g, beta_tilde=%.3f at rank=%d",
        *exponents,
        fit.beta_tilde,
        request.rank,
    )

    def build_statistics(
        holdout: Holdout, basis: FilterBasis, groups: list[str]
    ) -> InteractionStatistics:
        release_freed_memory()
        rows = holdout.train_interactions
        return InteractionStatistics(
            rows,
            basis,
            fit.response,
            fit.beta_tilde,
            compute_time_scale(rows, components),
            groups,
            feature_matrix=request.feature_matrix,
        )

    def iter_statistics(groups: list[str]) -> Iterator[InteractionStatistics]:
        """Yield the holdouts' statistics lazily, since each caches (items, rank) matrices."""
        return map(partial(build_statistics, groups=groups), holdouts, bases)

    repeatable = request.strategy.repeatable
    has_features = request.feature_matrix is not None
    groups = list_feature_groups(request.interactions, request.strategy, has_features)
    if groups:
        limit = _RESPONSE_USER_COUNT if groups == ["content"] else _FEATURE_USER_COUNT
        samples = sample_holdout_users(holdouts, min(user_count, limit))
        weights, gains = fit_feature_weights(samples, iter_statistics(groups), repeatable)
        components = replace(components, feature_weights=weights, gains=gains)

    if request.tries_reranker:
        pipelines = (
            ScoringPipeline(statistics, components.feature_weights, repeatable)
            for statistics in iter_statistics(list(components.feature_weights))
        )
        samples = sample_holdout_users(holdouts, user_count)
        components = _add_reranker(components, samples, pipelines, request.seed)

    if has_features:
        holdout = hide_items(holdouts[0], request.feature_matrix, request.seed)
        basis = bases[0].with_history(holdout.train_matrix, exponents.alpha)
        weights = components.feature_weights
        statistics = build_statistics(holdout, basis, list(weights))
        if cold_items := fit_cold_items(holdout, ScoringPipeline(statistics, weights, repeatable)):
            components = replace(components, cold_items=cold_items)

    for name, gain in components.gains.items():
        logger.info(
            "AutoPSGE %s %s: %+.1f%% NDCG on holdout users",
            "selected" if gain.is_selected else "rejected",
            name,
            100 * gain.relative_gain,
        )
    return FitResult(
        exponents, fit.beta_tilde, fit.response, bases[0].svd.right_vectors, components
    )


def _draw_holdouts(request: FitRequest, user_count: int) -> list[Holdout]:
    """Draw holdouts until they have 80% of `user_count` users. Temporal ones come newest first."""
    holdout_type = request.strategy.holdout_type
    holdouts = []
    all_holdouts = iter_holdouts(request.interactions, request.strategy, request.seed)
    for holdout in islice(all_holdouts, MAX_HOLDOUT_COUNT):
        # One temporal cutoff supplies at most half of the users, because `fit_reranker` tests on
        # the newest holdout a network that was trained on older ones.
        if holdout_type == "future":
            holdout = replace(holdout, users=holdout.users[: user_count // 2])
        if len(holdout.users):
            holdouts.append(holdout)
        if sum(len(drawn.users) for drawn in holdouts) >= 0.8 * user_count:
            break
    logger.info("AutoPSGE is fitting on %d holdouts of type %r", len(holdouts), holdout_type)
    return holdouts


def _build_bases(
    request: FitRequest, holdouts: Sequence[Holdout], exponents: Exponents
) -> list[FilterBasis]:
    """Build the basis of each holdout's training data.

    The SVD of a temporal holdout starts from the singular vectors of the next older holdout. That
    of a random holdout has no warm start, as other holdouts' vectors would leak its held-out rows.
    """
    bases: list[FilterBasis] = []
    for holdout in reversed(holdouts):
        has_older_basis = bases and request.strategy.holdout_type != "random"
        vectors = bases[0].svd.right_vectors if has_older_basis else None
        bases.insert(
            0, request.build_basis(holdout.train_matrix, *exponents, request.rank, vectors)
        )
    return bases


def _iter_reranker_batches(
    sample: HoldoutSample, pipeline: ScoringPipeline
) -> Iterator[tuple[LabeledCandidates, Tensor]]:
    """Yield the labels and the reranker features of the users with a hit."""
    statistics = pipeline.statistics
    relevant_items = sample.get_relevant_items(pipeline.repeatable)

    def build_batch(users: NDArray) -> tuple[LabeledCandidates, Tensor] | None:
        scored = pipeline.generate_candidates(statistics.build_histories(users))
        candidates = scored.candidate_items
        labels, has_hit = LabeledCandidates.from_candidates(relevant_items, users, candidates)
        if not has_hit.any():
            return None
        histories = statistics.build_histories(users[has_hit.cpu().numpy()])
        scores = scored.candidate_scores[has_hit]
        return labels, pipeline.compute_features(histories, candidates[has_hit], scores)

    return statistics.map_batches(build_batch, sample.users, "AutoPSGE candidates")


def _add_reranker(
    components: FittedComponents,
    samples: Sequence[HoldoutSample],
    pipelines: Iterable[ScoringPipeline],
    seed: int,
) -> FittedComponents:
    """Fit the reranker if enough users have a hit. Add its gain and, if selected, the reranker."""
    max_row_count = sum(len(sample.users) for sample in samples)
    features = None
    label_batches = []
    row_count = newest_row_count = 0
    for sample, pipeline in zip(samples, pipelines, strict=False):
        for labels, batch in _iter_reranker_batches(sample, pipeline):
            # One preallocated tensor avoids the copy that concatenating the batches would make.
            # The rows that are never written occupy no physical memory on the CPU.
            if features is None:
                features = batch.new_empty(max_row_count, *batch.shape[1:])
            features[row_count : row_count + len(batch)] = batch
            row_count += len(batch)
            label_batches.append(labels)
        if not newest_row_count and components.holdout_strategy.holdout_type == "future":
            newest_row_count = row_count
    if features is None:
        return components
    labels = LabeledCandidates.concatenate(label_batches)
    if not has_enough_users(labels):
        return components
    reranker, gain = fit_reranker(features[:row_count], labels, seed, newest_row_count)
    return replace(
        components,
        reranker=reranker if gain.is_selected else None,
        gains=components.gains | {"head": gain},
    )
