"""Types and ranges of RecBole's dataset and output keys, and of its builtin models' keys."""

import re
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from recbole_spectral.config.intervals import Intervals
from recbole_spectral.config.options import FalseAsNone, LowerCase, NotBool, Options, PositiveInt
from recbole_spectral.config.values import parse_list

_Text = Annotated[str, Field(min_length=1)]
_Float = Annotated[float, Field(allow_inf_nan=True), NotBool]
_Integer = Annotated[int, NotBool]
_Names = Annotated[list[str], BeforeValidator(parse_list)]
_LoadedColumns = Annotated[
    list[str] | Literal["*"],
    BeforeValidator(lambda names: "*" if names == "*" else parse_list(names)),
]
_OptionalNames = Annotated[_Names | None, FalseAsNone]
_Transform = Literal[
    "mask_itemseq", "inverse_itemseq", "crop_itemseq", "reorder_itemseq", "user_defined"
]
_ColumnsByFile = Annotated[dict[str, _Names] | None, FalseAsNone]

# The keys of builtin models that accept a float, although their default may be an integer.
_FRACTIONAL_KEYS = re.compile(r".*_(prob|weight|ratio|factor)|w_max|q|resolution")
# The keys of builtin models that accept values of another type than that of their default.
_TYPES_BY_KEY = {
    "context_norm": bool,
    "post_remove_context": bool,
    "use_proj_bias": bool,
    "reranker_CAN_NUM": Any,
    "xgb_verbose_eval": Any,
}


def _validate_gpu_ids(value: object) -> object:
    if value is not None and not re.fullmatch(r"-1|[\d, ()\[\]]*", str(value)):
        raise ValueError("must be GPU indices such as 0,1, or empty for the CPU")
    return value


class _Discretization(Options):
    """One column's entry in `discretization`: equal-distance (ED) or logarithmic (LD) buckets."""

    method: Literal["ED", "LD"]
    bucket: PositiveInt | None = None

    @model_validator(mode="after")
    def _require_bucket(self) -> Self:
        if self.method == "ED" and self.bucket is None:
            raise ValueError("must set bucket for method ED")
        return self


class PipelineOptions(Options):
    """The keys of RecBole's `overall.yaml` and `sample.yaml` that the plugin only passes on.

    A key whose default value determines its type is omitted: see `infer_options_class`.
    """

    gpu_id: Annotated[Any, AfterValidator(_validate_gpu_ids)]
    dataset_save_path: Annotated[str | None, FalseAsNone]
    dataloaders_save_path: Annotated[str | None, FalseAsNone]
    loss_decimal_place: PositiveInt | None  # RecBole would silently replace 0 with 4.
    transform: Annotated[_Transform | None, LowerCase, FalseAsNone]
    # RecBole would silently replace a tail_ratio of 0 with 0.1.
    tail_ratio: Annotated[_Float, Field(gt=0)] | None = None
    seq_separator: _Text
    MAX_ITEM_LIST_LENGTH: PositiveInt | None
    seq_len: Annotated[dict[str, PositiveInt] | None, FalseAsNone]
    threshold: Annotated[dict[str, _Float] | None, Field(min_length=1, max_length=1), FalseAsNone]
    numerical_features: Annotated[_Names, BeforeValidator(lambda names: names or [])]
    load_col: Annotated[dict[str, _LoadedColumns] | None, FalseAsNone]
    unload_col: _ColumnsByFile
    unused_col: _ColumnsByFile
    additional_feat_suffix: _OptionalNames
    alias_of_user_id: _OptionalNames
    alias_of_item_id: _OptionalNames
    alias_of_entity_id: _OptionalNames
    alias_of_relation_id: _OptionalNames
    preload_weight: Annotated[dict[str, str] | None, FalseAsNone]
    normalize_field: _OptionalNames
    normalize_all: bool | None
    discretization: Annotated[dict[str, _Discretization] | None, FalseAsNone]
    entity_kg_num_interval: Intervals
    relation_kg_num_interval: Intervals


def _infer_type(key: str, default: object) -> Any:
    """Return the annotation of one of RecBole's keys, based on its default value."""
    if key in _TYPES_BY_KEY:
        return _TYPES_BY_KEY[key]
    if key.endswith(("_FIELD", "_PREFIX", "_SUFFIX")):  # A column name, or a part of one.
        return _Text | None
    if isinstance(default, bool | str | dict):
        return type(default) | None
    if isinstance(default, list):
        element_type = _infer_type(key, default[0]) if default else Any
        return list[element_type] | None  # type: ignore[valid-type]
    if isinstance(default, int) and not _FRACTIONAL_KEYS.fullmatch(key):
        return _Integer
    return _Float if isinstance(default, int | float) else Any


@cache
def _create_options_class(key: str, annotation: Any) -> type[Options]:
    fields: dict[str, Any] = {key: (annotation, ...)}
    return create_model("InferredOptions", __base__=Options, **fields)


def infer_options_class(key: str, default: object) -> type[Options]:
    """Return an options class whose only field is `key`, with the type of `default`."""
    return _create_options_class(key, _infer_type(key, default))
