"""The public interface for fitting, updating and serving a model by raw user and item IDs."""

import logging
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any, Literal, Self, cast, get_args, override

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from recbole_spectral.checkpoint import pickles
from recbole_spectral.checkpoint.format import serialize_novelty
from recbole_spectral.config.values import ConfigFiles, PathLike
from recbole_spectral.data.csr import build_binary_matrix, to_binary_matrix
from recbole_spectral.data.ids import IdMap, format_id, format_id_sample, to_id_list
from recbole_spectral.errors import SpectralError, wrap_memory_errors
from recbole_spectral.io.atomic_writes import atomic_write
from recbole_spectral.io.interactions import DataSource
from recbole_spectral.io.item_features import FeatureSource
from recbole_spectral.io.schema import InputSchema, ReadOptions
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.ranking.batch import BatchRecommender
from recbole_spectral.ranking.mask import Mask
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.memory import require_memory
from recbole_spectral.serving.creation import fit_snapshot, load_snapshot
from recbole_spectral.serving.histories import HistoryMapping, parse_histories
from recbole_spectral.serving.item_lists import ItemSelection, RawIds, apply_item_lists
from recbole_spectral.serving.snapshot import CapLimits, Snapshot
from recbole_spectral.serving.titles import TitleMap, TitleSource
from recbole_spectral.serving.updates import update_snapshot

logger = logging.getLogger(__name__)
OnUnknown = Literal["error", "skip", "popular"]
EMPTY_HISTORIES_LABEL = "histories without a known item"
_ON_UNKNOWN_VALUES = get_args(OnUnknown)
_RESULT_COLUMNS = pd.Index(["user_id", "item_id", "rank", "score"])
_BYTES_PER_RESULT_ROW = 100  # An estimate that includes the intermediate arrays.
_MAX_UNCHECKED_ROW_COUNT = 1_000_000  # A smaller result skips the query for available memory.
# The lock that serializes updates, by process ID. A forked child needs its own lock: an inherited
# one would never be released if another thread held it at the time of the fork.
_update_locks: dict[int, threading.Lock] = {}


