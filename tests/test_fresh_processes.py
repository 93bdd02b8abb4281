"""The imports and side effects of the package in a new process, and its public names."""

import doctest
import inspect
import sys
from pathlib import Path

import pytest

import recbole_spectral
from recbole_spectral import Recommender, run
from recbole_spectral.cli.main import COMMANDS
from tests.processes import run_forked_python, run_python

PUBLIC_NAMES = [name for name in recbole_spectral.__all__ if name != "__version__"]


def test_help_and_typos_import_no_heavy_library():
    command_lines = [
        ["--help"],
        ["--version"],
        *([command, "--help"] for command in COMMANDS),
        *([command, "x.pth", "--rnak=5"] for command in COMMANDS if command != "run"),
        ["run", "-m", "PSGE", "-d", "ml-100k", "--rnak=5"],
    ]

    process = run_python(
        "-c",
        f"""
import sys
from recbole_spectral.cli.main import main
for argv in {command_lines!r}:
    try:
        assert main(argv) == 1
    except SystemExit as exit_request:
        assert exit_request.code == 0
assert not {{"torch", "pandas", "numpy", "recbole"}} & set(sys.modules)
""",
    )

    # The last command line is that of `run`.
    assert process.stderr.endswith("error: unknown key rnak; did you mean rank?\n")


def test_run_imports_neither_compiler_nor_scikit_learn(toy_settings):
    run_forked_python(
        "-c",
        f"""
import sys
from recbole_spectral import run
for model in ("PSGE", "AutoPSGE", "ItemKNN", "BPR", "AdjNormLightGCN"):
    run(model, **{toy_settings}, **{{"rank": 4}} if "PSGE" in model else {{"epochs": 1}})
    assert not {{"torch._dynamo", "sklearn"}} & set(sys.modules), model
""",
    )


def test_serving_preserves_process_state_and_does_not_import_recbole(toy_settings):
    checkpoint = run("AdjNormSGL", epochs=1, **toy_settings).checkpoint
    Path("empty").mkdir()

    run_python(
        "-c",
        f"""
import ctypes, logging, os, pickle, random, sys
import numpy as np, scipy.sparse as sp, torch
os.chdir("empty")

# It fails on any access to mallopt, which would configure the allocator of the process.
class LibraryWithoutMallopt(ctypes.CDLL):
    def __getattr__(self, name):
        assert name != "mallopt"
        return super().__getattr__(name)

def get_process_state():
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    logging_state = logging.getLogger().level, len(logging.getLogger().handlers)
    torch_state = torch.get_num_threads(), torch.backends.cudnn.deterministic
    return pickle.dumps((generators, logging_state, torch_state)), os.listdir(), os.getcwd()

ctypes.CDLL = LibraryWithoutMallopt
initial_state = get_process_state()
from recbole_spectral import Recommender
matrix = sp.random_array((60, 50), density=0.2, random_state=0)
cases = [("PSGE", {{"rank": 4}}), ("AutoPSGE", {{}}), ("MostPop", {{}})]
cases += [("AdjNormSGL", {{"epochs": 1, "debias": name}}) for name in ("pc", "degdrop", "macr")]
for model, settings in cases:
    assert len(Recommender.fit(matrix, model, **settings).recommend(3)) == 10
assert len(Recommender.load({checkpoint!r}).recommend("u1")) == 10
assert get_process_state() == initial_state
from recbole_spectral.cli.main import main
ctypes.CDLL = LibraryWithoutMallopt.__base__  # A command may configure the allocator.
assert main(["recommend", {checkpoint!r}, "--all"]) == 0
assert "recbole" not in sys.modules
""",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="servers fork on Linux")
def test_forked_child_recommends_with_unchanged_thread_count():
    run_forked_python(
        "-c",
        """
import os, signal, scipy.sparse as sp, torch
from recbole_spectral import Recommender
torch.set_num_threads(2)
recommender = Recommender.fit(sp.random_array((900, 3000), density=0.01, random_state=0), rank=8)
expected = recommender.recommend(recommender.users)
for _ in range(2):
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(30)  # A timeout, in case of a deadlock.
        is_equal = recommender.recommend(recommender.users).equals(expected)
        os._exit(not is_equal or torch.get_num_threads() != 2)
    assert os.waitpid(child_pid, 0)[1] == 0
    assert recommender.recommend(recommender.users).equals(expected)
""",
    )


@pytest.mark.parametrize(
    "imports",
    [
        "import recbole_spectral, importlib.util; importlib.util.find_spec('recbole')",
        "from recbole.utils import get_model; import recbole_spectral",
    ],
    ids=["plugin_first", "recbole_first"],
)
def test_plugin_loads_in_either_import_order(imports, toy_settings):
    settings = toy_settings | {
        "model": "PSGE",
        "rank": 4,
        "metrics": ["Nov"],
        "valid_metric": "Nov@10",
    }
    code = f"""
from recbole.quick_start import objective_function
from recbole.model.general_recommender import PSGE
assert objective_function({settings})["test_result"]["nov@10"] > 0
"""
    run_forked_python("-c", imports + code)


def test_dir_lists_public_names():
    assert set(PUBLIC_NAMES) <= set(dir(recbole_spectral))


def test_public_names_are_lazy_exports_or_errors():
    expected = {*recbole_spectral._LAZY_EXPORTS, "FailedRunsError", "SpectralError"}

    assert set(PUBLIC_NAMES) == expected


def test_type_checking_imports_match_lazy_exports():
    source = inspect.getsource(recbole_spectral).partition("if TYPE_CHECKING:")[2]
    namespace = {}

    exec(inspect.cleandoc(source.partition("else:")[0]), namespace)

    for name in recbole_spectral._LAZY_EXPORTS:
        assert namespace[name] is getattr(recbole_spectral, name)


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("name", [*filter(str.islower, PUBLIC_NAMES), Recommender.__name__])
def test_docstring_example_passes(name):
    example = doctest.DocTestFinder(recurse=False).find(getattr(recbole_spectral, name))[0]

    results = doctest.DocTestRunner().run(example)

    assert results.attempted
    assert not results.failed


def test_result_html_shows_metrics_and_escapes_text():
    result = run("MostPop", "ml-100k", checkpoint_dir="<b>")

    html = result._repr_html_()

    assert f"<td>{result.test_result['nov@10']:.4f}" in html
    assert "<b>" not in html
    assert "&lt;b&gt;" in html
