"""Find the keys of a RecBole `Config` that would have no effect.

An unused flag or keyword raises an error, because it applies to only one operation. An unused
key of a config file only logs a warning, because many operations may share the file.
"""

import inspect
import re
import sys
from collections.abc import Container, Iterable, Iterator
from functools import cache

from recbole.config import Config
from recbole.utils import EvaluatorType, ModelType, get_trainer

from recbole_spectral.config.key_validation import KeyValidator
from recbole_spectral.config.keys import (
    INFERENCE_KEYS,
    PROCESS_KEYS,
    TRAINING_KEYS,
    TRAINING_STEP_KEYS,
    collect_custom_keys,
    get_root_key,
    is_known_key,
    read_common_keys,
)
from recbole_spectral.config.novelty_options import NOVELTY_KEYS
from recbole_spectral.config.recbole_files import find_accessed_keys, read_source_keys
from recbole_spectral.config.registry import is_recbole_class
from recbole_spectral.config.values import get_nested_value, is_full_ranking
from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.config.building import (
    has_spectral_model,
    is_plugin_config,
    is_strict_config,
    raise_or_warn,
)
from recbole_spectral.recbole_plugin.config.validation import DEFAULT_SPLIT

# Maps each key that `Config` computes to the settings from which it is computed.
_DERIVED_KEYS = {
    "device": "use_gpu and gpu_id",
    "valid_metric_bigger": "valid_metric",
    "eval_type": "metrics",
    "valid_neg_sample_args": "eval_args.mode",
    "test_neg_sample_args": "eval_args.mode",
    "MODEL_TYPE": "the model",
    "MODEL_INPUT_TYPE": "the model",
    "single_spec": "nproc",
}
# Maps each key that users may expect, but that nothing reads, to the hint of its error message.
_UNSUPPORTED_KEYS = {
    "neg_sampling": "use train_neg_sample_args",
    "training_neg_sample_num": "use train_neg_sample_args.sample_num",
    "config_file": "use --config_files",
    "config_files": "a config file cannot include another",
}
_DISTRIBUTED_KEYS = ("nproc", "world_size", "ip", "port", "offset")


def list_changed_keys(config: Config) -> list[str]:
    """Return the keys that the user has set to another value than the default or the stored one."""
    base = config.internal_config_dict | config.stored
    changed_keys = []
    for key, value in config.external_config_dict.items():
        root_key = get_root_key(key)
        if not is_known_key(key) or key in ("model", "dataset"):
            continue
        if base.get(key, get_nested_value(base, key)) == value:
            continue
        # Compare the normalized value, so that "Adam" for "adam" is not a change. An integer needs
        # no normalization, and `config` may have replaced it, as it does for the `epochs` of a
        # closed-form model.
        if base.get(root_key) != config[root_key] or isinstance(value, int):
            changed_keys.append(key)
    return changed_keys


@cache
def _read_class_keys(cls: type) -> frozenset[str]:
    """Return the config keys that the source of one of RecBole's models or trainers reads."""
    # Search the entire module of a model, which also defines its layers. For a trainer or a base
    # class, search only the class, because its module also defines unrelated classes.
    is_model_module = re.match(r"recbole\.model\.\w+\.", cls.__module__)
    source = inspect.getsource(sys.modules[cls.__module__] if is_model_module else cls)
    # `Trainer` reads reg_weight only to log a warning.
    ignored_keys = {"reg_weight"} if cls.__name__ == "Trainer" else set()
    return frozenset(find_accessed_keys(source) - ignored_keys)


def is_other_model_key(key: str, config: Config) -> bool:
    """Return whether only models other than that of `config` read `key`.

    The result is False for a class from outside RecBole and the plugin, which may read any key.
    """
    if key in read_common_keys() or key in (config["extra_keys"] or ()) or not is_known_key(key):
        return False
    custom_keys = collect_custom_keys()
    if any(key in custom_keys.get(name, ()) for name in (config.model, *config["metrics"])):
        return False
    # require_pow has a default for every model, but only some read it.
    if key in config.internal_config_dict and key != "require_pow":
        return False
    if config.model_class.__module__.partition(".")[0] not in ("recbole", "recbole_spectral"):
        return False
    if config["transform"] and key in read_source_keys("data/transform.py"):
        return False
    trainer_class = get_trainer(config["MODEL_TYPE"], config["model"])
    classes = filter(is_recbole_class, (*config.model_class.__mro__, *trainer_class.__mro__))
    return not any(key in _read_class_keys(cls) for cls in classes)


def create_run_validator(config: Config) -> KeyValidator:
    """Return the validator for a run of the model of `config`."""
    model = config["model"]
    requirements: dict[str, str] = {}
    if not getattr(config.model_class, "uses_weights", False):
        requirements["WEIGHT_FIELD"] = f"a model that uses weights, but {model} ignores them"
    if has_spectral_model(config):
        options = config.model_class.options_class.from_config(config)
        requirements |= options.get_unmet_requirements()
    is_sequential = config["MODEL_TYPE"] == ModelType.SEQUENTIAL
    if not (is_sequential and is_full_ranking(config.final_config_dict)):
        requirements["mask_history"] = "a sequential model and eval_args.mode full"
    if config["eval_type"] != EvaluatorType.RANKING:
        requirements |= dict.fromkeys((*NOVELTY_KEYS, "max_per_category"), "ranking metrics")
    if config["MODEL_TYPE"] == ModelType.TRADITIONAL:
        requirement = f"iterative training, but {model} is fitted in one step"
        requirements |= dict.fromkeys((*TRAINING_STEP_KEYS, "stopping_step"), requirement)
    return KeyValidator(lambda key: not is_other_model_key(key, config), model, requirements)


