"""Monkey patching. Every change to RecBole goes through `patch` or `replace_attribute`."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

AnyCallable = Callable[..., Any]
# An attribute is patched at most once, so the result is independent of the order of the patches.
PATCHED_ATTRIBUTES: set[tuple[type | ModuleType, str]] = set()


def patch(
    owner: type | ModuleType, name: str, only_if: Callable[[Any], bool] | None = None
) -> Callable[[AnyCallable], AnyCallable]:
    """Return a decorator that replaces the function or method `name` of `owner`.

    The decorated function receives the original, followed by the caller's arguments, so its
    parameters must have the names that callers pass as keywords. The decorator returns the function
    unchanged, so several can be stacked.

    With `only_if`, a method is replaced only for the instances that satisfy this predicate.
    """

    def install_patch(replacement: AnyCallable) -> AnyCallable:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_replacement(*args: Any, **kwargs: Any) -> Any:
            if only_if and not only_if(args[0]):
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        replace_attribute(owner, name, call_replacement)
        return replacement

    return install_patch


def replace_attribute(owner: type | ModuleType, name: str, value: object) -> None:
    """Set or add the attribute `name` of `owner`.

    A function that `owner` defines is also replaced in each module that has imported it by name.

    Raises:
        RuntimeError: The attribute is already patched.
    """
    if (owner, name) in PATCHED_ATTRIBUTES:
        raise RuntimeError(f"{owner.__name__}.{name} is already patched")
    PATCHED_ATTRIBUTES.add((owner, name))
    original = vars(owner).get(name)
    setattr(owner, name, value)
    if isinstance(original, FunctionType) and original.__module__ == owner.__name__:
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(name) is original:
                setattr(module, name, value)


def create_module_proxy(module: ModuleType, **overrides: object) -> ModuleType:
    """Return a module that has `overrides`, and forwards every other attribute to `module`.

    As a global of one of RecBole's modules, it leaves `module` unchanged for all other importers.
    """
    proxy = ModuleType(module.__name__)
    vars(proxy).update(overrides, __getattr__=functools.partial(getattr, module))
    return proxy
