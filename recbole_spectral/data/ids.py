"""Map raw IDs to indices. `196`, `196.0` and `"196"` are the same ID."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from recbole_spectral.errors import SpectralError

UNKNOWN_INDEX = 0  # RecBole's padding index, which no raw ID has
PADDING_TOKEN = "[PAD]"
MAX_FLOAT64_INTEGER = 2**53
ROUNDED_ID_MESSAGE = (
    "is not a valid ID: a spreadsheet or a float type has rounded it; export the IDs as text"
)
_SCIENTIFIC = re.compile(r"(-?\d)(?:[.,](\d+))?([eE])\+(\d+)")
# Scientific notation that omits digits is exact only as the R language writes round numbers, such
# as 1e+05 for 100000: with a lower-case e, and at most this exponent. Otherwise the ID counts as
# rounded, like a spreadsheet's 9.78014E+12.
_MAX_ABBREVIATED_EXPONENT = 9
# An integer with thousands separators, such as 1,234,567.
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3})+")
# An integer without zero padding. One with more than 20 digits cannot fit in 64 bits.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,19}")
_SAMPLE_SIZE = 10  # the most IDs that a message lists


def format_id(raw_id: object) -> str:
    """Return a raw ID as text. A float with an integer value has no decimal point."""
    if isinstance(raw_id, float | np.floating) and float(raw_id).is_integer():
        return str(int(raw_id))
    return str(raw_id)


def strip_decimal_zeros(text: str) -> str:
    """Convert `196.0` to `196`. pandas writes such floats for integers with missing values."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if "." in text else text


def expand_integer(text: str, limit: int = MAX_FLOAT64_INTEGER) -> str | None:
    """Convert an integer in float notation to plain digits, such as `1e+05` to `100000`.

    Args:
        text: An ID, such as `196.0`, `1e+05` or `9.78014E+12`.
        limit: The magnitude from which the float type cannot represent every integer.

    Returns:
        The digits; `text` itself if it is not an integer in float notation; or None if the
        notation may have lost digits of the original ID.
    """
    digits = strip_decimal_zeros(text)
    scientific = _SCIENTIFIC.fullmatch(text) if "+" in text else None
    if scientific:
        leading, fraction, letter, exponent = scientific.groups("")
        zero_count = int(exponent) - len(fraction)
        if zero_count < 0:
            return text
        if zero_count and (letter == "E" or int(exponent) > _MAX_ABBREVIATED_EXPONENT):
            return None
        digits = leading + fraction + "0" * zero_count
    if digits != text and abs(float(digits)) >= limit:
        return None
    return digits


def normalize_id(raw_id: object) -> str:
    """Return the text that all spellings of an ID share."""
    text = format_id(raw_id).strip()
    return expand_integer(text) or text


def has_leading_zeros(raw_id: object) -> bool:
    """Return whether a raw ID is a zero-padded string of digits, such as `007`."""
    return type(raw_id) is str and raw_id[:1] == "0" and raw_id != "0" and raw_id.isdigit()


def to_id_list(ids: Any) -> list[Any]:
    """Convert a single raw ID or a collection of raw IDs to a list."""
    if isinstance(ids, Mapping | pd.DataFrame):
        raise SpectralError(f"IDs must be a single ID or a list, got a {type(ids).__name__}")
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        return [ids]
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)  # `tolist` returns Python scalars.


def format_id_sample(ids: Sequence[Any]) -> str:
    """Format the first IDs and the number of the others, for a message."""
    suffix = f" and {len(ids) - _SAMPLE_SIZE:,} more" if len(ids) > _SAMPLE_SIZE else ""
    return ", ".join(repr(format_id(raw_id)) for raw_id in ids[:_SAMPLE_SIZE]) + suffix


def _convert_id(text: str, id_type: type) -> object:
    """Convert the text of an integer to `id_type`, which is str, int or float.

    Return `text` unchanged if it is not an integer, or if int64 or float64 cannot hold it exactly.
    """
    limit = MAX_FLOAT64_INTEGER if id_type is float else 2**63
    is_integer = _INTEGER.fullmatch(text) and abs(int(text)) < limit
    return id_type(text) if is_integer else text


