"""The groups of arguments that several commands share. A command passes them to its parser."""

from typing import Any


class Argument:
    """The parameters of one call of `ArgumentParser.add_argument`."""

    def __init__(self, *flags: str, **keywords: Any) -> None:
        self.flags = flags
        self.keywords = keywords


def create_id_list_argument(flag: str, description: str) -> Argument:
    """Create a repeatable flag that accepts one or more raw user or item IDs."""
    return Argument(flag, nargs="+", action="extend", metavar="ID", help=description)


def create_column_argument(role: str) -> Argument:
    """Create the flag `--ROLE`, which selects a column of the input file."""
    return Argument(
        f"--{role}", metavar="COLUMN", help=f"name or 1-based index of the {role} column"
    )


CHECKPOINT = [
    Argument("checkpoint", metavar="CHECKPOINT", help="file of the fitted model"),
    Argument(
        "--model",
        "-m",
        help="module:Class of the checkpoint's user-defined model; permits importing that module",
    ),
]
DATASET = [
    Argument(
        "--dataset",
        "-d",
        help="name of a directory of atomic files under data_path, or RecBole's example ml-100k",
    )
]
CONFIG_FILES = [
    Argument(
        "--config_files",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="YAML config files; later files override earlier ones, and flags override all files",
    )
]
RESULT_FILE = [
    Argument("--result_file", metavar="PATH", help="also write the result to this JSON file")
]
ITEM_FEATURES = [
    Argument("--item_features", metavar="FILE", help="table with an item column and features")
]
CPU = [Argument("--cpu", action="store_true", help="use the CPU even if a GPU is available")]
BETA_TILDE = [
    Argument(
        "--beta_tilde",
        type=float,
        help="override the popularity exponent of a spectral model; lower values increase novelty",
    )
]
EXECUTOR = [
    Argument(
        "--jobs", type=int, default=1, help="number of local processes (default: %(default)s)"
    ),
    Argument(
        "--scheduler",
        metavar="ADDRESS",
        help="address of a Dask scheduler, whose workers replace the local processes",
    ),
]
ENCODING = [Argument("--encoding", help="text encoding of the input files (default: UTF-8)")]
READ_OPTIONS = [
    *map(create_column_argument, ("user", "item", "weight")),
    Argument(
        "--time",
        metavar="COLUMN",
        type=lambda column: False if column.lower() == "none" else column,
        help="name or 1-based index of the timestamp column; `none` ignores timestamps",
    ),
    Argument(
        "--where", metavar="SQL", help="SQL condition that selects rows, such as 'Quantity > 0'"
    ),
    Argument(
        "--time_format",
        metavar="FORMAT",
        help="strptime format of the timestamps if it is ambiguous, such as %%d/%%m/%%Y",
    ),
    Argument("--sheet", help="name of the sheet to read from an Excel file"),
    *ENCODING,
]
# For the commands that write top-K items: recommend and similar.
TOP_K = [
    *CHECKPOINT,
    Argument(
        "-k", type=int, default=10, help="number of items for each query (default: %(default)s)"
    ),
    Argument(
        "--output",
        "-o",
        metavar="PATH",
        help="a .csv, .parquet or .jsonl file, or DIRECTORY/ for resumable Parquet shards "
        "(default: stdout)",
    ),
    Argument(
        "--items",
        metavar="FILE",
        help="an .item file, table or log with item titles, which are added to the output",
    ),
    create_id_list_argument("--allow", "return only these items"),
    Argument("--allow_file", metavar="FILE", help="return only the items in FILE, one ID per line"),
    create_id_list_argument("--deny", "exclude these items"),
    Argument("--deny_file", metavar="FILE", help="exclude the items in FILE, one ID per line"),
    *EXECUTOR,
    *CPU,
]
