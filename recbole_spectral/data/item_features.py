"""Item features by raw item ID, and their encoding as one sparse matrix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import NDArray

from recbole_spectral.config.feature_options import FeatureType
from recbole_spectral.data.csr import compute_degrees, with_values
from recbole_spectral.data.ids import IdMap
from recbole_spectral.errors import SpectralError, format_suggestion

_BIN_COUNT = 8  # The number of quantiles between which a numeric value is interpolated.


@dataclass(frozen=True)
class FeatureColumn:
    """One feature of all items.

    Attributes:
        feature_type: How the column is parsed and encoded.
        values: A float32 matrix with a row per item index, which is empty for a missing value. A
            numeric row is the value and a 1, and an embedding's row is its vector. For the other
            types, a row has the count of each of `tokens`.
        tokens: The categories or words.
    """

    feature_type: FeatureType
    values: sp.csr_array
    tokens: Sequence[str] = ()

    @classmethod
    def from_tokens(cls, feature_type: FeatureType, rows: Sequence[Sequence[str]]) -> FeatureColumn:
        """Count the tokens of each row."""
        codes, tokens = pd.factorize(np.array(list(chain.from_iterable(rows)), dtype=object))
        row_indices = np.arange(len(rows)).repeat(list(map(len, rows)))
        coordinates = row_indices.astype(np.int32), codes.astype(np.int32)
        values = sp.csr_array((np.ones(len(codes), "f4"), coordinates), (len(rows), len(tokens)))
        return cls(feature_type, values, tokens.tolist())

    def select_rows(self, rows: NDArray) -> FeatureColumn:
        """Return the column with the given rows, in that order."""
        return replace(self, values=self.values[rows])

    def append_rows(self, other: FeatureColumn, label: str) -> FeatureColumn:
        """Return the rows of this column followed by those of `other`, with all their tokens."""
        codes, tokens = pd.factorize(np.array([*self.tokens, *other.tokens], dtype=object))
        widths = {part.shape[1] for part in (self.values, other.values) if part.nnz}
        if self.feature_type == "embedding" and len(widths) > 1:
            raise SpectralError(
                f"the embeddings of the column {label} must have {self.values.shape[1]} "
                f"dimensions, got {other.values.shape[1]}"
            )
        width = len(tokens) or max(widths, default=0)
        indices = other.values.indices
        if other.tokens:
            indices = codes[len(self.tokens) :][indices].astype(np.int32)
        parts = [
            sp.csr_array((part.data, part_indices, part.indptr), (part.shape[0], width))
            for part, part_indices in ((self.values, self.values.indices), (other.values, indices))
        ]
        return replace(self, values=sp.vstack(parts, "csr"), tokens=tokens.tolist())

    def encode_values(self) -> sp.csr_array:
        """Return a vector of norm 1 for each item that has a value."""
        rows = np.flatnonzero(compute_degrees(self.values)[0])
        if not len(rows):
            return self.values
        if self.feature_type == "numeric":
            encoded = _interpolate_quantiles(self.values[rows].toarray()[:, 0])
        elif self.feature_type == "embedding":
            vectors = self.values[rows].toarray()
            encoded = sp.csr_array(vectors - vectors.mean(0))
        else:
            encoded = _compute_tf_idf(self.values[rows])
        lengths = np.zeros(self.values.shape[0] + 1, encoded.indptr.dtype)
        lengths[rows + 1] = np.diff(encoded.indptr)
        offsets = lengths.cumsum(dtype=lengths.dtype)
        shape = self.values.shape[0], encoded.shape[1]
        return normalize_rows(sp.csr_array((encoded.data, encoded.indices, offsets), shape))


def _interpolate_quantiles(values: NDArray) -> sp.csr_array:
    """Divide each value between its two nearest quantiles, so that its unit has no effect."""
    ranks = pd.Series(values).rank().to_numpy() - 1
    positions = ranks / max(len(values) - 1, 1) * (_BIN_COUNT - 1)
    return sp.csr_array((1 - np.abs(positions[:, None] - np.arange(_BIN_COUNT))).clip(0))


def _compute_tf_idf(counts: sp.csr_array) -> sp.csr_array:
    """Weight the counts, and drop the tokens of a single item, which relate it to no other."""
    from sklearn.feature_extraction.text import TfidfTransformer  # The import takes a second.

    shared_counts = counts[:, np.flatnonzero(compute_degrees(counts)[1] > 1)]
    if not shared_counts.nnz:
        return shared_counts
    return sp.csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(shared_counts))


def normalize_rows(matrix: sp.csr_array) -> sp.csr_array:
    """Scale each nonzero row to norm 1, in float32."""
    norms = np.sqrt(matrix.power(2).sum(1)).clip(1e-30)
    return with_values(matrix, (matrix.data / norms.repeat(np.diff(matrix.indptr))).astype("f4"))


class CategoryCaps(NamedTuple):
    """The limits on the items of each category in one list.

    Attributes:
        categories: An (items, categories) matrix with an entry for each category of an item.
        limits: The limit of each category.
    """

    categories: sp.csr_array
    limits: NDArray


@dataclass(frozen=True)
class ItemFeatures:
    """A table of features, whose items need not be those of a model.

    Attributes:
        items: The raw ID of each row. Row 0 is padding, and has no values.
        columns: By label.
        ignored_labels: The columns of the source that have the type "ignore".
    """

    items: IdMap
    columns: Mapping[str, FeatureColumn]
    ignored_labels: Sequence[str] = ()

    @property
    def feature_types(self) -> dict[str, FeatureType]:
        """The type of each column of the source, by label."""
        types = {label: column.feature_type for label, column in self.columns.items()}
        return types | dict.fromkeys(self.ignored_labels, "ignore")

    def align_columns(self, items: IdMap, labels: Iterable[str]) -> list[FeatureColumn]:
        """Return the columns `labels`, with a row for each index of `items`."""
        rows = np.r_[0, self.items.get_indices(items.raw_ids)]
        return [self.columns[label].select_rows(rows) for label in labels]

    def encode_items(self, items: IdMap) -> sp.csr_array:
        """Return the feature matrix F, with a row for each index of `items`.

        Each column of the table has the same weight, and each nonzero row of F has norm 1.
        """
        blocks = [column.encode_values() for column in self.align_columns(items, self.columns)]
        return normalize_rows(sp.hstack(blocks, "csr"))

    def merge(self, new: ItemFeatures, source: object) -> ItemFeatures:
        """Return a table in which the rows of `new` replace or extend those of this one.

        `new` must have every column of this table, with the same type.
        """
        items, indices = self.items.extend(new.items, source)
        old_row_count = len(self.items) + 1
        rows = np.arange(len(items) + 1)
        rows[indices] = old_row_count + np.arange(len(indices))
        columns = {}
        for label, column in new.columns.items():
            old_column = self.columns.get(label) or column.select_rows(np.zeros(old_row_count, int))
            columns[label] = old_column.append_rows(column, label).select_rows(rows)
        ignored_labels = dict.fromkeys([*self.ignored_labels, *new.ignored_labels])
        return ItemFeatures(items, columns, list(ignored_labels))

    def require_common_item(self, items: IdMap, source: object) -> None:
        """Raise SpectralError unless one of `items`, those of the interactions, has features."""
        if not items.match_ids(self.items.raw_ids, source, "the log").any():
            raise SpectralError(
                f"{source} has no item ID in common with the interactions: its first ID is "
                f"{self.items.raw_ids[0]!r}, and theirs is {items.raw_ids[0]!r}"
            )


def build_category_caps(
    limits: Mapping[str, int] | None, features: ItemFeatures | None, items: IdMap
) -> CategoryCaps | None:
    """Convert the value of `max_per_category` for the item indices of `items`.

    Raises:
        SpectralError: There are no features, or a label is not that of a column of categories.
    """
    if not limits:
        return None
    if features is None:
        raise SpectralError("max_per_category requires item_features")
    labels_by_name = {
        label.casefold(): label
        for label, column in features.columns.items()
        if column.feature_type in ("categorical", "multi_valued")
    }
    for label in limits:
        if label.casefold() not in labels_by_name:
            choices = list(labels_by_name.values())
            raise SpectralError(
                f"max_per_category must name a categorical or multi_valued column of the item "
                f"features {choices}, got {label}{format_suggestion(label, choices)}"
            )
    labels = [labels_by_name[label.casefold()] for label in limits]
    blocks = [column.values for column in features.align_columns(items, labels)]
    widths = [block.shape[1] for block in blocks]
    return CategoryCaps(sp.hstack(blocks, "csr"), np.repeat(list(limits.values()), widths))
