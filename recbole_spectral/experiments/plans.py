"""The validated arguments of each experiment.

The command line derives its flags from these classes, so this module must not import torch.
"""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator

from recbole_spectral.config.key_validation import reject_misspelled_parameters
from recbole_spectral.config.options import MetricKey, Options
from recbole_spectral.config.recbole_files import read_recbole_defaults
from recbole_spectral.config.values import Settings, overlay_settings, parse_list, read_config_files
from recbole_spectral.errors import SpectralError

MAX_RUNS = 10_000
DEFAULT_TRIALS = 50
# A name, a class, or a mapping with `model`, an optional `label`, and config keys.
ModelArgument = str | type | Mapping[str, Any]
# The entries of `models`, `baselines` or `datasets`. A dataset entry is a name, or a mapping with
# `dataset` instead of `model`.
EntriesArgument = str | Sequence[ModelArgument] | Mapping[str, Any]
_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONSTRAINT_PATTERN = re.compile(
    r"\s*(?P<metric>\w+(?:@\d+)?)\s*(?P<relation>[<>]=?)"
    r"\s*(?P<limit>-?\d*\.?\d+(?:e-?\d+)?)\s*(?P<percent>%?)\s*"
)
_MIN_VIOLATION = 1e-9  # Keeps the violation positive if a value equals a strict limit.


@dataclass(frozen=True)
class MetricConstraint:
    """A limit on a validation metric, such as `Nov@20 >= 0.58`.

    Attributes:
        metric: The constrained metric.
        relation: One of ">=", "<=", ">" and "<".
        limit: The right-hand side of the relation.
        is_relative: Whether `limit` is a fraction of a baseline's value.
    """

    metric: MetricKey
    relation: str
    limit: float
    is_relative: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `METRIC RELATION LIMIT`, where a limit that ends in `%` is relative."""
        match = _CONSTRAINT_PATTERN.fullmatch(str(text))
        if not match:
            raise SpectralError("must have the form 'Nov@20 >= 0.58' or 'NDCG@20 >= 98%'")
        is_relative = bool(match["percent"])
        limit = float(match["limit"]) / (100 if is_relative else 1)
        return cls(MetricKey.parse(match["metric"]), match["relation"], limit, is_relative)

    def to_absolute(self, baseline_metrics: Mapping[str, float]) -> Self:
        """Convert a relative constraint, given the metrics of its baseline."""
        return replace(
            self, limit=self.limit * baseline_metrics[str(self.metric)], is_relative=False
        )

    def is_satisfied(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `metrics` satisfy this absolute constraint."""
        return _RELATIONS[self.relation](metrics[str(self.metric)], self.limit)

    def compute_violation(self, metrics: Mapping[str, float]) -> float:
        """Return 0 if the constraint is satisfied, or else the distance to the limit."""
        if self.is_satisfied(metrics):
            return 0.0
        return abs(metrics[str(self.metric)] - self.limit) + _MIN_VIOLATION


class PlanEntry(NamedTuple):
    """One element of an experiment's list of models or datasets.

    Attributes:
        label: The name in results and reports.
        settings: The config keys of the entry, including `model` or `dataset`.
        file_settings: The config keys from the entry's `config_files`.
    """

    label: str
    settings: Settings
    file_settings: Settings

    def with_settings(self, settings: Settings) -> Self:
        """Return a copy in which `settings` override those of the entry."""
        return self._replace(settings=overlay_settings(self.settings, settings))


def parse_entries(argument: object, name_key: str = "model") -> list[PlanEntry]:
    """Parse a list of models or datasets.

    Args:
        argument: A list whose elements are names, classes or mappings; a string of names; or a
            mapping from labels to config keys.
        name_key: The config key that names an entry: "model" or "dataset".

    Raises:
        SpectralError: If an entry has no name or sets `seed`, or a label is repeated.
    """
    if isinstance(argument, Mapping):
        argument = [{label: settings} for label, settings in argument.items()]
    entries = [_parse_entry(element, name_key) for element in parse_list(argument)]
    for label, count in Counter(entry.label for entry in entries).items():
        if count > 1:
            raise SpectralError(f"{label} appears twice: set a unique `label` for each entry")
    return entries


def _parse_entry(element: object, name_key: str) -> PlanEntry:
    settings: Settings = dict(element) if isinstance(element, Mapping) else {name_key: element}
    if len(settings) == 1 and not settings.keys() & {name_key, "config_files"}:
        ((label, options),) = settings.items()  # The short form {LABEL: {KEY: VALUE}}.
        if isinstance(options, Mapping | None):
            settings = {name_key: label, "label": label, **(options or {})}
    file_settings = read_config_files(settings.pop("config_files", None))
    name = settings.get(name_key, file_settings.get(name_key))
    if name_key == "dataset" and name:
        name = str(name)  # YAML reads a name such as 2020 as a number.
    if not isinstance(name, str | type):
        raise SpectralError(f"the entry {element!r} must set `{name_key}`")
    label = str(settings.pop("label", name.__name__ if isinstance(name, type) else name))
    if "seed" in settings:
        raise SpectralError(f"the entry {label} must not set seed: all entries use the same seeds")
    return PlanEntry(label, settings | {name_key: name}, file_settings)