class IdMap:
    """A bidirectional mapping between raw IDs and indices from 1. Index 0 is padding.

    Attributes:
        raw_ids: The raw IDs in index order: `raw_ids[i]` has the index `i + 1`.
    """

    def __init__(self, raw_ids: Sequence[Any]) -> None:
        self.raw_ids = list(raw_ids)

    @classmethod
    def from_values(cls, raw_ids: Sequence[Any]) -> "IdMap":
        """Create a map, and convert all IDs to text if their types differ.

        The IDs must have one type to be written to a Parquet column.
        """
        is_mixed = len(set(map(type, raw_ids))) > 1
        return cls([format_id(raw_id) for raw_id in raw_ids] if is_mixed else raw_ids)

    def __len__(self) -> int:
        return len(self.raw_ids)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {
            raw_id if type(raw_id) is str else format_id(raw_id): index
            for index, raw_id in enumerate(self.raw_ids, 1)
        }

    @cached_property
    def _indices_by_normalized_id(self) -> dict[str, int]:
        return {
            text if text.isalnum() else normalize_id(text): index
            for text, index in self._indices.items()
        }

    @cached_property
    def _ids_by_number(self) -> dict[str, str]:
        """The IDs that consist of digits, keyed by their digits without leading zeros.

        The result is empty if two IDs differ only in zero padding, such as `7` and `007`, because
        the padding is then significant.
        """
        texts = [text for text in self._indices_by_normalized_id if text.isdigit()]
        ids_by_number = {text.lstrip("0"): text for text in texts}
        return ids_by_number if len(ids_by_number) == len(texts) else {}

    @cached_property
    def _raw_id_array(self) -> ExtensionArray:
        return pd.Series(self.raw_ids).array

    def get_index(self, raw_id: object) -> int:
        """Return the index of any spelling of `raw_id`, or `UNKNOWN_INDEX`."""
        text = format_id(raw_id)
        return self._indices.get(text) or self._indices_by_normalized_id.get(
            normalize_id(text), UNKNOWN_INDEX
        )

    def __contains__(self, raw_id: object) -> bool:
        return self.get_index(raw_id) != UNKNOWN_INDEX

    def get_indices(self, ids: Sequence[Any]) -> NDArray[np.int64]:
        """Return the index of each raw ID, or `UNKNOWN_INDEX`."""
        return np.fromiter(map(self.get_index, ids), np.int64, len(ids))

    def match_ids(
        self, ids: Sequence[Any], source: object, owner: str = "the model"
    ) -> NDArray[np.int64]:
        """Return the indices of `ids`, with `UNKNOWN_INDEX` for new ones.

        Unlike `get_indices`, this rejects an unknown ID that is probably a reformatted known one.

        Args:
            ids: The IDs to look up.
            source: Where `ids` come from, for an error message.
            owner: Where this map comes from, for an error message.

        Raises:
            SpectralError: An unknown ID is rounded, or differs from a known one only by zero
                padding or digit separators.
        """
        indices = self.get_indices(ids)
        for position in np.flatnonzero(indices == UNKNOWN_INDEX).tolist():
            text = expand_integer(str(ids[position]).strip())
            if text is None:
                raise SpectralError(f"{str(ids[position])!r} in {source} {ROUNDED_ID_MESSAGE}")
            digits = re.sub(r"\D", "", text) if _GROUPED_DIGITS.fullmatch(text) else text
            known_id = digits.isdigit() and self._ids_by_number.get(digits.lstrip("0"))
            if known_id:
                raise SpectralError(
                    f"{source} has the ID {text!r}, but {owner} has {known_id!r}: "
                    "write the IDs with the same zero padding, and without digit separators"
                )
        return indices

    def extend(
        self, other: "IdMap", source: object, owner: str = "the model"
    ) -> tuple["IdMap", NDArray[np.int32]]:
        """Append the new IDs of `other`. `source` and `owner` are as in `match_ids`.

        New IDs take the type of the existing ones. If they cannot, all IDs become text.

        Returns:
            The extended map, and an array that maps each index of `other` to the index of the
            same ID in the extended map.
        """
        indices = self.match_ids(other.raw_ids, source, owner)
        new_ids: list[Any] = [
            other.raw_ids[position] for position in np.flatnonzero(indices == UNKNOWN_INDEX)
        ]
        indices[indices == UNKNOWN_INDEX] = len(self) + 1 + np.arange(len(new_ids))
        id_type = type(self.raw_ids[0]) if self.raw_ids else str
        if id_type in (str, int, float):
            new_ids = [_convert_id(normalize_id(raw_id), id_type) for raw_id in new_ids]
        index_mapping = np.r_[UNKNOWN_INDEX, indices].astype(np.int32)
        return IdMap.from_values(self.raw_ids + new_ids), index_mapping

    def get_raw_ids(self, indices: NDArray[np.int64]) -> ExtensionArray:
        """Return the raw ID of each index, which must not be padding."""
        return self._raw_id_array.take(indices - 1)

    def to_array(self) -> NDArray:
        """Return the raw IDs as an int64 array if all of them fit, otherwise as a string array.

        Unlike an object array, both can be saved and loaded without pickle.
        """
        is_int64 = all(type(raw_id) is int and abs(raw_id) < 2**63 for raw_id in self.raw_ids)
        return np.array(
            self.raw_ids if is_int64 else [format_id(raw_id) for raw_id in self.raw_ids]
        )

    def to_padded_list(self) -> list[Any]:
        """Return `PADDING_TOKEN` followed by the raw IDs, so that each is at its index.

        An ID that is not a str, int or float, such as a UUID, is converted to text.
        """
        return [
            PADDING_TOKEN,
            *(
                raw_id if type(raw_id) in (str, int, float) else format_id(raw_id)
                for raw_id in self.raw_ids
            ),
        ]
