"""Search a model's hyperparameters on validation data, and test the best configuration once."""

import recbole_spectral
from recbole_spectral.cli.experiments import parse_experiment_args, print_best_trial, run_experiment
from recbole_spectral.experiments.plans import TunePlan


def main(argv: list[str]) -> None:
    """Run the `tune` command."""
    keywords = parse_experiment_args("tune", __doc__, TunePlan, argv)
    run_experiment(recbole_spectral.tune, keywords, print_best_trial)
