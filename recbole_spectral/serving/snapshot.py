"""The state of a `Recommender`. An update replaces the snapshot instead of modifying it."""

import logging
import numbers
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress
from typing import Literal, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from recbole_spectral.checkpoint.format import (
    Checkpoint,
    serialize_data,
    serialize_item_features,
    serialize_model,
)
from recbole_spectral.config.feature_options import CapOptions
from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.config.values import Settings
from recbole_spectral.data.csr import compute_degrees, select_users, to_binary_matrix
from recbole_spectral.data.ids import UNKNOWN_INDEX, IdMap, format_id, format_id_sample, to_id_list
from recbole_spectral.data.interactions import SPLIT_NAMES, Interactions
from recbole_spectral.data.item_features import CategoryCaps, ItemFeatures, build_category_caps
from recbole_spectral.data.popularity import compute_recent_popularity
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.interactions import InputData
from recbole_spectral.io.schema import ID_ROLES, InputSchema, LogRequest, ReadOptions
from recbole_spectral.models.base import SpectralModel, compute_item_scale
from recbole_spectral.models.fit_state import NoveltySetting
from recbole_spectral.ranking.fallback import PopularityFallback
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.rerankers.factory import RerankerFactory

logger = logging.getLogger(__name__)
type CapLimits = Mapping[str, int] | str  # The value of `max_per_category`.
type _Role = Literal["user", "item"]


