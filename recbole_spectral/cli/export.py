"""Export a checkpoint's user and item vectors, for example to a nearest-neighbor index.

The .npz file contains user_ids, user_vectors, item_ids and item_vectors. The dot product of a user
vector and an item vector is the model's score.
"""

from pathlib import Path

import recbole_spectral
from recbole_spectral.cli.argument_groups import BETA_TILDE, CHECKPOINT
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import claim_result_file
from recbole_spectral.errors import SpectralError


def main(argv: list[str]) -> None:
    """Run the `export` command."""
    parser = CommandParser("export", __doc__, CHECKPOINT, BETA_TILDE)
    parser.add_argument(
        "--output",
        "-o",
        metavar="PATH",
        help="output file (default: CHECKPOINT with the suffix .npz)",
    )
    args = parser.parse_without_settings(argv)
    output = Path(args.output or Path(args.checkpoint).with_suffix(".npz"))
    if output.suffix.lower() != ".npz":
        raise SpectralError(f"--output must end in .npz, got {output}")
    with claim_result_file(output, inputs=[args.checkpoint]):
        recommender = recbole_spectral.Recommender.load(
            args.checkpoint, model=args.model, use_gpu=False
        )
        recommender.export(output, beta_tilde=args.beta_tilde)
    print(f"wrote {output}: {len(recommender.users):,} users, {len(recommender.items):,} items")
