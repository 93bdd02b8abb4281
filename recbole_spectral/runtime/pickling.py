"""Serialize objects for a worker that may not have the source files of the user's classes."""

import io
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NoReturn, override

import cloudpickle

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)  # Since Python 3.15.
_registry_lock = threading.Lock()  # cloudpickle's registry of modules by value is global.


def is_installed_path(path: str) -> bool:
    """Return whether a file or directory belongs to an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _is_local(module: ModuleType) -> bool:
    """Return whether `module` is a user's file, outside Python and the installed packages."""
    path = vars(module).get("__file__")  # `getattr` could trigger a module's lazy imports.
    if not isinstance(path, str) or module.__name__.partition(".")[0] == "recbole_spectral":
        return False
    is_library = is_installed_path(path) or path.startswith(_STANDARD_LIBRARY)
    return not is_library and sys.modules.get(module.__name__) is module


@dataclass
class _FailedImport:
    """A lazy import that failed. Like the original, it raises its error only when it is used."""

    error: ImportError

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else self.error


def _import_submodules(value: object, names: Iterable[str]) -> object:
    """Import each of the modules `names` that is available, and return `value` unchanged.

    A worker calls this function to unpickle a lazy import, whose resolved object is `value`.
    """
    for name in names:
        with suppress(ImportError):
            import_module(name)
    return value


class _LocalCodePickler(cloudpickle.Pickler):
    """Pickle local modules by value, and lazy imports as the objects that they resolve to."""

    def __init__(self, file: BinaryIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self.cleanup = cleanup
        self.register_local_modules()

    def register_local_modules(self) -> None:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in {value for value in list(sys.modules.values()) if type(value) is ModuleType}:
            if _is_local(module) and module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    @override
    def reducer_override(self, value: Any) -> object:
        if type(value) is not _LAZY_IMPORT_TYPE:
            return super().reducer_override(value)
        try:
            resolved = value.resolve()
        except ImportError as error:
            return _FailedImport, (error,)
        # `lazy import a.b` resolves to the package `a`, which loads `b` on first access. A worker
        # has not run that statement, so it must import such submodules explicitly.
        imported_name = repr(value).split("'")[1]  # The repr is `<lazy_import 'a.b'>`.
        prefix = f"{imported_name.partition('.')[0]}."
        submodules = [
            name for name in (imported_name, *sys.lazy_modules) if name.startswith(prefix)
        ]
        _import_submodules(resolved, submodules)
        self.register_local_modules()
        return _import_submodules, (resolved, submodules)


def pickle_with_local_code(content: object) -> bytes:
    """Pickle `content`, including the code that it references in the user's own modules."""
    file = io.BytesIO()
    with _registry_lock, ExitStack() as cleanup:
        _LocalCodePickler(file, cleanup).dump(content)
    return file.getvalue()
