"""Run the cases of a suite in separate processes, and tabulate their measurements."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suites import Case, Suite

# The reply of `benchmarks.worker` for one run of a job: "seconds", "wall_seconds", "bytes",
# "background_seconds", and whatever else the job returns.
type Measurement = dict[str, Any]
_LOG_FILE_NAME = "workers.log"
_MAX_CASE_SECONDS = 20  # A case that has run this long is not repeated.
# A case is marked as disturbed if other processes used more than this many cores on average.
_MAX_BACKGROUND_LOAD = 0.15


def run_suite(
    suite: Suite, settings: dict[str, Any], round_count: int, directory: Path, busy_count: int
) -> dict[str, list[Measurement]]:
    """Run the cases round-robin, and return the measurements of each.

    Args:
        suite: The cases by label.
        settings: The config keys of the dataset and the device.
        round_count: The maximum number of runs per case.
        directory: The working directory of the worker processes.
        busy_count: The number of additional processes that load the CPU during the runs.
    """
    measurements: dict[str, list[Measurement]] = {label: [] for label in suite}
    with ExitStack() as stack:
        workers = {
            label: stack.enter_context(_start_worker(case, settings, directory))
            for label, case in suite.items()
        }
        for label, worker in workers.items():
            _read_reply(worker, label, directory)  # It replies once its setup has finished.
        for _ in range(busy_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        for round_index in range(round_count):
            for label, worker in workers.items():
                seconds = sum(run["wall_seconds"] for run in measurements[label])
                if round_index == 0 or (suite[label].is_repeatable and seconds < _MAX_CASE_SECONDS):
                    print(file=worker.stdin, flush=True)  # An empty line requests one run.
                    measurements[label].append(json.loads(_read_reply(worker, label, directory)))
    return measurements


def _start_worker(case: Case, settings: dict[str, Any], directory: Path) -> subprocess.Popen[str]:
    # Remove the OpenBLAS and OpenMP (GOMP) variables, so that the baselines run with their default
    # settings. An inherited OPENBLAS_CORETYPE would restrict them to an older processor's kernels.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("OPENBLAS_", "GOMP_"))
    }
    with (directory / _LOG_FILE_NAME).open("a") as log_file:
        return subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", json.dumps([asdict(case), settings])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            cwd=directory,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )


def _read_reply(worker: subprocess.Popen[str], label: str, directory: Path) -> str:
    assert worker.stdout
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"{label} failed:\n{(directory / _LOG_FILE_NAME).read_text()[-2000:]}")
    return line


def _compute_medians(measurements: dict[str, list[Measurement]]) -> list[float]:
    return [statistics.median(run["seconds"] for run in runs) for runs in measurements.values()]


def add_unpatched_epoch_count(measurements: dict[str, list[Measurement]]) -> None:
    """Add the first case's training time, in epochs of the second case, to its "details"."""
    training_seconds, epoch_seconds = _compute_medians(measurements)
    training_run = next(iter(measurements.values()))[-1]
    training_run["details"] += f", {training_seconds / epoch_seconds:.3g} unpatched epochs"


def format_rows(measurements: dict[str, list[Measurement]], directory: Path) -> list[list[str]]:
    """Return each case's label, median seconds, ratio, peak GB, background load and details."""
    medians = _compute_medians(measurements)
    return [
        [
            label,
            f"{seconds:.4g}",
            f"{seconds / medians[0]:.1f}x",
            f"{runs[-1]['bytes'] / 1e9:.2f}",
            _format_background_load(runs),
            _format_details(label, runs[-1], directory),
        ]
        for (label, runs), seconds in zip(measurements.items(), medians, strict=True)
    ]


def _format_background_load(runs: list[Measurement]) -> str:
    load = sum(run["background_seconds"] for run in runs) / sum(run["wall_seconds"] for run in runs)
    return f"{load:.2f} DISTURBED" if load > _MAX_BACKGROUND_LOAD else f"{max(load, 0):.2f}"


def _format_details(label: str, run: Measurement, directory: Path) -> str:
    """Return the job's details, time per phase or accuracy, or a solver's overlap with ARPACK."""
    if "details" in run:
        return run["details"]
    if "phases" in run:
        return ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in run["phases"].items())
    if "ndcg" in run:
        return f"NDCG@20 {run['ndcg']:.4f} {run['parameters']}"
    paths = [directory / f"{solver}.npy" for solver in (label, "arpack")]
    if not all(path.is_file() for path in paths):
        return ""
    items, exact_items = map(np.load, paths)
    overlap = (items[:, :, None] == exact_items[:, None, :]).any(2).mean()
    return f"top-20 overlap with ARPACK {overlap:.3%}"
