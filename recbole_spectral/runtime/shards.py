"""Apply one model to shards of its users or items, in the current process or on an executor."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, Protocol, override

import torch

from recbole_spectral.errors import SpectralError
from recbole_spectral.progress import track_progress
from recbole_spectral.runtime.devices import select_device
from recbole_spectral.runtime.executors import GPU_ENVIRONMENT_VARIABLE, create_executor
from recbole_spectral.runtime.memory import configure_allocator
from recbole_spectral.runtime.pickling import pickle_with_local_code
from recbole_spectral.runtime.task_store import TaskStore
from recbole_spectral.version import __version__

_MAX_ATTEMPTS = 3  # A shard is started at most this many times if its local process keeps dying.


class ShardFunction[Shard, Result](Protocol):
    """A picklable function of one shard, whose tensors a worker can move to its device."""

    def __call__(self, shard: Shard, /) -> Result:
        """Compute the result of one shard."""

    def move_to(self, device: torch.device) -> None:
        """Move the function's tensors to `device`. A worker calls this once, after unpickling."""


# Maps a function ID to the unpickled function. A worker keeps only the most recent one.
_function_cache: dict[str, ShardFunction] = {}
_function_cache_lock = threading.Lock()


def _run_shard(
    version: str, function_id: str, use_gpu: bool, shard: object, payload: bytes | Path
) -> Any:
    """Apply a `ShardFunction` to one shard in a worker.

    Args:
        version: The package version of the submitting process, which the worker must also have.
        function_id: The key under which the worker caches the function, to unpickle it only once.
        use_gpu: Whether to move the function to the worker's GPU.
        shard: The function's argument.
        payload: The pickled function, or the path of a file that contains it.
    """
    if version != __version__:
        raise SpectralError(f"the worker has recbole-spectral {__version__}, expected {version}")
    with _function_cache_lock:
        if function_id not in _function_cache:
            _function_cache.clear()
            configure_allocator()
            function = pickle.loads(payload.read_bytes() if isinstance(payload, Path) else payload)
            function.move_to(select_device(use_gpu, os.environ.get(GPU_ENVIRONMENT_VARIABLE, "0")))
            _function_cache[function_id] = function
        function = _function_cache[function_id]
    with torch.no_grad():
        return function(shard)


def format_shard_name(index: int, suffix: str) -> str:
    """Return the name of a shard's result file."""
    return f"part-{index:05}{suffix}"


@dataclass(frozen=True)
class ShardStore[Result](TaskStore[int, Result]):
    """The result of each shard, by its index, as a file `part-NNNNN` in `directory`.

    Attributes:
        directory: Contains the files.
        suffix: The extension of the files, including the dot.
        write: Writes a result to a path atomically.
    """

    task_label = "shards"
    directory: Path
    suffix: str
    write: Callable[[Result, Path], None]

    @override
    def get_path(self, task: int) -> Path:
        return self.directory / format_shard_name(task, self.suffix)

    @override
    def save_result(self, task: int, result: Result) -> None:
        self.write(result, self.get_path(task))


class ShardRunner(ExitStack):
    """A context manager that runs shards. See `create_executor` for `jobs` and `scheduler`."""

    def __init__(self, jobs: int, scheduler: str | None, use_gpu: bool) -> None:
        super().__init__()
        gpu_count = torch.cuda.device_count() if use_gpu else 0
        self._use_gpu = use_gpu
        self.executor = create_executor(jobs, scheduler, list(map(str, range(gpu_count))))
        if self.executor:
            self.callback(self.executor.close)

    def map[Shard, Result](
        self, function: ShardFunction[Shard, Result], shards: Sequence[Shard]
    ) -> Iterator[Result]:
        """Yield the result of each shard in order. The shard of a lost worker is run again."""
        return iter(track_progress(self._iter_results(function, shards), "Shards", len(shards)))

    def _iter_results[Shard, Result](
        self, function: ShardFunction[Shard, Result], shards: Sequence[Shard]
    ) -> Iterator[Result]:
        if not (self.executor and shards):
            yield from map(function, shards)
            return
        run_shard = partial(_run_shard, __version__, token_hex(8), self._use_gpu)
        handle = self.executor.broadcast(pickle_with_local_code(function))
        indexed_futures = self.executor.map(run_shard, shards, handle, max_attempts=_MAX_ATTEMPTS)
        finished_futures = {}
        next_index = 0
        for index, future in indexed_futures:  # In order of completion.
            finished_futures[index] = future
            while next_index in finished_futures:
                yield finished_futures.pop(next_index).result()
                next_index += 1

    def map_to_files[Shard, Result](
        self,
        function: ShardFunction[Shard, Result],
        shards: Sequence[Shard],
        store: ShardStore[Result],
    ) -> list[Path]:
        """Run the shards that have no file in `store`, and return the paths of all shards."""

        def run_shards(indices: list[int]) -> Iterator[tuple[int, Result]]:
            results = self.map(function, [shards[index] for index in indices])
            return zip(indices, results, strict=True)

        store.run_missing_tasks(range(len(shards)), run_shards)
        return [store.get_path(index) for index in range(len(shards))]
