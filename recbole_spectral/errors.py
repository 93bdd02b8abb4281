"""The package's exceptions, and the formatting of error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING, override

if TYPE_CHECKING:
    import pandas as pd

ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")  # RecBole colors its messages.
# torch reports a failed allocation as a RuntimeError with one of these phrases.
_ALLOCATION_FAILURE = re.compile("can't allocate memory|not enough memory|out of memory|bad_alloc")


class SpectralError(ValueError):
    """Invalid input or a failed run. The message states the cause."""

    @override
    def __reduce__(self) -> tuple[object, ...]:
        # Restore `args` and the attributes without calling `__init__`. The default calls
        # `cls(*args)`, which fails for a subclass whose `__init__` has other parameters.
        return type(self).__new__, (type(self), *self.args), vars(self)


class ConvergenceError(SpectralError):
    """An iterative solver reached its iteration or memory limit before its tolerance."""


class InvalidCheckpointError(SpectralError):
    """A file is damaged or is not a checkpoint."""


class FailedRunsError(SpectralError):
    """At least one run of `compare`, `sweep` or `tune` failed.

    Args:
        message: The number of failed runs and their causes.
        results: The frame that the experiment would have returned, with the results of the runs
            that succeeded. It is stored as the attribute `results`.
    """

    def __init__(self, message: str, results: pd.DataFrame) -> None:
        super().__init__(message)
        self.results = results


def _describe_memory_error(error: BaseException) -> str | None:
    """Return a message if `error` is a failed allocation, and None otherwise."""
    is_torch_failure = isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error))
    if not (isinstance(error, MemoryError) or is_torch_failure):
        return None
    size_match = re.search(r"allocate (\d[\d.]* \w+)", str(error))
    detail = f" (an allocation of {size_match[1]} failed)" if size_match else ""
    return (
        f"the job needs more memory than is available{detail}: "
        "reduce the size of the model, the batches or the data"
    )


@contextmanager
def wrap_memory_errors() -> Iterator[None]:
    """Convert a failed allocation in the block to `SpectralError`.

    Callers then get the same exception as when a memory estimate rejects the job in advance.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        message = _describe_memory_error(error)
        if message is None:
            raise
        raise SpectralError(message) from error


def describe_error(error: BaseException) -> str:
    """Return the cause of any exception as one line without color codes."""
    message = " ".join(ANSI_COLOR_PATTERN.sub("", str(error)).split())
    if isinstance(error, ModuleNotFoundError):
        return f"this needs the package {error.name}, which is not installed"
    if isinstance(error, SpectralError | OSError):
        return message
    return (
        _describe_memory_error(error)
        or f"{type(error).__name__}: {message} (--state=debug prints the traceback)"
    )


def format_suggestion(name: str, candidates: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return the clause "; did you mean X?" for an error message, or "" if nothing is similar.

    Args:
        name: The unknown name. Letter case is ignored.
        candidates: The valid names.
        min_similarity: The least `difflib` similarity ratio of a suggestion, from 0 to 1.
    """
    spellings = {candidate.lower(): candidate for candidate in sorted(candidates)}
    matches = get_close_matches(name.lower(), spellings, n=1, cutoff=min_similarity)
    return f"; did you mean {spellings[matches[0]]}?" if matches else ""
