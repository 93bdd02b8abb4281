"""Locks that prevent two commands from writing to one output."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.atomic_writes import wrap_os_errors


@contextmanager
def _acquire_lock(lock_path: Path, output: PathLike) -> Iterator[None]:
    with wrap_os_errors(output):
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(lock_path).acquire(blocking=False)
        except Timeout:
            raise SpectralError(
                f"another command is writing to {output}: wait for it, or choose another path"
            ) from None
    with lock:
        yield


@contextmanager
def lock_file(path: PathLike) -> Iterator[None]:
    """Lock an output file, through any symlinks, until the block or the process ends.

    Raises:
        SpectralError: On entry, if another command holds the lock.
    """
    target = Path(path).resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    with _acquire_lock(lock_path, path):
        try:
            yield
        finally:
            # Deleting the lock file while it is held is safe: filelock does not accept a lock
            # that another process acquires on the deleted file.
            with suppress(OSError):
                lock_path.unlink()


def lock_directory(path: PathLike) -> AbstractContextManager[None]:
    """Lock an output directory until the block or the process ends."""
    return _acquire_lock(Path(path, ".lock"), path)
