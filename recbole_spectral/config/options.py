"""The base class and the field types of options, which define config keys.

An options class is the only definition of its keys' types, defaults, ranges and descriptions.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, override

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from recbole_spectral.errors import SpectralError

# Regular expressions and replacements that reduce a message of pydantic to "must be ...".
_MESSAGE_SUBSTITUTIONS = {
    r"^(Input|Value|String|List|Dictionary) should": "must",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    r"(, got |, unable to | after validation| or instance of ).*": "",
}


def _reject_bool(value: object) -> object:
    """Reject True and False, which pydantic would convert to 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _convert_false_to_none(value: object) -> object:
    return None if str(value).lower() in ("false", "0", "no", "off", "none") else value


UpperCase = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
NotBool = BeforeValidator(_reject_bool)
# For a key that None disables: False, 0, "no" and "off" disable it too.
FalseAsNone = BeforeValidator(_convert_false_to_none)
PositiveInt = Annotated[int, Field(ge=1), NotBool]


def _describe_validation_error(error: ValidationError) -> str:
    """Format the first violation, as in "rank must be at least 1, got 0"."""
    violation = error.errors()[0]
    key = ".".join(name for name in violation["loc"] if isinstance(name, str))
    reason = violation["msg"].removeprefix("Value error, ")
    if violation["type"] != "value_error":
        for pattern, replacement in _MESSAGE_SUBSTITUTIONS.items():
            reason = re.sub(pattern, replacement, reason)
    if reason.startswith("must "):
        return f"{key} {reason}, got {violation['input']!r}"
    return f"invalid value {violation['input']!r} for {key}: {reason}"


class Options(BaseModel):
    """An immutable, validated set of config values, with one field for each key.

    A validator raises `ValueError` with only the constraint, such as "must be even".
    `from_config` adds the key and the value.

    Attributes:
        search_space: The default search space of `tune`, in RecBole's hyper.test notation.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    search_space: ClassVar[dict[str, str]] = {}

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        is_number = annotation in (int, float, int | None, float | None)
        return _reject_bool(value) if is_number else value

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Validate the keys of this class in `config`, and ignore all other keys.

        Raises:
            SpectralError: A value has the wrong type or is out of range.
        """
        try:
            return cls(**{key: config[key] for key in cls.model_fields if key in config})
        except ValidationError as error:
            raise SpectralError(_describe_validation_error(error)) from None

    def dump_fit_values(self) -> dict[str, Any]:
        """Return the values that determine the fitted weights. Others may change after a fit."""
        return self.model_dump(exclude={"beta_tilde"})

    def get_unmet_requirements(self) -> dict[str, str]:
        """Map each key that has no effect under these options to the setting that enables it.

        For example, `ppnw_width` maps to "debias: ppnw" unless that method is selected.
        """
        return {}


class MetricKey(NamedTuple):
    """A metric and its cutoff. `str` returns its key in results, such as `ndcg@10` or `auc`.

    Attributes:
        name: The metric's name in lower case.
        k: The number of recommended items, or None for a metric without a cutoff.
    """

    name: str
    k: int | None = None

    @classmethod
    def parse(cls, text: object) -> Self:
        """Parse `NAME@K` or `NAME`, in any letter case."""
        match = re.fullmatch(r"([^\s@]+)(?:@(\d+))?", str(text))
        if match is None:
            raise SpectralError(f"a metric must be NAME or NAME@K, such as NDCG@10, got {text!r}")
        return cls(match[1].lower(), int(match[2]) if match[2] else None)

    @override
    def __str__(self) -> str:
        return self.name if self.k is None else f"{self.name}@{self.k}"


def get_report_k(settings: Mapping[str, Any]) -> int:
    """Return the single cutoff K for figures, per-group metrics and novelty calibration.

    It is the cutoff of `valid_metric` if that has one, and otherwise the largest `topk`.
    """
    return MetricKey.parse(settings["valid_metric"]).k or max(settings["topk"])
