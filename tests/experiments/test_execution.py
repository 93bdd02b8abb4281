"""Runs in local workers and on a Dask cluster, and their behavior under failures."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from distributed import Client

from recbole_spectral import FailedRunsError, SpectralError, compare, evaluate, run, sweep
from recbole_spectral.experiments import planning
from recbole_spectral.experiments.execution import jobs, runner, worker
from recbole_spectral.io import fingerprint
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.runtime import executors
from recbole_spectral.serving import batch_requests
from tests.processes import create_forked_pool, kill_process, start_forked_python, to_flags
from tests.project_files import write_custom_module

SLOW_MODEL_SOURCE = """
import time
from recbole_spectral.models import PSGE
class Slow(PSGE):
    def create_user_scorer(self, users):
        if len(users) == 2:  # Delay only the shards, whose size the test sets to 2 users.
            time.sleep(0.1)
        return super().create_user_scorer(users)
"""
CLI_WITH_SMALL_SHARDS = """
import sys
from recbole_spectral.cli import main
from recbole_spectral.serving import batch_requests
batch_requests._MAX_SHARD_SIZE = 2
main.main(sys.argv[1:])
"""
FAST_SETTINGS = {"rank": 5, "epochs": 2, "out": "out"}
ENDLESS_PLAN = {"models": "BPR", "epochs": 10**6, "eval_step": 0}


def assert_metrics_equal(actual, expected):
    pattern = "@|^model|^seed"
    pd.testing.assert_frame_equal(actual.filter(regex=pattern), expected.filter(regex=pattern))


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def forked_workers(monkeypatch):
    """Allow two local workers, and fork them. The test of SIGTERM starts new interpreters."""
    monkeypatch.setattr(executors, "cpu_count", lambda: 2)
    monkeypatch.setattr(executors, "ProcessPoolExecutor", create_forked_pool)


@pytest.mark.usefixtures("forked_workers")
def test_worker_crash_does_not_fail_other_runs(toy_settings, monkeypatch):
    # This function is local, so that it is pickled by value and workers need not import the tests.
    def crash_on_most_pop_and_rank_3(group, output_directory):
        def run_jobs(batch, output_directory, original=worker.run_jobs):
            if batch[0].label == "MostPop" or batch[0].settings.get("rank") == 3:
                os._exit(9)
            return original(batch, output_directory)

        worker.run_jobs = run_jobs
        return runner._run_group(group, output_directory)

    monkeypatch.setattr(runner, "_run_group", crash_on_most_pop_and_rank_3)
    models = ["MostPop", "PSGE", {"model": "PSGE", "label": "low", "rank": 3}, "BPR"]

    with pytest.raises(
        FailedRunsError, match="MostPop, seed 2020: the worker process died"
    ) as failure:
        compare(models, jobs=2, **toy_settings, **FAST_SETTINGS)

    expected = compare(["PSGE", "BPR"], **toy_settings, **FAST_SETTINGS | {"out": "serial"})
    assert_metrics_equal(failure.value.results, expected)


def test_sigterm_terminates_workers(toy_settings):
    flags = to_flags(toy_settings | ENDLESS_PLAN | {"jobs": 2, "seeds": 2, "out": "out"})
    command = [sys.executable, "-m", "recbole_spectral", "compare", *flags]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: any(Path("out/runs").glob("*")))
            workers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
        _, stderr = process.communicate(timeout=60)  # The workers also have this pipe open.

    assert process.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in stderr
    assert workers
    wait_until(lambda: not any(map(is_alive, workers)))


@pytest.fixture
def cluster():
    """Start a scheduler without the plugin, and two workers without the user's module."""

    def start_dask(*arguments, hidden_module):
        options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        code = (
            f"import sys; sys.modules[{hidden_module!r}] = None; "
            "from dask.__main__ import main; main()"
        )
        process = start_forked_python("-c", code, *arguments, *options, "--scheduler-file=s.json")
        stack.callback(kill_process, process)
        return process

    def submit_compare(**settings):
        return threads.submit(compare, scheduler=client.scheduler.address, **settings)

    with ExitStack() as stack:
        scheduler = start_dask("scheduler", "--port", "0", hidden_module="recbole_spectral")
        worker_options = "--nthreads", "1", "--no-nanny", "--memory-limit", "0"
        workers = [start_dask("worker", *worker_options, hidden_module="mine") for _ in range(2)]
        threads = stack.enter_context(ThreadPoolExecutor(1))
        client = stack.enter_context(Client(scheduler_file="s.json", set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield SimpleNamespace(
            scheduler=scheduler, workers=workers, client=client, submit_compare=submit_compare
        )


def test_shards_resume_after_worker_and_client_are_killed(
    toy_settings, cluster, run_cli, monkeypatch
):
    def read_shard_mtimes():
        paths = Path("sharded").glob(".*unfinished/part-*")
        return {path.name: path.stat().st_mtime_ns for path in paths}

    write_custom_module(SLOW_MODEL_SOURCE)
    checkpoint = run("mine:Slow", rank=5, **toy_settings).checkpoint
    monkeypatch.setattr(batch_requests, "_MAX_SHARD_SIZE", 2)
    address = cluster.client.scheduler.address
    command = "recommend", checkpoint, "--all", "--model", "mine:Slow", "--novelty_price", "0.2"
    cluster_command = *command, "--output", "sharded/", "--scheduler", address

    client = start_forked_python("-c", CLI_WITH_SMALL_SHARDS, *cluster_command)
    try:
        wait_until(lambda: len(read_shard_mtimes()) > 2)
        cluster.workers[0].kill()
        shard_count = len(read_shard_mtimes())
        wait_until(lambda: len(read_shard_mtimes()) > shard_count + 4)
    finally:
        kill_process(client)

    mtimes = read_shard_mtimes()
    assert len(mtimes) < 30  # The client was killed before all 60 users / 2 shards were written.
    assert not any(Path("sharded").glob("part-*"))
    assert run_cli(*cluster_command)[0] == 0
    assert run_cli(*command, "--output", "single.parquet")[0] == 0
    pd.testing.assert_frame_equal(pd.read_parquet("sharded"), pd.read_parquet("single.parquet"))
    assert {name: Path("sharded", name).stat().st_mtime_ns for name in mtimes} == mtimes

    monkeypatch.setattr("recbole_spectral.experiments.run._USERS_PER_SHARD", 25)
    for path in (checkpoint, run("BPR", epochs=1, **toy_settings).checkpoint):
        assert evaluate(path, scheduler=address).test_result == evaluate(path).test_result


@pytest.mark.usefixtures("forked_workers")
def test_shards_in_local_workers_equal_one_process(toy_settings, run_cli, monkeypatch):
    monkeypatch.setattr(batch_requests, "_MAX_SHARD_SIZE", 7)
    checkpoint = run("PSGE", rank=5, **toy_settings).checkpoint
    command = "similar", checkpoint, "--all", "--output"

    # The second command must replace the output of the first.
    assert run_cli(*command, "sharded/", "-k", 30)[0] == 0
    assert run_cli(*command, "sharded", "--jobs", 2)[0] == 0
    assert run_cli(*command, "single.parquet")[0] == 0

    pd.testing.assert_frame_equal(pd.read_parquet("sharded"), pd.read_parquet("single.parquet"))
    _, _, stderr = run_cli("evaluate", checkpoint, "--jobs", 2, "--metrics", "GAUC")
    assert "top-K metrics" in stderr


def test_cluster_tolerates_lost_worker_and_reports_total_loss(toy_settings, cluster, monkeypatch):
    write_custom_module()
    plan = toy_settings | FAST_SETTINGS
    # `write_custom_module` defines the model Halved and the metric Rare.
    plan |= {"models": ["PSGE", "AdjNormLightGCN", "mine:Halved"], "seeds": 3}
    plan |= {"metrics": ["NDCG", "mine:Rare"]}
    first_worker, second_worker = cluster.workers
    address_by_pid = {pid: address for address, pid in cluster.client.run(os.getpid).items()}

    def is_first_worker_busy():
        return cluster.client.processing()[address_by_pid[first_worker.pid]]

    future = cluster.submit_compare(**plan)
    wait_until(lambda: any(Path("out/runs").glob("*.npz")) and is_first_worker_busy())
    first_worker.kill()
    expected = compare(**plan | {"out": "local"})
    assert_metrics_equal(future.result(timeout=120), expected)

    monkeypatch.setattr(executors, "_WORKER_TIMEOUT_SECONDS", 1)
    future = cluster.submit_compare(out="no_workers", **toy_settings, **ENDLESS_PLAN)
    wait_until(lambda: any(Path("no_workers/runs").glob("*")))
    second_worker.kill()
    with pytest.raises(SpectralError, match="no worker for 1 s"):
        future.result(timeout=60)

    future = cluster.submit_compare(out="no_scheduler", **toy_settings, **ENDLESS_PLAN)
    wait_until(Path("no_scheduler/.lock").exists)
    cluster.scheduler.kill()
    with pytest.raises(SpectralError, match="was lost"):
        future.result(timeout=60)


def test_worker_rejects_job_with_other_versions(toy_settings, tmp_path):
    job = jobs.Job.from_config("BPR", planning.build_job_config(toy_settings | {"model": "BPR"}))
    job = replace(job, versions=job.versions | {"torch": "0.1"})

    (outcome,) = worker.run_jobs([job], tmp_path)

    assert "must have torch 0.1" in outcome.error


def test_edit_of_package_invalidates_stored_run(toy_settings, monkeypatch, tmp_path):
    def clear_fingerprint_caches():
        fingerprint.compute_package_fingerprint.cache_clear()
        jobs.get_library_versions.cache_clear()

    source_path = tmp_path / "package/models/psge.py"
    source_path.parent.mkdir(parents=True)
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", tmp_path / "package")
    run_keys = []

    for code in ("a = 1", "a = 1", "a = 2"):
        source_path.write_text(code)
        clear_fingerprint_caches()
        run_keys.append(compare("MostPop", out="out", **toy_settings)["run"][0])
    clear_fingerprint_caches()

    assert run_keys[1] == run_keys[0]
    assert run_keys[2] != run_keys[0]


def test_invalid_beta_tilde_does_not_fail_other_jobs(toy_settings):
    with pytest.raises(FailedRunsError, match=r"1 of the runs failed.*beta_tilde=50") as failure:
        sweep("PSGE", "beta_tilde", [0, 50, 0.2], rank=5, out="out", **toy_settings)

    assert list(failure.value.results["beta_tilde"]) == [0, 0.2]


def test_locked_output_directory_is_rejected_until_released(toy_settings):
    with lock_directory("out"), pytest.raises(SpectralError, match="another command is writing to"):
        compare("MostPop", out="out", **toy_settings)

    assert len(compare("MostPop", out="out", **toy_settings)) == 1


def test_full_disk_is_reported_without_traceback(toy_settings, run_cli, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", raise_no_space)

    status, _, stderr = run_cli("compare", "--models=MostPop", "--out=out", *to_flags(toy_settings))

    assert status == 1
    assert stderr.endswith("No space left\n")
    assert "Traceback" not in stderr
