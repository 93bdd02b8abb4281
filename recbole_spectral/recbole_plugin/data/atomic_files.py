"""Read RecBole's atomic files with `recbole_spectral.io`, and never download a dataset.

An atomic file is a delimited text file whose header has the form "field:type". Its suffix, such as
.inter or .item, identifies its content.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.utils import FeatureSource, FeatureType

from recbole_spectral.data.filters import FilterOptions, list_active_filters
from recbole_spectral.data.ids import PADDING_TOKEN
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.columns import normalize_name
from recbole_spectral.io.id_columns import reject_other_headers, require_consistent_id_format
from recbole_spectral.io.table import (
    MISSING_ID_REASON,
    Table,
    find_missing_values,
    open_text_table,
    report_dropped_rows,
)
from recbole_spectral.io.text_files import MAX_HEADER_LINES, SEPARATORS, Header, TextFile
from recbole_spectral.recbole_plugin.config.building import raise_or_warn
from recbole_spectral.recbole_plugin.data.item_features import attach_item_features
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

logger = logging.getLogger(__name__)
type _Values = NDArray | pd.Categorical
_FIELD_TYPES = {field_type.value: field_type for field_type in FeatureType}
_ID_KEYS = {  # The keys that name the required ID fields, by file suffix.
    "inter": ("USER_ID_FIELD", "ITEM_ID_FIELD"),
    "user": ("USER_ID_FIELD",),
    "item": ("ITEM_ID_FIELD",),
    "kg": ("HEAD_ENTITY_ID_FIELD", "RELATION_ID_FIELD", "TAIL_ENTITY_ID_FIELD"),
    "link": ("ITEM_ID_FIELD", "ENTITY_ID_FIELD"),
}
# The config keys that name the fields whose type defaults to float if the header omits it.
_FLOAT_KEYS = ("RATING_FIELD", "TIME_FIELD", "LABEL_FIELD", "WEIGHT_FIELD")


def require_dataset_files(config: Config) -> None:
    """Raise SpectralError if an .inter file of the dataset does not exist."""
    directory = Path(config["data_path"])
    name = config["dataset"]
    stems = [f"{name}.{split}" for split in config["benchmark_filename"] or ()] or [name]
    paths = [directory.absolute() / f"{stem}.inter" for stem in stems]
    missing_paths = ", ".join(str(path) for path in paths if not path.is_file())
    if missing_paths:
        existing_names = ", ".join(sorted(path.name for path in directory.glob("*.inter")))
        hint = "set data_path, or create the files with `recbole-spectral convert`"
        if existing_names:
            hint = f"the directory has {existing_names}: check benchmark_filename"
        raise SpectralError(f"dataset {name} was not found (tried {missing_paths}); {hint}")


@patch(Dataset, "_load_data")
def _load_data(original: AnyCallable, dataset: Dataset, token: str, dataset_path: str) -> None:
    """Require local files instead of downloading them, and reject an empty dataset."""
    require_dataset_files(dataset.config)
    dataset.ids_by_file = defaultdict(dict)  # The IDs of the files read so far, by field.
    original(dataset, token, dataset_path)
    del dataset.ids_by_file
    if dataset.inter_feat is None or dataset.inter_feat.empty:
        raise SpectralError(f"dataset {token} has no interactions, or load_col loads none of them")
    attach_item_features(dataset)


@patch(Dataset, "_load_feat")
def _load_feat(
    _: AnyCallable, dataset: Dataset, filepath: str, source: FeatureSource | str
) -> pd.DataFrame | None:
    """Replace RecBole's pandas reader with `_AtomicFileReader`."""
    included, excluded = dataset._get_load_and_unload_col(source)
    if included == set():
        return None
    reader = _AtomicFileReader(dataset, filepath, source)
    columns = reader.select_columns(included, excluded or set())
    if not columns:
        logger.warning("load_col selects no column of %s", filepath)
        return None
    return reader.read_frame(columns)


@dataclass(frozen=True)
class _Column:
    index: int
    field_type: FeatureType


