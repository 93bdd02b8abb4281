"""Select the torch device, and make torch's CPU threads safe across a fork."""

import ctypes
import os
import re
import sys

import torch

from recbole_spectral.errors import SpectralError

CPU = torch.device("cpu")
_OMP_PAUSE_SOFT = 1  # From omp.h.


def normalize_gpu_ids(gpu_id: object) -> str:
    """Format the config value `gpu_id` like "0,1". None and -1 mean no GPU, and yield ""."""
    ids = "" if gpu_id is None else re.sub(r"[()\[\] ]", "", str(gpu_id))
    return "" if ids == "-1" else ids


def select_device(use_gpu: bool, ids: str, local_rank: int = 0) -> torch.device:
    """Make the requested GPU current and return it, or return the CPU if there is none.

    Args:
        use_gpu: Whether a GPU may be used.
        ids: Comma-separated indices among the visible GPUs. CUDA_VISIBLE_DEVICES is not changed,
            because a job scheduler may have set it.
        local_rank: This process's index in `ids`.

    Raises:
        SpectralError: `ids` does not name a visible GPU for this process.
    """
    if not (use_gpu and ids and torch.cuda.is_available()):
        return CPU
    indices = ids.split(",")
    if local_rank >= len(indices):
        raise SpectralError(f"gpu_id must list at least as many GPUs as nproc, got {ids}")
    index = indices[local_rank]
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise SpectralError(
            f"gpu_id must be the index of a visible GPU, got {ids}: "
            f"{torch.cuda.device_count()} GPUs are visible, numbered from 0"
        )
    device = torch.device("cuda", int(index))
    torch.cuda.set_device(device)
    return device


def register_openmp_fork_handler() -> None:
    """Stop OpenMP's threads before each fork. Both processes restart them on demand.

    The threads of GNU OpenMP do not survive a fork, so the child would deadlock waiting for them.
    """
    if sys.platform == "linux":
        pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
        if pause:  # Since OpenMP 5.0.
            os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
