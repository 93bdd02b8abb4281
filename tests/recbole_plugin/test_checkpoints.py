"""Saving, loading and resuming runs, and the dataset and loader caches."""

import errno
import gc
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
from pathlib import Path

import hypothesis
import pandas as pd
import pytest
import torch
from hypothesis import strategies as st
from recbole.config import Config
from recbole.quick_start import load_data_and_model
from recbole.trainer import Trainer

from recbole_spectral import Recommender, SpectralError, evaluate, run
from recbole_spectral.checkpoint import pickles
from recbole_spectral.experiments.run import build_run_config
from recbole_spectral.recbole_plugin.checkpoint import saving
from recbole_spectral.recbole_plugin.checkpoint.state import (
    read_run_checkpoint,
    require_same_splits,
)
from recbole_spectral.recbole_plugin.data.preparation import load_data
from tests import speedups
from tests.datasets import generate_pairs, list_raw_pairs, write_dataset
from tests.model_helpers import (
    BUNDLED_MODELS,
    build_model,
    compute_all_scores,
    fit_trainer,
    get_small_settings,
)
from tests.processes import run_forked_python
from tests.project_files import PROJECT_ROOT

FORMAT_1_DIRECTORY = PROJECT_ROOT / "tests/fixtures/format-1"
MARKER_PATH = Path("unpickled")


class UnpickleMarker:
    """Unpickling an instance creates the file `MARKER_PATH`."""

    def __reduce__(self):
        return Path.touch, (MARKER_PATH,)


@pytest.fixture
def checkpoint_path(toy_settings):
    return Path(run("PSGE", rank=5, **toy_settings).checkpoint)


def clear_trusted_files():
    """Treat the files that this process has written as those of another process."""
    pickles._trusted.clear()


@pytest.mark.usefixtures("short_autopsge_fit")
@hypothesis.settings(max_examples=15)
@hypothesis.given(
    name=st.sampled_from([name for name in BUNDLED_MODELS if name != "ContentCosine"]),
    seed=st.integers(0, 99),
    refit=st.booleans(),
    infix=st.text("é=\"'x ", max_size=3),
)
def test_checkpoint_round_trips_as_plain_data(name, seed, refit, infix):
    pairs = [
        (f"u{infix}{user}", f"i{infix}{item}") for user, item in generate_pairs(20, 30, seed=seed)
    ]
    settings = write_dataset(pairs) | get_small_settings(name)
    trainer, loaders = fit_trainer(name, seed=seed, refit=refit, **settings)
    expected_result = trainer.evaluate(loaders.test)
    clear_trusted_files()

    checkpoint = torch.load(trainer.saved_model_file, weights_only=True)
    _, model, *_ = load_data_and_model(trainer.saved_model_file)

    offsets, items = checkpoint["histories"]["train"].values()
    stored_pairs = [
        (user, checkpoint["item_ids"][item])
        for row, user in enumerate(checkpoint["user_ids"])
        for item in items[offsets[row] : offsets[row + 1]]
    ]
    assert sorted(stored_pairs) == sorted(list_raw_pairs(loaders.train.dataset))
    assert json.loads(json.dumps(checkpoint["config"]))["seed"] == seed
    assert torch.equal(compute_all_scores(model), compute_all_scores(trainer.model))
    assert evaluate(trainer.saved_model_file).test_result == expected_result


def test_checkpoint_loads_in_other_process_and_directory(checkpoint_path, monkeypatch):
    expected = evaluate(checkpoint_path, metrics="Nov", topk=3).test_result["nov@3"]
    Path("other").mkdir()
    monkeypatch.chdir("other")
    code = f"""
from recbole.data import create_dataset
import recbole_spectral
from recbole.quick_start import load_data_and_model
from recbole.trainer import Trainer
assert hasattr(create_dataset, "__wrapped__")
config, model, *_, test = load_data_and_model({str(checkpoint_path)!r})
config["metrics"] = ["Nov"]
config["topk"] = [3]
print(Trainer(config, model).evaluate(test, load_best_model=False)["nov@3"])
"""

    stdout = run_forked_python("-c", code)

    # RecBole's colored logging can append an ANSI reset code to the output.
    assert float(stdout.split()[0].removesuffix("\x1b[0m")) == expected


def test_format_1_reproduces_results():
    expected_results = json.loads((FORMAT_1_DIRECTORY / "results.json").read_text())

    for name, expected in expected_results.items():
        result = evaluate(FORMAT_1_DIRECTORY / f"{name}.pth", data_path=FORMAT_1_DIRECTORY)

        assert result.test_result == pytest.approx(expected, abs=1e-3)


