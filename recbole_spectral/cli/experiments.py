"""Argument parsing and output for `compare`, `sweep`, `tune` and `reproduce`."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_spectral.cli.argument_groups import CONFIG_FILES, DATASET, Argument
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import format_table
from recbole_spectral.config.values import Settings, parse_value, to_path_list
from recbole_spectral.errors import FailedRunsError
from recbole_spectral.experiments.plans import Plan
from recbole_spectral.text import to_printable

if TYPE_CHECKING:
    import pandas as pd

_TEXT_WIDTH = 100  # The number of columns at which paragraphs are wrapped.
_LIST_FIELDS = (
    "models",
    "datasets",
    "baselines",
    "seeds",
    "metric",
    "popularity_groups",
    "experiments",
)
# The keywords of `add_argument` for each field of a plan whose flag is not one plain string.
_KEYWORDS_BY_FIELD: dict[str, dict[str, Any]] = {
    **{name: {"nargs": "+"} for name in _LIST_FIELDS},
    "bisect": {"action": "store_const", "const": True},
    "param": {"action": "append"},
    "values": {"action": "append", "nargs": "+"},
    "curves": {"type": partial(parse_value, "curves")},
}


def parse_experiment_args(
    command: str,
    description: str | None,
    plan_class: type[Plan],
    argv: list[str],
    arguments: list[Argument] = DATASET,
) -> Settings:
    """Parse a command line into the keyword arguments of an experiment's function.

    Args:
        command: The name of the command.
        description: The command's help text.
        plan_class: Each of its fields becomes a flag.
        argv: The arguments after the command's name.
        arguments: Further arguments of the parser. One with the name of a field replaces its flag.
    """
    description = f"{str(description).strip()}\nAny other flag sets a config key for every run."
    parser = CommandParser(command, description, arguments, CONFIG_FILES)
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="YAML file with values of flags and config keys"
    )
    for name, field in reversed(plan_class.model_fields.items()):
        if any(name in argument.flags for argument in arguments):
            continue
        flags = ["--model", "-m"] if name == "model" else [f"--{name}"]
        help_text = str(field.description).replace("%", "%%")
        parser.add_argument(*flags, help=help_text, **_KEYWORDS_BY_FIELD.get(name, {}))
    args, settings = parser.parse_with_settings(argv)
    keywords = vars(args)
    keywords["config_files"] = [*to_path_list(keywords.pop("file") or None), *args.config_files]
    # Join the words of each list for the plan to parse. The shell has also split the elements that
    # contain spaces, so a word is not always an element.
    lists = {name: " ".join(keywords[name]) for name in _LIST_FIELDS if keywords.get(name)}
    return keywords | lists | settings


def run_experiment(
    experiment: Callable[..., pd.DataFrame],
    keywords: Settings,
    print_results: Callable[[pd.DataFrame], None],
) -> None:
    """Call `experiment` and print its results, including the partial results after a failure."""
    try:
        print_results(experiment(**keywords))
    except FailedRunsError as error:
        print_results(error.results)
        raise


def print_summary(results: pd.DataFrame) -> None:
    """Print the table, the protocol and the findings that `compare` or `sweep` has returned."""
    if not results.attrs.get("summary"):
        return
    headers, *rows = results.attrs["summary"]
    print(f"\n{format_table(rows, headers)}\n\n* best")
    if results.attrs.get("protocol"):
        print(f"\n{textwrap.fill(results.attrs['protocol'], _TEXT_WIDTH)}")
    for finding in results.attrs.get("findings", ()):
        print(f"\n{to_printable(finding)}")
    print(f"\nreport: {Path(results.attrs['out'], 'report.html')}")


def print_best_trial(trials: pd.DataFrame) -> None:
    """Print the Pareto front, if any, and the best of the trials that `tune` has returned."""
    from recbole_spectral.evaluation.protocol import describe_protocol
    from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label

    summary = trials.attrs
    if "best" not in summary:
        return
    if "pareto" in trials:
        columns = [*summary["best"], *(f"valid_{metric}" for metric in summary["metrics"])]
        front = trials.loc[trials["pareto"], columns].drop_duplicates().sort_values(columns[-1])
        print(f"\nPareto front\n\n{format_table(front.astype(str).to_numpy(), columns)}")
    parameters = ", ".join(f"{key}={value}" for key, value in summary["best"].items())
    print(f"\nbest of {len(trials)} trials ({trials['pruned'].sum()} pruned): {parameters}\n")
    rows = [
        [format_metric_label(metric), summary["valid"][metric], test_value]
        for metric, test_value in summary["test"].items()
    ]
    print(format_table(rows, ["metric", "valid", "test"]))
    if summary["protocol"]:
        print(f"\n{textwrap.fill(describe_protocol(summary['protocol']), _TEXT_WIDTH)}")
    print(f"\nconfig: {Path(summary['out'], 'best.yaml')}")