class Recommender:
    """A fitted model that recommends items by their raw IDs.

    Create an instance with `fit` or `load`. It contains the model, the ID maps and the
    interactions, and requires neither the dataset nor RecBole. It supports the bundled models,
    user-defined subclasses of `SpectralModel`, and RecBole's EASE and ItemKNN.

    `196`, `196.0` and `"196"` are the same ID. An unknown ID that differs from a known one only
    by zero padding or digit separators raises `SpectralError` in every method.

    Requests from several threads are safe, also during an `update`.

    Examples:
        >>> import pandas as pd
        >>> log = pd.DataFrame({"user": list("aabbbccd"), "item": [1, 2, 1, 2, 3, 3, 4, 1]})
        >>> recommender = Recommender.fit(log, "PSGE", rank=2)
        >>> recommender.recommend("a", k=1)[["user_id", "item_id", "rank"]]
          user_id  item_id  rank
        0       a        3     1
        >>> recommender.save("model.pth")
        >>> Recommender.load("model.pth")
        <Recommender: PSGE, 4 users, 4 items>
    """

    def __init__(self, snapshot: Snapshot) -> None:
        # Each method reads this attribute once, so that it never mixes two versions of the model.
        self.snapshot = snapshot
        self._titles: TitleMap | None = None

    @classmethod
    @wrap_memory_errors()
    def load(cls, path: PathLike, *, model: str | type | None = None, **keys: Any) -> Self:
        """Load a checkpoint that `save` or a run has written.

        Args:
            path: The checkpoint file.
            model: The class or the `"module:Class"` reference of a user-defined model. It allows
                the import of the model's code, which a checkpoint alone cannot trigger.
            **keys: `use_gpu`, `gpu_id`, and config keys that do not require a new fit, such as
                `beta_tilde`, `repeatable`, `novelty_price` or `max_per_category`. A new
                `novelty_cost`, `novelty_target` or `pru_target` is calibrated on a run's validation
                split if the model was not fitted on it, and otherwise on a holdout.

        Returns:
            The recommender.

        Raises:
            SpectralError: The file is missing, damaged or of a newer format; its model cannot be
                served; or a key is unknown, invalid or would require a new fit.
        """
        return cls(load_snapshot(path, model, keys))

    @classmethod
    @wrap_memory_errors()
    def fit(
        cls,
        data: DataSource,
        model: str | type | None = None,
        *,
        item_features: FeatureSource | None = None,
        user: Hashable = None,
        item: Hashable = None,
        time: Hashable = None,
        weight: Hashable = None,
        where: str | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        config_files: ConfigFiles = (),
        **keys: Any,
    ) -> Self:
        """Fit a model on all interactions of `data`.

        There is no validation split. Unless `epochs` is set, a graph model selects its number of
        epochs on a holdout. The resolved columns and formats are stored as `input_schema`.

        Args:
            data: A DataFrame, the path of any log that `convert` reads, or a SciPy sparse matrix
                of shape (users, items), whose row and column numbers become the IDs.
            model: A model name, a model class or a `"module:Class"` reference. The default is the
                key `model` of `config_files`, or else `"PSGE"`.
            item_features: A DataFrame or a file with an item column and feature columns. PSGE,
                AutoPSGE and ContentCosine also recommend the items that occur only there.
            user: The label of the user column, or its position from 1. The default is a column
                with a common name, such as `user_id`.
            item: The item column, specified like `user`.
            time: The timestamp column, specified like `user`. False ignores timestamps.
            weight: The column of nonnegative interaction weights, for a model that supports them.
                True selects the values of a sparse matrix.
            where: An SQL condition that rows must satisfy, such as `"quantity > 0"`.
            time_format: The `strptime` format of the timestamps. By default it is detected.
            encoding: The text encoding of a file. The default is UTF-8.
            sheet: The name of the sheet in an Excel file.
            config_files: YAML files of config keys. Later files override earlier ones.
            **keys: Config keys, which override `config_files`: the model's options, the training
                and novelty keys, `pru_target`, `max_per_category`, `feature_types`, `seed`,
                `repeatable`, `use_gpu`, `gpu_id`, `show_progress`, and the filters `val_interval`,
                `rm_dup_inter` and `*_inter_num_interval`.

        Returns:
            The recommender.

        Raises:
            SpectralError: `data` cannot be read or has no interactions; the model cannot be served
                or does not accept `weight`; a key is unknown, invalid or unused; or the fit
                diverges or runs out of memory.
        """
        read_options = ReadOptions(
            user=user,
            item=item,
            time=time,
            weight=weight,
            where=where,
            time_format=time_format,
            encoding=encoding,
            sheet=sheet,
        )
        return cls(fit_snapshot(data, item_features, model, read_options, config_files, keys))

    @wrap_memory_errors()
    def update(
        self,
        data: DataSource | None = None,
        *,
        item_features: FeatureSource | None = None,
        remove_users: RawIds | None = None,
        user: Hashable = None,
        item: Hashable = None,
        time: Hashable = None,
        weight: Hashable = None,
        where: str | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        **keys: Any,
    ) -> Self:
        """Add interactions or item features, or remove users, and fit again with a warm start.

        The model keeps its options and all tuned or calibrated values. A run's validation and test
        rows become training rows. Rows that the model already contains are dropped, so that logs
        can overlap; without timestamps, that applies only to an entire repeated file or frame.

        The update is atomic: until it succeeds, all requests use the previous model.

        Args:
            data: New interactions, in any form that `fit` accepts. They can have new users and
                items. They are read with `input_schema`, which the arguments from `user` to
                `sheet` override for this and later updates.
            item_features: Rows that add items or replace their features, in any form that `fit`
                accepts. They must have the columns of the model's features.
            remove_users: Users whose interactions and IDs are deleted. Their items stay known.
            user: The label of the user column, or its position from 1.
            item: The item column, specified like `user`.
            time: The timestamp column, if the model was fitted with timestamps.
            weight: The weight column, if the model was fitted with weights.
            where: An SQL condition that rows must satisfy. `""` removes the stored condition.
            time_format: The `strptime` format of the timestamps.
            encoding: The text encoding of a file.
            sheet: The name of the sheet in an Excel file.
            **keys: `val_interval`, `feature_types`, `show_progress`, and for a graph model the
                training keys. `epochs` defaults to a tenth of the first fit's epochs.

        Returns:
            This recommender.

        Raises:
            SpectralError: `data`, `item_features` and `remove_users` are all None; an input differs
                from the model's in its columns, date format, time unit or ID spelling; no
                interaction would remain; a key is not accepted; or the fit fails.
        """
        if data is None and item_features is None and remove_users is None:
            raise SpectralError("update requires data, item_features or remove_users")
        read_options = ReadOptions(
            user=user,
            item=item,
            time=time,
            weight=weight,
            where=where,
            time_format=time_format,
            encoding=encoding,
            sheet=sheet,
        )
        removed_users = [] if remove_users is None else to_id_list(remove_users)
        # Without the lock, one of two concurrent updates would be lost.
        with _update_locks.setdefault(os.getpid(), threading.Lock()):
            self.snapshot = update_snapshot(
                self.snapshot, data, item_features, read_options, removed_users, keys
            )
        return self

    @override
    def __repr__(self) -> str:
        snapshot = self.snapshot
        return (
            f"<Recommender: {snapshot.settings['model']}, "
            f"{np.count_nonzero(snapshot.user_degrees):,} users, {len(snapshot.items):,} items>"
        )

    def save(self, path: PathLike) -> None:
        """Write a checkpoint that `load` can read.

        The file contains the IDs and interactions of all users. It does not contain titles.

        Args:
            path: The output file. An existing file is replaced atomically.
        """
        pickles.save_file(self.snapshot.to_checkpoint(), path)

    def set_titles(self, titles: TitleSource | None, *, encoding: str | None = None) -> Self:
        """Add the column `title` to all later results. An item without a title gets `""`.

        Args:
            titles: A dict or Series from item to title, or a DataFrame or file with an item column
                and a title or name column. If rows disagree, an item's most frequent title is
                used. None removes the titles.
            encoding: The text encoding of a file. The default is UTF-8.

        Returns:
            This recommender.

        Raises:
            SpectralError: `titles` lacks one of the two columns, or contains no item of the model.
        """
        snapshot = self.snapshot
        if titles is None:
            self._titles = None
        else:
            self._titles = TitleMap(titles, snapshot.items, encoding, snapshot.schema.item)
        return self

    @property
    def model(self) -> SpectralModel:
        """The fitted model, which uses integer indices instead of raw IDs."""
        return self.snapshot.model

    @property
    def input_schema(self) -> InputSchema:
        """The column labels, condition and formats with which new rows are read."""
        return self.snapshot.schema

    @property
    def feature_types(self) -> dict[str, str]:
        """The type of each column of the item features. It is empty without features."""
        features = self.snapshot.item_features
        return dict(features.feature_types) if features else {}

    @property
    def novelty(self) -> dict[str, Any] | None:
        """The novelty setting, or None if recommendations are not reranked for novelty.

        It has the keys `novelty_price` (the novelty weight), `beta_tilde` and `order_weight`. A
        calibrated setting also has `metric`, `expected_cost` (the fraction of `metric` that it
        lost), its 95% interval from `expected_cost_low` to `expected_cost_high`, `expected_nov`
        and `expected_pru`. After a run's test, `test_cost` is the fraction lost on the test split.
        """
        return serialize_novelty(self.snapshot.model)

    @property
    def users(self) -> list[Any]:
        """The raw IDs of the users that have a training interaction."""
        snapshot = self.snapshot
        return list(compress(snapshot.users.raw_ids, snapshot.user_degrees[1:]))

    @property
    def users_without_training(self) -> list[Any]:
        """The raw IDs of the cold users, which `recommend` treats as unknown.

        They occur only in a run's validation or test split, or are empty rows of a matrix.
        """
        snapshot = self.snapshot
        return list(compress(snapshot.users.raw_ids, snapshot.user_degrees[1:] == 0))

    @property
    def items(self) -> list[Any]:
        """The raw IDs of all items, including those without a training interaction."""
        return list(self.snapshot.items.raw_ids)

    def recommend(
        self,
        users: RawIds,
        k: int = 10,
        *,
        exclude_known: bool | Sequence[str] | None = None,
        allow: ItemSelection = None,
        deny: ItemSelection = None,
        on_unknown: OnUnknown = "error",
        beta_tilde: float | None = None,
        novelty_price: float | None = None,
        max_per_category: CapLimits | None = None,
    ) -> pd.DataFrame:
        """Return the top-`k` items of users on whom the model was fitted.

        Args:
            users: One raw user ID, or a collection of them.
            k: The maximum number of items per user. A user gets fewer if fewer are eligible.
            exclude_known: True excludes a user's items in all splits, and False none. A list of
                split names excludes the items in those: `["train", "valid"]` reproduces a run's
                test. The default is True, unless the model was fitted with `repeatable`.
            allow: The only items that may be recommended. A collection of items applies to all
                users. A dict `{user: items}` or a DataFrame of (user, item) rows applies per user,
                and does not restrict other users. Unknown items are ignored with a warning.
            deny: Items that are never recommended, in the same forms. It overrides `allow`.
            on_unknown: The policy for a user without a training interaction. `"error"` raises,
                `"skip"` returns no rows for the user, and `"popular"` returns the items with the
                most users, where older interactions count less if that predicts the items of new
                users better. The last two log a warning.
            beta_tilde: The popularity exponent of the PSGE family for this call. A lower value
                favors less popular items. The default is the fitted or calibrated value.
            novelty_price: The novelty weight for this call. It replaces the model's novelty
                setting, including its calibrated `beta_tilde`; 0 disables the reranking.
            max_per_category: By column of the item features, the most items of one category in a
                list, such as `{"genres": 3}`. It replaces the model's value; `{}` removes it.
                The novelty setting is not calibrated again.

        Returns:
            A row per recommended item, in the order of `users` and then by rank, with the columns

            - `user_id`: the user, as passed in `users`;
            - `item_id`: the item's raw ID;
            - `rank`: the position in the user's list, from 1;
            - `score`: the model's score, or the item's popularity under `"popular"`;
            - `title`: only after `set_titles`.

        Raises:
            SpectralError: A user is unknown and `on_unknown` is `"error"`; an argument is invalid;
                `beta_tilde` is passed to a model that has none; or the result does not fit in
                memory.
        """
        snapshot = self.snapshot
        user_ids = to_id_list(users)
        user_indices = snapshot.users.match_ids(user_ids, "the request")
        request = snapshot.create_top_k_request(k, beta_tilde, novelty_price, max_per_category)
        mask = Mask(snapshot.get_known_items(exclude_known), user_indices)
        mask = apply_item_lists(snapshot, mask, allow, deny, user_ids, snapshot.users)
        is_known = snapshot.user_degrees[user_indices] > 0
        handle_unknown_users(user_ids, is_known, on_unknown)
        device = snapshot.model.device
        known_users = torch.from_numpy(user_indices[is_known]).to(device)
        scorer = snapshot.model.create_user_scorer(known_users)
        fallback = snapshot.create_fallback(is_known, on_unknown)
        recommender = BatchRecommender(scorer, mask, device, np.flatnonzero(is_known), fallback)
        return self._build_frame(recommender, request, user_ids, snapshot.items)

    def recommend_for(
        self,
        histories: HistoryMapping | pd.DataFrame | PathLike,
        k: int = 10,
        *,
        user: Hashable = None,
        item: Hashable = None,
        time: Hashable = None,
        weight: Hashable = None,
        where: str | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        exclude_known: bool | None = None,
        allow: ItemSelection = None,
        deny: ItemSelection = None,
        on_unknown: OnUnknown = "error",
        beta_tilde: float | None = None,
        novelty_price: float | None = None,
        max_per_category: CapLimits | None = None,
    ) -> pd.DataFrame:
        """Return the top-`k` items for the histories of new users, without changing the model.

        The scores depend only on `histories`, even if the model has a user with the same ID. This
        fold-in is exact for closed-form models, and approximate for graph models.

        Args:
            histories: A dict `{user: items}` with the oldest item first, a dict
                `{user: {item: count}}` for a model that was fitted with weights, or a DataFrame or
                the path of a log. A log is read with `input_schema` and the fit's `val_interval`
                where it has their columns; the arguments from `user` to `sheet` override that.
            k: The maximum number of items per user.
            user: The label of the user column, or its position from 1.
            item: The item column, specified like `user`.
            time: The timestamp column, specified like `user`.
            weight: The weight column, if the model was fitted with weights.
            where: An SQL condition that rows must satisfy.
            time_format: The `strptime` format of the timestamps.
            encoding: The text encoding of a file.
            sheet: The name of the sheet in an Excel file.
            exclude_known: Whether to exclude the items of each history. The default is True,
                unless the model was fitted with `repeatable`.
            allow: The only items that may be recommended, as in `recommend`.
            deny: Items that are never recommended, as in `recommend`.
            on_unknown: The policy of `recommend`, for a history in which no item has a training
                interaction.
            beta_tilde: The popularity exponent for this call, as in `recommend`.
            novelty_price: The novelty weight for this call, as in `recommend`.
            max_per_category: The category caps for this call, as in `recommend`.

        Returns:
            The columns `user_id`, `item_id`, `rank` and `score`, and `title` after `set_titles`,
            as in `recommend`. `attrs["unknown_items"]` lists the items of `histories` that the
            model does not know; they are ignored with a warning.

        Raises:
            SpectralError: `histories` cannot be read, or has weights or a time unit that the model
                does not have; a history has no known item and `on_unknown` is `"error"`; or any
                other cause in `recommend` applies.
        """
        snapshot = self.snapshot
        read_options = ReadOptions(
            user=user,
            item=item,
            time=time,
            weight=weight,
            where=where,
            time_format=time_format,
            encoding=encoding,
            sheet=sheet,
        )
        parsed = parse_histories(snapshot, histories, read_options)
        users = parsed.users
        excludes_history = snapshot.resolve_exclude_known(exclude_known)
        if not isinstance(excludes_history, bool):
            raise SpectralError(
                f"exclude_known must be True or False in recommend_for, got {exclude_known!r}"
            )
        request = snapshot.create_top_k_request(k, beta_tilde, novelty_price, max_per_category)
        matrix = to_binary_matrix(parsed.interactions)
        excluded = matrix if excludes_history else to_binary_matrix(parsed.interactions[:0])
        mask = Mask(excluded, np.arange(len(users)))
        mask = apply_item_lists(snapshot, mask, allow, deny, users, IdMap(users))
        is_known = matrix @ snapshot.item_degrees > 0
        handle_unknown_users(users, is_known, on_unknown, EMPTY_HISTORIES_LABEL)
        scorer = snapshot.model.create_interaction_scorer(parsed.select_interactions(is_known))
        fallback = snapshot.create_fallback(is_known, on_unknown)
        recommender = BatchRecommender(
            scorer, mask, snapshot.model.device, np.flatnonzero(is_known), fallback
        )
        frame = self._build_frame(recommender, request, users, snapshot.items)
        frame.attrs["unknown_items"] = parsed.unknown_items
        return frame

    def similar_items(
        self,
        item: RawIds | None = None,
        k: int = 10,
        *,
        allow: ItemSelection = None,
        deny: ItemSelection = None,
    ) -> pd.DataFrame:
        """Return the `k` most similar other items of each query item.

        The similarity is the cosine of the model's item vectors. For EASE and ItemKNN, it is the
        query item's row of the item-item weight matrix.

        Args:
            item: One raw item ID, or a collection of them. None queries all items that have a
                training interaction, or features from which the model scores them.
            k: The maximum number of similar items per query item.
            allow: The only items that may be returned, as in `recommend`. The keys of a dict are
                query items.
            deny: Items that are never returned, in the same forms.

        Returns:
            A row per similar item, by query item and then by rank, with the columns

            - `similar_to`: the query item; absent if `item` is a single ID;
            - `item_id`: the similar item's raw ID;
            - `rank`: the position in the list, from 1;
            - `score`: the similarity;
            - `title`: only after `set_titles`.

        Raises:
            SpectralError: A query item is unknown or is not scored, `k` is invalid, or the
                model has no item similarity (MostPop).
        """
        snapshot = self.snapshot
        items = snapshot.items
        query_ids = snapshot.list_scored_items() if item is None else to_id_list(item)
        item_indices = items.match_ids(query_ids, "the request")
        cold_ids = list(compress(query_ids, ~snapshot.is_scored[item_indices]))
        if cold_ids:
            snapshot.require_index("item", cold_ids[0])  # An unknown item has its own message.
            raise SpectralError(
                f"item {format_id(cold_ids[0])!r} has no training row, and no features from which "
                "the model scores it, so it has no similar items"
            )
        request = TopKRequest(snapshot.validate_k(k))
        rows = np.arange(len(query_ids))
        mask = Mask(build_binary_matrix(rows, item_indices, (len(rows), len(items) + 1)), rows)
        mask = apply_item_lists(snapshot, mask, allow, deny, query_ids, items)
        device = snapshot.model.device
        scorer = snapshot.model.create_similarity_scorer(torch.from_numpy(item_indices).to(device))
        recommender = BatchRecommender(scorer, mask, device)
        frame = self._build_frame(recommender, request, query_ids, items)
        if item is None or pd.api.types.is_list_like(item):
            return frame.rename(columns={"user_id": "similar_to"})
        return frame.drop(columns="user_id")

    def explain(
        self,
        user: Hashable | Iterable[Hashable],
        item: Hashable,
        *,
        beta_tilde: float | None = None,
    ) -> pd.DataFrame:
        """Decompose a user's score for `item` into the contributions of the history's items.

        Args:
            user: The raw ID of a known user, or the history of one new user as a list of items, a
                dict `{item: count}` or a DataFrame of interactions.
            item: The raw ID of the item whose score is explained.
            beta_tilde: The popularity exponent for this call, as in `recommend`.

        Returns:
            A row per distinct item of the history, by descending contribution, with the columns

            - `item_id`: the history item's raw ID;
            - `contribution`: what it adds to the score; the column sums to the score;
            - `fraction`: its fraction of the final score, which includes its part of the later
                steps below; the column sums to 1, and is NaN in the rows of those steps;
            - `title`: only after `set_titles`.

            AutoPSGE appends a row for each later scoring step that applies. Its `item_id` is
            `"[trend]"` for recent popularity, `"[head]"` for the reranker, or
            `"[outside the pool]"` for the penalty on an item that local scoring does not retrieve.

        Raises:
            SpectralError: `user` or `item` is unknown; the history has several users or no item
                with a training interaction; or the model's score is not a sum over the history
                (graph models and MostPop).
        """
        snapshot = self.snapshot
        item_index = snapshot.require_index("item", item)
        if pd.api.types.is_list_like(user):
            source = user if isinstance(user, pd.DataFrame) else {"new": user}
            interactions = parse_histories(snapshot, source, ReadOptions()).interactions
        else:
            interactions = snapshot.get_user_interactions(cast(Hashable, user))
        if interactions.shape[0] != 1 or not snapshot.item_degrees[interactions.items].any():
            raise SpectralError(
                "user must be exactly one user whose history has an item with a training row"
            )
        explanation = snapshot.model.explain_score(interactions, item_index)
        item_scale = snapshot.compute_item_scale(beta_tilde)
        scale = 1.0 if item_scale is None else float(item_scale[item_index])
        values = explanation.contributions.cpu().numpy()
        contributions = pd.DataFrame(
            {
                "item_id": snapshot.items.get_raw_ids(np.unique(interactions.items)),
                "contribution": scale * values,
                "fraction": values / (values.sum() or np.nan),
            }
        ).sort_values("contribution", ascending=False, kind="stable")
        adjustments = [
            pd.DataFrame({"item_id": [f"[{name}]"], "contribution": [scale * value]})
            for name, value in explanation.adjustments.items()
        ]
        return self._add_titles(pd.concat([contributions, *adjustments], ignore_index=True))

    def history(self, user: Hashable) -> list[Any]:
        """Return the distinct items of a user on which the model was fitted.

        Args:
            user: A raw user ID.

        Returns:
            Raw item IDs, ordered by the time of the user's last interaction with each, oldest
            first. Without timestamps, they are in the order of `items`.

        Raises:
            SpectralError: The user is unknown.
        """
        snapshot = self.snapshot
        interactions = snapshot.get_user_interactions(user)
        sort_keys = interactions.items if interactions.times is None else interactions.times
        newest_first = interactions.items[np.argsort(sort_keys, kind="stable")][::-1]
        return [snapshot.items.raw_ids[index - 1] for index in pd.unique(newest_first)[::-1]]

    def export(self, path: PathLike, *, beta_tilde: float | None = None) -> None:
        """Write user and item vectors whose dot products are the scores, for a vector index.

        The NumPy `.npz` file contains the arrays

        - `user_ids` of shape (users,): the users that have a training interaction;
        - `user_vectors` of shape (users, dimensions);
        - `item_ids` of shape (items,);
        - `item_vectors` of shape (items, dimensions).

        IDs are integers if all of them are, and otherwise strings. The vectors do not include the
        reranking for novelty.

        Args:
            path: The output file. An existing file is replaced atomically.
            beta_tilde: The popularity exponent that scales the item vectors, as in `recommend`.

        Raises:
            SpectralError: The model's scores are not dot products (as for AutoPSGE, GFCF, EASE
                and `debias: pc`), or `beta_tilde` is passed to a model that has none.
        """
        snapshot = self.snapshot
        if not snapshot.model.has_vectors:
            raise SpectralError(
                f"this {snapshot.settings['model']} has no vectors to export: "
                "its scores are not dot products"
            )
        user_factors, item_factors = snapshot.model.get_factors()
        item_scale = snapshot.compute_item_scale(beta_tilde)
        if item_scale is not None:
            item_factors = item_factors * item_scale[:, None]
        is_warm = snapshot.user_degrees > 0
        with atomic_write(path) as file:
            np.savez(
                file,
                user_ids=IdMap(list(compress(snapshot.users.raw_ids, is_warm[1:]))).to_array(),
                user_vectors=user_factors.cpu().numpy()[is_warm],
                item_ids=snapshot.items.to_array(),
                item_vectors=item_factors[1:].cpu().numpy(),
            )

    @wrap_memory_errors()
    def _build_frame(
        self,
        recommender: BatchRecommender,
        request: TopKRequest,
        users: Sequence[Hashable],
        items: IdMap,
    ) -> pd.DataFrame:
        """Run `request`, and return a row of raw IDs, rank and score for each recommended item."""
        row_count = len(users) * request.k
        if row_count > _MAX_UNCHECKED_ROW_COUNT:
            hint = "lower k, or request fewer users per call"
            require_memory(_BYTES_PER_RESULT_ROW * row_count, CPU, "the result", hint)
        ranked = recommender.recommend(request)
        top_items = ranked.items.cpu().numpy()
        user_indices, positions = np.nonzero(top_items != PADDING)
        columns = (
            pd.Index(users, tupleize_cols=False).array.take(user_indices),
            items.get_raw_ids(top_items[user_indices, positions]),
            positions + 1,
            ranked.scores.cpu().numpy()[user_indices, positions],
        )
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = _RESULT_COLUMNS.view()  # Labels in the constructor would double the time.
        return self._add_titles(frame)

    def _add_titles(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self._titles.add_title_column(frame) if self._titles else frame


def handle_unknown_users(
    users: Sequence[Hashable],
    is_known: NDArray[np.bool_],
    on_unknown: OnUnknown,
    label: str = "unknown users",
) -> None:
    """Validate `on_unknown`, and raise or log a warning about the `users` that are not known."""
    if on_unknown not in _ON_UNKNOWN_VALUES:
        raise SpectralError(f"on_unknown must be one of {_ON_UNKNOWN_VALUES}, got {on_unknown!r}")
    if is_known.all():
        return
    sample = format_id_sample(list(compress(users, ~is_known)))
    if on_unknown == "error":
        raise SpectralError(f"{label}: {sample}; to allow them, set on_unknown to skip or popular")
    logger.warning("%s (on_unknown=%s): %s", label, on_unknown, sample)
