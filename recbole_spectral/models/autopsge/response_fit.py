"""The fit of the filter's exponents and response, on the unseen items of holdout users."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.models.autopsge.local import LocalBasis, PoolSelector
from recbole_spectral.models.autopsge.objective import (
    HoldoutSample,
    LabeledCandidates,
    SmoothNdcg,
    minimize_loss,
)
from recbole_spectral.models.autopsge.response import (
    BAND_COUNT,
    WEIGHT_COUNT,
    FilterBasis,
    compute_feature_coefficients,
    resolve_response,
)
from recbole_spectral.ranking.batch import BatchRecommender
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import FunctionScorer, compute_batch_size
from recbole_spectral.runtime.threads import make_slices, map_in_threads

logger = logging.getLogger(__name__)

_CANDIDATE_COUNT = 160  # Per user.
_MIN_PILOT_USER_COUNT = 500
_FEATURE_BATCH_SIZE = 128  # Users per task of a thread.
_MOMENT_BATCH_SIZE = 256  # Users whose features are converted to float64 at once.
_SEARCH_RANK = 128  # The SVD rank at which exponents are compared.
_EXPONENT_STEP = 0.1
_MAX_EXPONENT = 0.7
# A step must multiply the objective by more than this. A smaller improvement is sampling noise.
_MIN_STEP_RATIO = 1.01
_SEARCH_ITERATIONS = 15  # L-BFGS iterations of a pilot fit, or of a comparison of exponents.
_FINAL_ITERATIONS = 40
# The penalty is this times the squared distance to the initial response, divided by the hit count.
_PRIOR_WEIGHT = 3.3

# The signature of `AutoPSGE.build_basis`: history, alpha, beta, rank and initial vectors.
BasisFactory = Callable[[sp.csr_array, float, float, int, Tensor | None], FilterBasis]


class Exponents(NamedTuple):
    """The exponents in D_U^-alpha R D_I^-beta. The search starts at the defaults."""

    alpha: float = 0.3
    beta: float = 0.4


class ResponseFit(NamedTuple):
    """A response and a popularity exponent, with the smooth NDCG that they reach."""

    response: Tensor
    beta_tilde: float
    ndcg: float = 0.0


class _FilterFeatures(NamedTuple):
    """The inputs from which the candidates' scores follow for any response."""

    features: Tensor  # Shape (users, candidates, WEIGHT_COUNT).
    log_degrees: Tensor  # Shape (users, candidates).
    z_scores: Tensor  # Shape (users, candidates).

    def compute_scores(self, response: Tensor, beta_tilde: Tensor | float) -> Tensor:
        untilted, tilted = (
            self.features @ coefficients.contiguous()
            for coefficients in compute_feature_coefficients(response).T
        )
        return untilted.addcmul(tilted, self.z_scores) * (beta_tilde * self.log_degrees).exp()


def fit_response(
    samples: Sequence[HoldoutSample], bases: Sequence[FilterBasis], fixed_response: Tensor | None
) -> ResponseFit:
    """Fit the response and `beta_tilde`.

    Args:
        samples: The users of the fit, by holdout.
        bases: The basis of each holdout's training data.
        fixed_response: If set, only `beta_tilde` is fitted.
    """
    candidates = _generate_candidates(samples, bases, fixed_response)
    return _fit_on_candidates(samples, bases, candidates, fixed_response, _FINAL_ITERATIONS)


def search_exponents(
    samples: Sequence[HoldoutSample],
    build_basis: BasisFactory,
    rank: int,
    fixed_exponents: dict[str, float],
    fixed_response: Tensor | None,
) -> Exponents:
    """Search the exponents by coordinate ascent, comparing all trials on the same candidates.

    Args:
        samples: The users of the search. If there are none, the initial exponents are returned.
        build_basis: Called once per trial and sample.
        rank: The model's rank. Trials use a lower one unless the response is fixed.
        fixed_exponents: By name, the exponents that are not searched.
        fixed_response: The response of all trials. By default each trial fits one.
    """
    initial_exponents = Exponents(**fixed_exponents)
    free_names = [name for name in Exponents._fields if name not in fixed_exponents]
    if not samples or not free_names:
        return initial_exponents
    if fixed_response is None:
        rank = min(rank, _SEARCH_RANK)
    candidates: list[Tensor] = []

    def evaluate_exponents(exponents: Exponents) -> float:
        bases = [
            build_basis(sample.holdout.train_matrix, *exponents, rank, None) for sample in samples
        ]
        if not candidates:
            candidates.extend(_generate_candidates(samples, bases, fixed_response))
        fit = _fit_on_candidates(samples, bases, candidates, fixed_response, _SEARCH_ITERATIONS)
        logger.debug("alpha=%.2f, beta=%.2f: smooth NDCG %.5f", *exponents, fit.ndcg)
        return fit.ndcg

    return _run_coordinate_ascent(evaluate_exponents, initial_exponents, free_names)