def test_checkpoint_without_newer_keys_is_resumable_and_servable():
    path = Path("saved/AdjNormSGL-old.pth")
    checkpoint = torch.load(FORMAT_1_DIRECTORY / "AdjNormSGL.pth")
    assert "debias" not in checkpoint["config"]
    checkpoint["config"] |= {"data_path": str(FORMAT_1_DIRECTORY), "checkpoint_dir": "saved"}
    pickles.save_file(checkpoint, path)

    _, resume_path = build_run_config(checkpoint["config"], [], resume=True)
    recommender = Recommender.load(path)

    assert resume_path == path
    assert len(recommender.recommend(recommender.users[0], 3)) == 3


@pytest.mark.parametrize(
    ("debias", "equivalent_options"),
    [("pc", {"debias": "pc", "debias_strength": 1}), ("degdrop", {})],
    ids=["pc", "degdrop"],
)
def test_format_1_debiasing_keeps_original_scores(debias, equivalent_options):
    path = FORMAT_1_DIRECTORY / "AdjNormSGL.pth"
    checkpoint = torch.load(path)
    checkpoint["config"]["debias"] = debias
    torch.save(checkpoint, "format-1.pth")

    Recommender.load("format-1.pth").save("migrated.pth")

    assert torch.load("migrated.pth")["format_version"] == 3
    expected = compute_all_scores(Recommender.load(path, **equivalent_options).model)
    for name in ("format-1.pth", "migrated.pth"):
        assert torch.equal(compute_all_scores(Recommender.load(name).model), expected)


def test_moved_dataset_is_accepted_and_changed_dataset_is_rejected(checkpoint_path):
    expected = evaluate(checkpoint_path).test_result
    Path("dataset").rename("moved")

    assert evaluate(checkpoint_path, data_path="moved").test_result == expected

    write_dataset(sorted(generate_pairs()))

    with pytest.raises(SpectralError, match="no longer produces the split"):
        load_data_and_model(checkpoint_path)


def load_splits_without_ids(inverted_split=None):
    """Return pre-split rows of (price, label), with the labels of `inverted_split` inverted."""
    rows_by_split = (
        [(price, int(price % 2 != (name == inverted_split))) for price in range(4)]
        for name in ("train", "valid", "test")
    )
    settings = write_dataset(*rows_by_split, header="price:float\tlabel:float")
    settings |= {"USER_ID_FIELD": None, "ITEM_ID_FIELD": None, "load_col": {"inter": "*"}}
    return load_data(Config("FM", config_dict=settings)).splits


@pytest.mark.parametrize("split_name", ["train", "valid", "test"])
def test_changed_split_without_ids_is_rejected(split_name):
    checkpoint = {"fingerprint": load_splits_without_ids().fingerprint}
    require_same_splits(checkpoint, load_splits_without_ids())

    with pytest.raises(SpectralError, match="no longer produces the split"):
        require_same_splits(checkpoint, load_splits_without_ids(split_name))


def test_release_0_4_0_fingerprint_without_ids_matches():
    checkpoint = {"fingerprint": "e148dcde902f4372f8a83de2aea3d8fe07ca85eaae70b12d021c5f7c23d6a210"}

    require_same_splits(checkpoint, load_splits_without_ids())

    with pytest.raises(SpectralError, match="no longer produces the split"):
        require_same_splits(checkpoint, load_splits_without_ids("test"))


def test_evaluate_can_override_beta_tilde_but_not_alpha(checkpoint_path, toy_settings):
    expected = run("PSGE", rank=5, beta_tilde=0, **toy_settings).test_result

    assert evaluate(checkpoint_path, beta_tilde=0).test_result == expected
    with pytest.raises(SpectralError, match=r"checkpoint's alpha is 0\.3"):
        evaluate(checkpoint_path, alpha=0.5)


