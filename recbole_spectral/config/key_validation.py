"""Validate the config keys that a user sets: each must exist and must take effect."""

import logging
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from recbole_spectral.config.keys import (
    get_root_key,
    is_known_key,
    read_common_keys,
    read_model_keys,
)
from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.config.values import get_nested_value, parse_list
from recbole_spectral.errors import SpectralError, format_suggestion

logger = logging.getLogger(__name__)

# The valid keys inside each config key whose value is a dict.
_SUBKEYS = {
    "eval_args": ("split", "order", "group_by", "mode"),
    "eval_args.split": ("RS", "LS", "TS", "DS"),
    "eval_args.mode": ("valid", "test"),
    "train_neg_sample_args": ("distribution", "sample_num", "alpha", "dynamic", "candidate_num"),
    "clip_grad_norm": ("max_norm", "norm_type", "error_if_nonfinite", "foreach"),
}
_COLUMN_KEYS = ("load_col", "unload_col", "unused_col")  # Their subkeys are file suffixes.
_FILE_SUFFIXES = ("inter", "user", "item", "kg", "link")
_TYPO_SIMILARITY = 0.75  # The least `difflib` ratio at which an unknown key counts as a typo.


@dataclass(frozen=True)
class KeyValidator:
    """Reports the keys that would have no effect on one operation, such as a run or an update.

    A dotted key, such as `eval_args.mode`, is treated as its root key.

    Attributes:
        accepts: Returns whether the operation reads a key.
        operation: The name of the operation in messages, such as "an update of PSGE".
        unmet_requirements: Maps each key that has no effect under the current settings to the
            text that completes the message "KEY requires ...".
    """

    accepts: Callable[[str], bool] = lambda key: True
    operation: str = ""
    unmet_requirements: Mapping[str, str] = field(default_factory=dict)

    def explain_unused(self, key: str) -> str | None:
        """Return why `key` has no effect, or None if it has one."""
        root_key = get_root_key(key)
        if root_key in self.unmet_requirements:
            return f"{key} requires {self.unmet_requirements[root_key]}"
        return None if self.accepts(root_key) else f"{self.operation} does not accept {key}"

    def validate(self, keys: Iterable[str], warn_only: Container[str] = ()) -> None:
        """Require that each of `keys` takes effect.

        Args:
            keys: The keys that the user has set.
            warn_only: Keys that other operations may also read, such as those of a config
                file. If one is unused, it is ignored with a warning.

        Raises:
            SpectralError: A key that is not in `warn_only` is unused.
        """
        for key in keys:
            reason = self.explain_unused(key)
            if reason is None:
                continue
            if key not in warn_only:
                raise SpectralError(reason)
            logger.warning("%s; the key is ignored", reason)


def reject_unknown_keys(keys: Iterable[str], settings: Mapping[str, Any], model: str) -> None:
    """Require that `keys`, and the subkeys of the dicts in `settings`, exist.

    Args:
        keys: The keys that the user has set.
        settings: The merged settings, whose `extra_keys` also count as existing.
        model: The name of the model whose keys are suggested first.

    Raises:
        SpectralError: A key is unknown. The message suggests a similar one.
    """
    for key in keys:
        if not is_known_key(key) and get_root_key(key) not in (settings.get("extra_keys") or ()):
            hint = _suggest_key(key, model) or "; list a custom key in extra_keys"
            raise SpectralError(f"unknown key {key}{hint}")
    suffixes = (*_FILE_SUFFIXES, *parse_list(settings.get("additional_feat_suffix") or []))
    for parent, valid_subkeys in (_SUBKEYS | dict.fromkeys(_COLUMN_KEYS, suffixes)).items():
        value = get_nested_value(settings, parent)
        for subkey in value if isinstance(value, Mapping) else ():
            if subkey not in valid_subkeys:
                hint = format_suggestion(str(subkey), valid_subkeys)
                hint = hint or f"; {parent} accepts {', '.join(valid_subkeys)}"
                raise SpectralError(f"unknown key {parent}.{subkey}{hint}")


def reject_misspelled_parameters(
    keys: Iterable[str], parameters: Collection[str], min_similarity: float = _TYPO_SIMILARITY
) -> None:
    """Reject an unknown key that resembles one of an operation's flags or keyword `parameters`.

    Other unknown keys are accepted, because a model that is not yet imported may declare them.
    """
    for key in keys:
        hint = "" if is_known_key(key) else format_suggestion(key, parameters, min_similarity)
        if hint:
            raise SpectralError(f"unknown key {key}{hint}")


def is_misspelled(key: str) -> bool:
    """Return whether `key` is unknown and resembles a key of RecBole or of the plugin."""
    return not is_known_key(key) and bool(
        format_suggestion(key, read_common_keys() | read_model_keys(), _TYPO_SIMILARITY)
    )


def _suggest_key(key: str, model: str) -> str:
    """Return a "did you mean" clause, preferring the keys that `model` accepts."""
    for parent, subkeys in _SUBKEYS.items():
        if key in subkeys:
            return f"; did you mean {parent}.{key}?"
    model_keys = MODEL_SPECS[model].keys if model in MODEL_SPECS else set()
    hint = format_suggestion(key, model_keys | read_common_keys())
    return hint or format_suggestion(key, read_model_keys())
