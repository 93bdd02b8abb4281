"""Recognize the output files of release 0.4.0 and earlier by their content.

A command replaces only the files that are listed in its record of outputs (see `io.output`). Those
releases wrote no record, so their files are matched against signatures, which are regular
expressions for their content.
"""

import re
from itertools import count, takewhile
from pathlib import Path

_SAMPLE_SIZE = 1 << 16  # bytes at each end of a file
# Matplotlib writes its name into the metadata of PDF and PNG files.
_FIGURE = rb"Matplotlib"

# By the name of an `OutputSet`: the signature for each pattern of file names. The first entry is
# the marker file, without which no file of the set is recognized. The set "best" uses the marker of
# the set "experiment".
_SET_SIGNATURES = {
    "experiment": {
        "configs.yaml": rb"\Aversions:\n  recbole-spectral: .*\n  its source: ",
        r"(results|trials|groups)\.csv": rb"\Amodel,(.*,)?seed\b",
        r"significance\.csv": rb"\Amodel,baseline,metric,users,",
        r"table\.md": rb"in each metric's own direction",
        r"table\.tex": rb"in each metric's own direction",
        r"report\.html": rb"Each run's config is in configs\.yaml",
        r"match\.json": rb'"accuracy_cost": ',
        r"(\d+-)?(trade-off|popularity|sweep|response)\.(pdf|png)": _FIGURE,
    },
    "front": {"front.csv": rb"\Acurve,.*,tail_recall@", r"front\.(pdf|png)": _FIGURE},
    "spectrum": {"spectrum.csv": rb"\Ak,singular_value,filter_1", r"spectrum\.(pdf|png)": _FIGURE},
    "best": {
        "best.yaml": rb"(?s)\Amodel: .*\ndataset: .*\nwandb_project: ",
        "test.json": rb'\A\{\n  "best": \{',
    },
}
# In order: recommendations as CSV, JSON Lines and Parquet; exported vectors; a run's result file.
_FILE_SIGNATURES = (
    rb"\A(user_id,|similar_to,)?item_id,rank,score(,title)?\n",
    rb'\A\{"(user_id|similar_to)":[^\n]*,"item_id":[^\n]*,"rank":1,"score":',
    rb'(?s)\APAR1.*"name": "(user_id|similar_to)"[^}]*\}, \{"name": "item_id"[^}]*\}, '
    rb'\{"name": "rank"[^}]*\}, \{"name": "score"',
    rb"(?s)\APK.*user_ids\.npy.*user_vectors\.npy.*item_ids\.npy.*item_vectors\.npy",
    rb'\A\{\n  "model": .*\n  "dataset": .*\n  "best_valid_result": ',
)


def _has_signature(path: Path, signature: bytes) -> bool:
    """Search the first and last bytes of a file for a regular expression."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_SIZE)
        file.seek(max(len(sample), path.stat().st_size - _SAMPLE_SIZE))
        sample += file.read()
    return re.search(signature, sample) is not None


def is_legacy_file(path: Path) -> bool:
    """Return whether a file has the format of `--output` or `--result_file`."""
    return any(_has_signature(path, signature) for signature in _FILE_SIGNATURES)


def find_legacy_files(directory: Path, set_name: str) -> list[Path]:
    """Return the files that an earlier release wrote for an output set."""
    if set_name == "lists":
        return _find_legacy_shards(directory)
    if set_name not in _SET_SIGNATURES:  # No earlier release had the set.
        return []
    marker_set = "experiment" if set_name == "best" else set_name
    marker_name, marker_signature = next(iter(_SET_SIGNATURES[marker_set].items()))
    if not _has_signature(directory / marker_name, marker_signature):
        return []
    return [
        path
        for path in directory.iterdir()
        for name_pattern, signature in _SET_SIGNATURES[set_name].items()
        if re.fullmatch(name_pattern, path.name) and _has_signature(path, signature)
    ]


def _find_legacy_shards(directory: Path) -> list[Path]:
    """Return the marker and the consecutive Parquet shards of a directory of recommendations."""
    marker = directory / "_stamp"
    if not _has_signature(marker, rb"\A[0-9a-f]{64}\Z"):
        return []
    shards = (directory / f"part-{index:05}.parquet" for index in count())
    return [marker, *takewhile(is_legacy_file, shards)]
