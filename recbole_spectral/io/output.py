"""Protect the user's files from being overwritten by a command's outputs.

Each command lists the files that it writes, with their fingerprints, in a hidden JSON file: the
record. A later command replaces or deletes a file only if it still matches the record.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.atomic_writes import (
    open_temp_file,
    replace_files,
    wrap_os_errors,
    write_file,
)
from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.io.legacy_outputs import find_legacy_files, is_legacy_file
from recbole_spectral.io.locks import lock_file
from recbole_spectral.io.sources import list_files


def _is_input(target: Path, source: PathLike) -> bool:
    if target == Path(source).resolve():
        return True
    try:
        return target.exists() and any(target.samefile(path) for path in list_files(source))
    except SpectralError:  # The reader reports a source without files.
        return False


def require_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Check an output path before the work starts.

    Args:
        path: The file to write. Its directory need not exist.
        inputs: The files, directories and glob patterns that the command reads.

    Raises:
        SpectralError: If `path` cannot be written, or is a file of `inputs`.
    """
    target = Path(path).resolve()
    if any(_is_input(target, source) for source in inputs):
        raise SpectralError(f"cannot write {path}: it is an input of this command")
    if target.exists() and not target.is_file():
        raise SpectralError(f"cannot write {path}: it is not a regular file")
    directory = next(parent for parent in target.parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise SpectralError(f"cannot write {path}: {directory} is not a writable directory")


class _Record:
    """The names and content fingerprints of the files that were written, in a hidden JSON file.

    If that file does not exist, the record starts with the files that `find_legacy_outputs`
    returns, which are the outputs of a release that wrote no record.
    """

    def __init__(self, path: Path, find_legacy_outputs: Callable[[], Iterable[Path]]) -> None:
        self.path = path
        try:
            self.entries = {
                (name, fingerprint) for name, fingerprint in json.loads(path.read_bytes())
            }
        except FileNotFoundError:
            self.entries = {
                (file.name, compute_fingerprint(file)) for file in find_legacy_outputs()
            }
        except (OSError, ValueError, TypeError) as error:
            raise SpectralError(f"cannot read the output record {path}: {error}") from None

    def contains(self, path: Path) -> bool:
        return path.is_file() and (path.name, compute_fingerprint(path)) in self.entries

    def require_replaceable(self, path: Path) -> None:
        if path.exists() and not self.contains(path):
            cause = "this command did not write it"
            if any(name == path.name for name, _ in self.entries):
                cause = "it was modified after this command wrote it"
            raise SpectralError(f"cannot replace {path}: {cause}. Move it, or choose another path")

    def save(self, entries: set[tuple[str, str]]) -> None:
        write_file(self.path, json.dumps(sorted(entries)))
        self.entries = entries


@contextmanager
def claim_output_file(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[None]:
    """Lock and check a command's output file, and record it when the block has written it.

    Args:
        path: The file that the block writes. It must be absent, empty or an unmodified earlier
            output.
        inputs: The files, directories and glob patterns that the command reads.
    """
    require_writable(path, inputs)
    target = Path(path).resolve()
    with lock_file(path):
        record_path = target.with_name(f".{target.name}.record")
        record = _Record(record_path, lambda: filter(is_legacy_file, [target]))
        if target.exists() and target.stat().st_size:
            record.require_replaceable(target)
        yield
        if target.exists():
            record.save({(target.name, compute_fingerprint(target))})


class OutputSet:
    """Files of one directory that are replaced together. All other files are left unchanged.

    The caller holds `lock_directory` while it uses the set.

    Args:
        directory: The output directory.
        name: Identifies the set's record, so that several sets can share `directory`.
        file_names: The files that may be published. The constructor validates them.
        inputs: The files, directories and glob patterns that the command reads.

    Raises:
        SpectralError: If one of `file_names` cannot be written, is an input, or exists and does
            not match the record.
    """

    def __init__(
        self,
        directory: PathLike,
        name: str,
        file_names: Iterable[str],
        inputs: Sequence[PathLike] = (),
    ) -> None:
        self.directory = Path(directory)
        self._inputs = inputs
        record_path = self.directory / f".{name}.manifest"
        self._record = _Record(record_path, lambda: find_legacy_files(self.directory, name))
        self._require_replaceable(file_names)

    def _require_replaceable(self, file_names: Iterable[str]) -> None:
        for name in file_names:
            require_writable(self.directory / name, self._inputs)
            self._record.require_replaceable(self.directory / name)

    def publish(self, files: Mapping[str, str | bytes | Path]) -> None:
        """Replace the files of the set, and delete its unmodified files that `files` omits.

        Args:
            files: By file name, the content or the path of a file to move into the directory.
        """
        self._require_replaceable(files)
        sources = {}
        with ExitStack() as cleanup:
            for name, content in files.items():
                if isinstance(content, Path):
                    sources[name] = content
                    continue
                with open_temp_file(self.directory / name, cleanup) as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                sources[name] = Path(file.name)
            entries = {(name, compute_fingerprint(source)) for name, source in sources.items()}
            # Recording both versions first keeps the record valid if the process is killed.
            self._record.save(self._record.entries | entries)
            replace_files({(self.directory / name).resolve(): sources[name] for name in sources})
        stale_names = {name for name, _ in self._record.entries} - files.keys()
        for path in list(self.directory.iterdir()):
            if path.name in stale_names and self._record.contains(path):
                path.unlink()
        self._record.save(entries)


@contextmanager
def open_staging_directory(directory: Path, fingerprint: str) -> Iterator[Path]:
    """Yield `directory` for partial results, and delete it if the block succeeds.

    After a failure, its files are kept. The next call reuses them if it has the same `fingerprint`,
    and otherwise deletes them. The caller must hold the lock of the output.
    """
    marker = directory / ".fingerprint"
    with wrap_os_errors(directory):
        if directory.exists() and not (marker.is_file() and marker.read_text() == fingerprint):
            marker.unlink(missing_ok=True)
            shutil.rmtree(directory)
    write_file(marker, fingerprint)
    yield directory
    shutil.rmtree(directory)
