"""Run the experiments of the PSGE or the r-AdjNorm paper, and test its claims.

Pass the directory of the datasets as --data_path. The experiments can take hours, and the same
command resumes them.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import recbole_spectral
from recbole_spectral.cli.argument_groups import Argument
from recbole_spectral.cli.experiments import parse_experiment_args
from recbole_spectral.cli.output import format_table
from recbole_spectral.experiments.plans import ReproductionPlan

if TYPE_CHECKING:
    import pandas as pd

_ARGUMENTS = [Argument("paper", choices=["psge", "adjnorm"], help="the paper to reproduce")]


def main(argv: list[str]) -> None:
    """Run the `reproduce` command."""
    keywords = parse_experiment_args("reproduce", __doc__, ReproductionPlan, argv, _ARGUMENTS)
    _print_verdicts(recbole_spectral.reproduce(**keywords))


def _print_verdicts(claims: pd.DataFrame) -> None:
    verdicts = claims[["dataset", "experiment", "claim", "verdict"]].drop_duplicates()
    print(f"\n{format_table(verdicts.to_numpy(), list(verdicts))}")
    print(f"\nreport: {Path(claims.attrs['out'], 'report.md')}")