def test_invalid_checkpoint_error_states_cause(checkpoint_path):
    path = Path("invalid.pth")
    original = checkpoint_path.read_bytes()
    corrupted = original.replace(b"checkpoint_dir", b"checkpoint_dor")
    for content in (b"", b"text", original[:-30], original[: len(original) // 2], corrupted):
        path.write_bytes(content)
        with pytest.raises(SpectralError, match="truncated, damaged or not a checkpoint"):
            load_data_and_model(path)

    newer_checkpoint = torch.load(checkpoint_path) | {"format_version": 4}
    for content, message in (
        ({"a": 1}, "not a checkpoint of"),
        ([1], "not a"),
        (newer_checkpoint, "version 4"),
    ):
        torch.save(content, path)
        with pytest.raises(SpectralError, match=message):
            load_data_and_model(path)

    with pytest.raises(SpectralError, match="no checkpoint at"):
        load_data_and_model("missing.pth")


def test_pickle_of_other_process_requires_trust(toy_settings, monkeypatch, run_cli):
    result = run("BPR", epochs=1, **toy_settings)
    assert evaluate(result.checkpoint).test_result == result.test_result

    clear_trusted_files()

    with pytest.raises(SpectralError, match="--trust_pickle"):
        load_data_and_model(result.checkpoint)
    assert load_data_and_model(result.checkpoint, trust_pickle=True)
    assert run_cli("evaluate", "--trust_pickle", result.checkpoint)[0] == 0
    monkeypatch.setenv(pickles.TRUST_VARIABLE, "1")
    assert load_data_and_model(result.checkpoint)


def test_untrusted_checkpoint_is_not_unpickled(run_cli):
    torch.save(UnpickleMarker(), "untrusted.pth")

    status, _, _ = run_cli("evaluate", "untrusted.pth")

    assert status == 1
    assert not MARKER_PATH.exists()


def test_stored_trust_pickle_is_ignored(checkpoint_path):
    Path("cache.pth").write_bytes(pickle.dumps(UnpickleMarker()))
    checkpoint = torch.load(checkpoint_path)
    checkpoint["config"] |= {"trust_pickle": True, "dataset_save_path": "cache.pth"}
    torch.save(checkpoint, checkpoint_path)

    with pytest.raises(SpectralError, match="--trust_pickle"):
        evaluate(checkpoint_path)

    assert not MARKER_PATH.exists()


@pytest.mark.parametrize("key", ["save_dataset", "save_dataloaders"])
def test_cache_is_used_only_if_enabled_current_and_trusted(toy_settings, key, caplog):
    def load_train_split(**overrides):
        return build_model("BPR", **toy_settings | {key: True} | overrides)[1].train.dataset

    train = load_train_split()
    (cache_path,) = Path("saved").iterdir()
    modification_time = cache_path.stat().st_mtime_ns

    assert list_raw_pairs(load_train_split()) == list_raw_pairs(train)
    assert cache_path.stat().st_mtime_ns == modification_time
    assert len(load_train_split(eval_args={"split": {"RS": [2, 1, 1]}})) < 0.7 * len(train)

    write_dataset(generate_pairs(30))

    assert load_train_split().user_num == 31

    cache_path.write_bytes(pickle.dumps(UnpickleMarker()))
    load_train_split(**{key: False})
    load_train_split()

    assert not MARKER_PATH.exists()
    assert "--trust_pickle" in caplog.text


def test_checkpoint_names_are_unique(toy_settings):
    config, _, model = build_model("BPR", **toy_settings)

    names = {Trainer(config, model).saved_model_file for _ in range(20)}

    assert len(names) == 20


def test_trainer_tolerates_concurrent_directory_creation(toy_settings, monkeypatch):
    config, _, model = build_model("BPR", **toy_settings)
    # Simulate another process that creates the directory directly after an existence check.
    Path("saved").mkdir()
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path != "saved" and exists(path))

    trainer = Trainer(config, model)

    assert Path(trainer.saved_model_file).parent == Path("saved")


def test_full_disk_preserves_previous_checkpoint(toy_settings, monkeypatch):
    trainer, _ = fit_trainer("AdjNormLightGCN", epochs=1, **toy_settings)
    expected = Path(trainer.saved_model_file).read_bytes()

    def fail_after_partial_write(content, file):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", fail_after_partial_write)

    with pytest.raises(SpectralError, match="No space left"):
        trainer._save_checkpoint(1)

    assert [path.read_bytes() for path in Path("saved").iterdir()] == [expected]


def test_overwriting_checkpoint_preserves_permissions(checkpoint_path):
    checkpoint_path.chmod(0o600)

    Recommender.load(checkpoint_path).save(checkpoint_path)

    assert checkpoint_path.stat().st_mode & 0o777 == 0o600


def read_weights(result):
    return read_run_checkpoint(result.checkpoint, trust_pickle=True)["state_dict"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("AdjNormSGL", {}, id="no_refit"),
        pytest.param("AdjNormLRGCCF", {"eval_args.mode": "uni10", "refit": True}, id="sampled"),
        pytest.param("AdjNormLightGCN", {"eval_step": 0, "refit": True}, id="no_validation"),
        pytest.param("LightGCN", {"refit": True}, id="builtin_model"),
    ],
)
def test_resuming_any_checkpoint_matches_uninterrupted_run(
    toy_settings, monkeypatch, name, overrides
):
    settings = toy_settings | get_small_settings("AdjNorm") | overrides
    settings |= {"epochs": 8, "stopping_step": 3}
    write_checkpoint = saving.write_checkpoint
    copied_paths = []

    def write_and_copy(trainer, epoch, path):
        write_checkpoint(trainer, epoch, path)
        copied_paths.append(shutil.copy(path, f"copy-{len(copied_paths)}.pth"))

    with monkeypatch.context() as patches:
        patches.setattr(saving, "write_checkpoint", write_and_copy)
        expected = run(name, **settings)
    assert len(copied_paths) > 1

    for path in copied_paths:
        resumed = run(resume=path, trust_pickle=True)

        assert resumed.best_valid_result == expected.best_valid_result
        assert resumed.test_result == expected.test_result
        torch.testing.assert_close(read_weights(resumed), read_weights(expected), atol=0, rtol=0)


