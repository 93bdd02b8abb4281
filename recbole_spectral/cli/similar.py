"""List the most similar items of each query item, according to a checkpoint.

Without --output, a terminal receives a table and a pipe receives CSV.
"""

from recbole_spectral.cli.argument_groups import ENCODING, TOP_K, Argument, create_id_list_argument
from recbole_spectral.cli.arguments import CommandParser

_QUERY_ARGUMENTS = [
    create_id_list_argument("--to", "query these items"),
    Argument(
        "--to_file",
        metavar="FILE",
        help="query the items in this file: one ID per line, or a table with an item column",
    ),
    Argument("--all", action="store_true", help="query every item of the model"),
]


def main(argv: list[str]) -> None:
    """Run the `similar` command."""
    parser = CommandParser("similar", __doc__, TOP_K, ENCODING)
    parser.add_exclusive_arguments(_QUERY_ARGUMENTS, required=True)
    args = parser.parse_without_settings(argv)
    from recbole_spectral.cli import batch_output, requests  # Deferred, as they import torch.

    batch_output.run_request(requests.build_similar_items_request(args), args)
