"""Measure test NDCG@20 against the time to fit a model and recommend for all users.

The baselines are tuned on validation data. Their tuning is not timed.
"""

import json
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from benchmarks.implicit_baseline import call_implicit, fit_als_and_recommend
from recbole_spectral import Recommender
from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.preparation import load_data

K = 20
_TUNING_USER_COUNT = 4000
_SANSA_BATCH_SIZE = 500  # Users whose dense scores are in memory together.
_SEARCH_GRIDS: dict[str, dict[str, list[float]]] = {
    "als": {"factors": [256], "regularization": [10, 30, 100], "alpha": [30, 100]},
    "sansa": {"l2": [5, 20, 80], "density": [0.003]},
}


def _run_sansa(history: sp.csr_matrix, users: NDArray, l2: float, density: float) -> NDArray:
    import sansa

    factorizer = sansa.ICFGramianFactorizerConfig()
    inverter = sansa.UMRUnitLowerTriangleInverterConfig(scans=1, finetune_steps=5)
    model = sansa.SANSA(sansa.SANSAConfig(l2, density, factorizer, inverter)).fit(history)
    # Rank the scores here, because `model.recommend` fails for a user with under K nonzero scores.
    batches = []
    for batch in np.array_split(users, 1 + len(users) // _SANSA_BATCH_SIZE):
        scores = model.forward(history[batch]).toarray()
        scores[history[batch].nonzero()] = -np.inf
        top_items = np.argpartition(-scores, K)[:, :K]
        order = np.argsort(-np.take_along_axis(scores, top_items, 1))
        batches.append(np.take_along_axis(top_items, order, 1))
    return np.vstack(batches)


def _run_plugin(history: sp.csr_matrix, users: NDArray, **parameters: Any) -> NDArray:
    recommender = Recommender.fit(history, use_gpu=False, **parameters)
    return recommender.recommend(users, K)["item_id"].to_numpy().reshape(-1, K)


def _fit_and_recommend(
    library: str, history: sp.csr_matrix, users: NDArray, parameters: dict[str, Any]
) -> dict[str, Any]:
    """Return the recommendations as `result`, and the `seconds` of fitting and recommending."""
    if library == "als":
        return call_implicit(fit_als_and_recommend, history=history, users=users, k=K, **parameters)
    run = _run_sansa if library == "sansa" else _run_plugin
    start = time.perf_counter()
    recommendations = run(history, users, **parameters)
    return {"result": recommendations, "seconds": time.perf_counter() - start}


def _compute_ndcg(recommendations: NDArray, users: NDArray, relevant: sp.csr_array) -> float:
    hits = relevant[users.repeat(K), recommendations.ravel()].reshape(-1, K)
    counts = np.diff(relevant.indptr)[users]
    return float(ACCURACY_METRICS["ndcg"](hits[counts > 0], counts[counts > 0])[:, -1].mean())


def _tune_baseline(
    library: str, train: sp.csr_matrix, relevant: sp.csr_array, cache_file: Path
) -> dict[str, Any]:
    """Return the parameters of the library's grid that have the highest validation NDCG."""
    if not cache_file.is_file():
        warm_users = np.flatnonzero(train.getnnz(1))
        users = np.random.default_rng(0).permutation(warm_users)[:_TUNING_USER_COUNT]
        grid = _SEARCH_GRIDS[library]
        trials = []
        for values in product(*grid.values()):
            parameters = dict(zip(grid, values, strict=True))
            recommendations = _fit_and_recommend(library, train, users, parameters)["result"]
            trials.append((_compute_ndcg(recommendations, users, relevant), parameters))
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(json.dumps(trials))
    _, best_parameters = max(json.loads(cache_file.read_text()), key=lambda trial: trial[0])
    return best_parameters


def create_accuracy_job(
    settings: dict[str, Any], library: str, output_directory: str, **parameters: Any
) -> Callable[[], dict[str, Any]]:
    """Time a fit on train + valid with all users' recommendations, and report the test NDCG.

    Args:
        settings: The config keys of the dataset.
        library: "plugin", "als" or "sansa".
        output_directory: Where the tuning results of a baseline are cached.
        **parameters: The arguments of `Recommender.fit`, for "plugin".
    """
    # Ignore the one-row validation file of `prepare_dataset`. Given only train and test files, the
    # plugin splits validation rows off the training file.
    if "benchmark_filename" in settings:
        settings = settings | {"benchmark_filename": ["train", "test"]}
    loaders = load_data(build_config(settings | {"model": "MostPop"}))
    valid = loaders.valid.ground_truth
    test = loaders.test.ground_truth
    if library in _SEARCH_GRIDS:
        train = sp.csr_matrix(valid.earlier_pairs, dtype=np.float32)
        cache_file = Path(output_directory, f"{settings['dataset']}-{library}.json")
        parameters = _tune_baseline(library, train, valid.relevant, cache_file)
    train_and_valid = sp.csr_matrix(test.earlier_pairs, dtype=np.float32)
    users = np.flatnonzero(train_and_valid.getnnz(1))

    def run_job() -> dict[str, Any]:
        report = _fit_and_recommend(library, train_and_valid, users, parameters)
        ndcg = _compute_ndcg(report.pop("result"), users, test.relevant)
        return report | {"ndcg": ndcg, "parameters": parameters}

    return run_job


def plot_accuracy(runs: dict[str, dict[str, Any]], path: Path) -> None:
    """Save a scatter plot of the "ndcg" of each labeled run against its "seconds"."""
    from matplotlib.figure import Figure

    figure = Figure((5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, run in runs.items():
        point = (run["seconds"], run["ndcg"])
        axes.plot(*point, "o")
        axes.annotate(label, point, (0, 6), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="seconds to fit and recommend for all users", ylabel=f"NDCG@{K}")
    axes.margins(0.2)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