def run_with_cpu_limit(settings, cpu_seconds, is_interrupt):
    """Run until the process has used `cpu_seconds`, which does not depend on the system load.

    By default SIGPROF terminates a process immediately, as SIGKILL does. With `is_interrupt` it
    raises KeyboardInterrupt instead, as SIGINT does.
    """
    signal.signal(signal.SIGPROF, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    run(**settings)


def fork_run(settings, cpu_seconds=0, is_interrupt=False):
    """Run in a forked process, and return its exit code. A `cpu_seconds` of 0 sets no limit."""
    context = multiprocessing.get_context("fork")
    process = context.Process(target=run_with_cpu_limit, args=(settings, cpu_seconds, is_interrupt))
    process.start()
    process.join()
    return process.exitcode


def get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def kill_and_resume_runs(settings):
    """Kill 20 runs at random times, and check that each resumes to the uninterrupted result.

    Each run is forked from this process, so that none spends its time on imports or compilation.
    """
    torch.set_num_threads(1)  # A forked process cannot use the OpenMP threads of its parent.
    speedups.skip_seeding_of_absent_devices(pytest.MonkeyPatch())
    expected = run(**settings)
    gc.freeze()  # A collection in a forked process would copy the pages of all objects.
    initial_cpu_seconds = get_child_cpu_seconds()
    assert fork_run(settings) == 0
    cpu_seconds = get_child_cpu_seconds() - initial_cpu_seconds
    generator = random.Random(0)
    resumed_count = 0
    for index in range(20):
        directory = Path(f"killed-{index}").absolute()
        settings["checkpoint_dir"] = str(directory)
        exit_code = fork_run(settings, generator.uniform(0, cpu_seconds), index % 4 == 0)
        # Reading a partial file raises an error.
        checkpoints = [read_run_checkpoint(path) for path in directory.glob("*.pth")]
        resumed_count += bool(exit_code and checkpoints)

        resumed = run(resume=True, **settings)

        assert resumed.best_valid_result == expected.best_valid_result
        assert resumed.test_result == expected.test_result
        assert len(list(directory.glob("*.pth"))) == 1
    assert resumed_count >= 4, f"only {resumed_count} runs were killed after their first checkpoint"


def test_run_killed_at_random_time_resumes_exactly(toy_settings):
    settings = toy_settings | get_small_settings("AdjNormSGL")
    settings |= {"model": "AdjNormSGL", "epochs": 5, "refit": True}
    code = f"import recbole_spectral, {__name__} as module; module.kill_and_resume_runs({settings})"

    run_forked_python("-c", code)


def test_resume_skips_truncated_and_serving_checkpoints(checkpoint_path, toy_settings):
    Path("saved/PSGE-truncated.pth").write_bytes(checkpoint_path.read_bytes()[:500])
    frame = pd.DataFrame(generate_pairs(), columns=["user", "item"])
    Recommender.fit(frame, rank=5).save("saved/PSGE-serving.pth")

    result = run("PSGE", rank=5, resume=True, **toy_settings)

    assert result.checkpoint == str(checkpoint_path)
