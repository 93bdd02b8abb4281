"""Load RecBole without the plugin, apart from the compatibility patches that it needs to run."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec


def load_unpatched_recbole() -> None:
    """Apply only the patches for new library versions. Call it before importing RecBole.

    Raises:
        RuntimeError: The plugin is imported already.
    """
    # Register these packages without executing their `__init__` files, which apply all patches.
    for package in ("recbole_spectral", "recbole_spectral.recbole_plugin"):
        spec = None if package in sys.modules else find_spec(package)
        if spec is None:
            raise RuntimeError(f"{package} must be installed, but not yet imported")
        sys.modules[package] = module_from_spec(spec)
    for module in ("imports", "libraries"):
        import_module(f"recbole_spectral.recbole_plugin.compat.{module}")
