"""Detect timestamps that cannot belong to one log: another unit, or a date far in the future."""

import datetime as dt

import numpy as np
from numpy.typing import NDArray

from recbole_spectral.errors import SpectralError

SECONDS_PER_DAY = 86_400
# The year 1954 as a spreadsheet stores it, in days since 1899-12-30.
MIN_SPREADSHEET_DAY = 20_000
# The year 1973 in seconds since 1970. A smaller time is taken to be a counter, such as a sequence
# number, and not a time since 1970.
_MIN_EPOCH_TIME = 1e8
_MAX_EPOCH_SECONDS = 1e11  # the year 5138 in seconds, or 1973 in milliseconds
# Two times since 1970 have different units if their ratio exceeds this. Adjacent units differ by a
# factor of 1,000, and two plausible dates in one unit by less than 50.
_UNIT_RATIO = 100
# Replaces `_UNIT_RATIO` if the reference times are below `_MIN_EPOCH_TIME`. It is smaller because
# seconds since 1970 are less than 100 times a number such as 20231231.
_COUNTER_RATIO = 10
# `require_no_long_gap` always accepts this many days without rows.
_MAX_GAP_DAYS = 120
# The fraction of the timestamps at each end of a log that are ignored as possible outliers.
OUTLIER_FRACTION = 0.001
# `require_same_unit` samples about this many reference times, because it runs for each
# recommendation request.
_SAMPLE_SIZE = 10_000


def is_epoch_seconds(time: float) -> bool:
    """Return whether `time` is plausible as seconds since 1970."""
    return _MIN_EPOCH_TIME <= time < _MAX_EPOCH_SECONDS


def estimate_units_per_second(time: float) -> int:
    """Return 1 for a time in seconds since 1970, 1,000 for milliseconds, and so on."""
    units = 1
    while abs(time) / units >= _MAX_EPOCH_SECONDS:
        units *= 1000
    return units


def find_coarser_unit_times(
    times: NDArray[np.float64], may_contain_days: bool
) -> NDArray[np.bool_]:
    """Return a mask of the times that are in a coarser unit than the latest time.

    An example is seconds among milliseconds. Such times are more than `_UNIT_RATIO` times smaller
    than the latest time, and a jump by at least that factor separates them from all larger times.

    Args:
        times: The timestamps of one log. NaN is ignored.
        may_contain_days: Whether a small number can be a spreadsheet's day number. Otherwise, times
            below `_MIN_EPOCH_TIME` are ignored.
    """
    latest = np.nanmax(times)
    lower_bound = MIN_SPREADSHEET_DAY if may_contain_days else _MIN_EPOCH_TIME
    is_coarser = (times >= lower_bound) & (times < latest / _UNIT_RATIO)
    if is_coarser.any():
        largest = times[is_coarser].max()
        is_continuous = times[times > largest].min() < _UNIT_RATIO * largest
        if is_continuous or latest < _MIN_EPOCH_TIME:
            is_coarser[:] = False
    return is_coarser


def _describe_time_range(times: NDArray[np.float64]) -> str:
    """Return the first and last time, with dates if they are seconds since 1970."""
    first = np.nanmin(times)
    last = np.nanmax(times)
    text = f"{first:.15g} to {last:.15g}"
    if is_epoch_seconds(first) and is_epoch_seconds(last):
        dates = [dt.datetime.fromtimestamp(time, dt.UTC).date() for time in (first, last)]
        text += f" ({dates[0]} to {dates[1]})"
    return text


def require_same_unit(
    times: NDArray[np.float64],
    source: object,
    reference: NDArray[np.float64],
    reference_name: object,
) -> None:
    """Raise an error if `times` has another unit than `reference`, such as milliseconds."""
    times = times[~np.isnan(times)]
    sample = reference[:: max(1, len(reference) // _SAMPLE_SIZE)]
    sample = sample[~np.isnan(sample)]
    if not (len(times) and len(sample)):
        return
    first, last = np.quantile(sample, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    max_ratio = _UNIT_RATIO if last >= _MIN_EPOCH_TIME else _COUNTER_RATIO
    is_too_large = times.max() > max(max_ratio * last, _MIN_EPOCH_TIME)
    is_too_small = first >= _MIN_EPOCH_TIME and times.min() < first / _UNIT_RATIO
    if is_too_large or is_too_small:
        raise SpectralError(
            f"the timestamps of {source} range from {_describe_time_range(times)}, but those of "
            f"{reference_name} from {_describe_time_range(reference)}: use the same time unit"
        )


def require_no_long_gap(
    times: NDArray[np.float64], source: object, model_times: NDArray[np.float64]
) -> None:
    """Raise an error if new `times` follow an implausibly long gap after `model_times`.

    A gap is an interval without rows. It is too long if it exceeds both twice the longest gap in
    `model_times` and a fixed limit. That limit is `_MAX_GAP_DAYS` for times since 1970, and the
    span of `model_times` for counters.
    """
    last = model_times.max()
    later_times = np.unique(times[times > last])
    if not len(later_times):
        return
    gaps = np.diff(later_times, prepend=last)
    if last >= _MIN_EPOCH_TIME:
        limit: float = _MAX_GAP_DAYS * SECONDS_PER_DAY * estimate_units_per_second(last)
    else:
        limit = last - model_times.min()
    if gaps.max() <= limit:
        return
    start = np.quantile(model_times, OUTLIER_FRACTION)
    if gaps.max() <= 2 * np.diff(np.unique(model_times[model_times >= start])).max(initial=0):
        return
    raise SpectralError(
        f"{source} has rows from {_describe_time_range(later_times[gaps.argmax() :])}, long "
        f"after all others; the model's timestamps range from {_describe_time_range(model_times)}. "
        "These rows would set the current time of all users: correct their dates, or "
        "fit a new model"
    )
