"""A job that exceeds the available memory raises SpectralError with a hint."""

import numpy as np
import psutil
import pytest
import torch

from recbole_spectral import SpectralError, run
from recbole_spectral.math import svd_cache
from recbole_spectral.runtime import memory
from recbole_spectral.runtime.devices import CPU


@pytest.mark.parametrize(
    ("name", "settings", "hint"),
    [
        ("PSGE", {"rank": 5}, "lower rank"),
        ("AdjNormSGL", {}, "lower embedding_size"),
        ("EASE", {}, "item_inter_num_interval"),
        ("MostPop", {}, "lower topk"),
    ],
    ids=["svd", "training", "item_weights", "evaluation"],
)
def test_job_exceeding_memory_is_rejected(toy_settings, monkeypatch, name, settings, hint):
    monkeypatch.setattr(memory, "measure_available_memory", lambda device: 10_000)

    with pytest.raises(SpectralError, match=hint):
        run(name, **toy_settings, **settings)


@pytest.mark.parametrize(
    ("name", "settings", "hint"),
    [
        ("AdjNormLightGCN", {"train_neg_sample_args.sample_num": 100_000}, "lower sample_num"),
        ("BPR", {"embedding_size": 10**6}, "lower embedding_size"),
        # The fit needs 0.4 GB, and its SVD only a tenth of that.
        ("AutoPSGE", {"dataset": "ml-100k"}, "lower rank"),
    ],
    ids=["negatives", "embeddings", "autopsge_candidates"],
)
def test_estimate_includes_largest_allocation(toy_settings, monkeypatch, name, settings, hint):
    monkeypatch.setattr(memory, "measure_available_memory", lambda device: 300_000_000)

    with pytest.raises(SpectralError, match=hint):
        run(name, **toy_settings | settings)


def test_available_memory_is_minimum_of_ulimit_and_container_limit(tmp_path, monkeypatch):
    usage = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (usage.vms + 4e8, -1), raising=False)
    assert memory.measure_available_memory(CPU) == pytest.approx(4e8, rel=0.2)

    (tmp_path / "limit").write_text(f"{usage.rss + 10**8}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    assert memory.measure_available_memory(CPU) == pytest.approx(1e8, rel=0.2)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"], ids=["v2", "v1"])
def test_cgroup_file_limits_available_memory(tmp_path, monkeypatch, name):
    paths = [tmp_path / path.relative_to("/sys/fs/cgroup") for path in memory._CONTAINER_LIMITS]
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", paths)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")

    assert memory.measure_available_memory(CPU) == pytest.approx(1e8, rel=0.2)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_allocation_failure_becomes_spectral_error(toy_settings, monkeypatch, allocate):
    monkeypatch.setattr(svd_cache, "compute_truncated_svd", lambda *args: allocate(10**16))

    with pytest.raises(SpectralError, match="more memory than is available"):
        run("PSGE", rank=5, **toy_settings)
