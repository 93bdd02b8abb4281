"""The manual's examples run as written, and its relative links point to existing files."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from tests.datasets import generate_pairs
from tests.project_files import PROJECT_ROOT

PAGES = sorted([*PROJECT_ROOT.glob("*.md"), *PROJECT_ROOT.glob("docs/**/*.md")])
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search("```(python|sh)\n", page.read_text())]
# Drawing is slow, so only this page draws the figures of its experiments.
PAGE_WITH_FIGURES = PROJECT_ROOT / "docs/experiments.md"


def write_ratings():
    """Write the `ratings.csv` that the examples read, with numeric IDs."""
    log = pd.DataFrame(generate_pairs(300, 200), columns=["user_id", "item_id"])
    log.map(lambda raw_id: raw_id.lstrip("ui")).to_csv("ratings.csv", index=False)


def expand_glob(argument):
    """Return all matches of a pattern, or `argument` itself if there is none, as a shell does."""
    matches = sorted(Path().glob(argument)) if "*" in argument else []
    return matches or [argument]


def iter_commands(shell_block):
    """Yield the arguments of each `recbole-spectral` command, with its glob patterns expanded."""
    for command in re.findall(r"(?m)^recbole-spectral (.*)", shell_block.replace("\\\n", "")):
        arguments = shlex.split(command, comments=True)
        yield [path for argument in arguments for path in expand_glob(argument)]


@pytest.mark.usefixtures("short_autopsge_fit")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, run_cli, request, monkeypatch):
    for module in ("training.holdout_stopping", "recbole_plugin.training.full_batch"):
        monkeypatch.setattr(f"recbole_spectral.{module}.MAX_EPOCHS", 10)
    if page != PAGE_WITH_FIGURES:
        request.getfixturevalue("skip_figures")
    if not page.name.startswith("tutorial"):  # A tutorial must work in an empty directory.
        write_ratings()
    namespace = {"__name__": "__main__"}

    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        file_header = re.match(r"# (\w+\.(?:py|yaml))\n", block)
        if file_header:
            Path(file_header[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)
        elif language == "sh":
            for arguments in iter_commands(block):
                exit_status, _, stderr = run_cli(*arguments)
                assert exit_status == 0, stderr


def test_relative_links_point_to_existing_files():
    broken_links = [
        (page.name, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        if not (page.parent / target).exists()
    ]

    assert broken_links == []
