"""The commands `run`, `evaluate` and `models`, and the reporting of invalid arguments."""

import json
import socket
from itertools import pairwise
from pathlib import Path

import pytest

from recbole_spectral import evaluate, run
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.main import COMMANDS, main
from tests.model_helpers import BUNDLED_MODELS, get_small_settings
from tests.processes import run_forked_python, to_flags
from tests.project_files import PROJECT_ROOT

RESULT_FLAG = "--result_file=out/result.json"
LIGHTGCN_SETTINGS = {"model": "AdjNormLightGCN"} | get_small_settings("AdjNorm")


def read_result():
    return json.loads(Path("out/result.json").read_text())


def test_script_runs_model_from_config_files():
    Path("a.yaml").write_text("model: PSGE\nrank: 5\n")
    Path("b.yaml").write_text("dataset: ml-100k\n")
    arguments = ["--config_files", "a.yaml b.yaml", "--rank=20", RESULT_FLAG]

    stdout = run_forked_python(PROJECT_ROOT / "run_recbole.py", *arguments)

    result = read_result()
    test_result = result["test_result"]
    metrics = [f"{name}@10" for name in ("recall", "mrr", "ndcg", "hit", "precision", "nov", "pru")]
    assert list(test_result) == metrics
    assert list(result["best_valid_result"]) == metrics
    assert test_result == run("PSGE", "ml-100k", rank=20).test_result
    assert test_result["recall@10"] > 2 * run("MostPop", "ml-100k").test_result["recall@10"]
    assert set(result["seconds"]) == {"load", "build", "fit", "valid", "test"}
    assert Path(result["checkpoint"]).is_file()
    (novelty_line,) = (line for line in stdout.splitlines() if line.startswith("Nov@10"))
    assert float(novelty_line.split()[-1]) == test_result["nov@10"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run -d toy -m PSGE --rank=-3", "rank must be at least 1, got -3"),
        ("run -d toy -m PSGE --rank=50", "below the number of users (60) and of items (50)"),
        ("run -d toy -m PSGE --rank=5 --topk=51", "toy has 50 items"),
        ("run -d toy -m Nothing", "unknown model Nothing"),
        ("run -d toy -m AdjNormSGL --r inf", "finite"),
        ("run -d toy -m AdjNormSGL --r 500", "beyond float32"),
        ("run -d toy", "model is required"),
        ("run -d toy -m PSGE stray", "unrecognized arguments: stray"),
        ("run -d toy -m PSGE --result_fil=x", "did you mean result_file"),
        ("run -d toy -m PSGE --result_file=dataset", "not a regular file"),
        ("run -d toy -m PSGE --config_files=absent.yaml", "no config file at absent.yaml"),
        ("run -d toy -m PSGE --rank=2 --rank=3", "set twice"),
        ("run -d toy -m PSGE --nproc=0", "nproc"),
        ("run -d toy -m MostPop --eval_args.order=TO", "needs the column timestamp"),
        ("evaluate a.pth --result_file a.pth", "an input of this command"),
        ("rn", "did you mean run"),
    ],
)
@pytest.mark.usefixtures("toy_settings")
def test_invalid_input_prints_one_line_error(run_cli, command_line, message):
    status, stdout, stderr = run_cli(*command_line.split())

    assert status == 1
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr


def test_evaluate_computes_new_metrics(run_cli, toy_settings):
    checkpoint = run("PSGE", rank=5, **toy_settings).checkpoint
    expected = run("PSGE", rank=5, metrics=["MAP", "PRU"], topk=[3, 7], **toy_settings)
    arguments = ["--metrics", "MAP", "PRU", "--topk", 3, 7, "--result_file", "out/result.json"]

    status, _, _ = run_cli("evaluate", checkpoint, *arguments)

    assert status == 0
    assert read_result()["test_result"] == expected.test_result


def test_resume_with_more_epochs_equals_uninterrupted_run(run_cli, toy_settings):
    settings = toy_settings | LIGHTGCN_SETTINGS | {"eval_step": 0}
    longer_settings = settings | {"epochs": 4}
    checkpoint = run(**settings).checkpoint

    _, _, stderr = run_cli("run", "--resume", *to_flags(longer_settings), RESULT_FLAG)

    assert "from epoch 2" in stderr
    assert read_result()["checkpoint"] == checkpoint
    assert read_result()["test_result"] == run(**longer_settings).test_result


@pytest.mark.parametrize("argv", [["--help"], ["run", "--help"]], ids=["root", "run"])
def test_help_includes_model_list(run_cli, capsys, argv):
    _, model_list, _ = run_cli("models")

    with pytest.raises(SystemExit, match="0"):
        main(argv)

    assert model_list in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_has_help_text(monkeypatch, command):
    parsers = []
    monkeypatch.setattr(CommandParser, "print_help", lambda parser: parsers.append(parser))

    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])

    (parser,) = parsers
    # A field without a description would produce the text "None".
    assert [action.dest for action in parser._actions if str(action.help).startswith("None")] == []


def test_model_list_includes_every_key(run_cli):
    _, model_list, _ = run_cli("models")

    # The table of a model's keys follows the paragraph with its name.
    paragraphs = model_list.split("\n\n")
    tables = {heading.partition(":")[0]: table for heading, table in pairwise(paragraphs)}
    for name, model_class in BUNDLED_MODELS.items():
        keys = [row.split()[0] for row in tables[name].splitlines()[2:]]
        assert keys == list(model_class.options_class.model_fields)


@pytest.mark.parametrize(
    "row",
    [
        "drop_ratio 0.1 number >= 0, < 1",
        "debias unset ns, reg, ppnw, pc, degdrop, macr",
        "WEIGHT_FIELD unset string",
        "extra_keys [] list",
    ],
    ids=["bounds", "choices", "string", "list"],
)
def test_model_list_states_default_and_range(run_cli, row):
    _, model_list, _ = run_cli("models")

    assert row in " ".join(model_list.split())


def test_two_processes_train_one_model(toy_settings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    settings = toy_settings | LIGHTGCN_SETTINGS | {"refit": True, "train_batch_size": 4096}
    arguments = ["--nproc=2", "--ip=127.0.0.1", f"--port={free_port}", RESULT_FLAG]

    run_forked_python("-m", "recbole_spectral", "run", *arguments, *to_flags(settings))

    result = read_result()
    assert len(list(Path("saved").iterdir())) == 1
    assert result["refitted"]
    assert result["test_result"] == evaluate(result["checkpoint"]).test_result
