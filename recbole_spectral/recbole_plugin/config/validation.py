"""Validate and normalize the values of RecBole's config keys before a run starts."""

import codecs
import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from recbole.config import Config
from recbole.evaluator import metrics_dict
from recbole.utils import EvaluatorType, ModelType

from recbole_spectral.config.key_validation import is_misspelled, reject_unknown_keys
from recbole_spectral.config.keys import RuntimeOptions, get_root_key
from recbole_spectral.config.options import LowerCase, MetricKey, Options, PositiveInt, UpperCase
from recbole_spectral.config.recbole_files import read_recbole_defaults
from recbole_spectral.config.recbole_options import PipelineOptions, infer_options_class
from recbole_spectral.config.registry import is_recbole_class
from recbole_spectral.config.train_mode import MODE_SELECTING_KEYS, resolve_train_mode
from recbole_spectral.config.training_options import TrainingOptions, resolve_triple_sampling
from recbole_spectral.config.values import Settings, is_full_ranking, list_eval_modes, parse_list
from recbole_spectral.data.filters import FilterOptions
from recbole_spectral.errors import SpectralError, format_suggestion
from recbole_spectral.models.base import ClosedFormModel
from recbole_spectral.recbole_plugin.config.building import (
    find_model_spec,
    get_builtin_name,
    has_spectral_model,
    is_strict_config,
    raise_or_warn,
)
from recbole_spectral.recbole_plugin.data.date_split import parse_cutoffs
from recbole_spectral.recbole_plugin.evaluation.metrics import ListMetric

DEFAULT_SPLIT = {"RS": [0.8, 0.1, 0.1]}
_NOVELTY_METRICS = ("Nov", "PRU")
_LEAVE_ONE_OUT_MODES = ("valid_and_test", "valid_only", "test_only")
_MAX_FLOAT32_EXPONENT = 88  # exp(89) overflows.


def _validate_split(split: dict[str, Any]) -> dict[str, Any]:
    """Validate and normalize `eval_args.split`, whose only key is the split method.

    The methods are RS (ratios), TS (ratios over time), LS (leave one out) and DS (cutoff dates).
    """
    if len(split) != 1:
        raise ValueError("must have exactly one of the keys RS, LS, TS and DS")
    ((method, value),) = split.items()
    if method == "DS":
        parse_cutoffs(value)  # This call only validates. The cutoffs are stored as written.
        cutoffs = parse_list(value)
        return {method: [time if isinstance(time, int | float) else str(time) for time in cutoffs]}
    if method == "LS":
        if value not in _LEAVE_ONE_OUT_MODES:
            raise ValueError(f"must set LS to one of {', '.join(_LEAVE_ONE_OUT_MODES)}")
        return split
    if not _are_split_ratios(value):
        raise ValueError(
            f"must set {method} to three non-negative ratios [train, valid, test] with train > 0"
        )
    return {method: list(value)}


def _are_split_ratios(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 3
        and all(isinstance(ratio, int | float) and 0 <= ratio < math.inf for ratio in value)
        and value[0] > 0
    )


def _validate_mode(mode: object) -> object:
    for name in list_eval_modes(mode):
        if not re.fullmatch(r"full|labeled|(uni|pop)[1-9]\d*", str(name)):
            raise ValueError("must be full, labeled, or uni or pop with a count, such as uni100")
    return mode


def _normalize_encoding(name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError("must be the name of a Python codec, such as utf-8") from None


class _EvalArgs(Options):
    split: Annotated[dict[str, Any], AfterValidator(_validate_split)] = DEFAULT_SPLIT
    order: Annotated[Literal["RO", "TO"], UpperCase] = "RO"
    group_by: Annotated[Literal["user", "none"] | None, LowerCase] = "user"
    mode: Annotated[Any, LowerCase, AfterValidator(_validate_mode)] = "full"


class _RecBoleOptions(RuntimeOptions, TrainingOptions):
    reproducibility: bool
    worker: int = Field(ge=0)
    state: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | None, UpperCase]
    data_path: str
    checkpoint_dir: str
    field_separator: str = Field(min_length=1)
    encoding: Annotated[str | None, AfterValidator(_normalize_encoding)] = None
    benchmark_filename: Annotated[list[str], Field(min_length=2, max_length=3)] | None
    eval_step: int
    stopping_step: int = Field(ge=0)
    eval_args: _EvalArgs
    metrics: list[str] = Field(min_length=1)
    topk: list[PositiveInt] = Field(min_length=1)
    valid_metric: str
    eval_batch_size: PositiveInt
    metric_decimal_place: int = Field(ge=0)


class _BuiltinSGLOptions(Options):
    type: Annotated[Literal["ED", "ND", "RW"], UpperCase]
    ssl_tau: float = Field(gt=0)


def validate_settings(config: Config, settings: Settings) -> None:
    """Validate the merged `settings` of a `config` under construction, and normalize them in place.

    Raises:
        SpectralError: A key is unknown or a value is invalid. Unless `config` is strict, unknown
            keys are accepted, and a value of the wrong type only logs a warning.
    """
    if is_strict_config(config):
        # sys.argv also has the flags of the user's script, so only likely typos are reported.
        misspelled_flags = filter(is_misspelled, config.cmd_config_dict)
        keys = [*config.file_config_dict, *config.variable_config_dict, *misspelled_flags]
        reject_unknown_keys(keys, settings, config.model)
        settings.update(_RecBoleOptions.from_config(settings).model_dump())
        settings["rm_dup_inter"] = FilterOptions.from_config(settings).rm_dup_inter
    _convert_explicit_values(config, settings)
    has_default_metrics = "metrics" not in config.external_config_dict | config.stored
    if config.requested and has_default_metrics and is_full_ranking(settings):
        settings["metrics"] += _NOVELTY_METRICS
    _validate_metrics(config, settings)
    _validate_model_settings(config, settings)


