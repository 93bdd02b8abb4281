"""The process of one benchmark case.

It creates the job that its JSON argument describes, and replies with "ready". For each line on
stdin, it then runs the job and replies with a JSON measurement.
"""

import json
import os
import sys
import time
from importlib import import_module

import psutil

from benchmarks.memory import read_peak_bytes
from benchmarks.unpatched_recbole import load_unpatched_recbole


def _read_background_seconds() -> float:
    """Return the CPU time of all other processes, including time stolen by a hypervisor."""
    system_times = psutil.cpu_times()
    unused_seconds = system_times.idle + getattr(system_times, "iowait", 0)  # Only Linux has it.
    process_seconds = sum(psutil.Process().cpu_times()[:4])  # User and system, with children.
    return sum(system_times) - unused_seconds - process_seconds


def main() -> None:
    """Serve measurements until stdin is closed."""
    case, settings = json.loads(sys.argv.pop())
    # Only the replies use the original stdout. Whatever the job prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if case["with_plugin"]:
        import_module("recbole_spectral")
    else:
        load_unpatched_recbole()
    import torch

    create_job = getattr(import_module(f"benchmarks.{case['module']}"), case["factory"])
    job = create_job(settings, **case["options"])
    print("ready", file=replies)
    for _ in sys.stdin:
        background_start = _read_background_seconds()
        start = time.perf_counter()
        job_values = job() or {}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        measurement = {
            "seconds": seconds,
            "wall_seconds": seconds,
            "background_seconds": _read_background_seconds() - background_start,
            "bytes": read_peak_bytes(),
        }
        print(json.dumps(measurement | job_values), file=replies)


if __name__ == "__main__":
    main()
