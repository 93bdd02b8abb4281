"""Check and measure the memory of a job, and tune the allocator for large tensors."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from recbole_spectral.errors import SpectralError

_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),  # cgroup v2
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),  # cgroup v1
)
_MALLOPT_SETTINGS = {  # The keys are the constants of malloc.h.
    1: 0,  # M_MXFAST: fastbins would keep adjacent freed tensors from merging.
    -3: 1 << 28,  # M_MMAP_THRESHOLD: smaller tensors are allocated on the heap.
    -1: 1 << 30,  # M_TRIM_THRESHOLD: the heap retains this many free bytes.
    -8: 1,  # M_ARENA_MAX: a per-thread arena would return its memory to the OS.
}
# `track_peak_memory` collects garbage each time the resident size has grown by this many bytes.
_MIN_BYTES_TO_COLLECT = 20_000_000
_SAMPLING_INTERVAL_SECONDS = 0.02

_resident_bytes_after_collection = 0


def measure_available_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, within its cgroup and `ulimit -v`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    process = psutil.Process()
    usage = process.memory_info()
    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        if path.is_file() and (limit := path.read_text().strip()).isdigit():  # It can be "max".
            available = min(available, int(limit) - usage.rss)
    # Not every OS has `rlimit`. A negative limit means unlimited.
    address_space = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    if address_space >= 0:
        available = min(available, address_space - usage.vms)
    return max(0, available)


def require_memory(required_bytes: float, device: torch.device, job: str, hint: str) -> None:
    """Raise a SpectralError that names `job` and ends with `hint` if the memory is insufficient."""
    available = measure_available_memory(device)
    if required_bytes > available:
        raise SpectralError(
            f"{job} needs about {required_bytes / 1e9:.1f} GB on {device}, "
            f"and {available / 1e9:.1f} GB is available: {hint}"
        )


def configure_allocator() -> None:
    """Make glibc reuse freed tensors, since memory from the OS page-faults on first access."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOPT_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def release_freed_memory() -> None:
    """Return the free pages of glibc's heap to the OS."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class PeakMemory:
    """The largest resident size that has been sampled so far."""

    byte_count: int


@contextmanager
def track_peak_memory() -> Iterator[PeakMemory]:
    """Track the largest resident size within the context, by sampling it in a background thread.

    The peak that the OS reports is not used, because it includes earlier runs in this process.
    """
    global _resident_bytes_after_collection
    process = psutil.Process()
    if process.memory_info().rss > _resident_bytes_after_collection + _MIN_BYTES_TO_COLLECT:
        gc.collect()  # An earlier run's trainer and model form reference cycles.
        release_freed_memory()
        _resident_bytes_after_collection = process.memory_info().rss
    peak = PeakMemory(process.memory_info().rss)
    is_finished = threading.Event()

    def sample_until_finished() -> None:
        while not is_finished.wait(_SAMPLING_INTERVAL_SECONDS):
            peak.byte_count = max(peak.byte_count, process.memory_info().rss)

    sampler = threading.Thread(target=sample_until_finished, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        peak.byte_count = max(peak.byte_count, process.memory_info().rss)
        is_finished.set()
        sampler.join()
