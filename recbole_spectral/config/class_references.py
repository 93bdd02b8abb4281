"""Import and inspect user-defined models and metrics, given by a `module:Class` reference."""

import inspect
import sys
from contextlib import suppress
from importlib import import_module, invalidate_caches
from pathlib import Path

from recbole_spectral.config.recbole_files import find_accessed_keys
from recbole_spectral.errors import SpectralError, describe_error, format_suggestion

_LIBRARY_PACKAGES = ("recbole", "recbole_spectral", "torch", "builtins")


def format_class_reference(cls: type) -> str:
    """Return the reference `module:Class` of `cls`."""
    return f"{cls.__module__}:{cls.__name__}"


def get_importable_reference(cls: type, name: str) -> str:
    """Return `module:Class`, or the registered `name` if another process cannot import `cls`."""
    is_importable = cls.__module__ != "__main__" and "." not in cls.__qualname__
    return format_class_reference(cls) if is_importable else name


def list_custom_bases(cls: type) -> list[type]:
    """List the user-defined classes in the method resolution order of `cls`."""
    return [base for base in cls.__mro__ if base.__module__.split(".")[0] not in _LIBRARY_PACKAGES]


def find_class_keys(cls: type) -> set[str]:
    """Return the config keys that the source of `cls` and of its user-defined bases reads."""
    keys: set[str] = set()
    for base in list_custom_bases(cls):
        with suppress(OSError, TypeError):  # The source is unavailable.
            keys.update(find_accessed_keys(inspect.getsource(base)))
    return keys


def import_class(reference: str) -> type:
    """Import `module:Class`. As under `python -m`, the working directory is searched first.

    Raises:
        SpectralError: The module cannot be imported, or has no such class.
    """
    module_name, _, class_name = reference.rpartition(":")
    module_name = module_name.removesuffix(".py")
    working_directory = str(Path.cwd())
    sys.path.insert(0, working_directory)
    try:
        invalidate_caches()
        module = import_module(module_name)
    except Exception as error:
        cause = describe_error(error)
        # The missing module is `module_name` or a parent package, and not one that it imports.
        dotted_name = f"{module_name}."
        if isinstance(error, ModuleNotFoundError) and dotted_name.startswith(f"{error.name}."):
            cause = f"there is no module {module_name} in the working directory or on sys.path"
        raise SpectralError(f"cannot import {reference}: {cause}") from error
    finally:
        sys.path.remove(working_directory)
    classes = {name: member for name, member in vars(module).items() if isinstance(member, type)}
    if class_name not in classes:
        hint = format_suggestion(class_name, classes)
        raise SpectralError(f"{module_name} has no class {class_name}{hint}")
    return classes[class_name]
