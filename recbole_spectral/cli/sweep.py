"""Evaluate a model at several values of a config key, and plot accuracy against novelty.

For a grid over two keys, pass --param and --values twice.
"""

import recbole_spectral
from recbole_spectral.cli.experiments import parse_experiment_args, print_summary, run_experiment
from recbole_spectral.experiments.plans import SweepPlan


def main(argv: list[str]) -> None:
    """Run the `sweep` command."""
    keywords = parse_experiment_args("sweep", __doc__, SweepPlan, argv)
    if keywords["values"]:
        keywords["values"] = [" ".join(words) for words in keywords["values"]]
    run_experiment(recbole_spectral.sweep, keywords, print_summary)
