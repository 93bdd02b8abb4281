"""Add a table of item features to the data of a fit or an update."""

import logging
import os
from dataclasses import replace

import numpy as np

from recbole_spectral.config.feature_options import FeatureOptions
from recbole_spectral.config.values import Settings
from recbole_spectral.data.filters import FilterOptions, is_in_intervals
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.interactions import InputData
from recbole_spectral.io.item_features import (
    FeatureRequest,
    FeatureSource,
    describe_feature_source,
    read_item_features,
)
from recbole_spectral.io.schema import ReadOptions
from recbole_spectral.models.base import SpectralModel

logger = logging.getLogger(__name__)


def select_log_options(options: ReadOptions, log: object, features: object) -> ReadOptions:
    """Return `options` without `encoding` and `sheet` if only the features are in a file."""
    if isinstance(features, str | os.PathLike) and not isinstance(log, str | os.PathLike):
        return replace(options, encoding=None, sheet=None)
    return options


def add_item_features(
    data: InputData,
    source: FeatureSource | None,
    options: ReadOptions,
    settings: Settings,
    model_class: type[SpectralModel],
) -> InputData:
    """Read `source`, and merge it into the features of `data`.

    Args:
        data: The interactions, and the features of an earlier fit.
        source: None returns `data` unchanged.
        options: Its `encoding` and `sheet` override those of the log.
        settings: Provides `feature_types` and `item_inter_num_interval`.
        model_class: The items that occur only in the features are added to the data only if this
            class scores from features. For another model, they would change the fit for nothing.
    """
    feature_types = FeatureOptions.from_config(settings).feature_types
    if source is None:
        if feature_types:
            raise SpectralError("feature_types requires item_features")
        return data
    stored = data.item_features
    request = FeatureRequest(
        data.schema.item,
        options.encoding or data.schema.encoding,
        feature_types,
        options.sheet or data.schema.sheet,
        stored_types=stored.feature_types if stored else {},
    )
    new = read_item_features(source, request)
    name = describe_feature_source(source)
    features = stored.merge(new, name) if stored else new
    features.require_common_item(data.items, name)
    data = replace(data, item_features=features)
    # As in RecBole, a filter that requires interactions also removes the items without any.
    intervals = FilterOptions.from_config(settings).item_inter_num_interval
    allows_cold_items = intervals is None or is_in_intervals(np.zeros(1), intervals)[0]
    if model_class.scores_from_features and not allows_cold_items:
        logger.warning("item_inter_num_interval %s removes the cold items of %s", intervals, name)
    elif model_class.scores_from_features:
        data = data.with_items(new.items, name)
    return data