class _AtomicFileReader:
    """Reads one atomic file as RecBole represents it, and registers its fields with `dataset`."""

    def __init__(self, dataset: Dataset, path: str, source: FeatureSource | str) -> None:
        self.dataset = dataset
        self.config = dataset.config
        self.path = path
        self.source = source
        self.suffix = source.value if isinstance(source, FeatureSource) else source
        self.id_fields = self._list_fields(_ID_KEYS.get(self.suffix, ()))
        self.file = TextFile(Path(path), self.config["encoding"])
        self.header = _find_header(self.file, self.config["field_separator"], self.id_fields)

    def _list_fields(self, keys: Iterable[str]) -> list[str]:
        return [self.config[key] for key in keys if self.config[key]]

    def select_columns(self, included: set[str] | None, excluded: set[str]) -> dict[str, _Column]:
        """Return the columns that `load_col` and `unload_col` select, by field."""
        default_types = dict.fromkeys(self.id_fields, FeatureType.TOKEN)
        default_types |= dict.fromkeys(self._list_fields(_FLOAT_KEYS), FeatureType.FLOAT)
        known_fields = [*default_types, *(included or ()), *excluded]
        columns = {}
        for index, (field, type_name) in enumerate(_parse_labels(self.header.cells, known_fields)):
            if not field or field in excluded or (included is not None and field not in included):
                continue
            if field in columns:
                raise SpectralError(f"{self.path} has two columns named {field}")
            field_type = _FIELD_TYPES.get(type_name) if type_name else default_types.get(field)
            is_id = field in self.id_fields
            if field_type is None or (is_id and field_type != FeatureType.TOKEN):
                choices = "token" if is_id else ", ".join(_FIELD_TYPES)
                raise SpectralError(
                    f"{self.path}: column {self.header.cells[index]} needs a type after a colon "
                    f"({choices})"
                )
            columns[field] = _Column(index, field_type)
        return columns

    def read_frame(self, columns: dict[str, _Column]) -> pd.DataFrame:
        """Return `columns` of the rows that have all their IDs."""
        missing_fields = [field for field in self.id_fields if field not in columns]
        if self.suffix == "inter" and missing_fields:
            raise SpectralError(
                f"load_col or unload_col excludes the required field {missing_fields[0]}"
            )
        with open_text_table(self.file, self.header) as table:
            table.load((column.index for column in columns.values()), allow_long_rows=True)
            if self.suffix == "inter" and len(self.id_fields) == 2:
                reject_other_headers(table, [columns[field].index for field in self.id_fields])
            series = {
                field: self._read_field(table, field, column) for field, column in columns.items()
            }
            frame = pd.DataFrame(series, copy=False)
            is_id_missing = frame.filter(self.id_fields).isna().to_numpy().any(axis=1)
            if not is_id_missing.any():
                return frame
            if is_id_missing.all():
                cause = "no row has all IDs: the rows must use the header's separator"
                raise table.create_error(is_id_missing, cause)
            table.drop(is_id_missing, MISSING_ID_REASON)
        report_dropped_rows(self.file.path, table.dropped, is_empty=False)
        return frame[~is_id_missing].reset_index(drop=True)

    def _read_field(self, table: Table, field: str, column: _Column) -> pd.Series:
        if field in self.id_fields:
            values = self._read_ids(table, column.index, field)
        else:
            values = self._read_features(table, column)
        if self.suffix != "link":
            self._register_field(field, column.field_type, values)
        return pd.Series(values, dtype=values.dtype, copy=False)

    def _read_ids(self, table: Table, index: int, field: str) -> _Values:
        """Return each row's ID as it is written, or NaN if the cell is empty."""
        encoded = table.encode(index)
        cells = encoded.texts
        is_reserved = cells == PADDING_TOKEN
        if is_reserved.any():
            cause = f"{PADDING_TOKEN} is reserved for RecBole's padding, and is not a valid ID"
            raise table.create_error(is_reserved[encoded.codes], cause)
        cells[cells == ""] = np.nan
        codes, ids = pd.factorize(cells)
        if hasattr(self.dataset, "ids_by_file"):  # Absent if a subclass loads a file later.
            earlier_ids = self.dataset.ids_by_file[field]
            require_consistent_id_format(ids.tolist(), self.path, earlier_ids)
            earlier_ids[self.path] = ids.tolist()
        if self.suffix == "inter":  # Filters and ID maps then process codes instead of text.
            return pd.Categorical.from_codes(codes[encoded.codes], pd.Index(ids, dtype=object))
        return cells[encoded.codes]

    def _read_features(self, table: Table, column: _Column) -> NDArray:
        """Return numbers, tokens or arrays. A missing value is NaN, or an empty array."""
        if column.field_type == FeatureType.FLOAT:
            return table.parse_numbers(column.index, allow_infinity=True)
        encoded = table.encode(column.index)
        cells = encoded.texts
        if column.field_type == FeatureType.TOKEN:
            cells[find_missing_values(cells)] = np.nan
            return cells[encoded.codes]
        cells[find_missing_values(cells)] = ""
        dtype = float if column.field_type == FeatureType.FLOAT_SEQ else str
        for code, cell in enumerate(cells):
            elements = list(filter(None, cell.split(self.config["seq_separator"])))
            try:
                cells[code] = np.array(elements, dtype=dtype)
            except ValueError:
                cause = f"{cell!r} is not a list of numbers"
                raise table.create_error(encoded.codes == code, cause) from None
        return cells[encoded.codes]

    def _register_field(self, field: str, field_type: FeatureType, values: _Values) -> None:
        """Set the field's properties, and truncate sequences to `seq_len` in place."""
        length = 1
        if field_type in (FeatureType.TOKEN_SEQ, FeatureType.FLOAT_SEQ):
            length = max(map(len, values), default=0)
            length = min(length, (self.config["seq_len"] or {}).get(field, length))
            for row, sequence in enumerate(values):
                values[row] = sequence[:length]
        self.dataset.set_field_property(field, field_type, self.source, length)
        if field_type in (FeatureType.FLOAT, FeatureType.FLOAT_SEQ):
            # This is RecBole's default: one bucket for padding, and one for all values.
            self.dataset.field2bucketnum[field] = 2


