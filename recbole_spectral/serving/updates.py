"""Create a snapshot from an earlier one, with new rows and without removed users."""

import dataclasses
import logging
import math
from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from recbole_spectral.config.registry import resolve_servable_spec
from recbole_spectral.config.train_mode import EXPLICIT_KEYS, is_full_batch
from recbole_spectral.config.values import Settings, parse_settings
from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.data.ids import UNKNOWN_INDEX, IdMap
from recbole_spectral.data.interactions import SPLIT_NAMES, Interactions
from recbole_spectral.data.time_ranges import require_no_long_gap, require_same_unit
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.interactions import DataSource, InputData, read_interactions
from recbole_spectral.io.item_features import FeatureSource
from recbole_spectral.io.logs import describe_source
from recbole_spectral.io.schema import ReadOptions
from recbole_spectral.models.base import SpectralModel, TrainableModel
from recbole_spectral.serving.item_features import add_item_features, select_log_options
from recbole_spectral.serving.keys import resolve_update_config
from recbole_spectral.serving.snapshot import Snapshot, lookup_ids
from recbole_spectral.training.fit import fit_model

logger = logging.getLogger(__name__)
_EPOCH_FRACTION = 0.1  # An update trains for this fraction of the first fit's epochs.
_MAX_WARM_STARTS = 3  # The next update of a full-batch model starts from random weights.
_MAX_WARM_START_GROWTH = 1.1  # So does one that multiplies the number of rows by more than this.


def update_snapshot(
    old: Snapshot,
    source: DataSource | None,
    feature_source: FeatureSource | None,
    options: ReadOptions,
    removed_users: list[Hashable],
    keywords: Settings,
) -> Snapshot:
    """Implement `Recommender.update`: fit again on the new rows and all rows of `old`.

    The rows of `old` include a run's valid and test splits. Its model is reused without a fit if
    the data is unchanged, it does not come from a run, and `epochs` is not passed.

    Args:
        old: The current snapshot, which is not modified.
        source: The new rows, or None.
        feature_source: New or changed item features, or None.
        options: The explicit read options, which override the schema of `old`.
        removed_users: The raw IDs of the users to delete, including their new rows.
        keywords: The config values that were passed to `update`, by key.
    """
    stored_settings = dict(old.settings)
    # A run's `epochs` is only the limit of early stopping, which an update does not have.
    reads_epochs = not is_full_batch(old.settings) or "epochs" in old.settings[EXPLICIT_KEYS]
    if old.metadata.get("best_epoch") is not None and reads_epochs:
        stored_settings["epochs"] = old.metadata["best_epoch"] + 1
    spec = resolve_servable_spec(stored_settings["model"])
    settings = resolve_update_config(spec, stored_settings, parse_settings(keywords))

    old_rows = Interactions.concatenate([old.splits[name] for name in SPLIT_NAMES])
    fingerprints = old.metadata.get("input_fingerprints", [])
    data = InputData(
        old_rows, old.users, old.items, old.schema, fingerprints, item_features=old.item_features
    )
    if source is not None:
        log_options = select_log_options(options, source, feature_source)
        data = _append_rows(old, data, source, log_options, settings)
    data = add_item_features(
        data, feature_source, options, parse_settings(keywords), spec.model_class
    )
    has_grown = len(data.interactions) != len(old_rows) or data.interactions.shape != old_rows.shape
    data, user_indices = _remove_users(data, removed_users)
    has_new_features = feature_source is not None and old.model.scores_from_features
    is_data_changed = has_grown or has_new_features or len(data.users) != len(old.users)
    if not (is_data_changed or old.is_run or "epochs" in keywords):
        if feature_source is not None:
            old.model.set_item_features(data.item_features, data.items)  # It only logs a warning.
        return Snapshot.from_fit(old.model, data, stored_settings)

    deduplication = FilterOptions.from_config({"rm_dup_inter": settings["rm_dup_inter"]})
    rows = data.interactions
    if deduplication.list_active_keys():
        rows = rows[deduplication.select_rows(rows.users, rows.items, rows.times, ())]
    model = spec.model_class(rows, old.model.options, old.model.device, old.model.seed)
    model.holdout_strategy = old.model.holdout_strategy
    if feature_source is not None or old.model.feature_matrix is not None:
        model.set_item_features(data.item_features, data.items)
    epochs = settings["epochs"]
    if has_new_features and old.model.feature_matrix is None:
        epochs = None  # A warm start would skip AutoPSGE's fit of the features' weights.
    elif "epochs" not in keywords:
        epochs = _select_warm_start_epochs(old.model, len(rows), settings)
    if epochs is None:
        fit_model(model, settings, settings["show_progress"])
    else:
        explicit_keys = [*settings.get(EXPLICIT_KEYS, ()), "epochs"]
        warm_settings = settings | {"epochs": epochs, EXPLICIT_KEYS: explicit_keys}
        with model.warm_start_from(old.model, user_indices[user_indices < old.model.n_users]):
            fit_model(model, warm_settings, settings["show_progress"])
    model.fit_state.copy_calibration(old.model.fit_state)
    return Snapshot.from_fit(model, data, stored_settings)


