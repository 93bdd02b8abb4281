"""Time the plugin and its baselines, and print the time ratios and the peak memory.

Each implementation runs in a separate process. They run round-robin, so that background load
affects all of them equally, and the median of the rounds is reported.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.data import prepare_dataset, write_synthetic_dataset, write_synthetic_log
from benchmarks.runner import add_unpatched_epoch_count, format_rows, run_suite
from benchmarks.suites import DEFAULT_BUDGET_SECONDS, DEFAULT_SUITES, build_suites


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data_path", type=Path, default=Path("dataset"), help="the directory of the datasets")
    add("--datasets", nargs="*", default=["gowalla", "yelp2018"], help="names in --data_path")
    add("--generated", nargs="+", type=int, default=[], help="add data of N x Gowalla's size")
    add("--logs", nargs="+", type=int, default=[], help="add synthetic logs of N million rows")
    add("--work", nargs="+", choices=build_suites(), default=DEFAULT_SUITES, help="suites to run")
    add("--alone", action="store_true", help="skip all baselines")
    add("--without", nargs="+", default=[], metavar="LABEL", help="skip these baselines")
    add("--turns", type=int, default=3, help="the maximum number of rounds")
    add("--gpu", action="store_true", help="run on the GPU; implies --whole_epochs")
    add("--whole_epochs", action="store_true", help="do not extrapolate from the first steps")
    add(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET_SECONDS,
        help="training seconds per case of the convergence suite",
    )
    add("--busy", type=int, default=0, help="the number of background processes that load the CPU")
    add(
        "--out",
        type=Path,
        default=Path("results/benchmark"),
        help="directory of plots and tuning results",
    )
    return parser.parse_args()


def _report_suite(
    name: str, settings: dict[str, Any], arguments: argparse.Namespace, temp_directory: Path
) -> None:
    """Run one suite on one dataset, and print its table."""
    full_epochs = arguments.whole_epochs or arguments.gpu
    suite = build_suites(full_epochs, arguments.gpu, arguments.out.resolve(), arguments.budget)[
        name
    ]
    for baseline in list(suite)[1:]:
        if arguments.alone or baseline in arguments.without:
            del suite[baseline]
    dataset = settings["dataset"]
    directory = temp_directory / f"{dataset}-{name}"
    directory.mkdir()
    measurements = run_suite(suite, settings, arguments.turns, directory, arguments.busy)
    last_runs = {label: runs[-1] for label, runs in measurements.items()}
    if name == "accuracy":
        from benchmarks.accuracy import plot_accuracy

        plot_accuracy(last_runs, arguments.out / f"{dataset}-accuracy.png")
    elif name == "convergence":
        import recbole_spectral  # noqa: F401  RecBole needs its compatibility patches.
        from benchmarks.training import plot_convergence

        plot_convergence(last_runs, dataset, arguments.out / f"{dataset}-convergence.png")
    elif name.startswith("train-") and len(suite) > 1:
        add_unpatched_epoch_count(measurements)
    headers = [f"{dataset}: {name}", "seconds", "ratio", "peak GB", "background load", ""]
    rows = format_rows(measurements, directory)
    print(tabulate(rows, headers, disable_numparse=True), end="\n\n", flush=True)


def main() -> None:
    """Run each selected suite on each selected dataset."""
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        dataset_directories = [
            *(arguments.data_path.resolve() / name for name in arguments.datasets),
            *(write_synthetic_dataset(temp_directory, scale) for scale in arguments.generated),
            *(write_synthetic_log(temp_directory, millions) for millions in arguments.logs),
        ]
        for directory in dataset_directories:
            settings = prepare_dataset(directory, temp_directory) | {"use_gpu": arguments.gpu}
            for name in arguments.work:
                _report_suite(name, settings, arguments, temp_directory)


if __name__ == "__main__":
    main()
