"""Create a snapshot from a checkpoint or from data."""

import dataclasses

from recbole_spectral.checkpoint import pickles
from recbole_spectral.checkpoint.format import (
    Checkpoint,
    deserialize_item_features,
    load_weights,
    read_checkpoint,
)
from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.config.registry import (
    ModelSpec,
    resolve_checkpoint_model,
    resolve_servable_spec,
)
from recbole_spectral.config.train_mode import EXPLICIT_KEYS
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.config.values import (
    ConfigFiles,
    PathLike,
    Settings,
    parse_settings,
    read_config_files,
)
from recbole_spectral.data.csr import to_binary_matrix
from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.data.holdouts import HoldoutStrategy, infer_holdout_type
from recbole_spectral.data.ids import IdMap
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.item_features import CategoryCaps, build_category_caps
from recbole_spectral.data.time_ranges import is_epoch_seconds
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.protocol import GroundTruth
from recbole_spectral.io.interactions import DataSource, read_interactions
from recbole_spectral.io.item_features import FeatureSource
from recbole_spectral.io.logs import describe_source
from recbole_spectral.io.schema import InputSchema, LogRequest, ReadOptions
from recbole_spectral.io.timestamps import NUMBER_FORMAT
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.models.serialization import deserialize_interactions
from recbole_spectral.models.validation import ValidationData
from recbole_spectral.serving.item_features import add_item_features, select_log_options
from recbole_spectral.serving.keys import (
    ROLES_BY_FIELD,
    ResolvedConfig,
    ServingOptions,
    resolve_fit_config,
    resolve_load_config,
)
from recbole_spectral.serving.snapshot import Snapshot
from recbole_spectral.training.calibration import calibrate, is_novelty_stale
from recbole_spectral.training.fit import fit_model

# The checkpoint keys that `Snapshot.to_checkpoint` derives from the model and the ID maps.
_DERIVED_KEYS = (
    "state_dict",
    "other_parameter",
    "user_ids",
    "item_ids",
    "histories",
    "novelty",
    "item_features",
)
_DEFAULT_FIELD_NAMES = {"user": "user_id", "item": "item_id", "time": "timestamp", "weight": None}


def load_snapshot(
    path: PathLike, requested_model: str | type | None, keywords: Settings
) -> Snapshot:
    """Implement `Recommender.load`."""
    checkpoint = read_checkpoint(path, weights_only=True)
    stored = checkpoint.pop("settings")
    is_trusted = keywords.get("trust_pickle") or pickles.is_trust_enabled()
    reference = resolve_checkpoint_model(stored["model"], requested_model, is_trusted)
    spec = resolve_servable_spec(reference)
    if "histories" not in checkpoint:
        raise SpectralError(
            f"{path} has no ID maps and cannot be served: "
            "its model was not trained on a split of `Dataset.build`"
        )
    config = resolve_load_config(spec, stored, parse_settings(keywords))
    serving = ServingOptions.from_config(config.settings)
    users = IdMap.from_values(checkpoint["user_ids"][1:])
    items = IdMap.from_values(checkpoint["item_ids"][1:])
    splits, interactions = _load_interactions(checkpoint, len(items) + 1)

    model = spec.model_class(interactions, config.options, serving.device, serving.seed)
    load_weights(model.to(model.device), checkpoint)
    # Only the checkpoint of a run has the key "epoch". That of `fit_snapshot` uses "future".
    holdout_type = infer_holdout_type(stored, splits) if "epoch" in checkpoint else "future"
    model.holdout_strategy = HoldoutStrategy(holdout_type, serving.repeatable)
    state = model.fit_state
    if "pc_preference" in keywords and keywords["pc_preference"] != stored.get("pc_preference"):
        state.debias_strength = None  # It was calibrated for the stored preference.
    if state.needs_debias_strength:
        raise SpectralError(
            f"{path} has no strength that was calibrated for these options: set debias_strength"
        )
    features = deserialize_item_features(checkpoint.get("item_features"))
    caps = build_category_caps(serving.max_per_category, features, items)
    novelty_values = NoveltyOptions.from_config(config.settings).model_dump()
    if is_novelty_stale(state, stored, config.settings, "beta_tilde" in keywords):
        _recalibrate_novelty(model, config.settings, splits["valid"], checkpoint, caps)

    metadata = {key: value for key, value in checkpoint.items() if key not in _DERIVED_KEYS}
    overrides = (
        config.options.model_dump()
        | serving.model_dump(include={"repeatable", "max_per_category"})
        | novelty_values
    )
    metadata["config"] = checkpoint["config"] | overrides
    schema = _load_schema(checkpoint, interactions, path)
    return Snapshot(model, users, items, splits, metadata, schema, features)


