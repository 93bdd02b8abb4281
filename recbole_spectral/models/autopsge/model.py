"""The AutoPSGE model."""

import logging
from dataclasses import replace
from typing import Any, ClassVar, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.config.model_options import AutoPSGEOptions
from recbole_spectral.config.options import Options
from recbole_spectral.data.csr import normalize_by_degrees
from recbole_spectral.data.holdouts import HoldoutStrategy, has_too_few_users
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.svd import TruncatedSVD, compute_truncated_svd
from recbole_spectral.models.autopsge.cold_items import ColdItemScorer, predict_filter_vectors
from recbole_spectral.models.autopsge.components import FittedComponents
from recbole_spectral.models.autopsge.fit import (
    FitRequest,
    FitResult,
    compute_time_scale,
    estimate_fit_memory,
    fit_components,
)
from recbole_spectral.models.autopsge.local import LocalBasis
from recbole_spectral.models.autopsge.response import (
    COEFFICIENT_COUNT,
    FilterBasis,
    evaluate_response_curves,
    resolve_response,
)
from recbole_spectral.models.autopsge.response_fit import Exponents
from recbole_spectral.models.autopsge.scoring import MIN_POOL_SCORE, ScoringPipeline
from recbole_spectral.models.autopsge.statistics import InteractionStatistics
from recbole_spectral.models.base import Explanation
from recbole_spectral.models.gfcf import GraphFilterModel
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, Shortlist, UserRows
from recbole_spectral.runtime.memory import release_freed_memory

logger = logging.getLogger(__name__)

_MAX_RANK = 1024
_MAX_LOCAL_RANK = 256
_MAX_VECTOR_ENTRIES = 1 << 27  # Items x rank: 0.5 GB in float32.
_MAX_LOCAL_VECTOR_ENTRIES = 1 << 26
# Scoring is local by default if users x (pairs + 5 x items), an estimate of the operations of exact
# scoring, exceeds this limit. At the limit, one core scores all users in three minutes.
_MAX_EXACT_WORK = 2e11
# A loose tolerance suffices, because a band depends only on the span of its singular vectors.
_SVD_TOLERANCE = 2e-2
_AGE_GROUPS = frozenset({"trend", "recency", "habits"})  # Their features decay with a row's age.


