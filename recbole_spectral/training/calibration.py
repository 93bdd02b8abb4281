"""Calibrate the settings that act on a fitted model's scores.

They are the strength of `debias: pc` or `debias: macr`, and the novelty setting.
"""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from recbole_spectral.config.feature_options import CapOptions
from recbole_spectral.config.novelty_options import NoveltyOptions, get_accuracy_metric
from recbole_spectral.config.options import MetricKey, get_report_k
from recbole_spectral.data.csr import compute_degrees, expand_row_indices, filter_entries
from recbole_spectral.data.holdouts import HoldoutStrategy, iter_holdouts, resolve_strategy
from recbole_spectral.data.item_features import CategoryCaps
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.models.fit_state import FitState, NoveltySetting
from recbole_spectral.models.overrides import get_custom_methods
from recbole_spectral.models.validation import ValidationData
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.training.fit import fit_model
from recbole_spectral.training.novelty_search import search_novelty_setting

logger = logging.getLogger(__name__)
_STRENGTH_COUNT = 17  # The number of strengths that the search reaches by halving.


def needs_calibration(model: SpectralModel, settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` require a value that `model.fit_state` lacks."""
    options = NoveltyOptions.from_config(settings)
    requests_novelty = options.needs_validation_data or bool(options.novelty_price)
    state = model.fit_state
    return state.needs_debias_strength or (requests_novelty and state.novelty is None)


def is_novelty_stale(
    state: FitState,
    stored_settings: Mapping[str, Any],
    settings: Mapping[str, Any],
    has_new_beta_tilde: bool = False,
) -> bool:
    """Return whether `settings` change an input of the novelty setting in `state`.

    Args:
        state: The fit state from a checkpoint.
        stored_settings: The config of that checkpoint.
        settings: That config with the user's overrides.
        has_new_beta_tilde: Whether the overrides include `beta_tilde`.
    """
    options = NoveltyOptions.from_config(settings)
    has_new_caps = CapOptions.from_config(settings) != CapOptions.from_config(stored_settings)
    return (
        options != NoveltyOptions.from_config(stored_settings)
        or (has_new_caps and options.needs_validation_data)
        or (has_new_beta_tilde and state.novelty_beta_tilde is not None)
    )


def calibrate(
    model: SpectralModel,
    settings: Mapping[str, Any],
    validation_data: ValidationData | None = None,
    caps: CategoryCaps | None = None,
) -> FitState:
    """Fill in the missing values of `model.fit_state`, and return it.

    To calibrate a value again, set it to None first.

    Args:
        model: A fitted model, which can be a builtin one if `validation_data` is passed.
        settings: The novelty options, `valid_metric`, and the training keys of a holdout model.
        validation_data: Data that `model` has not seen. Without it, each search fits a holdout
            model, which requires a SpectralModel.
        caps: The category caps of the lists.
    """
    state = model.fit_state
    if state.needs_debias_strength:
        data = validation_data or _fit_holdout_model(model, settings)
        state.debias_strength = _search_debias_strength(data, settings["valid_metric"])
    if state.novelty is None:
        state.novelty = _calibrate_novelty(model, settings, validation_data, caps)
    return state


def _search_debias_strength(data: ValidationData, valid_metric: str) -> float:
    """Return the largest strength that is within the limits of the method's `StrengthSearch`.

    The accuracy is `valid_metric`, or NDCG if that is not an accuracy metric. The strength is
    halved until it meets the limit, and then refined by three steps of bisection. The result is 0
    if no strength meets the limit, or if the accuracy at strength 0 is 0.
    """
    max_strength, max_cost = data.model.strength_search
    strengths = [max_strength / 2**step for step in range(_STRENGTH_COUNT)]
    key = MetricKey.parse(valid_metric)
    metric = key.name if key.name in ACCURACY_METRICS else "ndcg"
    request = TopKRequest(key.k or 10)
    users = data.list_users()

    def measure_accuracy(strength: float | None) -> float:
        data.model.fit_state.debias_strength = strength
        return data.recommend_items(users, [request])[0].compute_accuracy(metric).mean()

    min_accuracy = (1 - max_cost) * measure_accuracy(None) if len(users) else 0
    strength = 0.0
    if min_accuracy:
        feasible = (value for value in strengths if measure_accuracy(value) >= min_accuracy)
        strength = next(feasible, 0.0)
    if 0 < strength < max_strength:
        for step in (strength / 2, strength / 4, strength / 8):
            if measure_accuracy(strength + step) >= min_accuracy:
                strength += step
    logger.info(
        "selected debias_strength %g, within %g%% of %s@%d",
        strength,
        100 * max_cost,
        metric,
        request.k,
    )
    return strength


def _calibrate_novelty(
    model: SpectralModel,
    settings: Mapping[str, Any],
    data: ValidationData | None,
    caps: CategoryCaps | None,
) -> NoveltySetting | None:
    options = NoveltyOptions.from_config(settings)
    if not options.needs_validation_data:
        return NoveltySetting(options.novelty_price) if options.novelty_price else None
    data = data or _fit_holdout_model(model, settings)
    metric = get_accuracy_metric(settings)
    return search_novelty_setting(data, options, caps, metric, get_report_k(settings))


def _fit_holdout_model(model: SpectralModel, settings: Mapping[str, Any]) -> ValidationData:
    """Fit a copy of `model` on 90% of its rows, and return it with the remaining rows.

    The holdout has the type of `model.holdout_strategy`. A temporal one falls back to a random
    holdout without timestamps or enough users.

    Raises:
        SpectralError: The model's class can only be constructed from a RecBole dataset.
    """
    interactions = model.interactions
    strategy = HoldoutStrategy(model.holdout_strategy.holdout_type, settings["repeatable"])
    strategy = resolve_strategy(interactions, strategy)
    # With `reuses_search`, the copy keeps parameters that were fitted on the holdouts of
    # `model.seed`. Another seed avoids evaluating it on the same random holdout.
    seed = model.seed + 1 if model.reuses_search else model.seed
    holdout = next(iter_holdouts(interactions, strategy, seed))
    model_class = getattr(model, "unwrapped_class", type(model))
    if get_custom_methods(model_class) != get_custom_methods(type(model)):
        raise SpectralError(
            f"{type(model).__name__} is built from a RecBole dataset and cannot be fitted on a "
            "holdout: provide validation data, or set novelty_price or debias_strength"
        )
    holdout_model = model_class(holdout.train_interactions, model.options, model.device, model.seed)
    if model.feature_matrix is not None:
        # An item that is cold only in the holdout would be a candidate of maximal novelty, which
        # `model` does not have. Without features, it is not scored.
        is_warm = compute_degrees(holdout.train_matrix)[1] > 0
        keeps_features = is_warm | (compute_degrees(model.history)[1] == 0)
        is_kept = keeps_features[expand_row_indices(model.feature_matrix)]
        holdout_model.feature_matrix = filter_entries(model.feature_matrix, is_kept)
    with holdout_model.warm_start_from(model) if model.reuses_search else nullcontext():
        fit_model(holdout_model, settings)
    holdout_model.fit_state.copy_calibration(model.fit_state)
    return ValidationData(
        holdout_model, GroundTruth(holdout.test_matrix, holdout.train_matrix, strategy.repeatable)
    )
