"""Synthetic logs with a known pattern, and settings for the tests of AutoPSGE."""

import numpy as np
import pandas as pd

from tests.datasets import INTER_HEADER, write_dataset

FAST_SETTINGS = {"rank": 8, "alpha": 0.3, "beta": 0.4}  # Fixed exponents skip the search.
TEMPORAL_SPLIT_SETTINGS = {"eval_args": {"order": "TO", "group_by": "none"}}
TIMESTAMP_HEADER = f"{INTER_HEADER}\ttimestamp:float"
CLUSTER_COUNT = 4


def generate_log(pattern, n_users=500, length=12, n_items=200, seed=0):
    """Generate a log, sorted by time, in which each user prefers one cluster of items.

    Args:
        pattern: How a user selects items within the cluster:
            None: at random.
            "trend": each item is popular during two short periods.
            "order": item i is followed by item i + 7.
            "habit": mostly two favorite items, which are replaced at a random time.
            "weights": at random with weight 50, alternating with noise of weight 1.
        n_users: The number of users.
        length: The number of rows per user.
        n_items: The number of items in all clusters.
        seed: The seed of all random draws.
    """
    random = np.random.default_rng(seed)
    cluster_size = n_items // CLUSTER_COUNT
    rows = []
    for user in range(n_users):
        times = np.sort(random.random(length))
        items = random.permutation(cluster_size)[:length]
        weights = np.ones(length)
        if pattern == "trend":
            phases = 2 * times + 0.06 * random.normal(size=length)
            items = (cluster_size * phases).astype(int) % cluster_size
        elif pattern == "order":
            items = (items[0] + 7 * np.arange(length)) % cluster_size
        elif pattern == "habit":
            is_after_change = times > random.random()
            favorites = items[2 * is_after_change + random.integers(2, size=length)]
            items = np.where(random.random(length) < 0.85, favorites, items)
        items = items + cluster_size * (user % CLUSTER_COUNT)
        if pattern == "weights":
            noise_offset = cluster_size * random.integers(CLUSTER_COUNT)
            items[::2] = noise_offset + random.permutation(cluster_size)[: length // 2]
            weights[1::2] = 50
        rows += zip([user] * length, items, 1e6 * times, weights, strict=True)
    return pd.DataFrame(rows, columns=["user", "item", "time", "weight"]).sort_values("time")


def get_selected_groups(gains):
    """Return the names of the selected feature groups, and "head" for a selected reranker."""
    return {name for name, gain in gains.items() if gain["admitted"]}


def write_log(log):
    """Write a result of `generate_log` as a dataset, and return the dataset's settings."""
    return write_dataset(log.itertuples(index=False), header=f"{TIMESTAMP_HEADER}\tweight:float")
