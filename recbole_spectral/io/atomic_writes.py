"""Replace files atomically, one at a time or as a group."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError

FileOpener = Callable[[PathLike], AbstractContextManager[BinaryIO]]


@contextmanager
def wrap_os_errors(path: PathLike) -> Iterator[None]:
    """Convert an `OSError` to a `SpectralError` that names the output `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps an OSError in a RuntimeError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise SpectralError(f"cannot write {path}: {cause.strerror or cause}") from error


def _generate_temp_path(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{token_hex(4)}.{suffix}")


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    with suppress(PermissionError, AttributeError):  # Windows has no `chown`.
        owner = status.st_uid if os.geteuid() == 0 else -1  # Only root can change the owner.
        os.chown(destination, owner, status.st_gid)
    destination.chmod(stat.S_IMODE(status.st_mode))


def _create_backup(target: Path) -> Path:
    backup = _generate_temp_path(target, "backup")
    try:
        backup.hardlink_to(target)
    except OSError:  # The file system has no hard links.
        shutil.copy2(target, backup)
    return backup


def _restore_backup(backup: Path, target: Path) -> None:
    """Move `backup` to `target`, or only delete it if it is still a hard link to `target`."""
    with wrap_os_errors(target):
        if not backup.samefile(target):
            backup.replace(target)
        backup.unlink(missing_ok=True)


def replace_files(sources: Mapping[Path, Path]) -> None:
    """Move several files to their targets. After an error, every target is unchanged.

    Args:
        sources: The file to move, by target path.
    """
    backups = []
    with ExitStack() as rollback:
        for target, source in sources.items():
            with wrap_os_errors(target):
                if not target.exists():
                    rollback.callback(target.unlink, missing_ok=True)
                else:
                    _copy_permissions(target, source)
                    if len(sources) > 1:
                        backups.append(_create_backup(target))
                        rollback.callback(_restore_backup, backups[-1], target)
                source.replace(target)
        rollback.pop_all()
    for backup in backups:
        backup.unlink()


@contextmanager
def open_temp_file(path: PathLike, cleanup: ExitStack) -> Iterator[BinaryIO]:
    """Yield a new temporary file in the directory of `path`. Closing `cleanup` deletes the file."""
    target = Path(path).resolve()
    temp_path = _generate_temp_path(target, "partial")
    with wrap_os_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        # An existing target may be private, so only the owner can read the new file until
        # `replace_files` copies the target's permissions.
        temp_path.touch(0o600 if target.exists() else 0o666)
        cleanup.callback(temp_path.unlink, missing_ok=True)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def atomic_write_group() -> Iterator[FileOpener]:
    """Yield a function that opens files, which replace their targets when the block succeeds.

    A symlink's target is replaced, and an existing file keeps its mode and group.
    """
    sources: dict[Path, Path] = {}

    @contextmanager
    def open_file(path: PathLike) -> Iterator[BinaryIO]:
        with open_temp_file(path, cleanup) as file:
            sources[Path(path).resolve()] = Path(file.name)
            yield file

    with ExitStack() as cleanup:
        yield open_file
        replace_files(sources)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block succeeds."""
    with atomic_write_group() as open_file, open_file(path) as file:
        yield file


def write_file(path: PathLike, content: str | bytes) -> None:
    """Write `content` to `path` atomically. Text is encoded as UTF-8."""
    with atomic_write(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
