"""Fixes for RecBole's `HyperTuning`."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from recbole.trainer import HyperTuning, hyper_tuning

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.config.search_spaces import SearchDimension, read_search_space
from recbole_spectral.recbole_plugin.patching import (
    AnyCallable,
    create_module_proxy,
    patch,
    replace_attribute,
)

logger = logging.getLogger(__name__)
# RecBole's exhaustive search samples until it finds a new grid point, and stops after 1,000
# duplicates. That often misses the last points of a large grid, so the limit grows with the grid.
_MIN_DUPLICATE_LIMIT = 1000
_DUPLICATES_PER_TRIAL = 200

# hyperopt requires a Generator, and cannot sample from the legacy RandomState.
replace_attribute(
    hyper_tuning,
    "np",
    create_module_proxy(np, random=SimpleNamespace(RandomState=np.random.default_rng)),
)


def _parse_space_file(file: str) -> dict[str, Any]:
    """Parse a search space as data; RecBole passes the values of a `choice` to `eval`."""
    values_by_distribution: dict[str, dict[str, Any]] = {}
    for key, (distribution, values) in read_search_space(file).items():
        values_by_distribution.setdefault(distribution, {})[key] = values
    return HyperTuning._build_space_from_dict(values_by_distribution)


replace_attribute(HyperTuning, "_build_space_from_file", staticmethod(_parse_space_file))


def _call_objective(objective: AnyCallable, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Call `objective`, require its score keys, and add the keys that RecBole only displays."""
    result = objective(*args, **kwargs)
    for key in ("best_valid_score", "valid_score_bigger"):
        if not isinstance(result, Mapping) or key not in result:
            raise SpectralError(f"objective_function must return a dict with {key}, got {result!r}")
    return {"model": "", "best_valid_result": {}, "test_result": {}, **result}


@patch(HyperTuning, "__init__")
def _configure_search(
    original: AnyCallable, tuning: HyperTuning, *args: object, **kwargs: object
) -> None:
    """Validate the objective's results, and make an exhaustive search cover the full grid.

    RecBole stops after ten trials without improvement, and omits `quniform` dimensions from the
    number of trials. The grid consists of the `choice` and `quniform` dimensions, which include
    `uniformint`. Other discrete dimensions, such as `randint`, are sampled and add no trials.
    """
    from hyperopt.pyll import as_apply, dfs  # an optional dependency

    original(tuning, *args, **kwargs)
    tuning.objective_function = partial(_call_objective, tuning.objective_function)
    if getattr(tuning.algo, "func", None) is not hyper_tuning.exhaustive_search:
        return
    tuning.early_stop_fn = None
    try:
        hyper_tuning._validate_space_exhaustive_search(tuning.space)
    except hyper_tuning.ExhaustiveSearchError:
        logger.warning(
            "an exhaustive search requires a discrete space: sampling %d points", tuning.max_evals
        )
        return
    # `node.arg` has both the positional and the keyword arguments of a distribution.
    dimensions = (
        SearchDimension("quniform", [node.arg[name].obj for name in ("low", "high", "q")])
        for node in dfs(as_apply(tuning.space))
        if node.name == "quniform"
    )
    value_counts = (len(dimension.list_values() or ()) for dimension in dimensions)
    tuning.max_evals = int(tuning.max_evals) * math.prod(value_counts)
    duplicate_limit = max(_MIN_DUPLICATE_LIMIT, _DUPLICATES_PER_TRIAL * tuning.max_evals)
    tuning.algo = partial(tuning.algo, nbMaxSucessiveFailures=duplicate_limit)


@patch(HyperTuning, "trial")
def _keep_best_score_of_zero(
    original: AnyCallable, tuning: HyperTuning, params: dict[str, Any]
) -> dict[str, Any]:
    """Keep a best score of 0, which RecBole treats as unset and replaces with a worse one."""
    best_score = tuning.best_score
    best_parameters = tuning.best_params
    report = original(tuning, params)
    # hyperopt minimizes the loss, so a trial improves on a score of 0 only with a negative loss.
    if best_score == 0 and report["loss"] >= 0:
        tuning.best_score = best_score
        tuning.best_params = best_parameters
    return report