def _find_header(file: TextFile, separator: str, id_fields: list[str]) -> Header:
    """Return the first line that names all `id_fields`.

    If `id_fields` is empty, return the first line in which every non-empty cell has a valid type.
    """

    def is_header(cells: list[str]) -> bool:
        labels = _parse_labels(list(filter(None, cells)), id_fields)
        # A second colon in a cell means that the line was split with the wrong separator.
        if any(":" in type_name for _, type_name in labels):
            return False
        if id_fields:
            return {field for field, _ in labels}.issuperset(id_fields)
        return all(type_name in _FIELD_TYPES for _, type_name in labels)

    header = file.find_header(is_header, (separator, *SEPARATORS, " "))
    if header:
        return header
    example = "<tab>".join(f"{field}:token" for field in id_fields) or "name:type"
    raise SpectralError(
        f"{file.path} has no header such as {example} in its first {MAX_HEADER_LINES} lines "
        f"(it starts with {file.first_line[:200]!r}); "
        "set USER_ID_FIELD and ITEM_ID_FIELD, or use `recbole-spectral convert`"
    )


def _parse_labels(labels: list[str], known_fields: list[str]) -> list[tuple[str, str]]:
    """Split each "field:type" header cell into its field name and its lowercase type name.

    A name that equals one of `known_fields` after `normalize_name`, such as "User ID" for
    "user_id", is replaced with that field, unless another cell has the exact name.
    """
    partitions = [label.partition(":") for label in labels]
    names = [name.strip() for name, _, _ in partitions]
    spellings = {normalize_name(field): field for field in known_fields if field not in names}
    return [
        (spellings.get(normalize_name(name), name), type_name.strip().lower())
        for name, (_, _, type_name) in zip(names, partitions, strict=True)
    ]


@patch(Dataset, "_data_processing")
def _data_processing(original: AnyCallable, dataset: Dataset) -> None:
    """Validate the filter keys before RecBole applies them."""
    _validate_filters(dataset)
    original(dataset)


def _validate_filters(dataset: Dataset) -> None:
    """Check that the keys name loaded columns, and that no filter is ignored silently."""
    config = dataset.config
    is_presplit = dataset.benchmark_filename_list is not None
    weight = config["WEIGHT_FIELD"]
    if weight and dataset.field2type.get(weight) != FeatureType.FLOAT:
        raise SpectralError(
            f"WEIGHT_FIELD needs a float column {weight}: add it to the file, "
            "and to load_col if that is set"
        )
    for key in ("val_interval", "threshold"):
        for field in config[key] or ():
            if field not in dataset.field2type:
                message = (
                    f"{key} needs the column {field}: add it to the file, "
                    "and list it in load_col if that is set"
                )
                if not is_presplit:
                    raise SpectralError(message)
                raise_or_warn(config, message)
                return
    filter_keys = list_active_filters({key: config[key] for key in FilterOptions.model_fields})
    if is_presplit and filter_keys:
        # RecBole skips the filters for pre-split files. Apply them to a copy, to find out whether
        # they would have dropped a row.
        filtered = copy.deepcopy(dataset)
        filtered.feat_name_list = filtered._build_feat_name_list()
        filtered._data_filtering()
        if len(filtered) != len(dataset):
            raise_or_warn(
                config,
                f"{', '.join(filter_keys)} would drop {len(dataset) - len(filtered)} rows, but "
                "RecBole does not filter pre-split files: filter them first, or remove the key",
            )
