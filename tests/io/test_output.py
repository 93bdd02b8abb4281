"""Locks, atomic replacement, the record of written files, and fingerprints."""

import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbole_spectral import SpectralError
from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.io.locks import lock_file
from recbole_spectral.io.output import OutputSet, claim_output_file, require_writable
from recbole_spectral.io.writers import encode_csv


def publish_files(files, set_name="front"):
    OutputSet("out", set_name, files).publish(files)


def read_files():
    paths = Path("out").iterdir()
    return {path.name: path.read_text() for path in paths if path.suffix != ".manifest"}


def test_only_unmodified_files_of_same_set_are_deleted():
    publish_files({"stale": "1", "edited": "1", "current": "1"})
    publish_files({"other": "1"}, set_name="spectrum")
    Path("out/edited").write_text("user content")
    Path("out/notes").write_text("user content")

    publish_files({"current": "2"})

    assert read_files() == {
        "current": "2",
        "edited": "user content",
        "notes": "user content",
        "other": "1",
    }


def test_modified_file_is_not_replaced():
    publish_files({"table": "1"})
    Path("out/table").write_text("2")

    with pytest.raises(SpectralError, match="out/table: it was modified"):
        publish_files({"table": "3"})


def test_file_created_during_run_is_not_replaced():
    output = OutputSet(".", "front", ["table"])
    Path("table").write_text("user content")

    with pytest.raises(SpectralError, match="table: this command did not write it"):
        output.publish({"table": "1"})


def test_failed_rename_restores_all_files(monkeypatch):
    publish_files({"a": "old", "c": "old", "stale": "old"})
    replace = Path.replace

    def fail_for_last_file(source, target):
        if target.name == "c":
            raise OSError(errno.EIO, "I/O error")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_for_last_file)
        with pytest.raises(SpectralError, match="I/O error"):
            publish_files({"a": "new", "b": "new", "c": "new"})

    assert read_files() == {"a": "old", "c": "old", "stale": "old"}
    publish_files({"a": "new"})
    assert read_files() == {"a": "new"}


def test_lock_on_target_applies_to_symlink():
    Path("link").symlink_to("directory/target")

    with lock_file("directory/target"), pytest.raises(SpectralError, match="another command"):
        claim_output_file("link").__enter__()


@pytest.mark.parametrize("source", ["days/a.csv", "days", "days/*.csv"])
def test_input_file_is_not_writable(source):
    Path("days").mkdir()
    Path("days/a.csv").write_text("user,item\n")

    with pytest.raises(SpectralError, match="an input of this command"):
        require_writable("days/a.csv", inputs=[source])


def test_csv_escapes_formulas_under_duplicate_index():
    frame = pd.DataFrame({"model": ["+a", "=b", "c"]}, index=[0, 0, 0])

    assert encode_csv(frame) == b"model\n'+a\n'=b\nc\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["ab", "c"], ["a", "bc"]),
        ([[1], 2], [[1, 2]]),
        ("1", 1),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.arange(5000) == 2500, np.arange(5000) == 2501),
    ],
    ids=["string_boundaries", "nesting", "type", "mapping_values", "array_shape", "array_interior"],
)
def test_fingerprint_distinguishes_values(first, second):
    assert compute_fingerprint(first) != compute_fingerprint(second)


def test_fingerprint_ignores_key_order_and_file_name():
    Path("a").write_text("content")
    Path("b").write_text("content")

    expected = compute_fingerprint({"x": Path("a"), "y": 1})

    assert compute_fingerprint({"y": 1, "x": Path("b")}) == expected
