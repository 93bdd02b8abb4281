"""Spectral recommenders and novelty metrics for RecBole.

Importing the package registers its models (such as PSGE and r-AdjNorm) and its metrics (such as
Nov and PRU) with RecBole. It may be imported before or after RecBole, but must precede
`recbole.quick_start`, which does not load on current libraries without it.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from recbole_spectral.errors import FailedRunsError, SpectralError
from recbole_spectral.import_hook import install_import_hook
from recbole_spectral.version import __version__

# Let an idle OpenMP thread sleep after 1000 spin iterations. By default it spins for milliseconds,
# which on a busy machine takes CPU time from the working threads. OpenMP reads the variable when
# torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
install_import_hook()

# The module of each public name. It is imported at the first access to the name, because importing
# torch and RecBole takes seconds.
_LAZY_EXPORTS = {
    "ListMetric": "recbole_plugin.evaluation.metrics",
    "Recommender": "serving.recommender",
    "RunResult": "experiments.results",
    "compare": "experiments.compare",
    "convert": "experiments.convert",
    "evaluate": "experiments.run",
    "front": "experiments.front",
    "register_metric": "recbole_plugin.evaluation.metrics",
    "register_model": "config.registry",
    "reproduce": "experiments.reproduce",
    "run": "experiments.run",
    "spectrum": "experiments.spectrum",
    "sweep": "experiments.sweep",
    "tune": "experiments.tune",
}
__all__ = [
    "FailedRunsError", "ListMetric", "Recommender", "RunResult", "SpectralError", "__version__",
    "compare", "convert", "evaluate", "front", "register_metric", "register_model", "reproduce",
    "run", "spectrum", "sweep", "tune",
]  # fmt: skip

if TYPE_CHECKING:
    from recbole_spectral.config.registry import register_model
    from recbole_spectral.experiments.compare import compare
    from recbole_spectral.experiments.convert import convert
    from recbole_spectral.experiments.front import front
    from recbole_spectral.experiments.reproduce import reproduce
    from recbole_spectral.experiments.results import RunResult
    from recbole_spectral.experiments.run import evaluate, run
    from recbole_spectral.experiments.spectrum import spectrum
    from recbole_spectral.experiments.sweep import sweep
    from recbole_spectral.experiments.tune import tune
    from recbole_spectral.recbole_plugin.evaluation.metrics import ListMetric, register_metric
    from recbole_spectral.serving.recommender import Recommender
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
