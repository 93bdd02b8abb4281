"""Save and load torch files.

Loading a pickle can execute arbitrary code. A file is therefore unpickled only if this process
wrote it, or if the user has declared it as trusted.
"""

import os
import pickle
import stat
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import (
    InvalidCheckpointError,
    SpectralError,
    describe_error,
    wrap_memory_errors,
)
from recbole_spectral.io.atomic_writes import atomic_write

TRUST_VARIABLE = "RECBOLE_SPECTRAL_TRUST_PICKLE"
TRUST_HINT = (
    f"if you trust it, pass --trust_pickle (in Python, trust_pickle=True) or set {TRUST_VARIABLE}=1"
)
# A file of more bytes is memory-mapped, so that its tensors are in memory only once.
_MMAP_THRESHOLD = 1 << 31
_trusted: set[tuple[int, ...]] = set()  # Results of `_read_file_identity`.


def _read_file_identity(path: PathLike) -> tuple[int, ...]:
    """Return a key that changes when the file is modified or replaced."""
    status = Path(path).stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def trust_file(path: PathLike) -> None:
    """Allow this process to unpickle `path` until the file changes."""
    _trusted.add(_read_file_identity(path))


def is_trust_enabled() -> bool:
    """Return whether the environment variable declares every pickle as trusted."""
    return os.environ.get(TRUST_VARIABLE) == "1"


def is_trusted(path: PathLike) -> bool:
    """Return whether `path` may be unpickled without an explicit `trust_pickle`."""
    return is_trust_enabled() or _read_file_identity(path) in _trusted


def save_file(content: object, path: PathLike, **options: Any) -> None:
    """Write `content` atomically with `torch.save(**options)`, and trust the file."""
    with atomic_write(path) as file:
        torch.save(content, file, **options)
    trust_file(path)


def load_file(
    path: PathLike,
    map_location: torch.serialization.MAP_LOCATION = "cpu",
    trust_pickle: bool = False,
    weights_only: bool = False,
) -> Any:
    """Load a file of `torch.save`, and unpickle arbitrary objects only if the file is trusted.

    Args:
        path: The file.
        map_location: As in `torch.load`.
        trust_pickle: Whether to unpickle the file even if `is_trusted` is False.
        weights_only: Whether to accept only tensors and primitive types, even in a trusted file.

    Raises:
        InvalidCheckpointError: The file is missing or damaged.
        SpectralError: The file is a pickle that is not allowed, or that cannot be loaded.
    """
    if not Path(path).is_file():
        raise InvalidCheckpointError(f"there is no checkpoint at {path}")
    with _wrap_read_errors(path):
        _verify_archive(path)
        with suppress(pickle.UnpicklingError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            use_mmap = Path(path).stat().st_size > _MMAP_THRESHOLD and os.name == "posix"
            return torch.load(path, map_location, weights_only=True, mmap=use_mmap)
    if weights_only:
        raise SpectralError(
            f"{path} is a pickle, like the checkpoints of most builtin models, and cannot be served"
        )
    if not (trust_pickle or is_trusted(path)):
        raise SpectralError(
            f"{path} is a pickle, which can run any code when it is loaded; {TRUST_HINT}"
        )
    with _wrap_read_errors(path):
        return torch.load(path, map_location, weights_only=False)


def _verify_archive(path: PathLike) -> None:
    """Check each ZIP entry against its CRC, which `torch.load` does not do."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            # torch does not read a file entry that is marked as a directory, and would return
            # uninitialized memory as its tensor.
            if entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY and not entry.is_dir():
                raise zipfile.BadZipFile(f"{entry.filename} has the directory attribute")
        damaged_name = archive.testzip()
    if damaged_name is not None:
        raise zipfile.BadZipFile(f"{damaged_name} does not match its checksum")


@contextmanager
def _wrap_read_errors(path: PathLike) -> Iterator[None]:
    """Convert any exception to a SpectralError that names `path`.

    On a damaged file, zipfile, torch and pickle raise exceptions of many types.
    """
    try:
        with wrap_memory_errors():
            yield
    except (SpectralError, ImportError, PermissionError) as error:
        raise SpectralError(f"cannot load {path}: {describe_error(error)}") from error
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise InvalidCheckpointError(
            f"{path} is truncated, damaged or not a checkpoint: {cause}"
        ) from error
