"""The train, valid and test datasets of a RecBole dataset."""

import copy
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import scipy.sparse as sp
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction, cat_interactions
from torch import Tensor

from recbole_spectral.data.holdouts import infer_holdout_type
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.recbole_plugin.data.extraction import (
    create_fallback,
    extract_binary_matrix,
    extract_interactions,
)


def take_rows(dataset: Dataset, rows: Tensor) -> Dataset:
    """Return a dataset with the rows that `rows`, an index tensor or a boolean mask, selects.

    This is faster than indexing RecBole's `Interaction`, which converts the tensor to a list.
    """
    columns = dataset.inter_feat.interaction
    return dataset.copy(Interaction({name: column[rows] for name, column in columns.items()}))


def copy_field_metadata(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return shallow copies of the `field2*` dicts among the attributes of a dataset."""
    return {
        name: copy.copy(value) for name, value in attributes.items() if name.startswith("field2")
    }


@dataclass(eq=False)
class DatasetSplits:
    """A dataset and its three splits.

    The constructor stores the new object as the attribute `splits` of all four datasets.
    """

    full_dataset: Dataset
    train: Dataset
    valid: Dataset
    test: Dataset
    _fallbacks: dict[bool, PopularityFallback | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for dataset in (self.full_dataset, *self.datasets.values()):
            dataset.splits = self

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The dataset of each split, by name."""
        return {"train": self.train, "valid": self.valid, "test": self.test}

    @cached_property
    def train_and_valid(self) -> Dataset:
        """The training data of a refit."""
        return self.train.copy(cat_interactions([self.train.inter_feat, self.valid.inter_feat]))

    def copy_for(self, config: Config) -> Self:
        """Return the same rows in new datasets, which the run of `config` may modify.

        The copy shares the column tensors and the cached matrices.
        """
        splits = copy.copy(self)
        vars(splits).pop("train_and_valid", None)
        splits._fallbacks = {}
        metadata = copy_field_metadata(vars(self.full_dataset))
        for name, source in {"full_dataset": self.full_dataset, **self.datasets}.items():
            dataset = source.copy(Interaction(dict(source.inter_feat.interaction)))
            vars(dataset).update(metadata, config=config, splits=splits)
            setattr(splits, name, dataset)
        return splits

    def get_training_data(self, refitted: bool) -> Dataset:
        """Return train + valid if `refitted`, and otherwise train."""
        return self.train_and_valid if refitted else self.train

    def get_fallback(self, refitted: bool) -> PopularityFallback | None:
        """Return the cached popularity fallback of `get_training_data(refitted)`."""
        if refitted not in self._fallbacks:
            self._fallbacks[refitted] = create_fallback(self.get_training_data(refitted))
        return self._fallbacks[refitted]

    @cached_property
    def matrices(self) -> dict[str, sp.csr_array]:
        """The binary (n_users, n_items) matrix of each split, by name."""
        return {name: extract_binary_matrix(dataset) for name, dataset in self.datasets.items()}

    @cached_property
    def interactions(self) -> dict[str, Interactions]:
        """The rows of each split, by name."""
        return {name: extract_interactions(dataset) for name, dataset in self.datasets.items()}

    @cached_property
    def raw_ids(self) -> tuple[list[str], list[str]]:
        """The raw ID of each user index and of each item index, including the padding index."""
        dataset = self.full_dataset
        tokens = dataset.field2id_token
        return tokens[dataset.uid_field].tolist(), tokens[dataset.iid_field].tolist()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each split's row count and pairs, and of the ID maps.

        For a dataset without user and item IDs, the columns of each split replace the pairs and
        the ID maps. Checkpoints store the hash, so `matches_fingerprint` must accept the values
        of every release.
        """
        return self._compute_fingerprint(self.datasets.values())

    def matches_fingerprint(self, stored: str) -> bool:
        """Return whether a checkpoint with the fingerprint `stored` was trained on these splits.

        For a dataset without IDs, a checkpoint of release 0.4.0 covers only the test columns.
        """
        return stored == self.fingerprint or stored == self._compute_fingerprint([self.test])

    def _compute_fingerprint(self, column_sources: Iterable[Dataset]) -> str:
        """Hash the splits. The columns of `column_sources` are read only if there are no IDs."""
        digest = hashlib.sha256(repr(list(map(len, self.datasets.values()))).encode())
        if self.full_dataset.uid_field is None:
            for dataset in column_sources:
                for column in dataset.inter_feat.interaction.values():
                    digest.update(column.numpy().tobytes())
        else:
            digest.update("\n\n".join(map("\n".join, self.raw_ids)).encode())
            for matrix in self.matrices.values():
                digest.update(matrix.indptr.astype("<i8").tobytes())
                digest.update(matrix.indices.astype("<i8").tobytes())
        return digest.hexdigest()


def get_splits(dataset: Dataset) -> DatasetSplits | None:
    """Return the `DatasetSplits` that `dataset` belongs to.

    The result is None if `Dataset.build` has not been called, or if it returned a number of splits
    other than three, as it does for two pre-split files outside `data_preparation`.
    """
    return getattr(dataset, "splits", None)


def infer_dataset_holdout_type(config: Config, dataset: Dataset) -> str:
    """Return the `HoldoutStrategy` type that imitates how the validation rows were split off."""
    splits = get_splits(dataset)
    return infer_holdout_type(
        config, splits.interactions if splits and config["benchmark_filename"] else None
    )