def _parse_baseline(argument: object) -> list[PlanEntry]:
    """Parse the baseline of `tune`. A mapping is one entry, not a mapping from labels."""
    return parse_entries([argument] if isinstance(argument, Mapping) else argument)


def _parse_seeds(argument: Any) -> int | list[int]:
    seeds = int(argument) if str(argument).isdigit() else parse_list(argument)
    if isinstance(seeds, int) and 1 <= seeds <= MAX_RUNS:
        return seeds
    if isinstance(seeds, list) and 0 < len(set(map(str, seeds))) == len(seeds):
        return seeds
    raise SpectralError(f"must be a count from 1 to {MAX_RUNS:,}, or a list of distinct seeds")


def _parse_group_boundaries(argument: object) -> list[float]:
    boundaries = parse_list(argument)
    is_numeric = all(isinstance(boundary, int | float) for boundary in boundaries)
    if not (is_numeric and all(low < high for low, high in pairwise([0, *boundaries, 1]))):
        raise SpectralError("must be ascending fractions between 0 and 1, such as 0.2")
    return boundaries


def _parse_objectives(argument: object) -> list[MetricKey]:
    metrics = list(map(MetricKey.parse, parse_list(argument)))
    if len(metrics) > 2:
        raise SpectralError("must be one or two metrics such as NDCG@10")
    return metrics


ModelEntries = Annotated[list[PlanEntry], PlainValidator(parse_entries)]
DatasetEntries = Annotated[
    list[PlanEntry], PlainValidator(partial(parse_entries, name_key="dataset"))
]


class Plan(Options):
    """The arguments that all experiments have in common."""

    out: Annotated[str, BeforeValidator(str)] = Field(description="output directory")
    jobs: int = Field(1, ge=1, description="number of local worker processes")
    scheduler: str | None = Field(None, description="address of a Dask scheduler")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> tuple[Self, Settings]:
        """Merge the arguments of an experiment's function with its config files.

        Args:
            arguments: The function's `locals()`: each field of the plan, any `dataset`,
                `config_files`, and the extra keywords as `settings`. None means unset.

        Returns:
            The plan, and the remaining config keys, which apply to all runs.
        """
        keywords = arguments["settings"]
        explicit_arguments = {
            name: arguments[name]
            for name in (*cls.model_fields, "dataset")
            if arguments.get(name) is not None
        }
        file_settings = read_config_files(arguments["config_files"])
        settings = overlay_settings(file_settings, explicit_arguments, keywords)
        if keywords.get("model") is not None:  # Only `compare` has no parameter `model`.
            raise SpectralError("unknown key model; did you mean models?")
        plan, settings = cls.from_settings(settings)
        if "seed" in keywords and isinstance(plan, SeededPlan) and isinstance(plan.seeds, list):
            raise SpectralError(f"seed has no effect when seeds is a list, got seeds={plan.seeds}")
        return plan, settings

    @classmethod
    def from_settings(cls, settings: Settings) -> tuple[Self, Settings]:
        """Return the plan that the fields in `settings` define, and the remaining config keys."""
        fields = {key: settings[key] for key in cls.model_fields if settings.get(key) is not None}
        settings = {key: value for key, value in settings.items() if key not in cls.model_fields}
        reject_misspelled_parameters(settings, cls.model_fields)
        cls._require_fields(
            fields, [key for key, field in cls.model_fields.items() if field.is_required()]
        )
        return cls.from_config(fields), settings

    @classmethod
    def _require_fields(cls, values: Mapping[str, Any], keys: Sequence[str]) -> None:
        for key in keys:
            if values.get(key) is None:
                raise SpectralError(f"--{key} is required: {cls.model_fields[key].description}")


class SeededPlan(Plan):
    """A plan whose runs are tested and reported, for one or several seeds."""

    seeds: Annotated[int | list[int], PlainValidator(_parse_seeds)] = Field(
        1, description="number of consecutive seeds starting at `seed`, or a list of seeds"
    )
    popularity_groups: Annotated[list[float], PlainValidator(_parse_group_boundaries)] = Field(
        [],
        description="fractions of the items at which the popularity groups end, such as 0.2 for "
        "the top 20% and the rest (default: thirds of the interactions)",
    )

    def list_seeds(self, settings: Settings) -> list[int]:
        """Return `seeds` if it is a list, or else that many integers from `settings["seed"]`."""
        if isinstance(self.seeds, list):
            return self.seeds
        first_seed: Any = settings.get("seed", read_recbole_defaults()["seed"])
        if type(first_seed) is not int:
            return [first_seed]  # Building the config reports an invalid seed.
        return list(range(first_seed, first_seed + self.seeds))


