"""The config keys of each model.

They are separate from the model classes, so that `--help` and key validation do not import torch.
"""

from typing import Annotated, Any, Literal, override

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from recbole_spectral.config.options import LowerCase, Options, UpperCase
from recbole_spectral.config.train_mode import FULL_BATCH, MINI_BATCH_KEYS

# AutoPSGE has two filters with 4 Chebyshev coefficients and 6 band weights each, and one popularity
# slope for each of the 6 bands. See `models.autopsge.response`, which imports torch.
_RESPONSE_LENGTH = 26
_DEFAULT_DEBIAS_STRENGTHS = {"ns": 0.25, "reg": 0.1, "ppnw": 1.0, "degdrop": 0.3}
_BETA_TILDE_SPACE = "quniform 0,0.7,0.05"
AUTO_RANK = "auto"
RANK_GRID = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1500)
_RANK_SPACE = f"choice [{','.join(map(str, RANK_GRID))}]"
_ALPHA_HELP = "each user's row of the interaction matrix is divided by its degree to this power"
_BETA_HELP = "each item's column of the interaction matrix is divided by its degree to this power"
_BETA_TILDE_HELP = (
    "popularity exponent: scores are scaled by the item degree to this power, so a lower value "
    "increases novelty"
)


def _accept_auto_rank(value: object, validate_integer: ValidatorFunctionWrapHandler) -> object:
    return AUTO_RANK if str(value).lower() == AUTO_RANK else validate_integer(value)


# A positive integer or `AUTO_RANK`. Unlike a union, this type reports only the integer's errors.
_Rank = Annotated[
    int, Field(ge=1), WrapValidator(_accept_auto_rank), PlainSerializer(lambda rank: rank)
]


class SVDOptions(Options):
    """The keys of a model that is based on a truncated SVD."""

    search_space = {"rank": _RANK_SPACE, "beta_tilde": _BETA_TILDE_SPACE}

    rank: _Rank = Field(
        80,
        description="number of singular vectors, below the numbers of users and of items; "
        "auto selects it on a holdout",
    )
    beta_tilde: float | None = Field(None, description=f"{_BETA_TILDE_HELP}; beta if unset")


class PSGEOptions(SVDOptions):
    """The keys of PSGE."""

    search_space = {
        "alpha": "quniform 0,0.6,0.1",
        "beta": "quniform 0.1,0.7,0.1",
        **SVDOptions.search_space,
    }

    alpha: float = Field(0.3, description=_ALPHA_HELP)
    beta: float = Field(0.4, description=_BETA_HELP)


class GFCFOptions(SVDOptions):
    """The keys of GF-CF."""

    search_space = {"rank": _RANK_SPACE, "low_pass_weight": "choice [0,0.1,0.2,0.3,0.5,1,2,5,10]"}

    rank: _Rank = Field(
        256,
        description="number of singular vectors in the ideal low-pass filter; "
        "auto selects it on a holdout",
    )
    low_pass_weight: float = Field(
        0.3, ge=0, description="weight of the ideal low-pass filter relative to the linear filter"
    )


class AutoPSGEOptions(Options):
    """The keys of AutoPSGE. The fit determines the value of each unset key."""

    search_space = {"beta_tilde": _BETA_TILDE_SPACE}

    rank: int | None = Field(
        None,
        ge=1,
        description="number of singular vectors, which are divided into 6 bands; "
        "derived from the numbers of users and items if unset",
    )
    alpha: float | None = Field(None, description=f"{_ALPHA_HELP}; fitted if unset")
    beta: float | None = Field(None, description=f"{_BETA_HELP}; fitted if unset")
    beta_tilde: float | None = Field(None, description=f"{_BETA_TILDE_HELP}; fitted if unset")
    response: (
        Annotated[list[float], Field(min_length=_RESPONSE_LENGTH, max_length=_RESPONSE_LENGTH)]
        | None
    ) = Field(
        None,
        description=f"the {_RESPONSE_LENGTH} coefficients of the spectral response (Chebyshev "
        "coefficients, band weights and each band's popularity slope); fitted if unset",
    )
    hold_out: Annotated[
        Literal["future", "last_item", "last_items", "random"] | None, LowerCase
    ] = Field(
        None,
        description="training rows that the fit holds out and predicts: the latest rows of the "
        "log, each user's last item or items, or a random sample; imitates the test split if unset",
    )
    scoring: Annotated[Literal["exact", "local"] | None, LowerCase] = Field(
        None,
        description="exact scores all items on the full graph, local scores a candidate pool from "
        "the neighbors of the user's items; selected by the size of the data if unset",
    )
    head: bool = Field(
        True,
        description="train a neural reranker of the top candidates, and use it if it improves "
        "NDCG on the holdout",
    )


