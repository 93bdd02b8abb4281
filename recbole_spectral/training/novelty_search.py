"""Search for the novelty setting that meets `novelty_cost`, `novelty_target` and `pru_target`.

The accuracy of half of the users selects the setting, and that of the other half estimates its
cost. Nov and PRU need no ground truth, so they are measured on all users.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit

from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.data.item_features import CategoryCaps
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import compute_mean_pru, compute_slot_mean
from recbole_spectral.evaluation.results import LabeledItems
from recbole_spectral.models.base import SpectralModel, compute_item_scale
from recbole_spectral.models.fit_state import NoveltySetting
from recbole_spectral.models.validation import ValidationData
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.rerankers.base import Reranker, gather_columns
from recbole_spectral.ranking.rerankers.factory import RerankerFactory
from recbole_spectral.ranking.rerankers.selection import count_utility_candidates
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.runtime.threads import make_slices, map_in_threads

logger = logging.getLogger(__name__)
BETA_TILDE_OFFSETS = (0, -0.05, -0.1, -0.2, -0.3, -0.5, -0.8)
_WEIGHT_RANGE = (0.005, 10.0)  # Of the novelty weight and of the order weight.
_BISECTION_STEPS = 10  # The last step changes a weight by 0.7%.
_BATCH_SIZE = 2048  # Users per reranking task.
# A setting is within `novelty_cost` if its cost plus this many standard errors is.
_STANDARD_ERROR_COUNT = 2
_SELECTING_USERS = slice(0, None, 2)
_ESTIMATING_USERS = slice(1, None, 2)


def list_beta_tildes(model: torch.nn.Module, offsets: Sequence[float]) -> list[float | None]:
    """Return the model's `beta_tilde` plus each offset, with None for an offset of 0.

    The result is [None] if the model has no `beta_tilde`, or if the user has set it.
    """
    default = model.tunable_beta_tilde if isinstance(model, SpectralModel) else None
    if default is None:
        return [None]
    return [round(default + offset, 3) if offset else None for offset in offsets]


def create_candidate_requests(
    model: SpectralModel, beta_tildes: Sequence[float | None], k: int
) -> list[TopKRequest]:
    """Return a request for the candidates of a reranked top-`k` list, at each `beta_tilde`.

    A scorer's shortlist is used instead of all items if it has a third of the candidate count.
    """
    count = count_utility_candidates(k)
    return [
        TopKRequest(count, compute_item_scale(model, beta_tilde), min_candidates=count // 3)
        for beta_tilde in beta_tildes
    ]


def rerank_labeled_items(
    candidates: LabeledItems, reranker: Reranker | None, k: int
) -> LabeledItems:
    """Return the lists that `reranker` derives from `candidates`."""
    if reranker is None:
        return candidates.truncate(k)
    batches = map_in_threads(
        lambda rows: reranker.rerank(candidates.items[rows], min(k, candidates.items.shape[1])),
        make_slices(len(candidates.items), _BATCH_SIZE),
    )
    columns = torch.cat(list(batches))
    return LabeledItems(
        gather_columns(candidates.items, columns, PADDING),
        gather_columns(candidates.hits, columns, False),
        candidates.relevant_counts,
    )


def estimate_cost(accuracies: NDArray, baseline_accuracies: NDArray) -> tuple[float, float]:
    """Return the fraction of the baseline's accuracy that is lost, and its standard error.

    The error is that of a ratio of means. Its variance includes one additional loss, equal to the
    10% quantile of the positive accuracies, so that it is not 0 if none of a few hits was lost.
    """
    total = baseline_accuracies.sum()
    losses = baseline_accuracies - accuracies
    if not (total and len(losses) > 1):
        return 0.0, 1.0
    cost = losses.sum() / total
    additional_loss = np.quantile(baseline_accuracies[baseline_accuracies > 0], 0.1)
    variance = np.square(losses - cost * baseline_accuracies).sum() + additional_loss**2
    return float(cost), float(np.sqrt(variance) / total)


@dataclass(frozen=True)
class _Trial:
    """A setting with its metrics. The cost and its bound are those of the selecting users."""

    setting: NoveltySetting
    nov: float
    pru: float
    accuracies: NDArray
    cost: float
    cost_upper_bound: float


class _NoveltySearch:
    """Evaluates settings on the candidates of one pass over the scores."""

    def __init__(
        self,
        data: ValidationData,
        options: NoveltyOptions,
        caps: CategoryCaps | None,
        metric: str,
        k: int,
    ) -> None:
        self._options = options
        self._caps = caps
        self._metric = metric
        self._k = k
        offsets = BETA_TILDE_OFFSETS if options.novelty_price is None else (0,)
        self._beta_tildes = list_beta_tildes(data.model, offsets)
        requests = create_candidate_requests(data.model, self._beta_tildes, k)
        samples = data.sample_recommendations(requests)
        self._candidates = dict(zip(self._beta_tildes, samples, strict=True))
        self._factory = RerankerFactory(*data.compute_degrees())
        lists = rerank_labeled_items(samples[0], self._factory.create_reranker(0, 0, caps), k)
        self._baseline_accuracies = lists.compute_accuracy(metric).astype(float)
        self.baseline = replace(self._run_trial(NoveltySetting(0)), cost_upper_bound=0)
        self._max_pru = min(
            self.baseline.pru, 1 if options.pru_target is None else options.pru_target
        )

    def _run_trial(self, setting: NoveltySetting) -> _Trial:
        factory = self._factory
        reranker = factory.create_reranker(setting.weight, setting.order_weight, self._caps)
        lists = rerank_labeled_items(self._candidates[setting.beta_tilde], reranker, self._k)
        accuracies = lists.compute_accuracy(self._metric).astype(float)
        cost, error = estimate_cost(
            accuracies[_SELECTING_USERS], self._baseline_accuracies[_SELECTING_USERS]
        )
        items = lists.items.numpy()
        return _Trial(
            setting,
            compute_slot_mean(items, factory.item_novelty),
            compute_mean_pru(items, factory.item_degrees),
            accuracies,
            cost,
            cost + _STANDARD_ERROR_COUNT * error,
        )

    def _run_trial_within_pru_limit(self, setting: NoveltySetting) -> _Trial:
        """Evaluate `setting` with about the smallest order weight that meets the PRU limit."""
        # Without a lower target, "auto" is preferred, as it also holds on other data and at any K.
        prefers_auto = self._max_pru == self.baseline.pru
        first = replace(setting, order_weight="auto" if prefers_auto or not setting.weight else 0)
        trial = self.baseline if first == self.baseline.setting else self._run_trial(first)
        if self._meets_pru_limit(trial):
            return trial
        trials = self._bisect_order_weights(setting, lambda trial: not self._meets_pru_limit(trial))
        return [trials[-1], *filter(self._meets_pru_limit, trials)][-1]

    def _bisect_order_weights(
        self, setting: NoveltySetting, is_too_low: Callable[[_Trial], bool]
    ) -> list[_Trial]:
        return _bisect_weights(
            lambda weight: self._run_trial(replace(setting, order_weight=weight)), is_too_low
        )

    def _meets_pru_limit(self, trial: _Trial) -> bool:
        return trial.pru <= self._max_pru

    def _is_within_cost(self, trial: _Trial) -> bool:
        return (
            self._options.novelty_cost is None
            or trial.cost_upper_bound <= self._options.novelty_cost
        )

    def _search_weight(self, beta_tilde: float | None) -> _Trial:
        """Search for the largest weight within `novelty_cost`, or the least at `novelty_target`."""
        options = self._options

        def run_weight(weight: float) -> _Trial:
            return self._run_trial_within_pru_limit(NoveltySetting(weight, beta_tilde))

        def run_unordered(weight: float) -> _Trial:
            return self._run_trial(NoveltySetting(weight, beta_tilde, order_weight=0))

        def has_enough_novelty(trial: _Trial) -> bool:
            return trial.nov >= (options.novelty_target or 0)

        if options.novelty_target is not None and not has_enough_novelty(run_unordered(0)):
            # The order has no effect on Nov, so it is searched only for the selected weight.
            trials = _bisect_weights(run_unordered, lambda trial: not has_enough_novelty(trial))
            return run_weight([trials[-1], *filter(has_enough_novelty, trials)][-1].setting.weight)
        start = run_weight(options.novelty_price or 0)
        if options.novelty_cost is None or not self._is_within_cost(start):
            return start
        trials = _bisect_weights(run_weight, self._is_within_cost)
        return [start, *filter(self._is_within_cost, trials)][-1]

    def select_trial(self) -> _Trial:
        """Return the most novel trial within `novelty_cost`, or else the most accurate one."""
        options = self._options
        trials = list(map(self._search_weight, self._beta_tildes))
        novel_trials = [trial for trial in trials if trial.nov >= (options.novelty_target or 0)]
        if not novel_trials:
            raise SpectralError(
                f"novelty_target {options.novelty_target} is unreachable: the reachable range of "
                f"Nov@{self._k} is {self.baseline.nov:.4f} to "
                f"{max(trial.nov for trial in trials):.4f}"
            )
        feasible = [
            trial
            for trial in novel_trials
            if self._meets_pru_limit(trial) and self._is_within_cost(trial)
        ]
        if not feasible:
            return self._select_by_pru(novel_trials)
        if options.novelty_cost is None:
            return min(feasible, key=lambda trial: trial.cost_upper_bound)
        return max(feasible, key=lambda trial: trial.nov)

    def _select_by_pru(self, trials: Sequence[_Trial]) -> _Trial:
        """Return the trial with the lowest PRU within the cost, over all orders of `trials`' lists.

        Raises:
            SpectralError: That PRU exceeds `pru_target`.
        """
        options = self._options
        candidates = [self.baseline] if options.novelty_cost is not None else []
        for trial in trials:
            ordered_trials = self._bisect_order_weights(trial.setting, self._is_within_cost)
            candidates += filter(self._is_within_cost, ordered_trials)
        best = min(candidates, key=lambda trial: trial.pru)
        if options.pru_target is not None and best.pru > options.pru_target:
            cost = options.novelty_cost
            cost_clause = "" if cost is None else f" within novelty_cost {cost}"
            raise SpectralError(
                f"pru_target {options.pru_target} is unreachable{cost_clause}: the reachable range "
                f"of PRU@{self._k} is {math.ceil(1e4 * best.pru) / 1e4} to {self.baseline.pru:.4f}"
            )
        return best


def _bisect_weights(
    run_weight: Callable[[float], _Trial], is_too_low: Callable[[_Trial], bool]
) -> list[_Trial]:
    """Return the trials of a geometric bisection of `_WEIGHT_RANGE`, in the order of their runs."""
    low, high = _WEIGHT_RANGE
    trials = []
    for _ in range(_BISECTION_STEPS):
        weight = float(f"{(low * high) ** 0.5:.3g}")
        trials.append(run_weight(weight))
        if is_too_low(trials[-1]):
            low = weight
        else:
            high = weight
    return trials


def search_novelty_setting(
    data: ValidationData, options: NoveltyOptions, caps: CategoryCaps | None, metric: str, k: int
) -> NoveltySetting:
    """Return the best setting for `options`, with its expected metrics.

    Args:
        data: The model, and ground truth that it has not seen.
        options: The targets and the budget.
        caps: They apply to every setting, and to the baseline of the cost.
        metric: The name of the accuracy metric.
        k: The length of the lists.

    Raises:
        SpectralError: No setting reaches `novelty_target` or `pru_target`.
    """
    search = _NoveltySearch(data, options, caps, metric, k)
    trial = search.select_trial()
    if options.novelty_cost and trial is search.baseline:
        logger.warning(
            "no reranking is within novelty_cost %g by %d standard errors on %d validation users, "
            "so the lists are unchanged: raise novelty_cost, or set novelty_price",
            options.novelty_cost,
            _STANDARD_ERROR_COUNT,
            len(trial.accuracies),
        )
    accuracies = trial.accuracies[_ESTIMATING_USERS]
    cost, error = estimate_cost(accuracies, search.baseline.accuracies[_ESTIMATING_USERS])
    margin = (
        0.0 if trial is search.baseline else stdtrit(max(len(accuracies) - 1, 1), 0.975) * error
    )
    setting = replace(
        trial.setting,
        metric=f"{metric}@{k}",
        expected_cost=round(cost, 4),
        expected_cost_low=round(float(cost - margin), 4),
        expected_cost_high=round(float(min(cost + margin, 1)), 4),
        expected_nov=round(trial.nov, 4),
        expected_pru=round(trial.pru, 4),
    )
    logger.info("%s", setting)
    return setting
