"""Fingerprints that identify the inputs of a cached result."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_REPORT_PACKAGES = ("reporting", "reproduction")
# The hash of a file is cached from this many bytes on. A smaller file can be rewritten so quickly
# that its modification time does not change, which would leave a stale hash in the cache.
_MIN_CACHED_FILE_SIZE = 1 << 20


def compute_fingerprint(*values: object) -> str:
    """Return the SHA-256 of `values` in hexadecimal. It is the same in every process.

    Args:
        values: Scalars, bytes, arrays and paths, in any nesting of containers. A `Path` stands for
            the content of its file, not for its name. The order of a mapping or set is ignored.
            Any other object stands for its `repr`.
    """
    digest = hashlib.sha256()
    for chunk in _encode_value(values):
        digest.update(len(chunk).to_bytes(8))
        digest.update(chunk)
    return digest.hexdigest()


def _encode_value(value: object) -> Iterator[bytes]:
    if isinstance(value, Path):
        yield b"file"
        yield _hash_file(value)
    elif isinstance(value, np.ndarray):
        yield f"array {value.dtype} {value.shape}".encode()
        yield repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _encode_value(sorted(map(compute_fingerprint, value.items())))
    elif isinstance(value, Set):
        yield b"set"
        yield from _encode_value(sorted(map(compute_fingerprint, value)))
    elif isinstance(value, list | tuple):
        yield f"sequence {len(value)}".encode()
        for element in value:
            yield from _encode_value(element)
    else:
        yield repr(value).encode()


def _hash_file(path: Path) -> bytes:
    status = path.stat()
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if status.st_size < _MIN_CACHED_FILE_SIZE:
        return _hash_file_version.__wrapped__(path, version)
    return _hash_file_version(path, version)


@lru_cache(256)
def _hash_file_version(path: Path, version: tuple[int, ...]) -> bytes:
    """Hash the content of `path`. `version` only invalidates the cache entry."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def compute_package_fingerprint() -> str:
    """Return the fingerprint of this package's source, independent of its line endings.

    It omits the code that only reports finished runs.
    """
    paths = sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
    return compute_fingerprint(
        [path.read_text("utf-8") for path in paths if path.parent.name not in _REPORT_PACKAGES]
    )
