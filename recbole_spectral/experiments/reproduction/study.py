"""The base class of a paper's experiments on one dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from recbole_spectral.config.values import Settings, overlay_settings, read_config_files
from recbole_spectral.experiments.compare import Comparison
from recbole_spectral.experiments.execution.jobs import FinishedJob
from recbole_spectral.experiments.plans import ComparePlan, SweepPlan
from recbole_spectral.experiments.reporting.summary import ExperimentResult
from recbole_spectral.experiments.reproduction.claims import Claim, evaluate_claim
from recbole_spectral.experiments.sweep import Sweep

_CONFIG_DIRECTORY = Path(__file__).parent


def read_dataset_config(dataset: str) -> Settings:
    """Read the bundled config of a dataset."""
    return read_config_files(_CONFIG_DIRECTORY / "datasets" / f"{dataset}.yaml")


def read_plan_config(name: str) -> Settings:
    """Read a bundled plan of `compare` or `sweep`."""
    return read_config_files(_CONFIG_DIRECTORY / "papers" / f"{name}.yaml")


class Study(ABC):
    """The experiments of one paper on one dataset. Later ones use the selections of earlier ones.

    Args:
        dataset: A key of `experiments_by_dataset`.
        settings: The user's config keys, which override the bundled ones.
        output_directory: Each experiment writes its report to a subdirectory.

    Attributes:
        title: The name of the paper.
        experiments_by_dataset: The names of the experiments, in the order in which they run.
        prerequisites: By experiment, the experiments whose results it needs.
        claims: By experiment, the claims that it tests.
        results: The result of each finished experiment, which the caller adds.
    """

    title: ClassVar[str]
    experiments_by_dataset: ClassVar[Mapping[str, Sequence[str]]]
    prerequisites: ClassVar[Mapping[str, Sequence[str]]]
    claims: ClassVar[Mapping[str, Sequence[Claim]]]

    def __init__(self, dataset: str, settings: Settings, output_directory: Path) -> None:
        self.dataset = dataset
        self.results: dict[str, ExperimentResult] = {}
        self._settings = settings
        self._output_directory = output_directory

    @abstractmethod
    def build_plan(self, experiment: str) -> Settings:
        """Return an experiment's plan. It has defaults for the values that are not yet selected."""

    def list_experiments(self, requested: Sequence[str]) -> list[str]:
        """List the `requested` experiments with their prerequisites, or all if there are none."""
        available = self.experiments_by_dataset[self.dataset]
        included = set(requested or available).intersection(available)
        for experiment in reversed(available):
            if experiment in included:
                included.update(self.prerequisites.get(experiment, ()))
        return [experiment for experiment in available if experiment in included]

    def create_experiment(self, experiment: str) -> Comparison | Sweep:
        """Validate an experiment. Its runs have no checkpoints, so experiments can share them."""
        settings = overlay_settings(
            read_dataset_config(self.dataset),
            self.build_plan(experiment),
            self._settings,
            {"out": self._output_directory / experiment},
        )
        if "models" in settings:
            return Comparison(*ComparePlan.from_settings(settings), keeps_checkpoints=False)
        return Sweep(*SweepPlan.from_settings(settings), validates=True)

    def get_reference_runs(self) -> Sequence[FinishedJob]:
        """Return the argument of that name of `evaluate_claim`."""
        return ()

    def iter_claim_rows(self, experiment: str) -> Iterator[dict[str, Any]]:
        """Yield the rows of claims.csv for a finished experiment."""
        runs = self.results[experiment].runs
        for claim in self.claims.get(experiment, ()):
            for row in evaluate_claim(claim, runs, self.get_reference_runs()):
                yield {"dataset": self.dataset, "experiment": experiment} | row
