"""Select a graph model's trainer, and read the keys of the full-batch trainer.

RecBole's defaults of `epochs`, `learning_rate`, `eval_step` and `stopping_step` are meant for
mini-batches. The full-batch trainer has other defaults, so the settings record which of these keys
the user has set.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from recbole_spectral.config.class_references import list_custom_bases
from recbole_spectral.config.recbole_files import read_recbole_defaults
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.config.values import Settings, get_nested_value
from recbole_spectral.errors import SpectralError

FULL_BATCH = "full_batch"
MINI_BATCH = "mini_batch"
EXPLICIT_KEYS = "explicit_training_keys"  # The entry of the settings that lists the keys.
# The keys that the full-batch trainer does not read.
MINI_BATCH_KEYS = (
    "train_batch_size",
    "learner",
    "shuffle",
    "clip_grad_norm",
    "enable_amp",
    "enable_scaler",
    "transform",
)
_SELECTING_KEYS = ("epochs", "learning_rate", "train_batch_size")
VALIDATION_KEYS = ("eval_step", "stopping_step")
_RECORDED_KEYS = (*_SELECTING_KEYS, *VALIDATION_KEYS)
# The keys whose presence or value can select mini-batch training while `train_mode` is unset.
MODE_SELECTING_KEYS = frozenset((*_SELECTING_KEYS, *MINI_BATCH_KEYS, "train_neg_sample_args"))


def is_full_batch(settings: Mapping[str, Any]) -> bool:
    """Return whether the model is a graph model with `train_mode: full_batch`.

    Another model's settings can also have that value, if they come from a shared config file.
    """
    return EXPLICIT_KEYS in settings and settings["train_mode"] == FULL_BATCH


def record_explicit_keys(settings: Settings, keys: Collection[str]) -> None:
    """Add those of `keys` that affect the mode or its defaults to the list of explicit keys."""
    added_keys = {*_RECORDED_KEYS, "train_mode"}.intersection(keys)
    settings[EXPLICIT_KEYS] = sorted(added_keys.union(settings.get(EXPLICIT_KEYS, ())))


def _list_changed_keys(settings: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    defaults = read_recbole_defaults()
    return [key for key in keys if settings.get(key, defaults[key]) != defaults[key]]


def _find_mini_batch_requirement(settings: Mapping[str, Any], model_class: type) -> str | None:
    """Describe a feature that only mini-batch training supports, if one is used."""
    for name in ("loss", "calculate_loss"):
        if any(name in vars(base) for base in list_custom_bases(model_class)):
            return f"a model that overrides {name} instead of compute_objective"
    if get_nested_value(settings, "train_neg_sample_args.dynamic"):
        return "dynamic negative sampling"
    if not settings.get("single_spec", True):
        return "distributed training"
    return None


def resolve_train_mode(
    settings: Settings,
    explicit_keys: Collection[str],
    model_class: type,
    requirement: str | None = None,
) -> None:
    """Set `train_mode` and the list of explicit keys in place. A later call can add keys.

    Args:
        settings: All settings of a graph model, with validated training keys.
        explicit_keys: The keys that the user has set. A value that differs from RecBole's default
            also counts as explicit.
        model_class: The model, whose overrides can require mini-batches.
        requirement: Describes another reason why only mini-batch training is possible.

    Raises:
        SpectralError: `train_mode: full_batch` is explicit, but is not possible.
    """
    record_explicit_keys(settings, [*explicit_keys, *_list_changed_keys(settings, _RECORDED_KEYS)])
    keys = set(settings[EXPLICIT_KEYS])
    if settings["train_mode"] == MINI_BATCH:
        return
    requirement = requirement or _find_mini_batch_requirement(settings, model_class)
    if "train_mode" in keys:
        if requirement:
            raise SpectralError(f"train_mode must be mini_batch for {requirement}, got full_batch")
    elif (
        requirement
        or keys.intersection(_SELECTING_KEYS)
        or _list_changed_keys(settings, MINI_BATCH_KEYS)
        or get_nested_value(settings, "train_neg_sample_args.sample_num") not in (None, 1)
    ):
        settings["train_mode"] = MINI_BATCH


def remove_implicit_keys(settings: Settings) -> Settings:
    """Return the settings for a config file, in which every training key counts as explicit."""
    removed_keys = {EXPLICIT_KEYS}
    if is_full_batch(settings):
        removed_keys |= {*_RECORDED_KEYS, *MINI_BATCH_KEYS} - set(settings[EXPLICIT_KEYS])
    return {key: value for key, value in settings.items() if key not in removed_keys}


@dataclass(frozen=True)
class FullBatchOptions:
    """The keys of the full-batch trainer, with None for those that the user has not set."""

    training: TrainingOptions
    epochs: int | None = None
    learning_rate: float | None = None
    eval_step: int | None = None
    stopping_step: int | None = None

    @classmethod
    def from_config(cls, settings: Mapping[str, Any]) -> Self:
        """Read settings that `resolve_train_mode` has processed."""
        keys = set(settings[EXPLICIT_KEYS]) - {"train_mode", "train_batch_size"}
        return cls(TrainingOptions.from_config(settings), **{key: settings[key] for key in keys})
