"""The keys of novelty reranking, which trades accuracy for novelty with any model."""

from collections.abc import Mapping
from typing import Any, Self, override

from pydantic import Field

from recbole_spectral.config.options import MetricKey, Options
from recbole_spectral.errors import SpectralError

# The metrics in which `novelty_cost` can be measured. MRR is omitted, because it depends on the top
# positions, which reranking rarely changes.
_ACCURACY_METRICS = ("ndcg", "recall", "precision", "hit", "map")


class NoveltyOptions(Options):
    """Three alternative ways to specify the strength of novelty reranking, and a limit on PRU."""

    novelty_cost: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="fraction of validation accuracy that novelty reranking may lose, such as "
        "0.02; the most novel setting that loses no more is selected",
    )
    novelty_target: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Nov@K that novelty reranking must reach on validation data; "
        "the most accurate setting that reaches it is selected",
    )
    novelty_price: float | None = Field(
        None,
        ge=0,
        le=1e6,
        description="weight of an item's novelty relative to its rank in novelty reranking, "
        "without calibration",
    )
    pru_target: float | None = Field(
        None,
        ge=-1,
        le=1,
        description="PRU@K that reranking must not exceed on validation data; "
        "the limit without this key is the PRU of the base model",
    )

    @classmethod
    @override
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        options = super().from_config(config)
        keys = [key for key in options.get_explicit_values() if key in EXCLUSIVE_NOVELTY_KEYS]
        if len(keys) > 1:
            raise SpectralError(f"{' and '.join(keys)} exclude each other: set only one")
        return options

    def get_explicit_values(self) -> dict[str, float]:
        """Return the novelty keys that are set, with their values."""
        return {key: value for key, value in self if key in NOVELTY_KEYS and value is not None}

    @property
    def needs_validation_data(self) -> bool:
        """Whether the novelty setting must be calibrated on validation data."""
        return bool(self.get_explicit_values().keys() - {"novelty_price"})


NOVELTY_KEYS = tuple(NoveltyOptions.model_fields)
EXCLUSIVE_NOVELTY_KEYS = ("novelty_cost", "novelty_target", "novelty_price")


def get_accuracy_metric(settings: Mapping[str, Any]) -> str:
    """Return the name of the metric in which `novelty_cost` is measured.

    It is the metric of `valid_metric` if that is NDCG, Recall, Precision, Hit or MAP, and
    otherwise NDCG.
    """
    name = MetricKey.parse(settings["valid_metric"]).name
    return name if name in _ACCURACY_METRICS else "ndcg"
