"""The temporal split `eval_args.split.DS`: two cutoffs separate train, valid and test."""

import datetime as dt
import math

import torch
from recbole.data.dataset import Dataset

from recbole_spectral.config.values import parse_list
from recbole_spectral.data.interactions import SPLIT_NAMES
from recbole_spectral.data.time_ranges import estimate_units_per_second
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.timestamps import parse_timestamp
from recbole_spectral.recbole_plugin.data.splits import take_rows
from recbole_spectral.recbole_plugin.fixes.timestamps import has_exact_times


def parse_cutoffs(value: object) -> list[float]:
    """Return the timestamps at which the validation data and the test data begin."""
    try:
        valid_start, test_start = map(parse_timestamp, parse_list(value))
    except ValueError:
        valid_start = test_start = math.nan
    if not valid_start < test_start:
        raise SpectralError(
            "DS must be two ascending timestamps, at which validation and test begin, such as "
            f"[2019-10-15, 2019-11-20T12:00], got {value!r}"
        )
    return [valid_start, test_start]


def _format_timestamp(time: float, as_date: bool) -> str:
    """Format a Unix time as a UTC date if `as_date` is True, and otherwise as a number.

    A time that is negative, or too large to be in seconds, is always formatted as a number.
    """
    if not as_date or time < 0:
        return f"{time:.15g}"
    if estimate_units_per_second(time) > 1:
        return f"{time:.15g} (milliseconds?)"
    return f"{dt.datetime.fromtimestamp(time, dt.UTC):%Y-%m-%d %H:%M:%S}"


def split_by_date(dataset: Dataset) -> list[Dataset]:
    """Split `dataset` into train, valid and test at the two cutoffs.

    A row at a cutoff belongs to the later split. As in pre-split files, rows keep their order
    unless `eval_args.order` is `TO`.

    Raises:
        SpectralError: If a split would be empty, or the timestamps are not exact.
    """
    eval_args = dataset.config["eval_args"]
    setting = eval_args["split"]["DS"]
    cutoffs = parse_cutoffs(setting)
    field = dataset.time_field
    dataset._change_feat_format()
    if not has_exact_times(dataset):
        raise SpectralError(f"DS requires {field} to be a float that is not in numerical_features")
    if eval_args["order"] == "TO":
        dataset.sort(by=field)
    times = dataset.inter_feat[field]
    split_indices = torch.bucketize(times, times.new_tensor(cutoffs), right=True)
    for name, row_count in zip(SPLIT_NAMES, split_indices.bincount(minlength=3), strict=True):
        if not row_count:
            as_date = isinstance(parse_list(setting)[0], str | dt.date)
            first = _format_timestamp(float(times.min()), as_date)
            last = _format_timestamp(float(times.max()), as_date)
            raise SpectralError(
                f"DS {setting} leaves the {name} split empty: "
                f"the timestamps range from {first} to {last}"
            )
    dataset._drop_unused_col()
    return [take_rows(dataset, (split_indices == index).nonzero()[:, 0]) for index in range(3)]
