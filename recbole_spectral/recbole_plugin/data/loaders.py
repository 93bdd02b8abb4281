"""Samplers and evaluation loaders that follow `GroundTruth`, with sparse matrices instead of sets.

RecBole masks a user's earlier items except those that are relevant. On data with repeated pairs,
that mask reveals the relevant items. `GroundTruth` masks either all earlier items or none.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from recbole.config import Config
from recbole.data.dataloader import (
    AbstractDataLoader,
    FullSortEvalDataLoader,
    KnowledgeBasedDataLoader,
    NegSampleEvalDataLoader,
)
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.sampler.sampler import AbstractSampler, RepeatableSampler, Sampler
from recbole.utils import EvaluatorType, ModelType

from recbole_spectral.data.csr import build_binary_matrix, compute_degrees, gather_row_entries
from recbole_spectral.data.interactions import SPLIT_NAMES
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.protocol import GroundTruth, ProtocolCounts
from recbole_spectral.recbole_plugin.data.extraction import (
    extract_binary_matrix,
    extract_known_pairs,
)
from recbole_spectral.recbole_plugin.data.labels import select_positive_rows
from recbole_spectral.recbole_plugin.data.splits import get_splits, take_rows
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute


class UsedItems:
    """A sampler's `used_ids`: for each user, the set of items that cannot be a negative.

    Attributes:
        earlier_pairs: The binary matrix of the preceding splits.
        matrix: The binary matrix of the preceding splits and the sampler's split.
    """

    def __init__(self, earlier_pairs: sp.csr_array, pairs: sp.csr_array) -> None:
        self.earlier_pairs = earlier_pairs
        self.matrix = earlier_pairs + pairs

    def require_negatives(self, candidate_count: int | None = None) -> None:
        """Raise SpectralError if a user has interacted with every item that can be sampled.

        `candidate_count` is the number of those items. It defaults to the number of all items,
        without the padding index.
        """
        user_degrees = compute_degrees(self.matrix)[0]
        if (user_degrees >= (candidate_count or self.matrix.shape[1] - 1)).any():
            raise SpectralError(
                "a user has interacted with every item, so no negative can be sampled: "
                "filter such users with user_inter_num_interval"
            )

    @cached_property
    def _sets(self) -> NDArray[np.object_]:
        """One set of items per user, as in RecBole. It is built on first use."""
        self.require_negatives()
        rows = np.split(self.matrix.indices, self.matrix.indptr[1:-1])
        return np.array([set(row.tolist()) for row in rows])

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, users: int | NDArray) -> Any:
        return self._sets[users]


class ItemsByUser:
    """A loader's `uid2history_item` or `uid2positive_item`, as a view of a binary matrix.

    RecBole's arrays contain None for a user without evaluation rows; this view covers every user.
    """

    def __init__(self, matrix: sp.csr_array) -> None:
        self.matrix = matrix

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[user] for user in range(len(self)))

    def __getitem__(self, users: Any) -> Any:
        """Return a tensor of items for one user, or a list of tensors for a sequence of users."""
        if isinstance(users, list) or np.ndim(users):
            return [self[int(user)] for user in users]
        entries = slice(self.matrix.indptr[users], self.matrix.indptr[users + 1])
        return torch.from_numpy(self.matrix.indices[entries].astype(np.int64))


@patch(Sampler, "get_used_ids")
def _build_used_items(_original: AnyCallable, sampler: Sampler) -> dict[str, UsedItems]:
    """Return the `UsedItems` of each split, which RecBole calls a phase.

    RecBole adds each row to a Python set, which is slow. It also rejects a user who has interacted
    with every item, even if no negative is sampled.
    """
    used_by_phase = {}
    earlier_pairs = build_binary_matrix([], [], (sampler.user_num, sampler.item_num))
    for phase, dataset in zip(sampler.phases, sampler.datasets, strict=True):
        used_items = used_by_phase[phase] = UsedItems(earlier_pairs, extract_binary_matrix(dataset))
        earlier_pairs = used_items.matrix
        modes = dataset.config["eval_args"]["mode"]
        if phase in ("valid", "test") and modes[phase].startswith(("uni", "pop")):
            used_items.require_negatives()  # Fail before training, not in the evaluation.
    return used_by_phase


def _build_ground_truth(dataset: Dataset, sampler: AbstractSampler | None) -> GroundTruth | None:
    """Return the ground truth of the evaluation split `dataset`.

    The result is None without a sampler, and for a custom sampler, whose `used_ids` define the
    masked items.
    """
    used_items = getattr(sampler, "used_ids", None)
    if isinstance(used_items, UsedItems):
        return GroundTruth(
            extract_binary_matrix(dataset), used_items.earlier_pairs, repeatable=False
        )
    if not isinstance(sampler, RepeatableSampler):
        return None
    pairs = extract_binary_matrix(dataset)
    earlier_pairs = build_binary_matrix([], [], pairs.shape)
    splits = get_splits(dataset)
    phase = getattr(sampler, "phase", None)  # `set_phase` adds it.
    if splits and phase in SPLIT_NAMES:
        for name in SPLIT_NAMES[: SPLIT_NAMES.index(phase)]:
            earlier_pairs = earlier_pairs + extract_known_pairs(splits.datasets[name])
    return GroundTruth(pairs, earlier_pairs, repeatable=True)


def get_ground_truth(loader: AbstractDataLoader) -> GroundTruth | None:
    """Return the loader's ground truth.

    The result is None under `eval_args.mode: labeled`, and for a custom loader or sampler.
    """
    return getattr(loader, "ground_truth", None)


def compute_protocol_counts(loader: AbstractDataLoader, refitted: bool) -> ProtocolCounts | None:
    """Return the numbers of evaluated users and relevant items, or None without a ground truth.

    Args:
        loader: An evaluation loader.
        refitted: The model was fitted on train + valid, which determines the cold users.
    """
    ground_truth = get_ground_truth(loader)
    if ground_truth is None:
        return None
    splits = get_splits(loader.dataset)
    counts = ground_truth.compute_counts(splits.get_fallback(refitted) if splits else None)
    # A sequential model is evaluated on each row, not on each distinct pair.
    return counts | {"answers": len(loader.dataset)} if loader.is_sequential else counts


@patch(NegSampleEvalDataLoader, "__init__")
def _initialize_sampled_loader(
    original: AnyCallable,
    loader: NegSampleEvalDataLoader,
    config: Config,
    dataset: Dataset,
    sampler: AbstractSampler | None,
    shuffle: bool = False,
) -> None:
    """Keep one row per relevant pair, as in full ranking; RecBole treats every row as relevant."""
    if config["eval_type"] == EvaluatorType.RANKING and sampler is not None:
        dataset = select_positive_rows(dataset)
    loader.ground_truth = ground_truth = _build_ground_truth(dataset, sampler)
    if ground_truth and not ground_truth.repeatable and ground_truth.relevant.nnz < len(dataset):
        users = dataset.inter_feat[dataset.uid_field].numpy()
        items = dataset.inter_feat[dataset.iid_field].numpy()
        first_rows = np.sort(np.unique(users * dataset.item_num + items, return_index=True)[1])
        is_relevant = ground_truth.relevant[users[first_rows], items[first_rows]]
        dataset = take_rows(dataset, torch.from_numpy(first_rows[is_relevant]))
    original(loader, config, dataset, sampler, shuffle)


@patch(FullSortEvalDataLoader, "__init__")
def _initialize_full_ranking_loader(
    original: AnyCallable,
    loader: FullSortEvalDataLoader,
    config: Config,
    dataset: Dataset,
    sampler: AbstractSampler | None,
    shuffle: bool = False,
) -> None:
    """Take the relevant and the masked items from the ground truth.

    RecBole builds two tensors per user in a loop over all rows. For a sequential model, whose
    loader has one entry per row, this patch only drops the rows that `mask_history` masks.
    """
    dataset = select_positive_rows(dataset)
    loader.ground_truth = ground_truth = _build_ground_truth(dataset, sampler)
    if ground_truth and config["MODEL_TYPE"] != ModelType.SEQUENTIAL:
        _set_user_attributes(loader, dataset, ground_truth)
        AbstractDataLoader.__init__(loader, config, dataset, sampler, shuffle=False)
        return
    if ground_truth and config["mask_history"]:
        loader.ground_truth = dataclasses.replace(ground_truth, repeatable=False)
        if len(dataset):
            users = dataset.inter_feat[dataset.uid_field].numpy().copy()
            items = dataset.inter_feat[dataset.iid_field].numpy().copy()
            is_relevant = loader.ground_truth.relevant[users, items]
            dataset = take_rows(dataset, torch.from_numpy(is_relevant))
    original(loader, config, dataset, sampler, shuffle)


def _set_user_attributes(
    loader: FullSortEvalDataLoader, dataset: Dataset, ground_truth: GroundTruth
) -> None:
    """Set the attributes that RecBole's constructor sets for a model that is not sequential."""
    dataset.sort(by=dataset.uid_field)
    loader.logger = logging.getLogger()
    loader.is_sequential = False
    loader.uid_field = dataset.uid_field
    loader.iid_field = dataset.iid_field
    loader.uid2positive_item = ItemsByUser(ground_truth.relevant)
    loader.uid2history_item = ItemsByUser(ground_truth.masked)
    loader.uid2items_num = compute_degrees(ground_truth.relevant)[0]
    loader.uid_list = torch.from_numpy(np.flatnonzero(loader.uid2items_num))
    loader.user_df = dataset.join(Interaction({dataset.uid_field: loader.uid_list}))
    loader.sample_size = len(loader.uid_list)


@patch(FullSortEvalDataLoader, "collate_fn")
def _mask_sequential_history(
    original: AnyCallable, loader: FullSortEvalDataLoader, index: Sequence[int]
) -> tuple[Any, ...]:
    """Apply `mask_history` to a batch; RecBole never masks an item for a sequential model."""
    rows, masked_pairs, *relevant_pairs = original(loader, index)
    if loader.is_sequential and loader.ground_truth and not loader.ground_truth.repeatable:
        entries = gather_row_entries(loader.ground_truth.masked, rows[loader.uid_field].numpy())
        masked_pairs = tuple(map(torch.from_numpy, entries))
    return rows, masked_pairs, *relevant_pairs


# The popularity metrics and checkpoints read these attributes, which the other loaders have.
replace_attribute(KnowledgeBasedDataLoader, "dataset", property(attrgetter("_dataset")))
replace_attribute(
    KnowledgeBasedDataLoader, "generator", property(attrgetter("general_dataloader.generator"))
)
