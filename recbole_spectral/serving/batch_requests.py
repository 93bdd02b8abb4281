"""Requests for the top-K items of many users or items, and their division into shards."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Literal, override

import numpy as np
import pandas as pd
import torch

from recbole_spectral.config.values import Settings
from recbole_spectral.data.ids import UNKNOWN_INDEX, IdMap, format_id_sample
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.id_files import read_ids
from recbole_spectral.io.interactions import InputData
from recbole_spectral.io.schema import ReadOptions
from recbole_spectral.runtime.threads import make_slices
from recbole_spectral.serving.histories import read_histories
from recbole_spectral.serving.item_lists import ItemLists, read_pairs
from recbole_spectral.serving.recommender import (
    EMPTY_HISTORIES_LABEL,
    OnUnknown,
    Recommender,
    handle_unknown_users,
)

logger = logging.getLogger(__name__)
_MAX_SHARD_SIZE = 8192  # Users or items.
_MAX_ROWS_PER_SHARD = 200_000  # Result rows. It bounds a shard's memory for a large `k`.


@dataclass(frozen=True)
class RecommenderCall:
    """A `ShardFunction` that calls a method of `recommender` with a shard as its first argument."""

    recommender: Recommender
    method_name: Literal["recommend", "recommend_for", "similar_items"]
    keywords: Settings

    def __call__(self, shard: object) -> pd.DataFrame:
        """Return the result frame of the users, histories or items in `shard`."""
        return getattr(self.recommender, self.method_name)(shard, **self.keywords)

    def move_to(self, device: torch.device) -> None:
        """Move the model to a worker's device."""
        model = self.recommender.model.to(device)
        model.device = device


type ShardPlan = tuple[RecommenderCall, Sequence[object]]  # The arguments of `ShardRunner.map`.


@dataclass(frozen=True)
class ItemFilter:
    """The arguments from which an allow list or a deny list is read.

    Attributes:
        ids: Items that apply to every user.
        ids_file: A file of further such items.
        pairs_file: A file of (user, item) rows, which apply to single users.
    """

    ids: list[str] | None = None
    ids_file: str | None = None
    pairs_file: str | None = None

    def read_items(self, flag: str, recommender: Recommender, encoding: str | None) -> ItemLists:
        """Read the item IDs, and raise SpectralError if a source has no item of the model.

        Args:
            flag: The command-line flag of `ids`, for error messages.
            recommender: The model whose items and column labels apply.
            encoding: The text encoding of both files.
        """
        items = recommender.snapshot.items
        schema = recommender.input_schema
        ids = self.ids
        if ids and not items.match_ids(ids, flag).any():
            raise SpectralError(f"{flag} contains no item ID of the model: {format_id_sample(ids)}")
        if self.ids_file:
            ids = (ids or []) + read_ids(Path(self.ids_file), "item", encoding, items, schema.item)
        if not self.pairs_file:
            return ItemLists(ids)
        items_by_user = read_pairs(self.pairs_file, schema, encoding)
        distinct_items = list(dict.fromkeys(chain.from_iterable(items_by_user.values())))
        if not items.match_ids(distinct_items, self.pairs_file).any():
            raise SpectralError(f"{self.pairs_file} contains no item ID of the model")
        return ItemLists(ids, items_by_user)


