"""The measurements of `benchmarks`."""

from benchmarks.memory import read_peak_bytes
from benchmarks.runner import add_unpatched_epoch_count
from tests.processes import run_python


def test_peak_memory_excludes_parent_process():
    allocated_bytes = 50_000_000
    code = (
        "from benchmarks.memory import read_peak_bytes\n"
        f"b'x' * {allocated_bytes}\n"
        "print(read_peak_bytes())"
    )

    child_bytes = int(run_python("-c", code).stdout)

    assert allocated_bytes < child_bytes < 2 * allocated_bytes
    assert read_peak_bytes() > 2 * allocated_bytes  # The parent has imported torch.


def test_training_time_is_reported_in_median_unpatched_epochs():
    training_run = {"seconds": 30, "details": "500 epochs"}
    epoch_runs = [{"seconds": seconds} for seconds in (100, 200, 900)]

    add_unpatched_epoch_count({"training": [training_run], "epoch": epoch_runs})

    assert training_run["details"] == "500 epochs, 0.15 unpatched epochs"
