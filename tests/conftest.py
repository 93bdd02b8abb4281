"""Fixtures that isolate the tests from each other, shorten them, and provide small datasets."""

import recbole_spectral  # noqa: F401  It must be imported before torch and RecBole.

# isort: split
import gc
import logging
import os
import sys
from typing import NamedTuple

import duckdb
import pytest
from hypothesis import HealthCheck, settings
from recbole.evaluator import metrics_dict

from recbole_spectral.config.keys import CUSTOM_KEYS
from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.models.autopsge import feature_selection, response_fit
from recbole_spectral.recbole_plugin.evaluation.metrics import METRIC_REFERENCES
from tests import speedups
from tests.datasets import generate_pairs, write_dataset
from tests.shared_database import SharedDatabase

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def pytest_configure(config):
    """Limit each xdist worker to one thread. Libraries read the variable when they load."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # The garbage collector then skips the objects of the imported libraries.
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Isolate the working directory, sys.argv, logging and the registries, which runs modify."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["test"])
    monkeypatch.delenv("RECBOLE_SPECTRAL_TRUST_PICKLE", raising=False)
    root_logger = logging.getLogger()
    handlers = list(root_logger.handlers)
    level = root_logger.level
    registries = [MODEL_SPECS, CUSTOM_KEYS, METRIC_REFERENCES, metrics_dict]
    saved_entries = [dict(registry) for registry in registries]
    yield
    for registry, entries in zip(registries, saved_entries, strict=True):
        registry.clear()
        registry.update(entries)
    sys.modules.pop("mine", None)  # The module of `write_custom_module`.
    root_logger.handlers[:] = handlers
    root_logger.setLevel(level)


@pytest.fixture(scope="session")
def shared_database():
    return SharedDatabase()


@pytest.fixture(autouse=True)
def _reuse_database(request, shared_database, monkeypatch):
    """Make `duckdb.connect` reuse one instance, except for the tests of the readers in tests/io."""
    if request.path.parent.name != "io":
        monkeypatch.setattr(duckdb, "connect", shared_database.connect)
    yield
    shared_database.drop_schemas()


@pytest.fixture(autouse=True)
def _apply_speedups(request, monkeypatch):
    speedups.skip_seeding_of_absent_devices(monkeypatch)
    speedups.skip_synchronization_and_collection(monkeypatch)
    if request.path.name != "test_reading.py":
        speedups.cache_atomic_files(monkeypatch)
    if request.path.parent.name != "math":  # The tests of the solvers use the real function.
        speedups.cache_large_eigh(monkeypatch)


@pytest.fixture
def toy_settings():
    """The settings of a dataset of 60 users and 50 items."""
    return write_dataset(generate_pairs())


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process, and returns its `CommandResult`."""
    from recbole_spectral.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def skip_figures(monkeypatch):
    """Skip the report's figures, which dominate the time of a small experiment."""
    monkeypatch.setattr(
        "recbole_spectral.experiments.reporting.report._render_figures", lambda *args: {}
    )


@pytest.fixture
def short_autopsge_fit(monkeypatch):
    """Limit L-BFGS to a few iterations, for a test that does not need AutoPSGE's best fit."""
    monkeypatch.setattr(response_fit, "_SEARCH_ITERATIONS", 3)
    monkeypatch.setattr(response_fit, "_FINAL_ITERATIONS", 6)
    monkeypatch.setattr(feature_selection, "_MAX_ITERATIONS", 6)


@pytest.fixture
def cold_start_settings():
    """The settings of a dataset with repeated training rows, a cold user and a cold item."""
    pairs = generate_pairs()
    return write_dataset(
        pairs + pairs[:40], [("u1", "cold")], [("cold_user", "i3"), ("u2", "cold")]
    )