def _convert_explicit_values(config: Config, settings: Settings) -> None:
    """Convert each value that the user has set to its key's type, such as `"no"` to False.

    A checkpoint's stored values are not converted, because a converted value could produce another
    split than the one on which the model was trained.
    """
    for key in dict.fromkeys(map(get_root_key, config.external_config_dict)):
        options_class = _find_options_class(config, key)
        if options_class is None:
            continue
        try:
            options = options_class.from_config(read_recbole_defaults() | {key: settings[key]})
        except SpectralError as error:
            raise_or_warn(config, str(error))
        else:
            settings[key] = options.model_dump()[key]


def _find_options_class(config: Config, key: str) -> type[Options] | None:
    """Find the class that declares `key`, or else infer one from RecBole's default value."""
    for options_class in (_RecBoleOptions, FilterOptions, PipelineOptions):
        if key in options_class.model_fields:
            return options_class
    model_defaults = config.internal_config_dict if get_builtin_name(config) else {}
    defaults = model_defaults | read_recbole_defaults()
    return infer_options_class(key, defaults[key]) if key in defaults else None


def _validate_metrics(config: Config, settings: Settings) -> None:
    """Validate `metrics`, and require that `valid_metric` is one of the computed results.

    A default `valid_metric` that is not computed is replaced. An explicit one raises an error if
    `config` is strict, and otherwise fails only when a validation runs.
    """
    result_keys = []
    # Whether `result_keys` is complete. A metric that is neither RecBole's nor a `ListMetric` can
    # name its results freely.
    are_result_keys_known = True
    for metric in settings["metrics"]:
        metric_class = _get_metric_class(metric)
        if metric_class.__name__ in _NOVELTY_METRICS and not is_full_ranking(settings):
            raise SpectralError(
                f"{metric} needs eval_args.mode full: on sampled items it would describe "
                "the sample and not the model"
            )
        are_result_keys_known &= issubclass(metric_class, ListMetric) or is_recbole_class(
            metric_class
        )
        has_cutoff = metric_class.metric_type == EvaluatorType.RANKING and metric.lower() != "gauc"
        result_keys += [f"{metric}@{k}" for k in settings["topk"]] if has_cutoff else [metric]
    valid_metric = MetricKey.parse(settings["valid_metric"])
    if valid_metric in map(MetricKey.parse, result_keys):
        return
    if "valid_metric" not in config.external_config_dict:
        same_metric = (key for key in result_keys if MetricKey.parse(key).name == valid_metric.name)
        settings["valid_metric"] = next(same_metric, result_keys[0])
    elif is_strict_config(config) and are_result_keys_known:
        raise SpectralError(
            f"valid_metric {settings['valid_metric']} is not computed; metrics and topk produce "
            f"{', '.join(result_keys)}"
        )


def _get_metric_class(name: str) -> Any:
    if name.lower() not in metrics_dict:
        known_names = [metric_class.__name__ for metric_class in metrics_dict.values()]
        hint = "; set K with topk" if "@" in name else format_suggestion(name, known_names)
        raise SpectralError(f"unknown metric {name}{hint}")
    return metrics_dict[name.lower()]


def _validate_model_settings(config: Config, settings: Settings) -> None:
    """Validate the keys that depend on the model of `config`, and normalize them in place."""
    model_class = config.model_class
    if get_builtin_name(config) == "SGL":
        _validate_builtin_sgl(settings)
    # RecBole derives the input type from loss_type only if the class does not define it.
    uses_softmax = settings.get("loss_type") == "CE" and not hasattr(model_class, "input_type")
    if model_class.type == ModelType.SEQUENTIAL and uses_softmax:
        _disable_negative_sampling(config, settings)
    if has_spectral_model(config):
        settings.update(model_class.options_class.from_config(settings).model_dump())
        if issubclass(model_class, ClosedFormModel):
            settings.update(epochs=1, eval_step=min(settings["eval_step"], 1))
        else:
            resolve_train_mode(settings, _list_explicit_keys(config), model_class)
            resolve_triple_sampling(config.model, settings, config.external_config_dict)


def _list_explicit_keys(config: Config) -> list[str]:
    """Return the keys that the user or a custom model's `defaults` have set.

    A checkpoint's `train_mode` is included if another key, such as `epochs`, could change it.
    """
    spec = find_model_spec(config)
    keys = list(map(get_root_key, config.external_config_dict))
    if "train_mode" in config.stored and MODE_SELECTING_KEYS.intersection(keys):
        keys.append("train_mode")
    return [*keys, *(spec.defaults if spec else ())]


def _disable_negative_sampling(config: Config, settings: Settings) -> None:
    """Replace a default `train_neg_sample_args` with None, and reject an explicit other value."""
    if "train_neg_sample_args" not in map(get_root_key, config.external_config_dict):
        settings["train_neg_sample_args"] = None
    if settings["train_neg_sample_args"] is not None:
        raise SpectralError(
            f"{config.model} draws no negatives under loss_type CE: remove train_neg_sample_args, "
            "or set loss_type: BPR"
        )


def _validate_builtin_sgl(settings: Settings) -> None:
    settings.update(_BuiltinSGLOptions.from_config(settings).model_dump())
    # RecBole's loss computes exp(similarity / ssl_tau), with a cosine similarity of up to 1.
    if 1 / settings["ssl_tau"] > _MAX_FLOAT32_EXPONENT:
        raise SpectralError(
            f"ssl_tau {settings['ssl_tau']} overflows in RecBole's SGL; "
            "AdjNormSGL with r: 0.5 is the same model, and accepts any temperature"
        )