class MostPopOptions(Options):
    """The keys of MostPop."""

    half_life: float | None = Field(
        None,
        gt=0,
        description="age at which the weight of a (user, item) pair is halved, as a fraction of "
        "the log's time span; no decay if unset",
    )


class PersonalFrequencyOptions(Options):
    """The keys of PersonalFrequency."""

    search_space = {
        "half_life": "choice [0.02,0.05,0.1,0.2,0.5,1,100]",
        "popularity_weight": "choice [0.01,0.1,0.3,1,3]",
    }

    half_life: float | None = Field(
        0.5,
        gt=0,
        description="age at which the weight of a user's row is halved, as a fraction of the "
        "log's time span; no decay if None, or without timestamps",
    )
    popularity_weight: float = Field(
        1.0, gt=0, description="score of the most popular item, where a user's newest row counts 1"
    )


class EASEOptions(Options):
    """The keys of EASE, with RecBole's names and defaults."""

    reg_weight: float = Field(
        250.0,
        gt=0,
        description="ridge penalty, which is added to the diagonal of the item Gram matrix",
    )


class ItemKNNOptions(Options):
    """The keys of ItemKNN, with RecBole's names and defaults."""

    k: int = Field(100, ge=1, description="number of nearest neighbors of each item")
    shrink: float = Field(
        0.0,
        ge=0,
        description="shrinkage term, which is added to the denominator of the cosine similarity",
    )


def _normalize_method_name(value: object) -> str | None:
    name = str(value).lower()
    return None if name == "none" else name


class DebiasOptions(Options):
    """The keys of the debiasing baselines.

    A key that only one method reads starts with the name of that method, such as `ppnw_width`.
    """

    debias: Annotated[
        Literal["ns", "reg", "ppnw", "pc", "degdrop", "macr"] | None,
        BeforeValidator(_normalize_method_name),
    ] = Field(None, description="method that reduces popularity bias; none if unset")
    debias_strength: float | None = Field(
        None,
        ge=0,
        description="strength of the debiasing method, whose scale depends on the method; "
        "if unset, the method's default, or a calibrated value for pc and macr",
    )
    ppnw_exponent: float = Field(
        1.0, ge=0, description="PPNW: exponent of an item's min-max scaled novelty in its weight"
    )
    ppnw_width: float = Field(
        1.0,
        gt=0,
        description="PPNW: factor on the variance of the Gaussian around a user's mean novelty",
    )
    pc_preference: float = Field(
        0.5,
        ge=0,
        le=1,
        description="PC: weight of the user's predicted preference in the compensation score",
    )
    # With a much smaller weight, the item gate does not learn popularity, so nothing is debiased.
    macr_item_weight: float = Field(1.0, ge=0, description="MACR: weight of the item branch loss")
    macr_user_weight: float = Field(1e-3, ge=0, description="MACR: weight of the user branch loss")

    @field_validator("debias_strength")
    @classmethod
    def _validate_strength(cls, strength: float | None, info: ValidationInfo) -> float | None:
        method = info.data.get("debias")
        if strength is not None and method is None:
            raise ValueError("must be unset unless debias selects a method")
        if strength is not None and method == "degdrop" and strength >= 1:
            raise ValueError("must be less than 1 for degdrop, where it is a fraction of edges")
        return strength

    @property
    def strength(self) -> float:
        """`debias_strength`, or else the method's default, or 0 if it has none."""
        default = _DEFAULT_DEBIAS_STRENGTHS.get(str(self.debias), 0.0)
        return default if self.debias_strength is None else self.debias_strength

    @override
    def get_unmet_requirements(self) -> dict[str, str]:
        prefixes = {key: key.partition("_")[0] for key in DebiasOptions.model_fields}
        return {
            key: f"debias: {prefix}"
            for key, prefix in prefixes.items()
            if prefix not in ("debias", self.debias)
        }

    @override
    def dump_fit_values(self) -> dict[str, Any]:
        # Replace the values that apply only at inference with None: all keys of PC, including
        # `debias: pc` itself, and the strength of MACR.
        return super().dump_fit_values() | {
            "debias": None if self.debias == "pc" else self.debias,
            "debias_strength": None if self.debias in (None, "pc", "macr") else self.strength,
            "pc_preference": None,
        }


