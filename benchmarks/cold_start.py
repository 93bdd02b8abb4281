"""Print the accuracy and the CPU time of models with and without item features.

python -m benchmarks.cold_start hidden|temporal|last LOG ITEM_FEATURES
"""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tabulate import tabulate

from recbole_spectral import Recommender
from recbole_spectral.io.logs import read_log
from recbole_spectral.io.schema import LogRequest, ReadOptions

_K = 10
_TEST_FRACTION = 0.1
_HIDDEN_FRACTION = 0.15
# Each is a model, and whether it gets the features.
_CASES = [
    ("ContentCosine", True),
    ("PSGE", False),
    ("PSGE", True),
    ("AutoPSGE", False),
    ("AutoPSGE", True),
]


class _Split(NamedTuple):
    """The rows of a fit, the histories of the requests, and the rows to predict.

    The ranking among cold items predicts their rows in `unseen`, which includes `test`.
    """

    train: pd.DataFrame
    histories: pd.DataFrame
    test: pd.DataFrame
    unseen: pd.DataFrame


def _split_log(log: pd.DataFrame, protocol: str) -> _Split:
    if protocol == "last":
        recency = log.sort_values("time", kind="stable").groupby("user").cumcount(ascending=False)
        recency = recency.sort_index()
        return _Split(log[recency >= 2], log[recency >= 1], log[recency == 0], log[recency == 0])
    if protocol == "temporal":
        is_test = log["time"] > log["time"].quantile(1 - _TEST_FRACTION)
        train = log[~is_test]
    else:
        random = np.random.default_rng(1)
        is_test = random.random(len(log)) >= 1 - _TEST_FRACTION
        items = log["item"].unique()
        is_hidden = log["item"].isin(items[random.random(len(items)) < _HIDDEN_FRACTION])
        train = log.loc[~is_test & ~is_hidden, ["user", "item"]]
    is_known = log["user"].isin(train["user"])
    return _Split(train, train, log[is_test & is_known], log[is_known].drop(train.index))


def _evaluate(recommendations: pd.DataFrame, test: pd.DataFrame) -> tuple[float, pd.DataFrame]:
    """Return the mean NDCG over the users of `test`, and the recommendations that are hits."""
    pairs = test[["user", "item"]].drop_duplicates()
    hits = recommendations.merge(pairs, left_on=["user_id", "item_id"], right_on=["user", "item"])
    ideal_dcg = (1 / np.log2(np.arange(_K) + 2)).cumsum()
    counts = pairs["user"].value_counts()
    gains = 1 / np.log2(hits["rank"] + 1) / ideal_dcg[hits["user"].map(counts).clip(upper=_K) - 1]
    return gains.sum() / len(counts), hits


def _run_case(split: _Split, model: str, features: str | None, **keys: Any) -> dict[str, Any]:
    start = time.process_time()
    recommender = Recommender.fit(split.train, model, item_features=features, **keys)
    fit_seconds = time.process_time() - start

    def recommend_items(test: pd.DataFrame, **arguments: Any) -> pd.DataFrame:
        histories = split.histories[split.histories["user"].isin(test["user"])]
        return recommender.recommend_for(histories, _K, on_unknown="popular", **arguments)

    start = time.process_time()
    recommendations = recommend_items(split.test)
    serving_seconds = time.process_time() - start
    ndcg, hits = _evaluate(recommendations, split.test)
    cold_items = list(set(recommender.items).difference(split.train["item"]))
    cold_test = split.unseen[split.unseen["item"].isin(cold_items)]
    cold_ndcg = None
    if len(cold_test):
        cold_ndcg = _evaluate(recommend_items(cold_test, allow=cold_items), cold_test)[0]
    return {
        "model": model + (" with features" if features else ""),
        "NDCG": ndcg,
        "hits per user": len(hits) / split.test["user"].nunique(),
        "cold hits": hits["item"].isin(cold_items).sum(),
        "cold exposure": recommendations["item_id"].isin(cold_items).mean(),
        "NDCG among cold": cold_ndcg,
        "fit seconds": fit_seconds,
        "serving seconds": serving_seconds,
    }


def main() -> None:
    """Evaluate each case on the split that the arguments select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=["hidden", "temporal", "last"])
    parser.add_argument("log")
    parser.add_argument("item_features")
    arguments = parser.parse_args()
    log = read_log(arguments.log, LogRequest(ReadOptions())).frame
    split = _split_log(log.astype({"user": object, "item": object}), arguments.protocol)
    rows = []
    for model, has_features in _CASES:
        keys: dict[str, Any] = {"rank": "auto"} if model == "PSGE" else {}
        if model == "AutoPSGE" and arguments.protocol == "last":
            keys["hold_out"] = "last_item"
        features = arguments.item_features if has_features else None
        rows.append(_run_case(split, model, features, show_progress=False, **keys))
    print(tabulate(rows, "keys", floatfmt=".4f"))


if __name__ == "__main__":
    main()