class AutoPSGE(GraphFilterModel):
    """An extension of PSGE that fits its filter, history features and a reranker on holdouts.

    The filter replaces PSGE's hard cutoff of the spectrum by two fitted functions, `g` and `h`:

        G = R~^T R~,    R~ = D_U^-alpha R D_I^-beta,    X = R D_I^-beta
        filter(R) = (X g(G) + (X * z) h(G)) D_I^beta_tilde

    `R` is the binary (users, items) matrix, `D_U` and `D_I` are its diagonal degree matrices, and
    `z` is the standardized log degree of each item. `g` and `h` each consist of a Chebyshev
    polynomial of degree 4 and one weight for each of 6 bands of leading singular vectors. A band's
    contribution to an item's score is multiplied by `1 + tilt z`, where `tilt` is a fitted
    coefficient of the band.

    Groups of features from timestamps, repeats and weights extend the filter:

        W = R * (1 + recency + counts + weights)
        scores = (filter(W) + transitions + content + repeats + habits) * exp(trend)

    Each name stands for a fitted linear function of that group's features:

    - `recency`, `counts` and `weights`: the age, the row count and the weight of a pair.
    - `transitions`: how often an item follows or precedes the user's last items in all histories.
    - `content`: the similarity of the item's features to those of the user's items.
    - `repeats`: whether, and how often, the user already has the item.
    - `habits`: how recently and regularly the user has returned to the item.
    - `trend`: the item's recent popularity relative to its overall popularity.

    A neural reranker then permutes the scores of each user's top candidates.

    With item features, a cold item's score combines the filter, with an item vector that is
    predicted from its features, its content similarity, and a regression of the scores of the
    history's neighbors on the features. The weights and their scale relative to the other items are
    fitted on a holdout in which some items are hidden.

    A group, or the reranker, is used only if it significantly improves NDCG on holdouts of the
    training data; `gains` reports each decision. The fit reads neither the validation nor the test
    split.

    On large data, scoring is local: the polynomial is replaced by one product with a sparse matrix
    of each item's nearest neighbors, and a user is scored only on a pool of the items that have
    the highest values in this product.

    AutoPSGE is this project's extension of PSGE (D'Amico, Lawlor and Hurley, PAKDD 2023), and is
    not part of that paper.

    Args:
        interactions: The training rows, optionally with timestamps and weights.
        options: An `AutoPSGEOptions`. The fit determines `alpha`, `beta`, `beta_tilde` and
            `response`, and the size of the data determines `rank` and `scoring`, unless they are
            set. `hold_out` selects the holdout type, and `head=False` disables the reranker.
        device: The device that the model will be moved to. It is constructed on the CPU.
        seed: The seed of the SVD, the holdouts and the reranker.

    Attributes:
        response: The 10 weights of `g`, the 10 weights of `h` and the 6 tilts, shape (26,).
        fitted_exponents: The fitted `alpha`, `beta` and `beta_tilde`, shape (3,).
        components: The feature weights, the reranker and the other results of the fit.

    Raises:
        SpectralError: `hold_out` is temporal and the rows have no timestamps, `rank` is not below
            the numbers of users and items, or the fit needs more memory than is available.

    Examples:
        >>> import pandas as pd
        >>> from recbole_spectral import Recommender
        >>> log = pd.DataFrame({"user": list("aabbbccd"), "item": [1, 2, 1, 2, 3, 3, 4, 1]})
        >>> Recommender.fit(log, "AutoPSGE", rank=2).model.scoring_method
        'exact'
    """

    options_class: ClassVar[type[Options]] = AutoPSGEOptions
    checkpoint_attributes = GraphFilterModel.checkpoint_attributes | {
        "learned": "stored_components"
    }
    uses_weights = True
    reuses_search = True
    has_response_curves = True
    response: Tensor
    fitted_exponents: Tensor

    @override
    def build(self) -> None:
        self.components = FittedComponents()
        super().build()
        if self.options.hold_out not in (None, "random") and self.interactions.times is None:
            raise SpectralError(
                f"hold_out={self.options.hold_out} requires a timestamp for every interaction"
            )
        self.register_buffer("response", torch.zeros(COEFFICIENT_COUNT))
        self.register_buffer("fitted_exponents", torch.zeros(3, dtype=torch.float64))
        self.other_parameter_name.append("learned")

    @property
    def stored_components(self) -> dict[str, Any]:
        """`components` in the layout of a checkpoint."""
        return self.components.to_dict()

    @stored_components.setter
    def stored_components(self, stored: dict[str, Any]) -> None:
        self.components = FittedComponents.from_dict(stored)

    @property
    def is_local(self) -> bool:
        """Whether scoring is local. A refit or an update keeps the method of the first fit."""
        if self.previous_model or self.fitted:
            return (self.previous_model or self).components.is_local
        if self.options.scoring:
            return self.options.scoring == "local"
        return self.n_users * (self.history.nnz + 5 * self.n_items) > _MAX_EXACT_WORK

    @property
    def _basis_class(self) -> type[FilterBasis]:
        return LocalBasis if self.is_local else FilterBasis

    @property
    @override
    def scoring_method(self) -> str:
        return "local" if self.is_local else "exact"

    @property
    @override
    def is_deterministic(self) -> bool:
        return False

    @property
    @override
    def gains(self) -> dict[str, dict[str, float | bool]]:
        return self.components.summarize_gains()

    @property
    @override
    def uses_timestamps(self) -> bool:
        # The other holdout types measure ages from each user's newest row.
        has_global_now = self.components.holdout_strategy.holdout_type == "future"
        return has_global_now and not _AGE_GROUPS.isdisjoint(self.components.feature_weights)

    @override
    def estimate_memory(self, rank: int) -> float:
        return super().estimate_memory(rank) + estimate_fit_memory(self.history)

    @override
    def select_rank(self, full_rank: int) -> int:
        # Prefer an eighth of the full rank, or on small data a quarter of it, up to 128.
        preferred_rank = max(full_rank // 8, min(full_rank // 4, 128))
        max_rank = _MAX_LOCAL_RANK if self.is_local else _MAX_RANK
        max_entries = _MAX_LOCAL_VECTOR_ENTRIES if self.is_local else _MAX_VECTOR_ENTRIES
        affordable_rank = max(32, max_entries // self.n_items)
        return self.options.rank or max(1, min(preferred_rank, max_rank, affordable_rank))

    @override
    def get_configured_exponents(self) -> tuple[float, float]:
        return self.options.alpha or 0, self.options.beta or 0

    @override
    def get_exponents(self) -> tuple[float, float]:
        alpha, beta, _ = self.fitted_exponents.tolist()
        return alpha, beta

    @override
    def get_default_beta_tilde(self) -> float:
        return float(self.fitted_exponents[2])

    @override
    def compute_response_curves(self) -> dict[str, list[float]]:
        if self.is_local:  # A local filter is not a function of the singular values.
            return {}
        return evaluate_response_curves(self.response, self.singular_values)

    def build_basis(
        self,
        history: sp.csr_array,
        alpha: float,
        beta: float,
        rank: int,
        initial_vectors: Tensor | None = None,
    ) -> FilterBasis:
        """Compute the SVD of a normalized interaction matrix, and return its filter basis.

        Args:
            history: A binary matrix of shape (users, items).
            alpha: The exponent of the user degrees in the normalization.
            beta: The exponent of the item degrees.
            rank: The number of singular vectors.
            initial_vectors: Right singular vectors of a similar matrix, as a warm start.
        """
        matrix = self.to_sparse_matrix(normalize_by_degrees(history, alpha, beta))
        svd = compute_truncated_svd(matrix, rank, self.seed, _SVD_TOLERANCE, initial_vectors)
        return self._basis_class.from_svd(history, matrix, beta, svd)

    @override
    def solve(self) -> None:
        if self.previous_model:
            fit = self._reuse_previous_fit()
        else:
            with torch.enable_grad():
                fit = fit_components(self._create_fit_request())
            release_freed_memory()
        basis = self.build_basis(
            self.history, *fit.exponents, len(self.singular_values), fit.initial_vectors
        )
        self.singular_values.copy_(basis.svd.values)
        self.item_vectors.copy_(basis.svd.right_vectors)
        self.response.copy_(resolve_response(fit.response, basis.svd))
        self.fitted_exponents.copy_(
            torch.tensor([*fit.exponents, fit.beta_tilde], dtype=torch.float64)
        )
        neighbors = basis.neighbors if fit.components.reranker or self.is_local else None
        self.components = replace(fit.components, neighbors=neighbors)

    @override
    def predict_cold_factors(self) -> None:
        self.cold_vectors = None
        pipeline = self._build_scoring_pipeline()
        self.cold_vectors = predict_filter_vectors(
            pipeline.statistics, pipeline.trend, self.components.cold_items.ridge_penalty
        )

    def _reuse_previous_fit(self) -> FitResult:
        """Adopt the fit of `previous_model`, at the rank that suits the current data."""
        previous = self.previous_model
        # `build` selected the rank without knowing the previous model's scoring method.
        self._resize_buffers(self.select_rank(self.full_rank))
        return FitResult(
            Exponents(*previous.get_exponents()),
            previous.get_default_beta_tilde(),
            previous.response,
            self.get_warm_start_vectors(),
            replace(previous.components, counts_repeats=False),
        )

    def _create_fit_request(self) -> FitRequest:
        options = self.options
        strategy = self._resolve_holdout_strategy()
        interactions = self.interactions
        if strategy.holdout_type == "random":
            interactions = replace(interactions, times=None)
        exponents = {"alpha": options.alpha, "beta": options.beta}
        return FitRequest(
            interactions.sorted_by_user[0],
            strategy,
            self.build_basis,
            rank=len(self.singular_values),
            seed=self.seed,
            is_local=self.is_local,
            tries_reranker=options.head,
            fixed_exponents={name: value for name, value in exponents.items() if value is not None},
            fixed_response=self.response.new_tensor(options.response) if options.response else None,
            feature_matrix=self.feature_matrix,
        )

    def _resolve_holdout_strategy(self) -> HoldoutStrategy:
        """Return `holdout_strategy`, with the option `hold_out` as its type if that is set.

        The type falls back to "random" if the timestamps are absent or all equal, or if `hold_out`
        is unset and too few users could be held out.
        """
        times = self.interactions.times
        strategy = self.holdout_strategy._replace(
            holdout_type=self.options.hold_out or self.holdout_strategy.holdout_type
        )
        if strategy.holdout_type != "random" and times is not None and np.ptp(times) > 0:
            if self.options.hold_out or not has_too_few_users(self.interactions, strategy):
                return strategy
            logger.warning(
                "too few users have interactions on both sides of a %r holdout; "
                "using a random holdout",
                strategy.holdout_type,
            )
        return strategy._replace(holdout_type="random")

    def get_scoring_pipeline(self) -> ScoringPipeline:
        """Return the cached pipeline that maps histories to scores, fitting the model if needed."""
        self.fit()
        return self.get_or_compute(
            "scoring", self._build_scoring_pipeline, (self._get_tensor_versions(), self.components)
        )

    def _build_scoring_pipeline(self) -> ScoringPipeline:
        components = self.components
        alpha, beta = self.get_exponents()
        svd = TruncatedSVD(self.singular_values, self.item_vectors)
        matrix = self.build_normalized_matrix(alpha, beta)
        basis = self._basis_class.from_svd(self.history, matrix, beta, svd)
        weights = {
            group: values.to(self.response) for group, values in components.feature_weights.items()
        }
        reranker = components.reranker.to(self.response) if components.reranker else None
        # The later stages were fitted at the default beta_tilde. If there are any, another value
        # is applied to the final scores instead of the filter: see `_compute_final_scale`.
        has_later_stages = weights or reranker or self.is_local or self.feature_matrix is not None
        statistics = InteractionStatistics(
            self.interactions,
            replace(basis, stored_neighbors=components.neighbors),
            self.response,
            self.get_default_beta_tilde() if has_later_stages else self.beta_tilde,
            compute_time_scale(self.interactions, components),
            list(weights),
            components.counts_repeats,
            self.feature_matrix,
        )
        repeatable = components.holdout_strategy.repeatable
        pipeline = ScoringPipeline(statistics, weights, repeatable, reranker)
        if self.cold_vectors is None or not len(self.cold_vectors):
            return pipeline
        vectors = self.cold_vectors.to(self.response)
        cold_scorer = ColdItemScorer(statistics, vectors, pipeline.trend, components.cold_items)
        return replace(pipeline, cold_scorer=cold_scorer)

    def _compute_final_scale(self, pipeline: ScoringPipeline) -> Tensor | None:
        """Compute the item scale from the pipeline's `beta_tilde` to the model's, if different."""
        offset = self.beta_tilde - pipeline.statistics.beta_tilde
        return self.compute_popularity_scale(self.beta_tilde + offset) if offset else None

    def _create_scorer(self, users: NDArray, interactions: Interactions | None = None) -> Scorer:
        """Create a scorer of `users` in `interactions`, by default in the training data."""
        pipeline = self.get_scoring_pipeline()
        statistics = pipeline.statistics
        item_scale = self._compute_final_scale(pipeline)

        def compute_scores(rows: UserRows) -> Tensor:
            scores = pipeline.compute_scores(statistics.build_histories(users[rows], interactions))
            return scores if item_scale is None else scores.mul_(item_scale)

        def create_shortlist(rows: UserRows) -> Shortlist:
            shortlist = pipeline.create_shortlist(
                statistics.build_histories(users[rows], interactions)
            )
            if item_scale is not None:
                shortlist.scores.mul_(item_scale[shortlist.items])
            return shortlist

        return FunctionScorer(
            compute_scores, statistics.batch_size, create_shortlist if self.is_local else None
        )

    @override
    def create_user_scorer(self, users: Tensor) -> Scorer:
        return self._create_scorer(users.cpu().numpy())

    @override
    def create_interaction_scorer(self, interactions: Interactions) -> Scorer:
        return self._create_scorer(np.arange(interactions.shape[0]), interactions)

    @override
    def explain_score(self, interactions: Interactions, item: int) -> Explanation:
        pipeline = self.get_scoring_pipeline()
        history = pipeline.statistics.build_histories(np.arange(1), interactions)
        item_scale = self._compute_final_scale(pipeline)
        factor = 1 if item_scale is None else float(item_scale[item])
        is_cold = item in self.list_cold_items()
        contributions = factor * pipeline.compute_contributions(history, item)
        adjustments = {}
        if pipeline.trend is not None and not is_cold:
            adjustments["trend"] = float(contributions.sum() * (pipeline.trend[item] - 1))
        if pipeline.reranker or self.is_local:
            score = float(pipeline.compute_scores(history)[0, item])
            residual = factor * score - float(contributions.sum()) - adjustments.get("trend", 0)
            if self.is_local and score <= MIN_POOL_SCORE:
                adjustments["outside the pool"] = residual
            elif pipeline.reranker and not is_cold:
                adjustments["head"] = residual
        return Explanation(contributions, adjustments)
