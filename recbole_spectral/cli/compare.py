"""Compare models on the same splits, and write a results table, paired tests and a report."""

import recbole_spectral
from recbole_spectral.cli.experiments import parse_experiment_args, print_summary, run_experiment
from recbole_spectral.experiments.plans import ComparePlan


def main(argv: list[str]) -> None:
    """Run the `compare` command."""
    keywords = parse_experiment_args("compare", __doc__, ComparePlan, argv)
    run_experiment(recbole_spectral.compare, keywords, print_summary)
