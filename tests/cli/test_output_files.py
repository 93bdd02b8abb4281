"""Commands replace only files that they have written."""

import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest

from recbole_spectral import Recommender
from recbole_spectral.experiments.execution import worker
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.serving import batch_output, batch_requests
from tests.project_files import PROJECT_ROOT

FIXTURES = PROJECT_ROOT / "tests/fixtures/format-2"
CHECKPOINT = FIXTURES / "PSGE.pth"
DATA_FLAG = f"--data_path={FIXTURES / 'dataset'}"
DATASET_FLAGS = ["--dataset=toy", DATA_FLAG, "--use_gpu=False"]
DIRECTORY_COMMANDS = {
    "compare": ["--models=MostPop", *DATASET_FLAGS],
    "sweep": ["--model=PSGE", "--param=rank", "--values", 2, 3, *DATASET_FLAGS],
    "tune": ["--model=PSGE", "--trials=1", *DATASET_FLAGS],
    "front": [CHECKPOINT, DATA_FLAG],
    "spectrum": [CHECKPOINT],
}
FILE_COMMANDS = [
    ["recommend", CHECKPOINT, "--all", "--output", "result.csv"],
    ["recommend", CHECKPOINT, "--all", "--output", "result.parquet"],
    ["similar", CHECKPOINT, "--all", "--output", "result.jsonl"],
    ["export", CHECKPOINT, "--output", "result.npz"],
    ["evaluate", CHECKPOINT, DATA_FLAG, "--result_file", "result.json"],
]
RECOMMEND_ALL = ["recommend", CHECKPOINT, "--all", "--output", "out/"]


def write_user_file(name):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("user data")
    return path


def write_histories(name, user):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"user_id,item_id\n{user},i6\n")


def fail_second_shard(monkeypatch):
    write_frames = batch_output.write_frames

    def write_first_shard(frames, path):
        if path.name != "part-00000.parquet":
            raise OSError("disk full")
        write_frames(frames, path)

    monkeypatch.setattr(batch_output, "write_frames", write_first_shard)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("compare", "table.tex"),
        ("compare", "popularity.png"),
        ("sweep", "sweep.pdf"),
        ("tune", "test.json"),
        ("front", "front.png"),
        ("spectrum", "spectrum.csv"),
    ],
)
def test_collision_in_directory_fails_before_any_run(run_cli, monkeypatch, command, name):
    path = write_user_file(f"out/{name}")
    monkeypatch.setattr(worker, "run_jobs", lambda *_: pytest.fail("a run started"))

    status, _, stderr = run_cli(command, *DIRECTORY_COMMANDS[command], "--out=out")

    assert status == 1
    assert f"{path}: this command did not write it" in stderr
    assert path.read_text() == "user data"


@pytest.mark.parametrize("command", ["front", "spectrum"])
def test_locked_directory_is_rejected(run_cli, command):
    with lock_directory("out"):
        stderr = run_cli(command, *DIRECTORY_COMMANDS[command], "--out=out").stderr

    assert "another command is writing to out" in stderr


def test_tune_preserves_user_files_in_legacy_directory(run_cli):
    shutil.copytree(FIXTURES / "experiment", "out")
    paths = [write_user_file(f"out/{name}") for name in ("table.tex", "report.html", "sweep.pdf")]

    assert run_cli("tune", *DIRECTORY_COMMANDS["tune"], "--out=out").status == 0

    assert [path.read_text() for path in paths] == ["user data"] * 3
    assert not any(Path("out", name).exists() for name in ("table.md", "trade-off.pdf"))


@pytest.mark.parametrize(
    "arguments",
    [*FILE_COMMANDS, ["run", "--model=MostPop", *DATASET_FLAGS, "--result_file", "result.json"]],
    ids=lambda arguments: arguments[0],
)
def test_output_flag_does_not_replace_user_file(run_cli, arguments):
    path = write_user_file(arguments[-1])

    assert f"cannot replace {path.resolve()}" in run_cli(*arguments).stderr
    assert path.read_text() == "user data"


@pytest.mark.parametrize("arguments", FILE_COMMANDS, ids=lambda arguments: arguments[-1])
def test_output_flag_replaces_earlier_output(run_cli, arguments):
    assert run_cli(*arguments).status == 0
    assert run_cli(*arguments).status == 0
    # Imitate an output of release 0.4.0, which has no hidden record of its fingerprint.
    Path(f".{arguments[-1]}.record").unlink()
    assert run_cli(*arguments).status == 0


@pytest.mark.parametrize("source", ["days", "days/*.csv"])
@pytest.mark.parametrize("output", ["days/a.csv", "days/new.csv"])
def test_output_cannot_be_part_of_input(run_cli, source, output):
    write_histories("days/a.csv", "a")

    stderr = run_cli("recommend", CHECKPOINT, "--histories", source, "--output", output).stderr

    assert "an input of this command" in stderr
    assert Path("days/a.csv").read_text() == "user_id,item_id\na,i6\n"


@pytest.mark.parametrize("is_legacy", [False, True], ids=["manifest", "legacy"])
def test_output_directory_keeps_inode_mode_and_user_files(run_cli, monkeypatch, is_legacy):
    with monkeypatch.context() as patch:
        patch.setattr(batch_requests, "_MAX_SHARD_SIZE", 15)
        assert run_cli(*RECOMMEND_ALL).status == 0
    if is_legacy:  # Release 0.4.0 wrote the file `_stamp` instead of a manifest.
        Path("out/.lists.manifest").unlink()
        Path("out/_stamp").write_text("0" * 64)
    write_user_file("out/part-notes.xlsx")
    Path("out").chmod(0o700)
    inode = Path("out").stat().st_ino

    assert run_cli(*RECOMMEND_ALL).status == 0

    visible_names = {path.name for path in Path("out").glob("[!.]*")}
    assert visible_names == {"part-00000.parquet", "part-notes.xlsx"}
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o700
    # The directory itself must not be replaced, because it may be a mount point.
    assert Path("out").stat().st_ino == inode


def test_output_directory_does_not_replace_user_parquet_file(run_cli):
    path = write_user_file("out/part-00000.parquet")

    assert f"cannot replace {path}" in run_cli(*RECOMMEND_ALL).stderr
    assert path.read_text() == "user data"


def test_failure_preserves_previous_output(run_cli, monkeypatch):
    monkeypatch.setattr(batch_requests, "_MAX_SHARD_SIZE", 25)
    run_cli(*RECOMMEND_ALL)
    expected = pd.read_parquet("out")
    fail_second_shard(monkeypatch)

    assert "disk full" in run_cli(*RECOMMEND_ALL, "-k", 2).stderr

    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected)


@pytest.mark.parametrize("source", ["days", "days/*.csv"])
def test_shards_of_edited_input_are_not_resumed(run_cli, monkeypatch, source):
    monkeypatch.setattr(batch_requests, "_MAX_SHARD_SIZE", 1)
    write_histories("days/1.csv", "a")
    write_histories("days/2.csv", "c")
    arguments = ["recommend", CHECKPOINT, "--histories", source, "--output", "out/"]
    with monkeypatch.context() as patch:
        fail_second_shard(patch)
        assert "disk full" in run_cli(*arguments).stderr
    write_histories("days/1.csv", "b")

    assert run_cli(*arguments).status == 0

    expected = Recommender.load(CHECKPOINT).recommend_for({"b": ["i6"], "c": ["i6"]})
    columns = ["user_id", "item_id"]
    assert pd.read_parquet("out")[columns].to_dict("list") == expected[columns].to_dict("list")
