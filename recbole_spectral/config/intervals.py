"""RecBole's interval notation, such as `[1,2);(4,inf)`."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from recbole_spectral.config.options import FalseAsNone

_INTERVAL_PATTERN = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


@dataclass(frozen=True)
class Interval:
    """An interval of numbers with open or closed bounds."""

    low: float
    high: float
    includes_low: bool
    includes_high: bool


def parse_intervals(text: str) -> list[Interval]:
    """Parse intervals that are separated by semicolons.

    Raises:
        ValueError: An interval is malformed, or its bounds are descending.
    """
    return [_parse_interval(interval_text) for interval_text in text.split(";")]


def _parse_interval(text: str) -> Interval:
    match = _INTERVAL_PATTERN.fullmatch(text)
    with suppress(ValueError):  # A bound is not a number.
        if match and float(match[2]) <= float(match[3]):
            return Interval(float(match[2]), float(match[3]), match[1] == "[", match[4] == "]")
    raise ValueError(
        "must be an interval, such as [4,inf), whose lower bound is at most its upper bound"
    )


def validate_intervals(value: object) -> object:
    """Return `value` unchanged. Only a string is validated.

    Raises:
        ValueError: `value` is a string that `parse_intervals` rejects.
    """
    if isinstance(value, str):
        parse_intervals(value)
    return value


def _convert_sequence_to_text(value: object) -> object:
    """Convert the list `[5, "inf"]` to the text `[5, inf]`, and a tuple to an open interval.

    YAML parses an unquoted closed interval as a list. Any other value is returned unchanged.
    """
    return str(value).replace("'", "") if isinstance(value, list | tuple) else value


# The type of a key whose value is text in interval notation, or None to disable its filter.
Intervals = Annotated[
    str | None,
    BeforeValidator(_convert_sequence_to_text),
    FalseAsNone,
    AfterValidator(validate_intervals),
]
