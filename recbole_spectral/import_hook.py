"""Load the plugin when RecBole is imported.

A process that does not need RecBole, such as a server, then imports neither RecBole nor the plugin.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUGIN_PACKAGE = "recbole_spectral.recbole_plugin"
# RecBole imports these for SLIMElastic and NCEPLRec. Importing them takes a second.
_LAZY_DEPENDENCIES = ("sklearn.exceptions", "sklearn.linear_model", "sklearn.utils.extmath")


def _execute_module(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    """Execute a module of RecBole, and then load the plugin if the module is `recbole` itself.

    `__lazy_modules__` (PEP 810) defers the module's imports of `_LAZY_DEPENDENCIES` to first use.
    """
    vars(module)["__lazy_modules__"] = _LAZY_DEPENDENCIES
    execute(module)
    if module.__name__ == "recbole":
        import_module(_PLUGIN_PACKAGE)


class _RecBoleFinder:
    """A meta path finder that makes each module of RecBole load through `_execute_module`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "recbole":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = partial(_execute_module, spec.loader.exec_module)
        return spec


def install_import_hook() -> None:
    """Load the plugin now if RecBole is already imported, and otherwise when it is."""
    if "recbole" in sys.modules:
        import_module(_PLUGIN_PACKAGE)
    else:
        sys.meta_path.insert(0, _RecBoleFinder())
