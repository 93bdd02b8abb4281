"""Convert the `allow` and `deny` arguments of a request to a mask."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.csr import build_binary_matrix
from recbole_spectral.data.ids import UNKNOWN_INDEX, IdMap, normalize_id, to_id_list
from recbole_spectral.io.logs import describe_source, read_log
from recbole_spectral.io.schema import ID_ROLES, InputSchema, LogRequest, ReadOptions
from recbole_spectral.ranking.mask import AllowLists, Mask
from recbole_spectral.serving.snapshot import Snapshot, lookup_ids

type RawIds = Hashable | Iterable[Hashable]  # One raw ID, or several.
type ItemSelection = RawIds | Mapping[Hashable, RawIds] | pd.DataFrame | None


@dataclasses.dataclass(frozen=True)
class ItemLists:
    """The items of `allow` or `deny`: a list that applies to all users, and per-user lists."""

    for_all_users: RawIds | None = None
    by_user: Mapping[Hashable, RawIds] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_argument(cls, items: ItemSelection | ItemLists, schema: InputSchema) -> ItemLists:
        """Convert `allow` or `deny`. `schema` has the preferred column labels of a frame."""
        if isinstance(items, ItemLists):
            return items
        if isinstance(items, pd.DataFrame):
            return cls(by_user=read_pairs(items, schema))
        if isinstance(items, Mapping):
            return cls(by_user=items)
        return cls(for_all_users=items)

    def build_matrix(
        self, users: Sequence[Hashable], items: IdMap, argument_name: str, known_users: IdMap
    ) -> tuple[sp.csr_array, NDArray[np.bool_]]:
        """Return `by_user` as a binary (users, items) matrix, and whether each user has a list.

        Raises:
            SpectralError: A key of `by_user` is an altered form of an ID in `known_users` or
                `users`, such as one with other zero padding.
        """
        items_by_user: dict[str, list[Hashable]] = {}
        for user, ids in self.by_user.items():
            items_by_user.setdefault(normalize_id(user), []).extend(to_id_list(ids))
        keys = list(self.by_user)
        is_unknown = known_users.match_ids(keys, argument_name) == UNKNOWN_INDEX
        if is_unknown.any():
            unknown_users = IdMap([user for user in users if user not in known_users])
            # The result is unused: `match_ids` raises if a key is an altered form of such an ID.
            unknown_users.match_ids(list(compress(keys, is_unknown)), argument_name, "the request")
        padded_lists = [[], *items_by_user.values()]  # UNKNOWN_INDEX selects the empty list.
        list_indices = IdMap(list(items_by_user)).get_indices(users)
        rows = [padded_lists[index] for index in list_indices]
        row_indices = np.arange(len(users)).repeat([len(row) for row in rows])
        item_indices, _ = lookup_ids(items, list(chain.from_iterable(rows)), argument_name)
        matrix = build_binary_matrix(row_indices, item_indices, (len(users), len(items) + 1))
        return matrix, list_indices != UNKNOWN_INDEX


def apply_item_lists(
    snapshot: Snapshot,
    mask: Mask,
    allow: ItemSelection,
    deny: ItemSelection,
    users: Sequence[Hashable],
    known_users: IdMap,
) -> Mask:
    """Return a mask that also masks the denied items, and those that are not allowed.

    Args:
        snapshot: The model whose items the lists name.
        mask: The items that are masked already.
        allow: As in `Recommender.recommend`.
        deny: As in `Recommender.recommend`.
        users: The raw IDs of the users of `mask`.
        known_users: The IDs against which the keys of a per-user list are validated.
    """
    items = snapshot.items
    allowed = ItemLists.from_argument(allow, snapshot.schema)
    denied = ItemLists.from_argument(deny, snapshot.schema)
    if allowed.for_all_users is not None or denied.for_all_users is not None:
        is_denied = torch.full([len(items) + 1], allowed.for_all_users is not None)
        if allowed.for_all_users is not None:
            is_denied[lookup_ids(items, to_id_list(allowed.for_all_users), "allow")[0]] = False
        if denied.for_all_users is not None:
            is_denied[lookup_ids(items, to_id_list(denied.for_all_users), "deny")[0]] = True
        mask = dataclasses.replace(mask, is_denied=is_denied.to(snapshot.model.device))
    if not (allowed.by_user or denied.by_user):
        return mask
    denied_matrix, _ = denied.build_matrix(users, items, "deny", known_users)
    allow_lists = None
    if allowed.by_user:
        allow_lists = AllowLists(*allowed.build_matrix(users, items, "allow", known_users))
    excluded = mask.excluded[mask.rows] + denied_matrix
    return Mask(excluded, np.arange(len(users)), mask.is_denied, allow_lists)


def read_pairs(
    source: pd.DataFrame | PathLike, schema: InputSchema, encoding: str | None = None
) -> dict[Hashable, list[Hashable]]:
    """Return each user's items from (user, item) rows, preferring the model's column labels."""
    labels = InputSchema(user=schema.user, item=schema.item)
    request = LogRequest(ReadOptions(encoding=encoding), labels, ID_ROLES, is_schema_optional=True)
    log = read_log(source, request)
    log.report_dropped_rows(describe_source(source))
    items = log.frame["item"].astype(object)
    return items.groupby(log.frame["user"], sort=False, observed=True).agg(list).to_dict()