class ComparePlan(SeededPlan):
    """The arguments of `compare`."""

    models: ModelEntries = Field(
        description="model names or module:Class; in YAML also entries with a label and keys"
    )
    baseline: str | None = Field(
        None, description="label of the baseline of the paired tests (default: the last model)"
    )
    datasets: DatasetEntries = Field(
        [], description="several datasets instead of --dataset; in YAML also with a label and keys"
    )
    tune: int | None = Field(
        None, ge=1, le=MAX_RUNS, description="number of tuning trials for each model"
    )


@dataclass(frozen=True)
class SweptModel:
    """One element of `curves`: a model, and the values of its one or two swept keys."""

    entry: PlanEntry
    grid: dict[str, list[Any]]


class SweepPlan(SeededPlan):
    """The arguments of `sweep`."""

    model: str | type | None = Field(None, description="model to sweep")
    param: str | Sequence[str] | None = Field(
        None, description="config key to sweep, or two keys for a grid"
    )
    values: Any = Field(None, description="values of the swept key; for a grid, one list per key")
    curves: list[dict[str, Any]] | None = Field(
        None, min_length=1, description="in YAML: several sweeps, each with a label and overrides"
    )
    baselines: ModelEntries = Field([], description="models to show as reference points")
    match_novelty: str | None = Field(
        None, description="select the most accurate setting that reaches this model's Nov"
    )
    bisect: bool = Field(
        False,
        description="run only the values that a bisection for match_novelty needs; "
        "they must be in order of increasing Nov",
    )

    def list_swept_models(self) -> list[SweptModel]:
        """Return the curves, with `model`, `param` and `values` as the defaults of each."""
        defaults = {"model": self.model, "param": self.param, "values": self.values}
        curves = [defaults | curve for curve in self.curves or [{}]]
        for curve in curves:
            if curve["model"] is None:
                curve["model"] = read_config_files(curve.get("config_files")).get("model")
            self._require_fields(curve, list(defaults))
        grids = [_parse_grid(curve.pop("param"), curve.pop("values")) for curve in curves]
        return list(map(SweptModel, parse_entries(curves), grids))


def _parse_grid(param: object, values: object) -> dict[str, list[Any]]:
    keys = [param] if isinstance(param, str) else list(map(str, parse_list(param)))
    value_lists = [values] if isinstance(param, str) else parse_list(values)
    if len(keys) not in (1, 2) or len(set(keys)) < len(keys):
        raise SpectralError(f"param must be one key or two distinct keys, got {keys}")
    if len(value_lists) != len(keys):
        raise SpectralError(
            f"values must have one list for each of the keys {keys}, got {len(value_lists)}"
        )
    if "seed" in keys:
        raise SpectralError("param must not be seed: use --seeds")
    grid = dict(zip(keys, map(parse_list, value_lists), strict=True))
    for key, key_values in grid.items():
        if not key_values or len(set(map(repr, key_values))) < len(key_values):
            raise SpectralError(
                f"the values of {key} must be a non-empty list without duplicates, got {key_values}"
            )
    return grid


class TunePlan(Plan):
    """The arguments of `tune`."""

    model: str | type = Field(description="model to tune")
    metric: Annotated[list[MetricKey], PlainValidator(_parse_objectives)] = Field(
        [], description="metric to optimize, or two for a Pareto front (default: valid_metric)"
    )
    constraint: Annotated[MetricConstraint | None, PlainValidator(MetricConstraint.parse)] = Field(
        None,
        description="limit on a metric: 'Nov@20 >= 0.58', or 'NDCG@20 >= 98%' of the baseline's",
    )
    baseline: Annotated[list[PlanEntry], PlainValidator(_parse_baseline)] = Field(
        [], description="model that a relative constraint refers to (default: the untuned model)"
    )
    space: Path | dict[str, Any] | None = Field(
        None, description="search space as a hyper.test file (default: that of the model)"
    )
    search: Literal["gp", "tpe", "random", "exhaustive"] | None = Field(
        None,
        description="gp, tpe, random or exhaustive (default: exhaustive if the trials cover the "
        "space, else gp for up to 100 trials, else tpe)",
    )
    trials: int | None = Field(
        None, ge=1, le=MAX_RUNS, description=f"number of trials (default: {DEFAULT_TRIALS})"
    )


class ReproductionPlan(Plan):
    """The arguments of `reproduce`."""

    out: Annotated[str, BeforeValidator(str)] = Field(
        "", description="output directory (default: results/PAPER)"
    )
    paper: Literal["psge", "adjnorm"] = Field(description="paper to reproduce")
    datasets: Annotated[list[str], BeforeValidator(parse_list)] = Field(
        [], description="datasets to run (default: all of the paper that are present)"
    )
    experiments: Annotated[list[str], BeforeValidator(parse_list)] = Field(
        [], description="experiments to run, with those that they need (default: all)"
    )


class SpectrumPlan(Options):
    """The arguments of `spectrum`."""

    rank: int = Field(256, ge=1, description="maximum number of singular values")
    depth: int = Field(4, ge=1, le=8, description="largest LightGCN depth whose filter is shown")
