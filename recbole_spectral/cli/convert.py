"""Convert an interaction log or a benchmark's files to RecBole's atomic files.

Supported formats: CSV, TSV and JSON Lines, optionally compressed; Parquet; Excel; a directory or a
quoted glob pattern of such files; MovieLens `::` files; and LightGCN's train.txt and test.txt, or
their directory.
"""

from __future__ import annotations

import re
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import recbole_spectral
from recbole_spectral.cli.argument_groups import (
    ITEM_FEATURES,
    READ_OPTIONS,
    Argument,
    create_column_argument,
)
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.config.values import parse_value

if TYPE_CHECKING:
    from recbole_spectral.experiments.convert import Converted

_ARGUMENTS = [
    create_column_argument("rating"),
    Argument(
        "sources",
        nargs="+",
        metavar="FILE",
        help="one unsplit log, two files (train and test), or three (train, valid and test)",
    ),
    Argument(
        "--dataset",
        "-d",
        help="name of the new dataset (default: the name of the file, or of the files' directory)",
    ),
    Argument(
        "--data_path",
        default="dataset",
        metavar="DIR",
        help="directory in which the dataset's directory is created (default: %(default)s)",
    ),
    Argument(
        "--item_lists",
        action="store_true",
        help="read each line as a user ID followed by the IDs of that user's items",
    ),
    *ITEM_FEATURES,
    Argument(
        "--feature_types",
        metavar="DICT",
        type=partial(parse_value, "feature_types"),
        help="types that override the inferred ones, such as '{year: numeric, url: ignore}'",
    ),
    Argument("--overwrite", action="store_true", help="replace existing atomic files"),
]


def main(argv: list[str]) -> None:
    """Run the `convert` command."""
    parser = CommandParser("convert", __doc__, READ_OPTIONS, _ARGUMENTS)
    args = parser.parse_without_settings(argv)
    args.dataset = args.dataset or _infer_dataset_name(args.sources)
    reports = recbole_spectral.convert(**vars(args))
    for report in reports:
        _print_report(report)
    run_flags = [f"--dataset={args.dataset}", f"--data_path={args.data_path}"]
    if len(reports) > 1:
        split_names = (report.target.stem.rpartition(".")[2] for report in reports)
        run_flags.append(f"--benchmark_filename={','.join(split_names)}")
    if args.item_features:
        item_file = Path(args.data_path, args.dataset, f"{args.dataset}.item")
        print(f"wrote {item_file}")
        run_flags.append(f"--item_features={item_file}")
        text_labels = [
            label for label, value in (args.feature_types or {}).items() if value == "text"
        ]
        if text_labels:  # RecBole's types do not distinguish text from categories.
            run_flags.append(f"--feature_types={dict.fromkeys(text_labels, 'text')}")
    if args.weight:
        print("to use the weights, add --WEIGHT_FIELD=weight")
    print(f"\nnext: recbole-spectral run --model=PSGE {shlex.join(run_flags)}")


def _infer_dataset_name(sources: list[str]) -> str:
    """Return a single source's name without suffixes, or else the name of the parent directory."""
    path = Path(sources[0]).resolve()
    if len(sources) > 1 or not path.exists():  # A glob pattern does not exist as a path.
        return path.parent.name
    return re.sub(r"(\.\w+)?(\.(gz|bz2|xz|zip))?$", "", path.name)


def _print_report(report: Converted) -> None:
    print(f"read {report.source} ({report.read_as})")
    print(f"  {report.rows:,} rows, {report.users:,} users, {report.items:,} items")
    for reason, (row_count, first_location) in report.left_out.items():
        print(f"  dropped {row_count:,} rows that {reason}, the first on {first_location}")
    if report.repeated_pairs:
        print(f"  kept {report.repeated_pairs:,} rows that repeat a pair; rm_dup_inter drops them")
    if report.unused_columns:
        print(f"  ignored the columns {', '.join(report.unused_columns)}")
    print(f"wrote {report.target}")
