"""Measure peak memory with the standard library, so that implicit's environment can import it."""

import resource
import sys
from pathlib import Path


def read_peak_bytes() -> int:
    """Return the peak resident memory of this process."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS reports bytes.
    # Read VmHWM on Linux, because `ru_maxrss` starts at the peak of the parent process there.
    status = Path("/proc/self/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return int(kibibytes) * 1024
