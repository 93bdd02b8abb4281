"""Time the library `implicit` in a separate environment: it has no wheel for this Python version.

`call_implicit` runs this module there, so the module must not import the plugin.
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from benchmarks.memory import read_peak_bytes

_PROJECT_ROOT = Path(__file__).resolve().parents[1]
_INTERPRETER = _PROJECT_ROOT / ".venv-implicit/bin/python"  # `make benchmark` creates it.


def call_implicit(function: Callable[..., NDArray], **arguments: Any) -> dict[str, Any]:
    """Call a function of this module in implicit's environment.

    Returns:
        The call's `result`, its `seconds` without imports and transfers, and its peak `bytes`.
    """
    process = subprocess.run(
        [_INTERPRETER, "-E", "-m", __name__],  # -E ignores the worker's PYTHONPATH.
        cwd=_PROJECT_ROOT,
        input=pickle.dumps((function.__name__, arguments)),
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(process.stdout)


def select_top_k(
    user_factors: NDArray, item_factors: NDArray, history: sp.csr_matrix, k: int
) -> NDArray:
    """Return each user's top-`k` items outside `history`, by the dot products of the factors."""
    from implicit.cpu.topk import topk

    return topk(item_factors, user_factors, k, filter_query_items=history)[0]


def recommend_all(user_factors: NDArray, item_factors: NDArray, history: sp.csr_matrix) -> NDArray:
    """Return the top 10 items of all users, from a model with the specified factors."""
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    model = BayesianPersonalizedRanking()
    model.user_factors = user_factors
    model.item_factors = item_factors
    return model.recommend(np.arange(len(user_factors)), history)[0]


def fit_als_and_recommend(
    history: sp.csr_matrix, users: NDArray, k: int, **parameters: Any
) -> NDArray:
    """Fit ALS with `parameters`, and return the top-`k` items of `users`."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # As implicit advises: it runs threads itself.
        model = AlternatingLeastSquares(random_state=0, **parameters)
        model.fit(history, show_progress=False)
    return model.recommend(users, history[users], k)[0]


def main() -> None:
    """Run the pickled call from stdin, and write its pickled report to stdout."""
    import implicit  # noqa: F401  Imported before the timer starts.

    name, arguments = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    result = globals()[name](**arguments)
    seconds = time.perf_counter() - start
    peak_bytes = read_peak_bytes()
    pickle.dump({"result": result, "seconds": seconds, "bytes": peak_bytes}, sys.stdout.buffer)


if __name__ == "__main__":
    main()
