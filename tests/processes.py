"""Python processes that are forked from a server, which imports the slow libraries only once.

A forked process must start without RecBole and the plugin. It imports this module and
`tests/__init__.py`, so these two files must not import them either. A test of the interpreter's
start or exit needs `run_python` instead.
"""

import gc
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from joblib.externals.loky import ProcessPoolExecutor

from tests.project_files import PROJECT_ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["distributed", "duckdb", "joblib", "numba", "pandas", "scipy.stats", "torch.utils.tensorboard"]
)
_INITIAL_SYS_PATH = list(sys.path)  # A copy from before any test extends `sys.path`.


def _execute_arguments(arguments, environment, sys_path, output_directory):
    """Emulate `python *arguments` in the forked process."""
    gc.freeze()  # A collection would copy the pages of all objects of the server.
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with Path(output_directory, name).open("a") as file:
            os.dup2(file.fileno(), descriptor)
    assert not {"recbole", "recbole_spectral"} & set(sys.modules)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = ["", *sys_path]
    match arguments:
        case ["-c", code, *program_arguments]:
            sys.argv = ["-c", *program_arguments]
            sys.modules["__main__"] = ModuleType("__main__")
            exec(code, vars(sys.modules["__main__"]))
        case ["-m", module, *program_arguments]:
            sys.argv = [module, *program_arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


def start_forked_python(*arguments, output_directory="."):
    """Start `python *arguments`, which writes `stdout` and `stderr` in `output_directory`."""
    process = _CONTEXT.Process(
        target=_execute_arguments,
        args=(list(map(str, arguments)), dict(os.environ), _INITIAL_SYS_PATH, output_directory),
    )
    process.start()
    return process


def create_forked_pool(max_workers, **_):
    """Replace loky's `ProcessPoolExecutor`, whose workers each import torch in a new interpreter.

    The plugin's initializer is omitted, because it exits a worker whose parent is the fork server.
    """
    return ProcessPoolExecutor(max_workers, context=_CONTEXT, initializer=gc.freeze)


def kill_process(process):
    """Kill a process of `start_forked_python`, and wait for its exit."""
    process.kill()
    process.join()


def run_forked_python(*arguments):
    """Run `python *arguments`, require exit status 0, and return the standard output."""
    with TemporaryDirectory() as output_directory:
        process = start_forked_python(*arguments, output_directory=output_directory)
        try:
            process.join()
        finally:
            kill_process(process)
        assert process.exitcode == 0, Path(output_directory, "stderr").read_text()[-3000:]
        return Path(output_directory, "stdout").read_text()


def to_flags(settings):
    """Convert settings to `--key=value` arguments."""
    return [f"--{key}={value}" for key, value in settings.items()]


def run_python(*arguments, check=True):
    """Run `python *arguments` in a new interpreter. `check` requires exit status 0."""
    environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT)}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    if check:
        assert process.returncode == 0, process.stderr[-3000:]
    return process


def run_in_unpatched_recbole(code):
    """Run code that sets `result` in a process with unpatched RecBole, and return that result."""
    lines = [
        "from benchmarks.unpatched_recbole import load_unpatched_recbole",
        "load_unpatched_recbole()",
        code,
        "import json; json.dump(result, open('unpatched.json', 'w'))",
    ]
    run_forked_python("-c", "\n".join(lines))
    return json.loads(Path("unpatched.json").read_text())
