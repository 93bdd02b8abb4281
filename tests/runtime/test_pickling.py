"""A user's module with lazy imports works in a process that does not have its files."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from recbole_spectral.runtime.pickling import pickle_with_local_code
from tests.processes import run_python

MODULE = """
lazy import lazy_helper
lazy import missing_package
lazy import wsgiref.headers
lazy from fractions import Fraction

def describe_imports():
    try:
        missing_package.function()
    except ImportError as error:
        return lazy_helper.VALUE, wsgiref.headers.__name__, str(Fraction(1, 2)), error.name
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires the lazy keyword")
def test_lazy_imports_are_resolved_for_worker(monkeypatch):
    Path("source").mkdir()
    Path("source/mine.py").write_text(MODULE)
    Path("source/lazy_helper.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(Path("source").absolute())

    Path("payload").write_bytes(pickle_with_local_code(import_module("mine").describe_imports))

    process = run_python("-c", "import pickle; print(pickle.load(open('payload', 'rb'))())")
    assert process.stdout == "(3, 'wsgiref.headers', '1/2', 'missing_package')\n"
