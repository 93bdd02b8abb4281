"""Parse a column of timestamps with one format. An ambiguous date is an error."""

import datetime as dt
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from recbole_spectral.data.ids import strip_decimal_zeros
from recbole_spectral.data.time_ranges import (
    MIN_SPREADSHEET_DAY,
    SECONDS_PER_DAY,
    find_coarser_unit_times,
)
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import DATE_NAMES, normalize_label
from recbole_spectral.io.table import Table, find_missing_values

NUMBER_FORMAT = "number"  # any unit; the values are not changed
SPREADSHEET_FORMAT = "spreadsheet"  # days since 1899-12-30
ISO_FORMAT = "ISO8601"
TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_TWELVE_HOUR_TIME = re.compile(r"\d\d?(:\d\d(?::\d\d(?:\.\d+)?)? ?)[ap]m", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d")
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by digit count
# Spreadsheets store a date as the number of days since 1899-12-30.
_MAX_SPREADSHEET_DAY = 80_000  # the year 2119
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01
_FORMAT_HINT = "set --time_format (in Python, time_format=), such as '%d/%m/%Y %H:%M'"


@dataclass(frozen=True)
class Timestamps:
    """A parsed column of timestamps.

    Attributes:
        values: Each row's time, or NaN if it is missing.
        time_format: The format that was used. None if the column has a date or timestamp type, or
            has no values.
    """

    values: NDArray[np.float64]
    time_format: str | None = None


def convert_to_seconds(dates: Any) -> NDArray[np.float64]:
    """Return seconds since 1970. A date without a time zone is in UTC."""
    durations = pd.DatetimeIndex(pd.to_datetime(dates, utc=True)) - pd.Timestamp(0, tz="UTC")
    return np.array(durations.total_seconds())


def parse_timestamp(value: Any) -> float:
    """Return a number unchanged, and a date or ISO 8601 text as seconds since 1970.

    Raises:
        ValueError: If `value` is neither.
    """
    try:
        return float(value)
    except (TypeError, ValueError):
        return float(convert_to_seconds([dt.datetime.fromisoformat(str(value))])[0])


def is_number(text: str) -> bool:
    """Return whether `text` is a number. A date such as `1.2.2024` is not one."""
    return bool(_NUMBER.fullmatch(text)) and text.count(".") < 2


def infer_formats(example: str) -> list[str]:
    """Return each date format that `example` can have.

    A date that starts with the year is read as year, month, day. Any other date can have both a
    month-first and a day-first format.
    """
    # pandas infers the 12-hour format only from a time before noon with an upper-case AM, so the
    # example's hour and suffix are replaced with 11 and AM.
    example = _TWELVE_HOUR_TIME.sub(r"11\1AM", example, count=1)
    if re.match(r"\d{4}\D\d", example):
        return [ISO_FORMAT, *filter(None, [guess_datetime_format(example)])]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns if `example` contradicts `dayfirst`.
        formats = [guess_datetime_format(example, dayfirst=first) for first in (False, True)]
    return [
        candidate
        for candidate in dict.fromkeys(formats)
        if candidate and "%d" in candidate and "%Y" in candidate
    ]


def parse_timestamps(
    table: Table, column: int, explicit_format: str | None = None, stored_format: str | None = None
) -> Timestamps:
    """Parse a column as seconds since 1970, or as numbers in their own unit.

    Args:
        table: The rows of all files, so that one format applies to all of them.
        column: The index of the column.
        explicit_format: The user's format, which every text cell must match.
        stored_format: The format of earlier logs. Another format is accepted only if it does not
            contradict that one's order of day and month.
    """
    example = table.find_first_text(column)
    if example is None:
        return Timestamps(np.full(len(table.rows), np.nan))
    if table.is_datetime(column):
        return Timestamps(np.asarray(table.parse_datetimes(column)))
    if explicit_format:
        return _parse_text(table, column, [explicit_format])
    if stored_format and "%" in stored_format and _has_format(example, stored_format):
        return _parse_text(table, column, [stored_format])
    if is_number(example):
        return _parse_numbers(table, column, strip_decimal_zeros(example), stored_format)
    formats = infer_formats(example)
    seconds = table.parse_datetimes(column) if ISO_FORMAT in formats else None
    if seconds is not None:
        return Timestamps(seconds, ISO_FORMAT)
    stored_order = _get_day_order(stored_format or "")
    if stored_format and stored_order:
        formats = [
            candidate for candidate in formats if _get_day_order(candidate) in (None, stored_order)
        ]
        formats = formats or [stored_format]
    return _parse_text(table, column, formats)


def parse_times_of_day(table: Table, column: int) -> NDArray[np.float64]:
    """Return the seconds since midnight of cells such as `09:30` or `1:05:10 PM`."""
    encoded = table.encode(column)
    texts = [
        f"1970-01-01 {text}" if TIME_OF_DAY_PATTERN.match(text) else "" for text in encoded.texts
    ]
    seconds = _parse_with_format(np.array(texts, dtype=object), "mixed")
    is_invalid = np.isnan(seconds) & ~find_missing_values(encoded.texts)
    if is_invalid.any():
        raise table.create_cell_error(column, is_invalid[encoded.codes], "is not a time of day")
    return seconds[encoded.codes]


def _get_day_order(time_format: str) -> str | None:
    """Return "%d" or "%m", whichever comes first, or None if the format is never ambiguous."""
    match = re.match(r"(?:%[aA]\W*)?(%[dm])\W*%[dm]", time_format)
    return match and match[1]


def _parse_with_format(texts: NDArray[np.object_], time_format: str) -> NDArray[np.float64]:
    try:
        dates = pd.to_datetime(texts, format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise SpectralError(f"time_format {time_format!r} is invalid: {error}") from None
    return convert_to_seconds(dates)


def _has_format(text: str, time_format: str) -> bool:
    return not np.isnan(_parse_with_format(np.array([text], dtype=object), time_format)[0])


def _parse_text(table: Table, column: int, formats: list[str]) -> Timestamps:
    """Parse a column with the format in `formats` that matches every cell.

    Raises:
        SpectralError: If no format matches every cell, or if two do and yield different dates.
    """
    encoded = table.encode(column)
    is_present = ~find_missing_values(encoded.texts)
    if not formats:
        cause = f"is not a date in a known format: {_FORMAT_HINT}"
        raise table.create_cell_error(column, is_present[encoded.codes], cause)
    texts = np.where(is_present, encoded.texts, "")
    if table.types[column] in ("FLOAT", "DOUBLE"):
        texts = np.array(list(map(strip_decimal_zeros, texts)), dtype=object)
    candidates = [
        Timestamps(_parse_with_format(texts, time_format), time_format) for time_format in formats
    ]
    best, *alternatives = sorted(candidates, key=lambda candidate: np.isnan(candidate.values).sum())
    is_valid = ~np.isnan(best.values)
    is_invalid = is_present & ~is_valid
    if is_invalid.any():
        cause = f"is not a date in the format {best.time_format}"
        # The message cites a row that has this format, preferably one that matches no other format.
        is_evidence = np.all(
            [is_valid, *(np.isnan(alternative.values) for alternative in alternatives)], axis=0
        )
        is_evidence = is_evidence if is_evidence.any() else is_valid
        if is_evidence.any():
            cause += f" of {table.locate(is_evidence[encoded.codes])}"
        raise table.create_cell_error(column, is_invalid[encoded.codes], cause)
    for alternative in alternatives:
        differs = is_present & (alternative.values != best.values)
        if differs.any() and not np.isnan(alternative.values[is_present]).any():
            cause = f"may have the day or the month first: {_FORMAT_HINT}"
            raise table.create_cell_error(column, differs[encoded.codes], cause)
    return Timestamps(best.values[encoded.codes], best.time_format)


def _is_date_label(label: str) -> bool:
    """Return whether `label` has the word "date", as `OrderDate` does and `updated` does not."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", label)
    return "date" in map(str.lower, words) or normalize_label(label) in DATE_NAMES


def _parse_numbers(
    table: Table, column: int, example: str, stored_format: str | None
) -> Timestamps:
    """Parse a numeric time column.

    Compact dates such as 20231231 become seconds since 1970. So do a spreadsheet's day numbers such
    as 45291, if the label or `stored_format` indicates dates. Other numbers are unchanged, and must
    all have the same unit.
    """
    values = table.parse_numbers(column)
    is_date_column = stored_format == SPREADSHEET_FORMAT or _is_date_label(table.header[column])
    compact_format = _COMPACT_FORMATS.get(len(example))
    if stored_format != NUMBER_FORMAT and compact_format and _COMPACT_DATE.match(example):
        try:
            return _parse_text(table, column, [compact_format])
        except SpectralError:
            if is_date_column:
                raise
    if stored_format != NUMBER_FORMAT and is_date_column:
        is_day = (values >= MIN_SPREADSHEET_DAY) & (values <= _MAX_SPREADSHEET_DAY)
        if (is_day | np.isnan(values)).all():
            return Timestamps(
                ((values - _SPREADSHEET_EPOCH) * SECONDS_PER_DAY).round(), SPREADSHEET_FORMAT
            )
    is_coarser = find_coarser_unit_times(values, may_contain_days=is_date_column)
    if is_coarser.any():
        is_finer = values > values[is_coarser].max()
        cause = f"is in another time unit than {values[is_coarser][0]:.15g}"
        raise table.create_cell_error(column, is_finer, f"{cause} of {table.locate(is_coarser)}")
    return Timestamps(values, NUMBER_FORMAT)
