"""Run independent tasks in threads, each of which limits torch to one core.

This scales better than torch's intra-op parallelism, whose threads synchronize in every kernel.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from recbole_spectral.runtime.devices import CPU


def make_slices(count: int, size: int) -> list[slice]:
    """Split `range(count)` into consecutive slices of at most `size` indices."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _limit_to_one_core(default_thread_count: int) -> None:
    """Set torch's thread count to 1 for the current thread only."""
    # Reading the count initializes torch in this thread. If that happened later, it would reset
    # the count to the default.
    torch.get_num_threads()
    torch.set_num_threads(1)
    # `set_num_threads` also changed the default for new threads. A temporary thread restores the
    # default, which leaves the count of this thread at 1.
    thread = threading.Thread(target=torch.set_num_threads, args=(default_thread_count,))
    thread.start()
    thread.join()


def map_in_threads[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    device: torch.device = CPU,
    warm_up: bool = True,
) -> Iterator[Result]:
    """Yield `function(task)` for each task in order, using as many threads as torch does.

    Args:
        function: Must be thread-safe. In a worker thread it runs without gradients.
        tasks: The arguments of `function`. At most two tasks per thread are started before the
            caller consumes their results, which bounds the memory.
        device: The device that `function` uses. On a GPU, the tasks run sequentially.
        warm_up: Whether the first task runs alone, so that it fills caches with all cores.
    """
    pending = deque(tasks)
    thread_count = torch.get_num_threads() if device.type == "cpu" else 1
    if warm_up and pending:
        yield function(pending.popleft())
    if thread_count == 1 or len(pending) < 2:
        yield from map(function, pending)
        return
    pool = ThreadPoolExecutor(
        thread_count, initializer=_limit_to_one_core, initargs=(thread_count,)
    )
    function = torch.no_grad()(function)
    try:
        initial_count = min(len(pending), 2 * thread_count)
        futures = deque(pool.submit(function, pending.popleft()) for _ in range(initial_count))
        while futures:
            result = futures.popleft().result()
            if pending:
                futures.append(pool.submit(function, pending.popleft()))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