@dataclass(eq=False)
class Snapshot:
    """A fitted model with its ID maps and interactions.

    Attributes:
        splits: The interactions by split name. After a fit or an update, all are in "train".
        metadata: The checkpoint keys that the other attributes do not determine, such as "config".
        schema: How the model's log was read.
        item_features: The table of item features, if there is one.
    """

    model: SpectralModel
    users: IdMap
    items: IdMap
    splits: dict[str, Interactions]
    metadata: Checkpoint
    schema: InputSchema
    item_features: ItemFeatures | None = None

    def __post_init__(self) -> None:
        self.model.eval()
        self.user_degrees, self.item_degrees = compute_degrees(self.model.history)
        self._known_items_cache: dict[tuple[str, ...], sp.csr_array] = {}
        self._last_caps: tuple[object, CategoryCaps | None] = (None, None)  # With their limits.

    @classmethod
    def from_fit(cls, model: SpectralModel, data: InputData, settings: Settings) -> Self:
        """Create the snapshot of a model that was fitted on all of `data`."""
        splits = dict.fromkeys(SPLIT_NAMES, model.interactions[:0]) | {"train": model.interactions}
        metadata = {"config": settings, "input_fingerprints": data.fingerprints}
        return cls(model, data.users, data.items, splits, metadata, data.schema, data.item_features)

    @property
    def settings(self) -> Settings:
        """The config values that the checkpoint stores."""
        return self.metadata["config"]

    @property
    def is_run(self) -> bool:
        """Whether the model comes from a run, which has a test split and can be evaluated."""
        return "epoch" in self.metadata

    def to_checkpoint(self) -> Checkpoint:
        """Return the content of a checkpoint file."""
        checkpoint = serialize_model(self.model, self.settings) | self.metadata
        checkpoint["reading"] = self.schema.to_dict()
        checkpoint["item_features"] = serialize_item_features(self.item_features)
        checkpoint["fallback_popularity"] = self._fallback_popularity
        checkpoint |= serialize_data(
            self.users.to_padded_list(), self.items.to_padded_list(), self.splits
        )
        if self.splits["train"] is self.model.interactions:  # torch saves a shared object once.
            checkpoint["histories"]["train"] = checkpoint["other_parameter"]["stored_history"]
        return checkpoint

    @cached_property
    def is_scored(self) -> NDArray[np.bool_]:
        """By item, whether it has a training interaction, or features from which it is scored."""
        is_scored = self.item_degrees > 0
        is_scored[self.model.list_cold_items()] = True
        return is_scored

    def list_scored_items(self) -> list[Hashable]:
        """Return the raw IDs of the items of `is_scored`."""
        return list(compress(self.items.raw_ids, self.is_scored[1:]))

    def require_index(self, role: _Role, raw_id: Hashable) -> int:
        """Return the index of a user or an item, or raise SpectralError if it is unknown."""
        id_map = self.users if role == "user" else self.items
        index = int(id_map.match_ids([raw_id], "the request")[0])
        if index == UNKNOWN_INDEX:
            raise SpectralError(f"unknown {role} {format_id(raw_id)!r}")
        return index

    def get_user_interactions(self, user: Hashable) -> Interactions:
        """Return the training rows of one user, with the user index 0."""
        return select_users(self.model.interactions, np.array([self.require_index("user", user)]))

    def resolve_exclude_known(self, exclude: bool | Sequence[str] | None) -> bool | Sequence[str]:
        """Replace None with the default, which is True unless the model is `repeatable`."""
        if exclude is None:
            return not self.settings["repeatable"]
        return bool(exclude) if isinstance(exclude, np.bool_) else exclude

    def get_known_items(self, exclude_known: bool | Sequence[str] | None) -> sp.csr_array:
        """Return the cached (users, items) matrix of the splits that `exclude_known` selects."""
        exclude = self.resolve_exclude_known(exclude_known)
        if isinstance(exclude, bool):
            exclude = SPLIT_NAMES if exclude else ()
        split_names = tuple(to_id_list(exclude))
        if split_names not in self._known_items_cache:
            self._known_items_cache[split_names] = self._merge_splits(split_names)
        return self._known_items_cache[split_names]

    def _merge_splits(self, split_names: Sequence[str]) -> sp.csr_array:
        if not set(split_names) <= set(SPLIT_NAMES):
            raise SpectralError(
                f"exclude_known must be True, False or a subset of {list(SPLIT_NAMES)}, "
                f"got {list(split_names)}"
            )
        splits = [self.splits[name] for name in split_names if len(self.splits[name])]
        matrices = [
            self.model.history if split is self.model.interactions else to_binary_matrix(split)
            for split in splits or [self.model.interactions[:0]]
        ]
        return reduce(operator.add, matrices)

    def compute_item_scale(self, beta_tilde: float | None) -> Tensor | None:
        """Return the factor on each item's scores for `beta_tilde`, or None if none applies.

        If `beta_tilde` is None, that of the model's novelty setting is used.
        """
        if beta_tilde is None:
            beta_tilde = self.model.fit_state.novelty_beta_tilde
        return compute_item_scale(self.model, beta_tilde)

    @cached_property
    def _reranker_factory(self) -> RerankerFactory:
        return RerankerFactory(self.user_degrees, self.item_degrees)

    def _get_caps(self, value: CapLimits | None) -> CategoryCaps | None:
        """Return the caps for a call's `max_per_category`. None selects the model's."""
        settings = self.settings if value is None else {"max_per_category": value}
        if settings.get("max_per_category") is None:
            return None
        limits = CapOptions.from_config(settings).max_per_category
        last_limits, caps = self._last_caps
        if limits != last_limits:
            caps = build_category_caps(limits, self.item_features, self.items)
            self._last_caps = limits, caps
        return caps

    def validate_k(self, k: object) -> int:
        """Require that `k` is a positive integer, and return it capped at the number of items."""
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or int(k) < 1:
            raise SpectralError(f"k must be an integer of at least 1, got {k!r}")
        return min(int(k), len(self.items))

    def create_top_k_request(
        self,
        k: int,
        beta_tilde: float | None,
        novelty_weight: float | None,
        max_per_category: CapLimits | None,
    ) -> TopKRequest:
        """Validate the ranking arguments of a call, and convert them to a request.

        A `novelty_weight` replaces the model's novelty setting, including its `beta_tilde`.
        """
        setting = self.model.fit_state.novelty or NoveltySetting(0)
        if novelty_weight is None:
            item_scale = self.compute_item_scale(beta_tilde)
        else:
            options = NoveltyOptions.from_config({"novelty_price": novelty_weight})
            setting = NoveltySetting(options.novelty_price or 0)
            item_scale = compute_item_scale(self.model, beta_tilde)
        reranker = self._reranker_factory.create_reranker(
            setting.weight, setting.order_weight, self._get_caps(max_per_category)
        )
        return TopKRequest(self.validate_k(k), item_scale, reranker)

    def create_fallback(self, is_known: NDArray, on_unknown: str) -> PopularityFallback | None:
        """Return the ranking of the users that are not known, if `on_unknown` is "popular"."""
        if on_unknown != "popular":
            return None
        return PopularityFallback(torch.from_numpy(~is_known), self._fallback_popularity)

    @cached_property
    def _fallback_popularity(self) -> Tensor:
        """The stored popularity, if any. A stored None means the item degrees."""
        if "fallback_popularity" not in self.metadata:
            popularity = compute_recent_popularity(self.model.interactions, self.item_degrees)
            return torch.from_numpy(popularity)
        stored = self.metadata["fallback_popularity"]
        return torch.from_numpy(self.item_degrees) if stored is None else stored

    def create_log_request(self, options: ReadOptions, is_update: bool) -> LogRequest:
        """Return the request that reads a log with the model's input schema.

        An update requires every column of the model's rows; histories can omit times and weights.
        """
        self.require_weight_support(options.weight is not None)
        interactions = self.model.interactions
        roles = list(ID_ROLES)
        if interactions.times is not None or options.requests_time:
            roles.append("time")
        if interactions.weights is not None:
            roles.append("weight")
        return LogRequest(
            options,
            self.schema,
            roles,
            required_roles=roles if is_update else ID_ROLES,
            is_schema_optional=not is_update,
        )

    def require_weight_support(self, has_weights: bool) -> None:
        """Raise SpectralError if an input has weights, but the model was fitted without them."""
        if has_weights and self.model.interactions.weights is None:
            raise SpectralError(
                f"this {self.settings['model']} was fitted without weights, "
                "so it does not accept counts or weights"
            )


def lookup_ids(
    id_map: IdMap, ids: Sequence[Hashable], source_name: str, role: _Role = "item"
) -> tuple[NDArray[np.int64], list[Hashable]]:
    """Look up `ids`, and log a warning that names `source_name` if any is unknown.

    Returns:
        The index of each ID or UNKNOWN_INDEX, and the distinct unknown IDs.
    """
    indices = id_map.match_ids(ids, source_name)
    unknown_positions = np.flatnonzero(indices == UNKNOWN_INDEX).tolist()
    unknown_ids = list(dict.fromkeys(ids[position] for position in unknown_positions))
    if unknown_ids:
        logger.warning(
            "%d unknown %ss in %s are ignored: %s",
            len(unknown_ids),
            role,
            source_name,
            format_id_sample(unknown_ids),
        )
    return indices, unknown_ids