def _validate_explicit_keys(
    config: Config, validator: KeyValidator, lenient_keys: Container[str] = ()
) -> None:
    """Report each changed key of `config` that `validator` finds unused.

    A flag or keyword argument of the plugin's entry points raises `SpectralError`, unless it is in
    `lenient_keys`. A key from a config file or a RecBole program only logs a warning.
    """
    keys = list_changed_keys(config)
    keywords = config.variable_config_dict if is_plugin_config(config) else {}
    warn_only = [key for key in keys if key not in keywords or get_root_key(key) in lenient_keys]
    validator.validate(keys, warn_only)


def require_accepted_keys(config: Config, keys: Iterable[str], operation: str) -> None:
    """Validate `config` for an `operation` that reads only `keys` and the process keys."""
    accepted_keys = {*keys, *PROCESS_KEYS}
    validator = KeyValidator(lambda key: key in accepted_keys, operation)
    _validate_explicit_keys(config, validator)


def reject_training_keys(config: Config) -> None:
    """Validate `config` for an operation that loads a checkpoint and does not train.

    Raises:
        SpectralError: A flag or keyword argument changes a training key (a config file only causes
            a warning); or a model key differs from the checkpoint's, which would load the stored
            weights into another model.
    """
    for key in map(get_root_key, list_changed_keys(config)):
        is_model_key = not (
            key in read_common_keys() or key in INFERENCE_KEYS or is_other_model_key(key, config)
        )
        if is_model_key and key in config.stored:
            raise SpectralError(
                f"the checkpoint's {key} is {config.stored[key]}, not {config[key]}"
            )
    requirements = dict.fromkeys(TRAINING_KEYS, "a new fit, but the model is only loaded")
    _validate_explicit_keys(config, KeyValidator(unmet_requirements=requirements))


def validate_config(config: Config, is_shared: bool) -> None:
    """Report the duplicate, conflicting and unused keys of a new `Config`.

    With `is_shared`, the settings apply to several models of an experiment. Unused keys are then
    not reported here, because another of the models may read them.
    """
    for message in (*config.repeated_keys, *_iter_ignored_keys(config), *_iter_conflicts(config)):
        raise_or_warn(config, message)
    if is_strict_config(config) and not is_shared:
        # An unused training key only logs a warning, because scripts pass the same training keys
        # to every model.
        _validate_explicit_keys(config, create_run_validator(config), lenient_keys=TRAINING_KEYS)


def _iter_ignored_keys(config: Config) -> Iterator[str]:
    """Yield a message for each explicit value that RecBole would overwrite or never read."""
    explicit = config.file_config_dict | config.variable_config_dict
    for key in _DERIVED_KEYS if is_plugin_config(config) else ["valid_metric_bigger"]:
        if key in explicit and str(explicit[key]) != str(config[key]):
            yield f"{key} must not be set: it is derived from {_DERIVED_KEYS[key]}"
    is_knowledge_based = config["MODEL_TYPE"] == ModelType.KNOWLEDGE
    if is_knowledge_based and "shuffle" in explicit and not config["shuffle"]:
        yield "shuffle must be True: RecBole always shuffles for a knowledge-based model"
    if is_plugin_config(config):
        for key, value in explicit.items():
            if key in _UNSUPPORTED_KEYS and value is not None:
                yield f"{key} is not supported: {_UNSUPPORTED_KEYS[key]}"
            # `single_spec` means that training is not distributed. The values nproc=1 and
            # world_size=-1 agree with that, so they are accepted.
            if key in _DISTRIBUTED_KEYS and config["single_spec"] and value not in (1, -1):
                yield f"{key} is not a config key, but a flag of `run` for distributed training"


def _iter_conflicts(config: Config) -> Iterator[str]:
    """Yield a message for each changed key that conflicts with another setting."""
    changed_keys = set(map(get_root_key, list_changed_keys(config)))
    ignores_labels = (
        config["MODEL_TYPE"] != ModelType.CONTEXT and config["eval_type"] == EvaluatorType.RANKING
    )
    if "threshold" in changed_keys and config["threshold"] and ignores_labels:
        yield (
            "threshold only creates labels, and training uses every row as a positive: "
            "filter the rows with val_interval, such as {rating: '[4,inf)'}"
        )
    if config["benchmark_filename"] and "eval_args" in changed_keys:
        model_default = config.internal_config_dict["eval_args"].get("split")
        if config["eval_args"]["split"] not in (model_default, DEFAULT_SPLIT, None):
            yield "eval_args.split must not be set: the files of benchmark_filename are the split"
