"""Errors can be pickled, and a damaged checkpoint raises one that names the file."""

import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from recbole_spectral.checkpoint import pickles
from recbole_spectral.errors import FailedRunsError, InvalidCheckpointError, SpectralError

CHECKPOINT_PATH = Path("model.pth")


class FormattedError(SpectralError):
    def __init__(self, line_number, *, cause):
        super().__init__(f"line {line_number}: {cause}")
        self.line_number = line_number


@pytest.mark.parametrize(
    "error",
    [
        InvalidCheckpointError("damaged"),
        FailedRunsError("failed", [1]),
        FormattedError(3, cause="bad"),
    ],
    ids=["message_only", "extra_attribute", "custom_signature"],
)
def test_error_round_trips_through_pickle(error):
    restored = pickle.loads(pickle.dumps(error))

    assert type(restored) is type(error)
    assert str(restored) == str(error)
    assert vars(restored) == vars(error)


def save_checkpoint():
    pickles.save_file({"weights": torch.arange(1.0, 30.0)}, CHECKPOINT_PATH)
    return CHECKPOINT_PATH.read_bytes()


def test_changed_byte_raises_named_error_or_changes_no_content():
    original = save_checkpoint()
    with zipfile.ZipFile(CHECKPOINT_PATH) as archive:
        directory_offset = archive.start_dir
    messages = []
    for offset in [*range(0, directory_offset, 5), *range(directory_offset, len(original))]:
        damaged = bytearray(original)
        damaged[offset] ^= 0xFF
        CHECKPOINT_PATH.write_bytes(damaged)
        try:
            content = pickles.load_file(CHECKPOINT_PATH)
        except InvalidCheckpointError as error:
            messages.append(str(error))
        else:  # The byte is padding, or a ZIP field that no reader uses.
            assert content["weights"].tolist() == list(range(1, 30)), offset

    assert messages
    assert all(message.startswith("model.pth is truncated, damaged") for message in messages)


def test_truncated_checkpoint_raises_named_error():
    original = save_checkpoint()
    for size in range(0, len(original), 37):
        CHECKPOINT_PATH.write_bytes(original[:size])
        with pytest.raises(InvalidCheckpointError, match=r"model\.pth is truncated"):
            pickles.load_file(CHECKPOINT_PATH)


def test_pickle_of_missing_module_raises_named_error(monkeypatch):
    pickles.save_file(FormattedError(3, cause="bad"), CHECKPOINT_PATH)
    monkeypatch.setitem(sys.modules, __name__, None)

    with pytest.raises(SpectralError, match=rf"cannot load model\.pth: .*{__name__}"):
        pickles.load_file(CHECKPOINT_PATH)
