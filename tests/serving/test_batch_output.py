"""A batch command does not write a file that its input pattern would match."""

from pathlib import Path

import pytest

from tests.io.helpers import write_files
from tests.project_files import PROJECT_ROOT

COMMAND = ["recommend", PROJECT_ROOT / "tests/fixtures/format-2/PSGE.pth", "--histories"]
HISTORY_FILES = {"logs/2024/old.csv": "user_id,item_id\na,i6\n"}


@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        pytest.param("logs/**/*.csv", "logs/new.csv", id="no_subdirectory"),
        pytest.param("logs/**/*.csv", "logs/2024/new.csv", id="one_subdirectory"),
        pytest.param("logs/**/*.csv", "logs/2024/01/new.csv", id="two_subdirectories"),
        pytest.param("logs/**", "logs/2024/lists/", id="output_directory"),
    ],
)
def test_output_that_matches_recursive_pattern_is_rejected(run_cli, pattern, output):
    write_files(HISTORY_FILES)

    stderr = run_cli(*COMMAND, pattern, "--output", output).stderr

    assert "an input of this command" in stderr
    assert not Path(output).exists()


def test_output_is_rejected_if_working_directory_has_brackets(run_cli, monkeypatch):
    Path("shop[1]").mkdir()
    monkeypatch.chdir("shop[1]")
    write_files(HISTORY_FILES)

    stderr = run_cli(*COMMAND, "logs/2024/*.csv", "--output", "logs/2024/new.csv").stderr

    assert "an input of this command" in stderr


def test_output_that_does_not_match_pattern_is_written(run_cli):
    write_files(HISTORY_FILES)

    status = run_cli(*COMMAND, "logs/*/*.csv", "--output", "logs/new.csv").status

    assert status == 0
    assert Path("logs/new.csv").exists()
