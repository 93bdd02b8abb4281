"""Every file in configs/ loads. tests/experiments/test_reproduce.py runs those of the papers."""

import pytest

from recbole_spectral import compare
from recbole_spectral.config.keys import is_known_key
from recbole_spectral.config.values import read_config_files
from recbole_spectral.experiments.execution.runner import JobRunner
from recbole_spectral.experiments.plans import ComparePlan, SweepPlan
from recbole_spectral.recbole_plugin.config.building import build_config, serialize_config
from tests.project_files import PROJECT_ROOT

CONFIG_DIRECTORY = PROJECT_ROOT / "configs"
ALL_FILES = sorted([*CONFIG_DIRECTORY.glob("*.yaml"), *CONFIG_DIRECTORY.glob("*/*.yaml")])
TABLE_FILE = CONFIG_DIRECTORY / "table.yaml"
PAPER_FILES = [path for path in ALL_FILES if path.parent.name == "papers"]
SETTINGS_FILES = [path for path in ALL_FILES if path not in (TABLE_FILE, *PAPER_FILES)]


class PlanningFinishedError(Exception):
    """Stops an experiment before its first job. Its argument is the value to inspect."""


def get_stem(path):
    return path.stem


@pytest.mark.parametrize("path", SETTINGS_FILES, ids=get_stem)
def test_settings_file_round_trips_through_serialization(path):
    overrides = {} if path.parent.name == "datasets" else {"dataset": path.stem}

    settings = serialize_config(build_config({"model": "AdjNormSGL"} | overrides, [path]))

    assert settings["dataset"] == path.stem
    assert serialize_config(build_config({}, stored=settings)) == settings


@pytest.mark.parametrize("path", PAPER_FILES, ids=get_stem)
def test_paper_file_is_valid_plan(path):
    # The first line of each file is a comment that starts with its command.
    plan_class = {"# compare": ComparePlan, "# sweep": SweepPlan}[
        path.read_text().partition(":")[0]
    ]

    plan, settings = plan_class.from_settings(read_config_files(path))

    assert plan.out == f"results/{path.stem}"
    assert all(map(is_known_key, settings))


def test_results_table_plans_expected_run_counts(monkeypatch):
    def raise_with_run_counts(runner, jobs):
        raise PlanningFinishedError(runner.progress.left)

    monkeypatch.setattr(JobRunner, "run", raise_with_run_counts)

    with pytest.raises(PlanningFinishedError) as error:
        compare(datasets=["ml-100k"], config_files=[TABLE_FILE])

    (run_counts,) = error.value.args
    assert sorted(run_counts.values()) == [1, 1, 9, 9, 9, 9, 9]
