"""The keys of item features and of category caps."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from recbole_spectral.config.options import LowerCase, Options, PositiveInt

FeatureType = Literal["categorical", "multi_valued", "numeric", "text", "embedding", "ignore"]


class FeatureOptions(Options):
    """The source of item features, and how its columns are read."""

    item_features: str | None = Field(
        None,
        description="file with an item ID column and feature columns; under RecBole, the default "
        "is the columns of NAME.item that load_col selects",
    )
    feature_types: dict[str, Annotated[FeatureType, LowerCase]] | None = Field(
        None,
        description="by column of the item features, its type: categorical, multi_valued, "
        "numeric, text, embedding or ignore; inferred for the other columns",
    )


def _parse_assignments(value: object) -> object:
    """Convert text such as "genres=3,brand=2" to a dict, or raise ValueError."""
    if not isinstance(value, str):
        return value
    assignments = [text.rpartition("=") for text in value.split(",")]
    limits = {label.strip(): limit.strip() for label, _, limit in assignments}
    if "" in limits or len(limits) < len(assignments):
        raise ValueError("must be a dict, or one COLUMN=LIMIT per column such as genres=3,brand=2")
    return limits


class CapOptions(Options):
    """The key that limits the items of one category in a list."""

    max_per_category: Annotated[
        dict[str, Annotated[PositiveInt, Field(le=10**9)]] | None,
        BeforeValidator(_parse_assignments),
    ] = Field(
        None,
        description="by column of the item features, the most items of one category in a list, "
        "such as genres=3,brand=2",
    )


FEATURE_KEYS = tuple(FeatureOptions.model_fields)
