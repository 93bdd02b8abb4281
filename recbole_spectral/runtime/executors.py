"""Executors, which run function calls in local processes or on a Dask cluster."""

import logging
import os
import pickle
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any, Protocol, override

import psutil
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from recbole_spectral.errors import SpectralError

logger = logging.getLogger(__name__)

GPU_ENVIRONMENT_VARIABLE = "RECBOLE_SPECTRAL_WORKER_GPU"  # Contains a worker's GPU ID.
_WORKER_TIMEOUT_SECONDS = 30  # `map` fails if a cluster has lost all workers for this long.
_RESUME_HINT = "run the same command again to resume"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Executor(Protocol):
    """Runs calls in other processes, at most `worker_count` at a time."""

    worker_count: int

    def broadcast(self, content: bytes) -> object:
        """Make `content` available to all workers, and return a handle to pass to `map`.

        In place of the handle, a call receives `content` on a cluster, and the path of a file
        that contains it in a local process.
        """

    def map[Result](
        self,
        function: Callable[..., Result],
        arguments: Sequence[object],
        *handles: object,
        max_attempts: int = 1,
    ) -> Iterator[tuple[int, Future[Result]]]:
        """Call `function(argument, *handles)` for each of `arguments`.

        Args:
            function: A picklable function.
            arguments: The first argument of each call. Earlier calls start first.
            handles: Results of `broadcast`.
            max_attempts: How often a call is started if its local process dies. On a cluster, the
                scheduler's configuration sets this limit.

        Yields:
            The index and the finished future of each call, in order of completion.
        """

    def close(self) -> None:
        """Cancel unfinished calls, and release the workers and the broadcast data."""


def create_executor(jobs: int, scheduler: str | None, gpu_ids: Sequence[str]) -> Executor | None:
    """Return an executor that the caller must close, or None to run in the current process.

    Args:
        jobs: The number of local processes.
        scheduler: The address of a Dask scheduler.
        gpu_ids: The GPUs of the local processes, one for each. Empty on a CPU.

    Raises:
        SpectralError: The arguments conflict, or the scheduler is unreachable.
    """
    if jobs < 1:
        raise SpectralError(f"jobs must be at least 1, got {jobs}")
    if scheduler and jobs > 1:
        raise SpectralError(
            f"jobs must be 1 with a scheduler, because the cluster provides the workers, got {jobs}"
        )
    if scheduler:
        return DaskExecutor(scheduler)
    return ProcessExecutor(jobs, gpu_ids) if jobs > 1 else None


def _initialize_worker(parent_pid: int) -> None:
    """Silence RecBole's deprecation warnings, and exit when the parent process is killed."""

    def wait_for_parent_exit() -> None:
        while psutil.Process().ppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    warnings.filterwarnings("ignore", module=r"recbole\.")
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


class ProcessExecutor(Executor):
    """Runs calls in local processes.

    Each process is the only member of its pool. A crash breaks a whole pool, and thus fails only
    the call that caused it.
    """

    def __init__(self, jobs: int, gpu_ids: Sequence[str]) -> None:
        self.worker_count = min(jobs, len(gpu_ids) or cpu_count())
        if self.worker_count < jobs:
            resource = "GPUs" if gpu_ids else "cores"
            logger.warning("jobs is reduced to %d, the number of %s", self.worker_count, resource)
        self._gpu_ids = gpu_ids
        self._pools = [self._create_pool(index) for index in range(self.worker_count)]
        self._free_indices: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(self.worker_count):
            self._free_indices.put(index)
        self._threads = ThreadPoolExecutor(self.worker_count)
        self._is_closed = False
        self._temp_directory = TemporaryDirectory()

    def _create_pool(self, index: int) -> ProcessPoolExecutor:
        thread_count = max(1, cpu_count() // self.worker_count)
        environment = dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
        if self._gpu_ids:
            environment[GPU_ENVIRONMENT_VARIABLE] = self._gpu_ids[index]
        return ProcessPoolExecutor(
            1, env=environment, initializer=_initialize_worker, initargs=(os.getpid(),)
        )

    def _run_call[Result](
        self, max_attempts: int, function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Run a call in a free pool, and replace that pool if its process dies."""
        index = self._free_indices.get()
        try:
            for _ in range(max_attempts):
                try:
                    return self._pools[index].submit(function, *arguments).result()
                except BrokenExecutor:
                    if self._is_closed:
                        break
                    self._pools[index] = self._create_pool(index)
            raise SpectralError("the worker process died, possibly because it ran out of memory")
        finally:
            self._free_indices.put(index)

    @override
    def broadcast(self, content: bytes) -> Path:
        path = Path(self._temp_directory.name, token_hex(4))
        path.write_bytes(content)
        return path

    @override
    def map[Result](
        self,
        function: Callable[..., Result],
        arguments: Sequence[object],
        *handles: object,
        max_attempts: int = 1,
    ) -> Iterator[tuple[int, Future[Result]]]:
        indices = {
            self._threads.submit(self._run_call, max_attempts, function, argument, *handles): index
            for index, argument in enumerate(arguments)
        }
        return ((indices.pop(future), future) for future in as_completed(indices))

    @override
    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        is_busy = self._free_indices.qsize() < self.worker_count
        for pool in self._pools:
            pool.shutdown(kill_workers=is_busy)
        self._temp_directory.cleanup()


class DaskExecutor(Executor):
    """Runs calls on a Dask cluster, whose scheduler reruns the calls of a lost worker."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise SpectralError("scheduler requires Dask: install the extra `cluster`") from None
        self._address = address
        try:
            self._client = distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SpectralError(
                f"cannot connect to the Dask scheduler at {address}: {error}"
            ) from None
        workers = self._client.nthreads()
        self.worker_count = max(1, len(workers))
        # There is no timeout before the first worker has connected.
        self._last_worker_time = time.monotonic() if workers else None
        if not workers:
            logger.warning("the scheduler has no worker yet; waiting for one to connect")

    @override
    def broadcast(self, content: bytes) -> object:
        # The content is submitted as a task, which Dask reruns if a worker is lost. Data from
        # `Client.scatter` would be lost with its worker.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(bytes, content, pure=False)

    @override
    def map[Result](
        self,
        function: Callable[..., Result],
        arguments: Sequence[object],
        *handles: object,
        max_attempts: int = 1,
    ) -> Iterator[tuple[int, Future[Result]]]:
        # A nested function is pickled by value, so the scheduler need not import this package.
        def run_call(payload: bytes, *contents: bytes) -> object:
            function, argument = pickle.loads(payload)
            return function(argument, *contents)

        indices: dict[Any, int] = {  # Dask's futures only resemble those of the standard library.
            self._client.submit(
                run_call, pickle.dumps((function, argument)), *handles, pure=False, priority=-index
            ): index
            for index, argument in enumerate(arguments)
        }
        while indices:
            is_canceled = any(future.status == "cancelled" for future in indices)
            if is_canceled or self._client.status != "running":
                raise SpectralError(f"the scheduler at {self._address} was lost; {_RESUME_HINT}")
            finished = [future for future in indices if future.done()]
            if finished or self._client.scheduler_info().get("workers"):
                self._last_worker_time = time.monotonic()
            elif (
                self._last_worker_time
                and time.monotonic() - self._last_worker_time > _WORKER_TIMEOUT_SECONDS
            ):
                raise SpectralError(
                    f"the cluster has had no worker for {_WORKER_TIMEOUT_SECONDS} s; {_RESUME_HINT}"
                )
            for future in finished:
                yield indices.pop(future), future
            time.sleep(0 if finished else 0.1)

    @override
    def close(self) -> None:
        self._client.close()