@dataclass(frozen=True, kw_only=True)
class BatchRequest(ABC):
    """Everything that determines a batch result, apart from the content of the input files.

    Attributes:
        model: `module:Class`, if the checkpoint is of a user-defined model.
        load_keys: The config values to pass to `Recommender.load`, by key.
        ids: The users or items to query. Without `ids` and `ids_file`, all of them are queried.
        titles_file: A file with the items' titles, which become a column of the result.
        read_options: How histories are read. Its encoding applies to every input file.
    """

    checkpoint: str
    model: str | None
    load_keys: Settings
    use_gpu: bool
    k: int
    ids: list[str] | None
    ids_file: str | None
    allow: ItemFilter
    deny: ItemFilter
    titles_file: str | None
    read_options: ReadOptions

    @abstractmethod
    def _plan_shards(self, recommender: Recommender, keywords: Settings) -> ShardPlan:
        """Select the method and the shards. `keywords` has `k`, `allow` and `deny`."""

    def list_inputs(self) -> list[str]:
        """Return the files, directories and glob patterns that the request reads."""
        sources = [self.checkpoint, self.ids_file, self.titles_file]
        for item_filter in (self.allow, self.deny):
            sources += [item_filter.ids_file, item_filter.pairs_file]
        return list(filter(None, sources))

    def plan_shards(self, allow_gpu: bool) -> ShardPlan:
        """Load the model and validate all queries, so that an error precedes any output.

        Args:
            allow_gpu: If False, the model is loaded on the CPU even if `use_gpu` is set. That is
                for a model that will be sent to workers, which move it to their own devices.
        """
        encoding = self.read_options.encoding
        recommender = Recommender.load(
            self.checkpoint, model=self.model, use_gpu=self.use_gpu and allow_gpu, **self.load_keys
        )
        recommender.set_titles(self.titles_file, encoding=encoding)
        keywords = {
            "k": self.k,
            "allow": self.allow.read_items("--allow", recommender, encoding),
            "deny": self.deny.read_items("--deny", recommender, encoding),
        }
        return self._plan_shards(recommender, keywords)

    def _read_query_ids(self, role: str, known_ids: IdMap, label: str | None) -> list[str] | None:
        """Return the IDs of `ids_file`, or else `ids`. See `read_ids` for the arguments."""
        if not self.ids_file:
            return self.ids
        return read_ids(Path(self.ids_file), role, self.read_options.encoding, known_ids, label)

    def _split_queries(self, query_count: int) -> list[slice]:
        shard_size = min(_MAX_SHARD_SIZE, _MAX_ROWS_PER_SHARD // max(self.k, 1))
        return make_slices(query_count, max(1, shard_size))


@dataclass(frozen=True, kw_only=True)
class RecommendRequest(BatchRequest):
    """Recommendations for known users, or for the users of the log `histories`.

    The other attributes are the keywords of `Recommender.recommend`.
    """

    histories: str | None
    on_unknown: OnUnknown
    exclude_known: bool | None
    beta_tilde: float | None

    @override
    def list_inputs(self) -> list[str]:
        return super().list_inputs() + ([self.histories] if self.histories else [])

    @override
    def _plan_shards(self, recommender: Recommender, keywords: Settings) -> ShardPlan:
        keywords = keywords | {
            "on_unknown": self.on_unknown,
            "exclude_known": self.exclude_known,
            "beta_tilde": self.beta_tilde,
        }
        if self.histories:
            data = self._read_histories(recommender, self.histories)
            histories = [data.select_users(rows) for rows in self._split_queries(len(data.users))]
            return RecommenderCall(recommender, "recommend_for", keywords), histories
        for name in self.read_options.list_explicit_names():
            if name != "encoding":
                raise SpectralError(f"--{name} requires --histories; --users selects known users")
        users = self._select_users(recommender)
        shards = [users[rows] for rows in self._split_queries(len(users))]
        return RecommenderCall(recommender, "recommend", keywords), shards

    def _select_users(self, recommender: Recommender) -> Sequence[Hashable]:
        snapshot = recommender.snapshot
        users = self._read_query_ids("user", snapshot.users, snapshot.schema.user)
        if users:
            if self.on_unknown == "error":
                is_warm = IdMap(recommender.users).match_ids(users, "--users") != UNKNOWN_INDEX
                handle_unknown_users(users, is_warm, "error")
            return users
        cold_users = recommender.users_without_training
        if self.on_unknown == "popular":
            return recommender.users + cold_users
        if cold_users:
            logger.warning(
                "skipped %d users without training rows; --on_unknown popular includes them",
                len(cold_users),
            )
        return recommender.users

    def _read_histories(self, recommender: Recommender, source: str) -> InputData:
        data = read_histories(recommender.snapshot, source, self.read_options)
        interactions = data.interactions
        if not len(interactions):
            raise SpectralError(f"{source} has no row with a user and an item{data.drop_summary}")
        item_indices = recommender.snapshot.items.match_ids(data.items.raw_ids, source)
        if self.on_unknown == "error":
            # A history is usable if one of its items has a training row. Index 0 is padding.
            row_degrees = recommender.snapshot.item_degrees[item_indices[interactions.items - 1]]
            has_known_item = np.bincount(interactions.users, row_degrees)[1:] > 0
            handle_unknown_users(data.users.raw_ids, has_known_item, "error", EMPTY_HISTORIES_LABEL)
        return data


class SimilarItemsRequest(BatchRequest):
    """The most similar items of each query item, which the model must score."""

    @override
    def _plan_shards(self, recommender: Recommender, keywords: Settings) -> ShardPlan:
        scored_items = IdMap(recommender.snapshot.list_scored_items())
        query_ids = self._read_query_ids("item", scored_items, recommender.input_schema.item)
        items = query_ids or scored_items.raw_ids
        unknown_items = list(
            compress(items, scored_items.match_ids(items, "--to") == UNKNOWN_INDEX)
        )
        if unknown_items:
            raise SpectralError(
                f"items that are unknown or have no training row: {format_id_sample(unknown_items)}"
            )
        shards = [items[rows] for rows in self._split_queries(len(items))]
        return RecommenderCall(recommender, "similar_items", keywords), shards
