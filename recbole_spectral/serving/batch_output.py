"""Run a batch request in shards, and write its result to a file or a directory."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

import pandas as pd

from recbole_spectral.errors import SpectralError
from recbole_spectral.io.fingerprint import compute_fingerprint, compute_package_fingerprint
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.io.output import OutputSet, claim_output_file, open_staging_directory
from recbole_spectral.io.sources import list_files
from recbole_spectral.io.writers import write_frames
from recbole_spectral.runtime.code_fingerprint import compute_class_fingerprint
from recbole_spectral.runtime.shards import ShardRunner, ShardStore, format_shard_name
from recbole_spectral.serving.batch_requests import BatchRequest

_STAGING_DIRECTORY = ".recbole-spectral.unfinished"
_SHARD_SUFFIX = ".parquet"


@contextmanager
def stream_results(
    request: BatchRequest, jobs: int, scheduler: str | None
) -> Iterator[Iterator[pd.DataFrame]]:
    """Yield an iterator of the shards' frames. See `create_executor` for `jobs` and `scheduler`."""
    with ShardRunner(jobs, scheduler, request.use_gpu) as runner:
        yield runner.map(*request.plan_shards(allow_gpu=runner.executor is None))


def write_result_file(request: BatchRequest, path: str, jobs: int, scheduler: str | None) -> None:
    """Write the result to one file, whose suffix selects the format."""
    inputs = request.list_inputs()
    _require_outside_inputs(Path(path), inputs)
    with claim_output_file(path, inputs), stream_results(request, jobs, scheduler) as frames:
        write_frames(frames, path)


def write_result_directory(
    request: BatchRequest, directory: Path, jobs: int, scheduler: str | None
) -> None:
    """Write one Parquet file per shard, and replace the previous result when all are finished.

    After an interruption, a call with the same request, input files and code reuses the shards
    that were finished.
    """
    inputs = request.list_inputs()
    _require_outside_inputs(directory / format_shard_name(0, _SHARD_SUFFIX), inputs)
    # The inputs are hashed before they are read, so that an edit during this run changes the next
    # run's fingerprint.
    input_fingerprint = _compute_input_fingerprint(inputs)
    with ShardRunner(jobs, scheduler, request.use_gpu) as runner:
        call, shards = request.plan_shards(allow_gpu=runner.executor is None)
        fingerprint = compute_fingerprint(
            input_fingerprint,
            asdict(request),
            compute_package_fingerprint(),
            compute_class_fingerprint(type(call.recommender.model)),
        )
        with lock_directory(directory):
            names = [format_shard_name(index, _SHARD_SUFFIX) for index in range(len(shards))]
            # The directory's manifest, which records these files, is named after "lists".
            output = OutputSet(directory, "lists", names, inputs)
            with open_staging_directory(directory / _STAGING_DIRECTORY, fingerprint) as staging:
                store = ShardStore(staging, _SHARD_SUFFIX, _write_shard)
                paths = runner.map_to_files(call, shards, store)
                output.publish({path.name: path for path in paths})


def _write_shard(frame: pd.DataFrame, path: Path) -> None:
    write_frames([frame], path)


def _require_outside_inputs(path: Path, inputs: list[str]) -> None:
    """Reject an output that is an input file, is in an input directory, or matches an input glob.

    Running the command again would otherwise read its own result as input.
    """
    target = path.resolve()
    for source in inputs:
        pattern = Path(source).resolve()
        is_glob_match = not pattern.exists() and _is_glob_match(target.parts, pattern.parts)
        if target.is_relative_to(pattern) or is_glob_match:
            raise SpectralError(f"cannot write {path}: it is an input of this command ({source})")


def _is_glob_match(parts: Sequence[str], pattern_parts: Sequence[str]) -> bool:
    """Return whether a path matches a pattern in which `**` stands for any number of components.

    `Path.match` treats `**` as one component, and `Path.full_match` requires Python 3.13.
    """
    if not (parts and pattern_parts):
        return not (parts or pattern_parts)
    first, *rest = pattern_parts
    if first == "**":
        return any(_is_glob_match(parts[start:], rest) for start in range(len(parts) + 1))
    # The equality is for the names in the working directory's path, which can contain brackets.
    return (parts[0] == first or fnmatch(parts[0], first)) and _is_glob_match(parts[1:], rest)


def _compute_input_fingerprint(inputs: list[str]) -> str:
    """Hash the input files, or return a random value if an input is not a regular file.

    With a random value, no earlier shard is reused. That applies to a pipe, which hashing would
    consume, and to a missing file, whose error is raised later, when it is read.
    """
    try:
        paths = [path for source in inputs for path in list_files(source)]
    except SpectralError:
        return secrets.token_hex()
    return compute_fingerprint([(str(path), path) for path in paths])
