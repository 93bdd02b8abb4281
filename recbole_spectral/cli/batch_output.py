"""Send the result of `recommend` or `similar` to `--output` or to stdout."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from recbole_spectral.cli.output import format_table
from recbole_spectral.io.writers import write_csv
from recbole_spectral.runtime.memory import configure_allocator
from recbole_spectral.serving.batch_output import (
    stream_results,
    write_result_directory,
    write_result_file,
)
from recbole_spectral.serving.batch_requests import BatchRequest


def run_request(request: BatchRequest, args: argparse.Namespace) -> None:
    """Run `request` as the flags `--output`, `--jobs` and `--scheduler` specify."""
    # The allocator's settings affect the whole process, so only commands change them.
    configure_allocator()
    output = args.output
    if not output:
        with stream_results(request, args.jobs, args.scheduler) as frames:
            _print_frames(frames)
    elif output.endswith(("/", os.sep)) or Path(output).is_dir():
        write_result_directory(request, Path(output), args.jobs, args.scheduler)
    else:
        write_result_file(request, output, args.jobs, args.scheduler)


def _print_frames(frames: Iterable[pd.DataFrame]) -> None:
    """Print each shard's frame as soon as it is computed: as a table on a terminal, else as CSV.

    CSV has one header. Each table has a header, because its column widths depend on its rows.
    """
    if sys.stdout.isatty():
        for frame in frames:
            frame["score"] = frame["score"].map("{:.4f}".format)
            print(format_table(frame.itertuples(index=False), list(frame.columns)))
    else:
        write_csv(frames, sys.stdout.buffer)
        sys.stdout.buffer.flush()
