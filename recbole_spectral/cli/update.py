"""Add interactions or item features to a checkpoint, or remove users from it.

The model is fitted again with its current hyperparameters: neither AutoPSGE's search nor the
calibration of novelty and debiasing is repeated. The output file is replaced only after the update
has succeeded. For a graph model, any other flag sets a training key, such as --epochs.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from recbole_spectral.cli.argument_groups import (
    CHECKPOINT,
    CPU,
    ITEM_FEATURES,
    READ_OPTIONS,
    Argument,
)
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.config.values import Settings
from recbole_spectral.errors import SpectralError

if TYPE_CHECKING:
    from recbole_spectral.serving.snapshot import Snapshot

_ARGUMENTS = [
    Argument(
        "data",
        metavar="LOG",
        nargs="?",
        help="file of new interactions; the flags for its columns and format default to the values "
        "stored in CHECKPOINT",
    ),
    *ITEM_FEATURES,
    Argument(
        "--remove_users",
        metavar="FILE",
        help="remove the IDs and interactions of the users in this file, one ID per line",
    ),
    Argument(
        "--output",
        "-o",
        metavar="PATH",
        help="path of the updated checkpoint, which may replace an existing one, including "
        "CHECKPOINT (default: CHECKPOINT, unless `run` wrote it; the flag is then required)",
    ),
]


def main(argv: list[str]) -> None:
    """Run the `update` command."""
    parser = CommandParser("update", __doc__, CHECKPOINT, CPU, READ_OPTIONS, _ARGUMENTS)
    args, settings = parser.parse_with_settings(argv)
    if args.data is None and args.item_features is None and args.remove_users is None:
        parser.error("LOG, --item_features or --remove_users is required")
    _update_checkpoint(args, settings)


def _update_checkpoint(args: argparse.Namespace, settings: Settings) -> None:
    from recbole_spectral.cli.requests import collect_read_keywords
    from recbole_spectral.io.id_files import read_ids
    from recbole_spectral.io.locks import lock_file
    from recbole_spectral.io.output import require_writable
    from recbole_spectral.serving.recommender import Recommender

    output = Path(args.output or args.checkpoint)
    require_writable(
        output, inputs=filter(None, [args.data, args.item_features, args.remove_users])
    )
    # The lock is held from loading to saving, so that concurrent updates cannot lose rows.
    with lock_file(output):
        if args.output:
            _require_checkpoint_or_absent(output)
        recommender = Recommender.load(args.checkpoint, model=args.model, use_gpu=not args.cpu)
        before = recommender.snapshot
        # A run's checkpoint is never replaced by default, but `--output` may name it explicitly.
        if before.is_run and not args.output:
            raise SpectralError(
                f"{output} is the checkpoint of a run, which cannot be evaluated after an update: "
                "specify the path of the updated checkpoint with --output"
            )
        removed_users = None
        if args.remove_users:
            removed_users = read_ids(
                Path(args.remove_users), "user", args.encoding, before.users, before.schema.user
            )
        recommender.update(
            args.data,
            item_features=args.item_features,
            remove_users=removed_users,
            **collect_read_keywords(args),
            **settings,
        )
        recommender.save(output)
    print(f"wrote {output}: {_describe_update(before, recommender.snapshot, bool(removed_users))}")


def _describe_update(before: Snapshot, after: Snapshot, has_removals: bool) -> str:
    removed_count = 0
    if has_removals:
        removed_count = sum(user not in after.users for user in before.users.raw_ids)
    summary = (
        f"{len(after.model.interactions):,} rows in all, with "
        f"{len(after.users) - len(before.users) + removed_count:,} new users and "
        f"{len(after.items) - len(before.items):,} new items"
    )
    return f"{summary}; removed {removed_count:,} users" if has_removals else summary


def _require_checkpoint_or_absent(path: Path) -> None:
    """Raise `SpectralError` unless `path` is absent, empty, or a checkpoint that is no pickle."""
    from recbole_spectral.checkpoint.format import read_checkpoint

    if path.exists() and path.stat().st_size:
        try:
            read_checkpoint(path, weights_only=True)
        except SpectralError as error:
            raise SpectralError(
                f"--output must be a new file or a checkpoint that Recommender can read: {error}"
            ) from None