def _select_warm_start_epochs(old: SpectralModel, row_count: int, settings: Settings) -> int | None:
    """Return the number of epochs from the weights of `old`, or None to fit from random weights.

    Full-batch training has stopped at its best epoch, so repeated warm starts would overfit.
    """
    if not isinstance(old, TrainableModel) or not is_full_batch(settings):
        return math.ceil(_EPOCH_FRACTION * settings["epochs"])
    has_grown = row_count > _MAX_WARM_START_GROWTH * len(old.interactions)
    if has_grown or not 1 <= len(old.epoch_counts) <= _MAX_WARM_STARTS:
        return None
    return math.ceil(_EPOCH_FRACTION * old.epoch_counts[0])


def _append_rows(
    old: Snapshot, data: InputData, source: DataSource, options: ReadOptions, settings: Settings
) -> InputData:
    """Validate the rows of `source` against the model's `data`, and return their concatenation."""
    old_rows = data.interactions
    source_name = describe_source(source)
    if old_rows.times is None and options.requests_time:
        raise SpectralError(
            "the model was fitted without timestamps, so update does not accept time or time_format"
        )
    request = old.create_log_request(options, is_update=True)
    filters = FilterOptions.from_config({"val_interval": settings["val_interval"]})
    new = read_interactions(source, request, filters, skip_fingerprints=set(data.fingerprints))
    users, user_indices = data.users.extend(new.users, source_name)
    items, item_indices = data.items.extend(new.items, source_name)
    rows = dataclasses.replace(
        new.interactions,
        users=user_indices[new.interactions.users],
        items=item_indices[new.interactions.items],
        shape=(len(users) + 1, len(items) + 1),
    )
    if old_rows.times is not None and rows.times is not None and len(rows):
        require_same_unit(rows.times, source_name, old_rows.times, "the model")
        if old.model.uses_timestamps:
            require_no_long_gap(rows.times, source_name, old_rows.times)
        rows = _drop_overlap(rows, old_rows[old_rows.times >= rows.times.min()])
    fingerprints = list(dict.fromkeys([*data.fingerprints, *new.fingerprints]))
    rows = Interactions.concatenate([old_rows, rows])
    return InputData(rows, users, items, new.schema, fingerprints, item_features=data.item_features)


def _drop_overlap(rows: Interactions, old_rows: Interactions) -> Interactions:
    """Return `rows` without those that the model has already, as consecutive logs can overlap.

    Rows are equal if they have the same user, item and time. Each of `old_rows` cancels at most
    one equal row, so a row that occurs once in `old_rows` and three times in `rows` is kept twice.
    """
    is_old = _build_row_keys(rows).isin(_build_row_keys(old_rows))
    if is_old.any():
        logger.warning("%d rows are in the model already, and are dropped", is_old.sum())
    return rows[~is_old]


def _build_row_keys(interactions: Interactions) -> pd.MultiIndex:
    """Return the unique key (user, item, time, occurrence) of each row.

    The occurrence is the number of earlier rows that have the same user, item and time.
    """
    frame = pd.DataFrame(interactions.get_columns())[["users", "items", "times"]]
    return pd.MultiIndex.from_frame(frame.assign(occurrence=frame.groupby(list(frame)).cumcount()))


def _remove_users(data: InputData, ids: Sequence[Hashable]) -> tuple[InputData, NDArray[np.intp]]:
    """Return `data` without the users `ids`, and the previous index of each remaining user."""
    indices, _ = lookup_ids(data.users, ids, "remove_users", role="user")
    keep_mask = np.ones(len(data.users) + 1, dtype=bool)
    keep_mask[indices[indices != UNKNOWN_INDEX]] = False
    previous_indices = np.flatnonzero(keep_mask)
    if keep_mask.all():
        return data, previous_indices
    interactions = data.interactions[keep_mask[data.interactions.users]]
    if not len(interactions):
        raise SpectralError("remove_users contains every user, so no interaction would remain")
    new_indices = keep_mask.cumsum(dtype=np.int32) - 1
    interactions = dataclasses.replace(
        interactions,
        users=new_indices[interactions.users],
        shape=(len(previous_indices), interactions.shape[1]),
    )
    users = IdMap(list(compress(data.users.raw_ids, keep_mask[1:])))
    return dataclasses.replace(data, interactions=interactions, users=users), previous_indices
