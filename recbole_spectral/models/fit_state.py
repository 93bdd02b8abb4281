"""The results of fitting and calibration, apart from a model's learned parameters."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self, override

from recbole_spectral.ranking.rerankers.ordering import OrderWeight

# The fields of `NoveltySetting` that `to_dict` omits if they are None.
_OPTIONAL_FIELDS = (
    "metric",
    "expected_cost",
    "expected_cost_low",
    "expected_cost_high",
    "expected_nov",
    "expected_pru",
    "test_cost",
)


@dataclass(frozen=True)
class NoveltySetting:
    """How a model's recommendations are reranked for novelty.

    Attributes:
        weight: The novelty weight: how much an item's novelty counts relative to its rank in
            `UtilitySelector`. The config and `to_dict` call it `novelty_price`.
        beta_tilde: The popularity exponent that replaces the model's `beta_tilde`, or None to keep
            the model's value.
        order_weight: How much an item's novelty counts in the order of a list. "auto" keeps each
            user's PRU, and 0 keeps the order of the scores, as in a checkpoint of format 2.
        metric: The accuracy metric that the costs refer to, such as "ndcg@10".
        expected_cost: The fraction of `metric` that reranking lost for the calibration users who
            did not select the setting.
        expected_cost_low: The lower end of its 95% confidence interval.
        expected_cost_high: The upper end of that interval.
        expected_nov: The value of the novelty metric Nov@K on the calibration data.
        expected_pru: The value of PRU@K on the calibration data.
        test_cost: The fraction of `metric` that reranking lost on the test split.
    """

    weight: float
    beta_tilde: float | None = None
    order_weight: OrderWeight = "auto"
    # Calibration sets the next six fields, and evaluation on the test split sets `test_cost`.
    metric: str | None = None
    expected_cost: float | None = None
    expected_cost_low: float | None = None
    expected_cost_high: float | None = None
    expected_nov: float | None = None
    expected_pru: float | None = None
    test_cost: float | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        optional_values = {key: values.get(key) for key in _OPTIONAL_FIELDS}
        order_weight = values.get("order_weight", 0)
        return cls(values["novelty_price"], values["beta_tilde"], order_weight, **optional_values)

    def to_dict(self) -> dict[str, Any]:
        """Return the form that checkpoints store and results report."""
        values: dict[str, Any] = {"novelty_price": self.weight, "beta_tilde": self.beta_tilde}
        if self.order_weight:
            values["order_weight"] = self.order_weight
        return values | {
            key: value
            for key, value in asdict(self).items()
            if key in _OPTIONAL_FIELDS and value is not None
        }

    @override
    def __str__(self) -> str:
        text = f"novelty_price {self.weight:g}"
        if self.beta_tilde is not None:
            text += f", beta_tilde {self.beta_tilde:g}"
        if self.order_weight not in (0, "auto"):
            text += f", order_weight {self.order_weight}"
        if self.expected_cost is not None:
            pru = "" if self.expected_pru is None else f"and PRU {self.expected_pru:.4f} "
            text = (
                f"Calibrated on held-out data: {text}, with Nov {self.expected_nov:.4f} "
                f"{pru}at a cost of {self.expected_cost:.1%} of {self.metric}"
            )
        if self.expected_cost_low is not None:
            text += (
                f" (95% interval: {self.expected_cost_low:.1%} to {self.expected_cost_high:.1%})"
            )
        if self.test_cost is not None:
            text += f". The cost on the test split is {self.test_cost:.1%} of {self.metric}"
        return f"{text}."


class StrengthSearch(NamedTuple):
    """The limits within which calibration selects the largest debiasing strength.

    Attributes:
        max_strength: The first strength that is tried.
        max_cost: The fraction of the accuracy at strength 0 that may be lost.
    """

    max_strength: float
    max_cost: float


@dataclass
class FitState:
    """The attribute `fit_state` of every model, including RecBole's builtin models.

    Attributes:
        is_refitted: Whether the model was fitted on train + valid.
        novelty: None if the recommendations are not reranked.
        calibrates_debias: Whether the model has a debiasing method that acts at inference, PC or
            MACR, and the key `debias_strength` is unset.
        debias_strength: The calibrated strength of that method.
    """

    is_refitted: bool = False
    novelty: NoveltySetting | None = None
    calibrates_debias: bool = False
    debias_strength: float | None = None

    @property
    def needs_debias_strength(self) -> bool:
        """Whether the debiasing strength has yet to be calibrated."""
        return self.calibrates_debias and self.debias_strength is None

    @property
    def novelty_beta_tilde(self) -> float | None:
        """The popularity exponent of the novelty setting, if there is one."""
        return self.novelty.beta_tilde if self.novelty else None

    def copy_calibration(self, source: Self) -> None:
        """Adopt the settings that were calibrated for an earlier fit of the same model."""
        self.novelty = source.novelty
        self.debias_strength = source.debias_strength
