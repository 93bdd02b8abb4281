"""RecBole's training keys, which the bundled graph models read with or without RecBole."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BeforeValidator, Field

from recbole_spectral.config.options import FalseAsNone, LowerCase, NotBool, Options, PositiveInt
from recbole_spectral.config.values import Settings
from recbole_spectral.errors import SpectralError


class NegativeSamplingOptions(Options):
    """The subkeys of `train_neg_sample_args`."""

    distribution: Annotated[Literal["uniform", "popularity"], LowerCase] = "uniform"
    sample_num: PositiveInt = 1
    alpha: float = 1.0
    dynamic: bool = False
    candidate_num: int = Field(0, ge=0)


class _GradientClipping(TypedDict):
    max_norm: Annotated[float, Field(ge=0, allow_inf_nan=True), NotBool]
    norm_type: NotRequired[Annotated[float, Field(allow_inf_nan=True), NotBool]]
    error_if_nonfinite: NotRequired[bool]
    foreach: NotRequired[bool | None]


def _convert_disabled_sampling_to_none(value: object) -> object:
    distribution = value.get("distribution", "uniform") if isinstance(value, dict) else value
    return None if str(distribution).lower() == "none" else value


class TrainingOptions(Options):
    """The keys of the optimizer and the training batches. RecBole defines their defaults."""

    epochs: int = Field(ge=0)
    train_batch_size: PositiveInt
    learner: Annotated[
        Literal["adam", "adamw", "sgd", "adagrad", "rmsprop", "sparse_adam"], LowerCase
    ]
    learning_rate: float = Field(ge=0)
    weight_decay: float = Field(ge=0)
    shuffle: bool
    train_neg_sample_args: Annotated[
        NegativeSamplingOptions | None, BeforeValidator(_convert_disabled_sampling_to_none)
    ]
    clip_grad_norm: Annotated[
        _GradientClipping | None, FalseAsNone, BeforeValidator(lambda value: value or None)
    ]
    enable_amp: bool
    enable_scaler: bool


def resolve_triple_sampling(
    model_name: str, settings: Settings, explicit_settings: Mapping[str, Any]
) -> None:
    """Validate how a graph model samples its (user, positive item, negative item) triples.

    The optimizer is validated too, and `train_sampling` is resolved in place.

    Args:
        model_name: The name for error messages.
        settings: All settings, with the resolved `train_mode`. In mini-batch training,
            `shuffle: False` sets `train_sampling` to "interaction".
        explicit_settings: The values that the user has set.

    Raises:
        SpectralError: The model does not support a value, or two values conflict.
    """
    negatives = settings["train_neg_sample_args"]
    if negatives is None:
        raise SpectralError(
            f"train_neg_sample_args must not be None, because {model_name} is trained on negatives"
        )
    if negatives["dynamic"] and not negatives["candidate_num"]:
        raise SpectralError(
            "train_neg_sample_args.candidate_num must be at least 1 for dynamic negatives, got 0"
        )
    if settings["debias"] == "ns" and negatives["distribution"] != "uniform":
        raise SpectralError(
            "train_neg_sample_args.distribution must be uniform with debias: ns, which sets the "
            f"distribution itself, got {negatives['distribution']!r}"
        )
    if settings["learner"] == "sparse_adam":
        raise SpectralError(
            f"learner must not be sparse_adam, because the gradients of {model_name} are dense"
        )
    if not settings["shuffle"] and settings["train_mode"] == "mini_batch":
        if explicit_settings.get("train_sampling") == "user":
            raise SpectralError(
                "train_sampling must be interaction with shuffle: False, got 'user'"
            )
        settings["train_sampling"] = "interaction"
