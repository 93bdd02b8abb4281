"""AutoPSGE's fitted state other than the filter, and its layout in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any, Self

from recbole_spectral.data.holdouts import HoldoutStrategy
from recbole_spectral.models.autopsge.cold_items import ColdItemFit
from recbole_spectral.models.autopsge.neighbors import ItemNeighbors
from recbole_spectral.models.autopsge.objective import NdcgGain
from recbole_spectral.models.autopsge.reranker import MlpReranker
from recbole_spectral.models.autopsge.scoring import FeatureWeights


@dataclass(frozen=True, eq=False)
class FittedComponents:
    """What a refit or an update reuses, in addition to the filter. Instances compare by identity.

    Attributes:
        is_local: Whether scoring is local.
        counts_repeats: Whether statistics across users count every row, instead of each pair once.
            It is True only for a model from a checkpoint of format 1 or 2.
        holdout_strategy: The strategy that the fit used.
        time_span: The duration of the first fit's log. Ages are divided by it.
        median_weight: The median interaction weight of that log. Weights are divided by it.
        feature_weights: The weights of the selected feature groups.
        reranker: The reranker, or None if it was not selected.
        cold_items: The parameters of the cold items' scores.
        gains: The gain of each feature group that was tried, and that of the reranker as "head".
        neighbors: The nearest items of each item, or None if neither the reranker nor local
            scoring needs them. Each fit recomputes them.
    """

    is_local: bool = False
    counts_repeats: bool = False
    holdout_strategy: HoldoutStrategy = field(default_factory=HoldoutStrategy)
    time_span: float = 1
    median_weight: float = 1
    feature_weights: FeatureWeights = field(default_factory=dict)
    reranker: MlpReranker | None = None
    cold_items: ColdItemFit = field(default_factory=ColdItemFit)
    gains: dict[str, NdcgGain] = field(default_factory=dict)
    neighbors: ItemNeighbors | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_dict`. `stored` is empty in format 1, and lacks "counts_repeats" in 2."""
        time_span, median_weight = stored.get("scales", (1, 1))
        neighbors = [tensor.cpu() for tensor in stored.get("neighbours", ())]
        return cls(
            is_local=stored.get("local", False),
            counts_repeats=stored.get("counts_repeats", True),
            holdout_strategy=HoldoutStrategy(*stored.get("goal", ())),
            time_span=time_span,
            median_weight=median_weight,
            feature_weights=stored.get("weights", {}),
            reranker=MlpReranker(*stored["head"]) if stored.get("head") else None,
            cold_items=ColdItemFit(*stored.get("cold_items", ())),
            gains={
                name: NdcgGain(gain["gain"], gain["admitted"])
                for name, gain in stored.get("gains", {}).items()
            },
            neighbors=ItemNeighbors(*neighbors) if neighbors else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the tensors and built-in values that a checkpoint stores as "learned"."""
        stored = {
            "local": self.is_local,
            "counts_repeats": self.counts_repeats,
            "goal": list(self.holdout_strategy),
            "scales": [self.time_span, self.median_weight],
            "weights": self.feature_weights,
            "head": list(self.reranker) if self.reranker else None,
            "cold_items": list(self.cold_items),
            "gains": self.summarize_gains(),
        }
        return stored | {"neighbours": list(self.neighbors)} if self.neighbors else stored

    def summarize_gains(self) -> dict[str, dict[str, float | bool]]:
        """Return `gains` in the form that checkpoints store and results report."""
        return {
            name: {"gain": round(gain.relative_gain, 4), "admitted": gain.is_selected}
            for name, gain in self.gains.items()
        }
