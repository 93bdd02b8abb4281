"""Find the column for each role by its label, its position or a common name.

A role is the meaning of a column: user, item, rating, time, weight or title. A label is a cell of
the header, and a name is a normalized label. The common names of a role, in `COMMON_NAMES`,
identify its column when the user specifies no label.
"""

import re
from collections.abc import Hashable, Sequence

from recbole_spectral.errors import SpectralError, format_suggestion

# The names of the two columns in a log that stores the date and the time of day separately.
DATE_NAMES = ("date", "invoicedate", "orderdate")
TIME_OF_DAY_NAMES = ("time", "eventtime", "invoicetime", "ordertime")
COMMON_NAMES = {  # normalized, in order of priority
    "user": ("userid", "user", "uid", "customerid", "visitorid", "reviewerid"),
    "item": (
        *("itemid", "item", "iid", "movieid", "productid", "businessid", "asin", "parentasin"),
        *("stockcode", "articleid", "gameid", "artistid", "bookid", "trackid"),
    ),
    "rating": ("rating", "stars", "overall"),
    "time": (
        *("timestamp", "time", "datetime", "date", "eventtime", "createdat", "invoicedate"),
        *("orderdate", "unixreviewtime"),
    ),
    "title": ("title", "movietitle", "itemtitle", "name", "itemname", "productname", "description"),
}
# A label that selects a column by its 1-based position, such as "3" or "column 3".
POSITION_LABEL = re.compile(r"(?:column )?([1-9]\d*)")


def normalize_name(label: str) -> str:
    """Map `User ID`, `userId` and `user_id` to one name."""
    return re.sub(r"[\s_-]", "", label).lower()


def normalize_label(label: str) -> str:
    """Normalize a label without the type suffix of an atomic file, as in `user_id:token`."""
    return normalize_name(label.partition(":")[0])


def match_names(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the columns that have the first of `names` that occurs in `header`."""
    normalized = [normalize_label(label) for label in header]
    name = next((name for name in names if name in normalized), None)
    return [index for index, label in enumerate(normalized) if label == name]


def match_label(header: Sequence[str], label: Hashable) -> list[int]:
    """Return the indices of the columns that equal `label`, exactly or else after normalization."""
    exact = [index for index, cell in enumerate(header) if cell == str(label)]
    return exact or match_names(header, [normalize_label(str(label))])


def match_role(header: Sequence[str], role: str, label: Hashable = None) -> list[int]:
    """Return the column indices that match `label` or, if it is None, a common name of `role`."""
    if label is None:
        return match_names(header, COMMON_NAMES.get(role, ()))
    return match_label(header, label)


def find_column(source: object, header: Sequence[str], role: str, label: Hashable) -> int | None:
    """Return the index of the column for `role`, or None if `header` has no such column.

    Args:
        source: The file, for an error message.
        header: The labels of the file's columns.
        role: A role, whose common names are matched if `label` is None.
        label: A label or, if no column has that label, a 1-based position.

    Raises:
        SpectralError: If several columns match.
    """
    matches = match_role(header, role, label)
    if len(matches) > 1:
        raise SpectralError(f"{source} has two columns named {header[matches[0]]}")
    if matches:
        return matches[0]
    position = POSITION_LABEL.fullmatch(str(label))
    if position and int(position[1]) <= len(header):
        return int(position[1]) - 1
    return None


def describe_missing_column(
    source: object, header: Sequence[str], role: str, label: Hashable
) -> str:
    """Return the error message for a log without a required column."""
    if label is None:
        column = f"{role} column with a common name"
    else:
        column = f"column {label}{format_suggestion(str(label), header)}"
    flags = "--user and --item" if role in ("user", "item") else f"--{role}"
    return (
        f"{source} has no {column}: set {flags} (in Python, {role}= accepts one of: "
        f"{', '.join(filter(None, header))})"
    )
