"""Plot the accuracy of a checkpoint against its novelty.

One curve varies the novelty weight (novelty_price), and one the popularity exponent (beta_tilde).
Any other flag sets a config key, as for `evaluate`.
"""

from pathlib import Path

import recbole_spectral
from recbole_spectral.cli.argument_groups import CONFIG_FILES, Argument
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import format_table

_ARGUMENTS = [
    Argument("checkpoint", metavar="CHECKPOINT", help="file of the fitted model"),
    Argument(
        "--beside",
        nargs="+",
        default=[],
        metavar="PATH",
        help="checkpoints, or output directories of `compare` and `sweep`, to add to the plot",
    ),
    Argument("--out", default="front", help="output directory (default: %(default)s)"),
]


def main(argv: list[str]) -> None:
    """Run the `front` command."""
    parser = CommandParser("front", __doc__, CONFIG_FILES, _ARGUMENTS)
    args, settings = parser.parse_with_settings(argv)
    points = recbole_spectral.front(**vars(args), **settings)
    table = format_table(points.astype(object).fillna("").to_numpy(), list(points))
    print(f"{table}\n\nfigure: {Path(args.out, 'front.png')}")