def _load_interactions(
    checkpoint: Checkpoint, n_items: int
) -> tuple[dict[str, Interactions], Interactions]:
    """Return the splits, and the rows on which the model was fitted."""
    histories = checkpoint["histories"]
    splits = {name: deserialize_interactions(rows, n_items) for name, rows in histories.items()}
    fitted_rows = checkpoint["other_parameter"]["stored_history"]
    if fitted_rows is histories["train"]:
        return splits, splits["train"]
    return splits, deserialize_interactions(fitted_rows, n_items)


def _recalibrate_novelty(
    model: SpectralModel,
    settings: Settings,
    valid_split: Interactions,
    checkpoint: Checkpoint,
    caps: CategoryCaps | None,
) -> None:
    """Calibrate novelty on `valid_split`, or on a holdout if it is empty or was used in a refit."""
    validation_data = None
    if len(valid_split) and not checkpoint.get("refitted"):
        repeatable = model.holdout_strategy.repeatable
        ground_truth = GroundTruth(to_binary_matrix(valid_split), model.history, repeatable)
        validation_data = ValidationData(model, ground_truth)
    model.fit_state.novelty = None
    calibrate(model, settings, validation_data, caps)


def _load_schema(checkpoint: Checkpoint, interactions: Interactions, path: PathLike) -> InputSchema:
    """Return the input schema that the checkpoint stores as "reading".

    A column without a stored label gets the value of its config key, such as `USER_ID_FIELD`, if
    that differs from RecBole's default.
    """
    defaults = {
        role: checkpoint["config"][field]
        for field, role in ROLES_BY_FIELD.items()
        if checkpoint["config"].get(field) not in (None, _DEFAULT_FIELD_NAMES[role])
    }
    if interactions.times is not None and not is_epoch_seconds(interactions.times.max()):
        defaults["time_format"] = NUMBER_FORMAT  # The stored times were not converted to seconds.
    stored = checkpoint.get("reading", {})
    resolved = {name: value for name, value in stored.items() if value is not None}
    return InputSchema.from_dict(defaults | resolved, path)


def fit_snapshot(
    source: DataSource,
    feature_source: FeatureSource | None,
    requested_model: str | type | None,
    read_options: ReadOptions,
    config_files: ConfigFiles,
    keywords: Settings,
) -> Snapshot:
    """Implement `Recommender.fit`."""
    file_values = read_config_files(config_files)
    spec = resolve_servable_spec(requested_model or file_values.get("model") or "PSGE")
    config = resolve_fit_config(spec, file_values, parse_settings(keywords))
    serving = ServingOptions.from_config(config.settings)
    filters = FilterOptions.from_config(config.settings)
    if feature_source is None:
        feature_source = serving.item_features
    log_options = select_log_options(read_options, source, feature_source)
    request = _create_fit_request(spec, config, log_options)
    data = read_interactions(source, request, filters, skip_fingerprints=())
    if not len(data.interactions):
        filter_keys = ", ".join(filters.list_active_keys())
        cause = f" after {filter_keys}" if filter_keys else ""
        raise SpectralError(
            f"{describe_source(source)} has no interactions to fit{cause}{data.drop_summary}"
        )
    data = add_item_features(data, feature_source, read_options, config.settings, spec.model_class)

    model = spec.model_class(data.interactions, config.options, serving.device, serving.seed)
    model.set_item_features(data.item_features, data.items)
    model.holdout_strategy = HoldoutStrategy("future", serving.repeatable)
    caps = build_category_caps(serving.max_per_category, data.item_features, data.items)
    fit_model(model, config.settings, serving.show_progress)
    calibrate(model, config.settings, caps=caps)

    stored_settings = (
        {"model": spec.reference}
        | serving.model_dump(include={"seed", "repeatable", "max_per_category"})
        | NoveltyOptions.from_config(config.settings).model_dump()
        | TrainingOptions.from_config(config.settings).model_dump()
        | filters.model_dump()
        | config.options.model_dump()
    )
    if EXPLICIT_KEYS in config.settings:
        stored_settings[EXPLICIT_KEYS] = config.settings[EXPLICIT_KEYS]
    return Snapshot.from_fit(model, data, stored_settings)


def _create_fit_request(
    spec: ModelSpec, config: ResolvedConfig, options: ReadOptions
) -> LogRequest:
    """Use keys such as `USER_ID_FIELD` for the columns that `options` does not name."""
    labels = {
        role: config.settings[field]
        for field, role in ROLES_BY_FIELD.items()
        if field in config.changed_keys and getattr(options, role) is None
    }
    if not spec.model_class.uses_weights:
        if options.weight is not None:
            raise SpectralError(
                f"{spec.name} counts each pair once and does not accept weight={options.weight!r}"
            )
        labels.pop("weight", None)  # `resolve_fit_config` has warned about a file's WEIGHT_FIELD.
    return LogRequest(dataclasses.replace(options, **labels), roles=tuple(ROLES_BY_FIELD.values()))
