"""Import RecBole without scikit-learn, Ray and kmeans_pytorch.

RecBole imports these packages at module level but rarely uses them. They are slow to import or not
installed, so each is replaced with a stub module during that import.
"""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

_SKLEARN_METRICS = ("auc", "mean_absolute_error", "mean_squared_error")


def _import_with_stub(module_name: str, stub_name: str, **stub_members: object) -> None:
    """Import `module_name` with a stub as `sys.modules[stub_name]`, then restore that entry."""
    real_module = sys.modules.get(stub_name)
    stub = ModuleType(stub_name)
    vars(stub).update(stub_members)
    sys.modules[stub_name] = stub
    try:
        import_module(module_name)
    finally:
        del sys.modules[stub_name]
        if real_module is not None:
            sys.modules[stub_name] = real_module


def _report_to_ray_tune(**metrics: float) -> None:
    """Forward `metrics` to Ray Tune if the process has imported it."""
    tune = sys.modules.get("ray.tune")
    if tune is None:
        return
    if "metrics" in inspect.signature(tune.report).parameters:
        tune.report(metrics)
    else:
        tune.report(**metrics)


def _create_lazy_function(module_name: str, name: str) -> Callable[..., Any]:
    """Return a proxy for the function `name` that imports its module on the first call."""
    return lambda *args, **kwargs: getattr(import_module(module_name), name)(*args, **kwargs)


# Import this package before any stub exists, so that none of its dependencies imports one.
import_module("recbole.data")
# The stub has proxy functions instead of lazy module attributes, because RecBole inspects every
# member of its metrics module, which would trigger the import.
_import_with_stub(
    "recbole.evaluator",
    "sklearn.metrics",
    **{name: _create_lazy_function("sklearn.metrics", name) for name in _SKLEARN_METRICS},
)
_import_with_stub("recbole.quick_start", "ray", tune=SimpleNamespace(report=_report_to_ray_tune))
_import_with_stub(
    "recbole.model.general_recommender",
    "kmeans_pytorch",
    kmeans=_create_lazy_function("kmeans_pytorch", "kmeans"),
)
