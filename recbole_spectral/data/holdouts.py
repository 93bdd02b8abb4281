"""Holdouts of the training data that imitate the test split, for fitting and calibration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from recbole_spectral.config.values import is_temporal_split
from recbole_spectral.data.csr import compute_degrees, to_binary_matrix
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.temporal import compute_recency_ranks, count_pair_rows, factorize_pairs

# A small dataset needs several holdouts to provide enough users. This limit bounds the fitting
# time.
MAX_HOLDOUT_COUNT = 4
_HOLDOUT_FRACTION = 0.1
# The most rows that one (user, item) pair counts as in `_compute_cutoff`.
_MAX_ROWS_PER_PAIR = 10
# With fewer users than this in all holdouts together, `has_too_few_users` returns True.
_MIN_USER_COUNT = 100


class HoldoutStrategy(NamedTuple):
    """The prediction task that a holdout imitates. Checkpoints store the fields by position.

    Attributes:
        holdout_type: Which rows are held out, as in the config key `hold_out`:

            - "random": each (user, item) pair with probability 0.1, or each row if `repeatable`.
            - "future": the newest 10% of all rows, after one cutoff time for all users.
            - "last_item": the newest row of each user.
            - "last_items": the newest 10% of each user's rows, rounded down, but at least one.

            "last_item" and "last_items" hold out nothing from a user who has only one row.
        repeatable: Whether an item of the user's history can be relevant again.
    """

    holdout_type: str = "random"
    repeatable: bool = False


@dataclass(frozen=True)
class Holdout:
    """A partition of the training data into rows to fit and rows to predict.

    Attributes:
        train_interactions: The rows that are not held out.
        train_matrix: Their binary (user, item) matrix.
        test_matrix: The binary matrix of the held-out rows, including pairs in `train_matrix`.
        users: The users who have a training row and a relevant item, in random order. A held-out
            item is relevant if it is new to the user, or if the strategy is `repeatable`.
    """

    train_interactions: Interactions
    train_matrix: sp.csr_array
    test_matrix: sp.csr_array
    users: NDArray

    @cached_property
    def unseen_test_matrix(self) -> sp.csr_array:
        """The held-out pairs that are not in `train_matrix`."""
        return self.test_matrix > self.train_matrix


def iter_holdouts(
    interactions: Interactions, strategy: HoldoutStrategy, seed: int
) -> Iterator[Holdout]:
    """Yield holdouts of `interactions`, possibly without end.

    Random holdouts are independent samples. Each temporal holdout is taken from the training rows
    of the previous one, and therefore precedes it in time.
    """
    rng = np.random.default_rng(seed)
    while len(interactions):
        is_held_out = select_held_out_rows(interactions, strategy, rng)
        train_interactions = interactions[~is_held_out]
        train_matrix = to_binary_matrix(train_interactions)
        test_matrix = to_binary_matrix(interactions[is_held_out])
        relevant_items = test_matrix if strategy.repeatable else test_matrix > train_matrix
        users = np.flatnonzero(
            compute_degrees(train_matrix)[0] * compute_degrees(relevant_items)[0]
        )
        yield Holdout(train_interactions, train_matrix, test_matrix, rng.permutation(users))
        if strategy.holdout_type != "random":
            interactions = train_interactions


def has_too_few_users(interactions: Interactions, strategy: HoldoutStrategy) -> bool:
    """Return whether `MAX_HOLDOUT_COUNT` holdouts together have too few users to evaluate.

    The callers then replace a temporal `strategy` with a random one.
    """
    holdouts = islice(iter_holdouts(interactions, strategy, seed=0), MAX_HOLDOUT_COUNT)
    totals = accumulate(len(holdout.users) for holdout in holdouts)
    return all(total < _MIN_USER_COUNT for total in totals)


def resolve_strategy(interactions: Interactions, strategy: HoldoutStrategy) -> HoldoutStrategy:
    """Return `strategy`, or a random one if it is temporal and lacks timestamps or users."""
    is_temporal = strategy.holdout_type != "random"
    if is_temporal and (interactions.times is None or has_too_few_users(interactions, strategy)):
        return HoldoutStrategy(repeatable=strategy.repeatable)
    return strategy


def select_held_out_rows(
    interactions: Interactions, strategy: HoldoutStrategy, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return the mask of the rows of `interactions` that `strategy` holds out."""
    if strategy.holdout_type == "random" and strategy.repeatable:
        return rng.random(len(interactions)) < _HOLDOUT_FRACTION
    if strategy.holdout_type == "random":
        pair_keys, pair_indices = factorize_pairs(interactions)
        return (rng.random(len(pair_keys)) < _HOLDOUT_FRACTION)[pair_indices]
    assert interactions.times is not None
    if strategy.holdout_type == "future":
        return interactions.times > _compute_cutoff(
            interactions.times, count_pair_rows(interactions)
        )
    user_row_counts = np.bincount(interactions.users)[interactions.users]
    held_out_counts = (
        1
        if strategy.holdout_type == "last_item"
        else np.maximum(1, (_HOLDOUT_FRACTION * user_row_counts).astype(int))
    )
    return (compute_recency_ranks(interactions) < held_out_counts) & (user_row_counts > 1)


def _compute_cutoff(times: NDArray[np.float64], pair_row_counts: NDArray) -> float:
    """Return the timestamp that precedes the newest `_HOLDOUT_FRACTION` of the rows.

    One (user, item) pair counts as at most `_MAX_ROWS_PER_PAIR` rows, so that one user's repeats
    cannot fill the holdout.

    Args:
        times: The timestamp of each row.
        pair_row_counts: For each row, the number of rows that have the same user and item.
    """
    if pair_row_counts.max() <= _MAX_ROWS_PER_PAIR:
        return float(np.quantile(times, 1 - _HOLDOUT_FRACTION, method="lower"))
    weights = np.minimum(1, _MAX_ROWS_PER_PAIR / pair_row_counts)
    return float(np.quantile(times, 1 - _HOLDOUT_FRACTION, method="inverted_cdf", weights=weights))


def infer_holdout_type(
    settings: Mapping[str, Any], splits: Mapping[str, Interactions] | None
) -> str:
    """Return the `HoldoutStrategy` type that imitates a run's split.

    Args:
        settings: The run's config.
        splits: Its rows by split name. They are read only if it has pre-split files.
    """
    if settings["benchmark_filename"]:
        return (
            _infer_holdout_type_from_times(splits["train"], splits["valid"]) if splits else "random"
        )
    eval_args = settings["eval_args"]
    if not is_temporal_split(eval_args):
        return "random"
    if "LS" in eval_args["split"]:
        return "last_item"
    is_per_user = "TS" in eval_args["split"] or str(eval_args["group_by"]).lower() == "user"
    return "last_items" if is_per_user and "DS" not in eval_args["split"] else "future"


def _infer_holdout_type_from_times(train: Interactions, valid: Interactions) -> str:
    """Return the holdout type that the timestamps of pre-split files indicate.

    The type is "future" if no validation row precedes any training row, and "last_item" or
    "last_items" if none precedes a training row of the same user. Otherwise it is "random".
    """
    if not (train and valid) or train.times is None or valid.times is None:
        return "random"
    last_times = np.full(train.shape[0], -np.inf)
    np.maximum.at(last_times, train.users, train.times)
    if valid.times.min() >= last_times.max():
        return "future"
    if (valid.times < last_times[valid.users]).any():
        return "random"
    return "last_item" if np.bincount(valid.users).max() == 1 else "last_items"