def _run_coordinate_ascent(
    evaluate: Callable[[Exponents], float], best: Exponents, names: Sequence[str]
) -> Exponents:
    """Increase each named exponent while the objective improves, or else decrease it."""
    best_objective = evaluate(best)
    for name in names:
        origin = best
        for step in (_EXPONENT_STEP, -_EXPONENT_STEP):
            while 0 <= (value := round(best._asdict()[name] + step, 6)) <= _MAX_EXPONENT:
                trial = best._replace(**{name: value})
                objective = evaluate(trial)
                if objective <= _MIN_STEP_RATIO * best_objective:
                    break
                best = trial
                best_objective = objective
            if best != origin:
                break
    return best


def _generate_candidates(
    samples: Sequence[HoldoutSample], bases: Sequence[FilterBasis], fixed_response: Tensor | None
) -> list[Tensor]:
    """Generate the candidate items of each sample's users.

    Under local scoring, they are the users' pools. Otherwise they are the top items of a pilot
    fit, which is a short fit on a subset of the users. They then include the irrelevant items that
    a fitted response ranks highly, which differ from those of the initial response.
    """
    pools = []
    for sample, basis in zip(samples, bases, strict=False):
        if isinstance(basis, LocalBasis):
            histories = sample.holdout.train_matrix[sample.users]
            pools.append(PoolSelector(basis).select_pools(histories, excluded=histories))
    if pools:
        return pools
    user_count = max(_MIN_PILOT_USER_COUNT, sum(len(sample.users) for sample in samples) // 4)
    pilot = HoldoutSample(samples[0].holdout, samples[0].users[:user_count])
    initial_fit = ResponseFit(resolve_response(fixed_response, bases[0].svd), bases[0].beta)
    candidates = _select_top_unseen(pilot, bases[0], initial_fit)
    pilot_fit = _fit_on_candidates([pilot], bases, [candidates], fixed_response, _SEARCH_ITERATIONS)
    return [
        _select_top_unseen(sample, basis, pilot_fit)
        for sample, basis in zip(samples, bases, strict=False)
    ]


def _select_top_unseen(sample: HoldoutSample, basis: FilterBasis, fit: ResponseFit) -> Tensor:
    history = sample.holdout.train_matrix
    device = fit.response.device
    graph_filter = basis.build_filter(fit.response, fit.beta_tilde)
    scorer = FunctionScorer(
        lambda rows: graph_filter.compute_scores(history[sample.users[rows]]),
        compute_batch_size(history.shape[1], device),
    )
    recommender = BatchRecommender(scorer, Mask(history, sample.users), device)
    return recommender.recommend(TopKRequest(_CANDIDATE_COUNT)).items


def _compute_filter_features(
    basis: FilterBasis, users: NDArray, candidates: Tensor
) -> _FilterFeatures:
    batches = map_in_threads(
        lambda rows: basis.compute_features(users[rows], candidates[rows]),
        make_slices(len(users), _FEATURE_BATCH_SIZE),
        basis.z_scores.device,
    )
    log_degrees = basis.z_scores.new_tensor(np.log(basis.item_degrees.clip(1)))
    return _FilterFeatures(
        torch.cat(list(batches)), log_degrees[candidates], basis.z_scores[candidates]
    )


def _fit_on_candidates(
    samples: Sequence[HoldoutSample],
    bases: Sequence[FilterBasis],
    candidates_by_sample: Sequence[Tensor],
    fixed_response: Tensor | None,
    iterations: int,
) -> ResponseFit:
    initial_fit = ResponseFit(resolve_response(fixed_response, bases[0].svd), bases[0].beta)
    labels_by_sample = []
    features_by_sample = []
    for sample, basis, candidates in zip(samples, bases, candidates_by_sample, strict=False):
        labels, has_hit = LabeledCandidates.from_candidates(
            sample.get_relevant_items(repeatable=False), sample.users, candidates
        )
        if has_hit.any():
            users = sample.users[has_hit.cpu().numpy()]
            labels_by_sample.append(labels)
            features_by_sample.append(_compute_filter_features(basis, users, candidates[has_hit]))
    if not labels_by_sample:
        return initial_fit
    features = _FilterFeatures(*map(torch.cat, zip(*features_by_sample, strict=True)))
    features_by_sample.clear()  # Frees the second copy of the features during the optimization.
    ndcg = SmoothNdcg(LabeledCandidates.concatenate(labels_by_sample))
    return _maximize_ndcg(features, ndcg, initial_fit, fixed_response is not None, iterations)


def _maximize_ndcg(
    inputs: _FilterFeatures,
    ndcg: SmoothNdcg,
    initial_fit: ResponseFit,
    is_response_fixed: bool,
    iterations: int,
) -> ResponseFit:
    """Optimize the response and `beta_tilde`. The features are rescaled in place.

    The features are strongly correlated, so L-BFGS works on whitened weights. Its parameters are
    those weights, the tilts, and the offset of `beta_tilde` from its initial value.
    """
    initial_response = initial_fit.response
    initial_weights = initial_response[:WEIGHT_COUNT]
    # Give the scores of all users the same standard deviation.
    deviations = inputs.compute_scores(initial_response, initial_fit.beta_tilde).std(1)
    inputs.features.div_(deviations.clamp_min(1e-20)[:, None, None])
    batches = (batch.flatten(0, 1).double() for batch in inputs.features.split(_MOMENT_BATCH_SIZE))
    moments = torch.as_tensor(sum(batch.T @ batch for batch in batches)) / inputs.z_scores.numel()
    whitening = _compute_whitening(moments)
    whitened = whitening.T @ moments @ initial_weights.double()
    whitened = whitened / whitened.norm().clamp_min(1e-20)
    parameters = torch.cat([whitened, whitened.new_zeros(BAND_COUNT + 1)]).requires_grad_()

    def compute_mean_square(weights: Tensor) -> Tensor:
        return weights.double() @ moments @ weights.double() + 1e-30

    def decode_parameters() -> tuple[Tensor, Tensor]:
        """Return the response and `beta_tilde`."""
        weights = whitening @ parameters[:WEIGHT_COUNT]
        # NDCG is invariant to the scale of the scores, so keep that of the initial response.
        variance_ratio = compute_mean_square(initial_weights) / compute_mean_square(weights)
        response = torch.cat([weights * variance_ratio.sqrt(), parameters[WEIGHT_COUNT:-1]])
        beta_tilde = (initial_fit.beta_tilde + parameters[-1]).clamp(-1, 2).to(initial_response)
        return initial_response if is_response_fixed else response.to(initial_response), beta_tilde

    def compute_loss() -> Tensor:
        response, beta_tilde = decode_parameters()
        penalty = _PRIOR_WEIGHT * (response - initial_response).square().sum() / ndcg.hit_count
        return penalty - ndcg(inputs.compute_scores(response, beta_tilde))

    minimize_loss(compute_loss, parameters, iterations)
    response, beta_tilde = (tensor.detach() for tensor in decode_parameters())
    return ResponseFit(
        response, float(beta_tilde), float(ndcg(inputs.compute_scores(response, beta_tilde)))
    )


def _compute_whitening(moments: Tensor) -> Tensor:
    """Compute W with W^T moments W = I, damping the directions that rounding errors dominate."""
    scale = moments.diagonal().clamp_min(1e-30).rsqrt() * (moments.diagonal() > 0)
    eigenvalues, eigenvectors = torch.linalg.eigh(moments * scale * scale[:, None])
    return scale[:, None] * eigenvectors * (eigenvalues + 1e-5).rsqrt()