class BackboneOptions(Options):
    """The keys of the graph convolution and of its BPR training."""

    r: float = Field(
        0.75,
        description="exponent in D^-r A D^-(1-r), with the adjacency matrix A and the degrees D: "
        "0.5 is the symmetric normalization, and a higher value increases novelty",
    )
    n_layers: int = Field(
        3,
        ge=0,
        le=1000,
        description="number of propagation layers; 0 is BPR matrix factorization",
    )
    embedding_size: int = Field(64, ge=1, description="dimension of the user and item embeddings")
    reg_weight: float = Field(
        1e-4, ge=0, description="weight of the L2 penalty on the layer-0 embeddings of a batch"
    )
    train_mode: Annotated[Literal["full_batch", "mini_batch"], LowerCase] = Field(
        "full_batch",
        description="full_batch takes one step on all pairs per epoch, and adapts the number of "
        "epochs; mini_batch trains as RecBole does, and is the default if epochs, "
        "train_batch_size or learning_rate is set",
    )
    train_sampling: Literal["user", "interaction"] = Field(
        "user",
        description="how positives are sampled: user draws a user uniformly and then one of their "
        "items, interaction visits every (user, item) pair once per epoch",
    )


class AdjNormOptions(DebiasOptions, BackboneOptions):
    """The keys of AdjNormLightGCN and AdjNormLRGCCF."""

    search_space = {
        "r": "quniform 0.25,1.25,0.05",
        "n_layers": "choice [1,2,3,4]",
        "reg_weight": "choice [1e-5,1e-4,1e-3,1e-2]",
        "learning_rate": "choice [0.001,0.002,0.005,0.01]",
    }

    @override
    def get_unmet_requirements(self) -> dict[str, str]:
        unused_keys = MINI_BATCH_KEYS if self.train_mode == FULL_BATCH else ()
        requirements = dict.fromkeys(unused_keys, "train_mode: mini_batch")
        return super().get_unmet_requirements() | requirements

    @override
    def dump_fit_values(self) -> dict[str, Any]:
        return super().dump_fit_values() | {"train_mode": None}  # Both train the same model.


class SGLOptions(AdjNormOptions):
    """The keys of AdjNormSGL."""

    search_space = AdjNormOptions.search_space | {
        "drop_ratio": "choice [0.1,0.2,0.3]",
        "ssl_tau": "choice [0.1,0.2,0.5,1.0]",
        "ssl_weight": "choice [0.005,0.01,0.05,0.1,0.5]",
    }

    type: Annotated[Literal["ED", "ND", "RW"], UpperCase] = Field(
        "ED",
        description="augmentation of the contrastive views: edge dropout, node dropout, or "
        "separate edge dropout in each layer (random walk)",
    )
    drop_ratio: float = Field(
        0.1, ge=0, lt=1, description="fraction of the edges or nodes that each view drops"
    )
    ssl_tau: float = Field(0.5, gt=0, description="temperature of the contrastive InfoNCE loss")
    ssl_weight: float = Field(0.05, ge=0, description="weight of the contrastive InfoNCE loss")
