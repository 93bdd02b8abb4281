"""Plot the singular values of a dataset, and LightGCN's filter response at each depth.

For a checkpoint, also plot the fraction of its embeddings' squared norm in the span of the leading
eigenvectors. Any other flag sets a config key.
"""

from pathlib import Path

import recbole_spectral
from recbole_spectral.cli.argument_groups import CONFIG_FILES, DATASET, Argument
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import format_table
from recbole_spectral.experiments.plans import SpectrumPlan

_ARGUMENTS = [
    Argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="checkpoint to analyze instead of --dataset",
    ),
    Argument("--out", default="spectrum", help="output directory (default: %(default)s)"),
]


def main(argv: list[str]) -> None:
    """Run the `spectrum` command."""
    parser = CommandParser("spectrum", __doc__, DATASET, CONFIG_FILES, _ARGUMENTS)
    for name, field in SpectrumPlan.model_fields.items():
        help_text = f"{field.description} (default: %(default)s)"
        parser.add_argument(f"--{name}", type=int, default=field.default, help=help_text)
    args, settings = parser.parse_with_settings(argv)
    frame = recbole_spectral.spectrum(**vars(args), **settings)
    rows = [
        [k, *(f"{value:.4f}" for value in values)]
        for k, *values in frame.itertuples(index=False)
        if k.bit_count() == 1 or k == len(frame)  # The powers of two, and the last row.
    ]
    print(f"{format_table(rows, list(frame))}\n\nfigure: {Path(args.out, 'spectrum.png')}")
