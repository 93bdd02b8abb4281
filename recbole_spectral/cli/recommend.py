"""Recommend the top-K items for users from a checkpoint. The dataset is not needed.

Without --output, a terminal receives a table and a pipe receives CSV.
"""

from recbole_spectral.cli.argument_groups import (
    BETA_TILDE,
    READ_OPTIONS,
    TOP_K,
    Argument,
    create_id_list_argument,
)
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.config.feature_options import CapOptions
from recbole_spectral.config.novelty_options import EXCLUSIVE_NOVELTY_KEYS, NoveltyOptions

_ARGUMENTS = [
    Argument(
        "--allow_pairs",
        metavar="FILE",
        help="per-user allow lists, as a table of (user, item) rows",
    ),
    Argument(
        "--deny_pairs", metavar="FILE", help="per-user deny lists, as a table of (user, item) rows"
    ),
    Argument(
        "--on_unknown",
        choices=["error", "skip", "popular"],
        default="error",
        help="for an unknown user or a history without a known item: fail, omit the user, or "
        "recommend the most popular items (default: %(default)s)",
    ),
]
_USER_ARGUMENTS = [
    create_id_list_argument("--users", "recommend for these users"),
    Argument(
        "--users_file",
        metavar="FILE",
        help="recommend for the users in this file: one ID per line, or a table with a user column",
    ),
    Argument(
        "--histories",
        metavar="FILE",
        help="recommend for new users from their interactions, in any format that `convert` reads",
    ),
    Argument("--all", action="store_true", help="recommend for every user of the model"),
]
_HISTORY_MASK_ARGUMENTS = [
    Argument(
        "--keep_known",
        dest="exclude_known",
        action="store_const",
        const=False,
        help="also recommend items in the user's history (default if fitted with repeatable: True)",
    ),
    Argument(
        "--exclude_known",
        action="store_const",
        const=True,
        help="exclude items in the user's history (default unless fitted with repeatable: True)",
    ),
]
_NOVELTY_ARGUMENTS = {
    key: Argument(f"--{key}", type=float, metavar="X", help=field.description)
    for key, field in NoveltyOptions.model_fields.items()
}
_RERANKING_ARGUMENTS = [
    _NOVELTY_ARGUMENTS["pru_target"],
    Argument(
        "--max_per_category",
        metavar="COLUMN=LIMIT",
        action="append",
        help=CapOptions.model_fields["max_per_category"].description,
    ),
]


def main(argv: list[str]) -> None:
    """Run the `recommend` command."""
    parser = CommandParser(
        "recommend", __doc__, TOP_K, BETA_TILDE, READ_OPTIONS, _ARGUMENTS, _RERANKING_ARGUMENTS
    )
    parser.add_exclusive_arguments(_USER_ARGUMENTS, required=True)
    parser.add_exclusive_arguments(_HISTORY_MASK_ARGUMENTS)
    parser.add_exclusive_arguments([_NOVELTY_ARGUMENTS[key] for key in EXCLUSIVE_NOVELTY_KEYS])
    args = parser.parse_without_settings(argv)
    from recbole_spectral.cli import batch_output, requests  # Deferred, as they import torch.

    batch_output.run_request(requests.build_recommend_request(args), args)
