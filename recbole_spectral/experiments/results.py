"""The result of `run` and `evaluate`."""

import html
import json
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from tabulate import tabulate

from recbole_spectral.config.values import PathLike
from recbole_spectral.evaluation.protocol import ProtocolCounts, describe_protocol
from recbole_spectral.evaluation.results import Metrics
from recbole_spectral.io.atomic_writes import write_file
from recbole_spectral.models.fit_state import NoveltySetting
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label

_LINE_WIDTH = 100
_MIN_DECIMALS = 4


def describe_gains(gains: dict[str, dict[str, Any]]) -> str:
    """Describe which of AutoPSGE's components were selected, given `RunResult.gains`."""

    def format_components(is_selected: bool) -> str:
        descriptions = (
            f"{name} {test['gain']:+.1%}"
            for name, test in gains.items()
            if test["admitted"] == is_selected
        )
        return ", ".join(descriptions) or "none"

    return (
        f"Selected, with the NDCG gain on holdout users: {format_components(is_selected=True)}. "
        f"Rejected: {format_components(is_selected=False)}."
    )


def describe_segment(name: str, values: dict[str, float]) -> str:
    """Format an entry of `RunResult.segments`."""
    metrics = (
        f"{format_metric_label(key).replace('_', ' ')} {value:.4f}"
        for key, value in values.items()
        if key != "count"
    )
    return f"{name.replace('_', ' ')} ({values['count']:,} users): {', '.join(metrics) or 'none'}"


@dataclass(frozen=True)
class RunResult:
    """The result of one run. It prints as a table, also in notebooks.

    Attributes:
        model: The name of the model.
        dataset: The name of the dataset.
        best_valid_result: The validation metrics of the best epoch, by lowercase key such as
            "ndcg@10". None if the model was not validated.
        test_result: The test metrics, with the same keys. None if the test split is empty.
        best_valid_score: The value of `valid_metric` in `best_valid_result`.
        best_epoch: The epoch that validation selected, counted from 0.
        refitted: Whether the tested model was fitted on train + valid.
        checkpoint: The absolute path of the checkpoint, or "" if none was kept.
        seconds: The duration of each phase that ran: "load", "build", "fit", "valid" and "test".
        protocol: Maps "valid" and "test" to None if the split was not evaluated, or else to a dict:
            "protocol" is "new items" or "repeats"; "users" counts the evaluated users, "answers"
            their relevant items, "repeated_answers" the pairs that also occur in an earlier split,
            "users_without_answer" the users who have only masked pairs, and
            "users_without_training" the evaluated cold users.
        segments: Under full ranking, the test metrics of "known_users" and "unknown_users" if there
            are unknown ones, and of "cold_items" if they are recommended or have 1% of the relevant
            pairs. Each has the "count" of its users, and their NDCG and Recall. For cold items,
            only those count as relevant, and there are also their "exposure@K", which is their
            fraction of the recommendations, and their "relevant_fraction".
        chosen: The values that the fit selected: an unset "debias_strength" of PC or MACR, or an
            automatic "rank".
        gains: For each of AutoPSGE's feature groups and for its reranker, the relative NDCG
            "gain" on holdout users, and whether it was selected ("admitted").
        scoring: AutoPSGE's scoring method: "exact" or "local". None for other models.
        train_mode: A graph model's trainer: "full_batch" or "mini_batch". None for other models.
        novelty: None without novelty reranking. Otherwise the novelty weight ("novelty_price"),
            the popularity exponent ("beta_tilde") and, where they were measured, the fraction of
            "metric" that was lost in calibration ("expected_cost") and on the test split
            ("test_cost"), and the Nov in calibration ("expected_nov").
    """

    model: str = ""
    dataset: str = ""
    best_valid_result: Metrics | None = None
    test_result: Metrics | None = None
    best_valid_score: float | None = None
    best_epoch: int | None = None
    refitted: bool = False
    checkpoint: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    protocol: dict[str, ProtocolCounts | None] = field(default_factory=dict)
    chosen: dict[str, float] = field(default_factory=dict)
    gains: dict[str, dict[str, Any]] = field(default_factory=dict)
    scoring: str | None = None
    train_mode: str | None = None
    novelty: dict[str, Any] | None = None
    segments: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def protocol_counts(self) -> ProtocolCounts | None:
        """The entry of `protocol` for the last split that was evaluated."""
        return self.protocol.get("test") or self.protocol.get("valid")

    def save(self, path: PathLike) -> None:
        """Write all fields as one JSON object.

        Args:
            path: The file to write. An existing file is replaced atomically.
        """
        write_file(path, json.dumps(asdict(self), indent=2) + "\n")

    def _format_title(self) -> str:
        suffix = ", tested after a refit on train + valid" if self.refitted else ""
        return f"{self.model} on {self.dataset}{suffix}"

    def _format_table(self, table_format: str) -> str:
        results = {"valid": self.best_valid_result, "test": self.test_result}
        columns = {split: metrics for split, metrics in results.items() if metrics}
        if not columns:
            return "no validation or test rows"
        first_column = next(iter(columns.values()))
        decimals = max(_MIN_DECIMALS, *map(_count_decimals, first_column.values()))
        rows = [
            [
                format_metric_label(key),
                *(f"{column[key]:.{decimals}f}" for column in columns.values()),
            ]
            for key in first_column
        ]
        return tabulate(rows, ["metric", *columns], table_format, disable_numparse=True)

    def _list_notes(self) -> list[str]:
        notes = [describe_protocol(self.protocol_counts)] if self.protocol_counts else []
        notes += [describe_segment(name, values) for name, values in self.segments.items()]
        notes += [
            f"selected on held-out data: {key} {value:g}" for key, value in self.chosen.items()
        ]
        if self.gains:
            notes.append(describe_gains(self.gains))
        if self.scoring:
            notes.append(f"scoring: {self.scoring}")
        if self.train_mode:
            notes.append(f"train_mode: {self.train_mode}")
        if self.novelty:
            notes.append(str(NoveltySetting.from_dict(self.novelty)))
        durations = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in self.seconds.items())
        return [
            *(textwrap.fill(note, _LINE_WIDTH) for note in notes),
            f"seconds: {durations}\ncheckpoint: {self.checkpoint}",
        ]

    def __str__(self) -> str:
        return "\n\n".join(
            [self._format_title(), self._format_table("simple"), *self._list_notes()]
        )

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._list_notes())
        return f"<p>{html.escape(self._format_title())}</p>{self._format_table('html')}{notes}"


def _count_decimals(value: float) -> int:
    return len(f"{value:.12f}".rstrip("0").partition(".")[2])
