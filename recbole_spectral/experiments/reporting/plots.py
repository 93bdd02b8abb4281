"""The figures of the reports, of `front` and of `spectrum`."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes", "matplotlib.figure"]

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype

from recbole_spectral.evaluation.groups import ACTIVITY_GROUPS, name_popularity_groups
from recbole_spectral.evaluation.metrics import find_pareto_front
from recbole_spectral.experiments.reporting.summary import SeedSummary
from recbole_spectral.io.output import OutputSet
from recbole_spectral.io.writers import encode_csv
from recbole_spectral.math.graph_filters import compute_layer_mean_response
from recbole_spectral.recbole_plugin.evaluation.metrics import format_metric_label, get_metric_sign
from recbole_spectral.text import to_printable

FILE_FORMATS = ("pdf", "png")
# Mostly from the colorblind-safe palettes of Okabe and Ito, and of Tol.
_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#555555",
    "#8B4513",
    "#332288",
    "#999933",
    "#AA4499",
    "#44AA99",
)
_MARKERS = "osD^vPX<>ph*d"  # They distinguish the series in grayscale.
_RC_PARAMS: Any = {
    "font.size": 9,
    "text.parse_math": False,  # Labels may contain dollar signs.
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E5E5E5",
    "legend.frameon": False,
}
_MAX_ANNOTATIONS_PER_SERIES = 12
# `plot_front` omits points whose NDCG is below this fraction of the NDCG of the first point, which
# is the checkpoint without reranking.
_MIN_RELATIVE_NDCG = 0.75


@contextmanager
def _apply_style() -> Iterator[None]:
    """Apply `_RC_PARAMS`. Unlike `rc_context` as a decorator, this defers importing matplotlib."""
    with rc_context(_RC_PARAMS):
        yield


def _assign_styles(names: Iterable[Any], labels: Sequence[str] = ()) -> dict[Any, dict[str, Any]]:
    """Return a color and a marker for each of `names` and `labels`.

    Styles are assigned to `labels` first, so figures with the same `labels` use the same styles.
    """
    return {
        name: {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}
        for index, name in enumerate(dict.fromkeys([*labels, *names]))
    }


def _create_figure(panel_count: int, width: float) -> tuple[Figure, Sequence[Axes]]:
    """Create a row of panels with a total `width` in inches."""
    figure = Figure((width, 3.2), layout="constrained")
    return figure, figure.subplots(1, panel_count, squeeze=False)[0]


def _add_legend(figure: Figure, handles: Mapping[str, Any], is_below: bool = False) -> None:
    """Add a legend below the panels, or to their right in a figure that grows to fit it."""
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    labels = [" " + textwrap.fill(to_printable(label), 60) for label in handles]
    if is_below:
        layout: dict[str, Any] = {"loc": "outside lower center", "ncols": min(len(handles), 4)}
    else:
        layout = {"loc": "outside right upper"}
        line_count = sum(label.count("\n") + 1 for label in labels)
        # A legend needs about 0.2 inches per line, and 0.3 inches for its margins.
        figure.set_figheight(max(figure.get_figheight(), 0.2 * line_count + 0.3))
    figure.legend(list(handles.values()), labels, handletextpad=0.2, **layout)


def _format_axis_label(key: str) -> str:
    direction = "higher" if get_metric_sign(key) > 0 else "lower"
    return f"{format_metric_label(key)} ({direction} is better)"


def _split_into_series(summary: SeedSummary) -> dict[str, pd.Series]:
    """Return the values of the first swept key by legend name, indexed by row of `summary`.

    A grid has a series for each value of its second key. A baseline's series is a single NaN.
    """
    series = {}
    for label, rows in summary.settings.groupby("model", sort=False):
        swept_key = summary.swept_key_by_model.get(label)
        if swept_key is None:
            series[label] = pd.Series(np.nan, rows.index)
            continue
        other_keys = rows.drop(columns=["model", swept_key]).dropna(axis=1, how="all")
        names = [
            label + "".join(f" {key}={other_keys.loc[row, key]}" for key in other_keys)
            for row in rows.index
        ]
        for name, values in rows[swept_key].groupby(np.array(names), sort=False):
            series[str(name)] = values.sort_values() if is_numeric_dtype(values) else values
    return series


@_apply_style()
def plot_trade_off(
    summary: SeedSummary, novelty_key: str, accuracy_key: str, labels: Sequence[str]
) -> Figure:
    """Plot accuracy against novelty, with the Pareto front. `labels` fixes the colors."""
    figure, (axes,) = _create_figure(1, 6.2)
    x = summary.mean[novelty_key]
    y = summary.mean[accuracy_key]
    series = _split_into_series(summary)
    styles = _assign_styles(series, labels)
    handles = {}
    for name, values in series.items():
        rows = values.index
        handles[name] = axes.errorbar(
            x[rows],
            y[rows],
            yerr=summary.std.loc[rows, accuracy_key].fillna(0),
            xerr=summary.std.loc[rows, novelty_key].fillna(0),
            linestyle="-" if len(rows) > 1 else "none",
            linewidth=1.2,
            markersize=5,
            **styles[name],
        )[0]
    _add_point_labels(axes, x, y, series, styles)
    scores = np.column_stack([x * get_metric_sign(novelty_key), y * get_metric_sign(accuracy_key)])
    front_rows = x[find_pareto_front(scores)].sort_values().index
    (handles["Pareto front"],) = axes.plot(
        x[front_rows],
        y[front_rows],
        "o--",
        linewidth=0.9,
        markersize=11,
        markerfacecolor="none",
        markeredgewidth=0.7,
        color="#888888",
        zorder=1,
    )
    axes.set(xlabel=_format_axis_label(novelty_key), ylabel=_format_axis_label(accuracy_key))
    axes.margins(0.08)
    if swept_keys := dict.fromkeys(summary.swept_key_by_model.values()):
        axes.set_title(f"point labels: {', '.join(swept_keys)}", size=8, loc="left")
    _add_legend(figure, handles)
    return figure


def _add_point_labels(
    axes: Axes,
    x: pd.Series,
    y: pd.Series,
    series: Mapping[str, pd.Series],
    styles: Mapping[str, Mapping[str, Any]],
) -> None:
    """Label points with their swept value, skipping labels that would overlap an earlier one."""
    positions: list[tuple[float, float]] = []
    for name, values in series.items():
        if len(values) < 2:
            continue
        color = styles[name]["color"]
        for row in values.index[:: math.ceil(len(values) / _MAX_ANNOTATIONS_PER_SERIES)]:
            label = to_printable(values[row])
            position = (x[row], y[row])
            # Estimate the label's width and height as fractions of each axis's data range: the
            # width is 3% plus 1.8% per character, and the height is 6%.
            label_size = ((0.03 + 0.018 * len(label)) * np.ptp(x), 0.06 * np.ptp(y))
            if any((abs(np.subtract(position, other)) <= label_size).all() for other in positions):
                continue
            positions.append(position)
            axes.annotate(label, position, (5, 5), textcoords="offset points", size=7, color=color)


@_apply_style()
def plot_sweep(summary: SeedSummary, metrics: list[str], labels: Sequence[str]) -> Figure:
    """Plot each metric against the first swept key. A baseline is a horizontal line."""
    figure, panels = _create_figure(len(metrics), 1.5 + 2.4 * len(metrics))
    swept_key = next(iter(summary.swept_key_by_model.values()))
    series = _split_into_series(summary)
    styles = _assign_styles(series, labels)
    handles = {}
    for axes, metric in zip(panels, metrics, strict=True):
        for name, values in series.items():
            mean = summary.mean.loc[values.index, metric]
            std = summary.std.loc[values.index, metric].fillna(0)
            if values.isna().all():
                handles[name] = axes.axhline(
                    mean.iloc[0], linestyle="--", linewidth=1, color=styles[name]["color"]
                )
            else:
                x = values.astype(float) if is_numeric_dtype(values) else values.map(str)
                handles[name] = axes.errorbar(
                    x, mean, std, linewidth=1.2, markersize=4, **styles[name]
                )[0]
        axes.set(xlabel=swept_key, ylabel=_format_axis_label(metric))
    _add_legend(figure, handles)
    return figure


@_apply_style()
def plot_group_metrics(
    groups: Mapping[str, Mapping[str, np.ndarray]], k: int, labels: Sequence[str]
) -> Figure:
    """Plot recall and exposure by item popularity, and NDCG by user activity.

    Args:
        groups: The mean of `JobOutcome.groups`, by model label.
        k: The K of the metrics.
        labels: The models of all figures, which fixes their colors.
    """
    figure, panels = _create_figure(3, 10)
    bar_width = 0.8 / len(groups)  # The bars at one tick span from tick - 0.4 to tick + 0.4.
    styles = _assign_styles(groups, labels)
    handles: dict[str, Any] = {}
    training_fractions = next(iter(groups.values()))["training_fraction"]
    popularity_ticks = name_popularity_groups(len(training_fractions))
    panel_specs = [
        ("recall", f"Recall@{k} within the group", "item popularity", popularity_ticks),
        ("exposure", f"fraction of the top-{k} items", "item popularity", popularity_ticks),
        ("ndcg_by_activity", f"NDCG@{k}", "user activity", ACTIVITY_GROUPS),
    ]
    for axes, (key, y_label, x_label, ticks) in zip(panels, panel_specs, strict=True):
        for index, (name, metrics) in enumerate(groups.items()):
            x = np.arange(len(ticks)) + (index + 0.5) * bar_width - 0.4
            # Each time the colors repeat, the bars get a denser hatch pattern.
            hatch = "///" * (list(styles).index(name) // len(_COLORS))
            handles[name] = axes.bar(
                x, metrics[key], bar_width, color=styles[name]["color"], hatch=hatch
            )
        axes.set(xticks=range(len(ticks)), xticklabels=ticks, xlabel=x_label, ylabel=y_label)
        axes.grid(False, axis="x")
    centers = np.arange(len(popularity_ticks))
    handles["training data"] = panels[1].hlines(
        training_fractions, centers - 0.5, centers + 0.5, "black", linestyles=":", linewidth=1
    )
    _add_legend(figure, handles)
    return figure


@_apply_style()
def plot_responses(curves: Mapping[str, Sequence[float]], psge_rank: int) -> Figure:
    """Plot AutoPSGE's spectral response, with those of PSGE and LightGCN.

    Args:
        curves: The relative singular values "sigma", and the terms "g" and "h" of the response
            g + z * h to a history item whose standardized popularity is z.
        psge_rank: The rank at which PSGE's ideal low-pass filter cuts off.
    """
    figure, (axes,) = _create_figure(1, 7.0)
    sigma, g, h = (np.array(curves[name]) for name in ("sigma", "g", "h"))
    peak = np.abs(g).max() or 1
    cutoff = sigma[min(psge_rank, len(sigma)) - 1]
    grid = np.linspace(0, 1, 100)
    # LightGCN's response is squared, because a score multiplies two filtered embeddings.
    lines: dict[str, Any] = {  # By legend name: x, y, line style and color.
        "AutoPSGE": (sigma, g / peak, "-", _COLORS[0]),
        "  from rare items (z = -1)": (sigma, (g - h) / peak, ":", _COLORS[0]),
        "  from popular items (z = 1)": (sigma, (g + h) / peak, "--", _COLORS[0]),
        f"PSGE, rank {psge_rank}": ([0, cutoff, cutoff, 1], [0, 0, 1, 1], "-", _COLORS[1]),
        "LightGCN, 3 layers": (grid, compute_layer_mean_response(grid, 3) ** 2, "-", _COLORS[2]),
    }
    handles = {
        name: axes.plot(x, y, style, color=color, linewidth=1.4 if style == "-" else 0.8)[0]
        for name, (x, y, style, color) in lines.items()
    }
    axes.set(xlabel="singular value, relative to the largest", ylabel="weight in the score")
    _add_legend(figure, handles)
    return figure


@_apply_style()
def plot_spectrum(table: pd.DataFrame, max_depth: int) -> Figure:
    """Plot the result of `spectrum`: singular values, LightGCN's filters and any embeddings."""
    has_embeddings = "share" in table
    panel_count = 3 if has_embeddings else 2
    figure, panels = _create_figure(panel_count, 3.3 * panel_count)
    values = table["singular_value"]
    panels[0].plot(table["k"], values, ".-", color=_COLORS[0], linewidth=1.2, markersize=3)
    panels[0].set(xlabel="k", ylabel="k-th singular value", xscale="log", ylim=(0, 1.04))
    eigenvalues = np.linspace(-1, 1, 200)
    for depth, color in enumerate(_COLORS[:max_depth], start=1):
        response = compute_layer_mean_response(eigenvalues, depth)
        panels[1].plot(eigenvalues, response, color=color, linewidth=1.2, label=f"depth {depth}")
    panels[1].axvspan(values.min(), 1, color="#00000014", linewidth=0, label=f"top {len(table)}")
    panels[1].set(xlabel="eigenvalue of the normalized adjacency", ylabel="LightGCN's response")
    panels[1].legend(loc="upper left")
    if has_embeddings:
        _plot_energy_fractions(panels[2], table)
    # The first and third panels have a logarithmic x axis. Use plain tick labels there, because the
    # default ones need mathtext, which `_RC_PARAMS` disables.
    for axes in panels[::2]:
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    return figure


def _plot_energy_fractions(axes: Axes, table: pd.DataFrame) -> None:
    for column, label, style, color in (
        ("share", "final embeddings", "-", _COLORS[0]),
        ("share_at_layer_0", "layer 0", "--", _COLORS[1]),
        ("share_by_chance", "random embeddings", ":", _COLORS[2]),
    ):
        if column in table:
            axes.plot(table["k"], table[column], style, color=color, linewidth=1.2, label=label)
    axes.set(xlabel="k", ylabel="fraction in the first k eigenvectors", xscale="log", ylim=(0, 1))
    axes.legend(loc="upper left")


@_apply_style()
def plot_front(points: pd.DataFrame, k: int) -> Figure:
    """Plot each metric in the result of `front` against Nov@k."""
    figure = Figure((9.6, 4.8), layout="constrained")
    panels = figure.subplot_mosaic(
        [["ndcg", "recall", "pru"], ["ndcg", "itemcoverage", "tail_recall"]], width_ratios=[2, 1, 1]
    )
    ndcg = points[f"ndcg@{k}"]
    points = points[ndcg >= _MIN_RELATIVE_NDCG * ndcg.iloc[0]]
    styles = _assign_styles(points["curve"])
    handles = {}
    for curve, rows in points.groupby("curve", sort=False):
        for metric, axes in panels.items():
            key = f"{metric}@{k}"
            if key in rows and rows[key].notna().any():
                (handles[str(curve)],) = axes.plot(
                    rows[f"nov@{k}"], rows[key], linewidth=1.2, markersize=4, **styles[curve]
                )
    y_labels = {"tail_recall": f"Recall@{k} of tail items", "pru": _format_axis_label(f"pru@{k}")}
    for metric, axes in panels.items():
        y_label = y_labels.get(metric) or format_metric_label(f"{metric}@{k}")
        axes.set(xlabel=f"Nov@{k}", ylabel=y_label)
    _add_legend(figure, handles, is_below=True)
    return figure


@_apply_style()
def render_figure(figure: Figure) -> dict[str, bytes]:
    """Return the content of the figure's file for each of `FILE_FORMATS`."""
    buffers = {file_format: io.BytesIO() for file_format in FILE_FORMATS}
    for file_format, buffer in buffers.items():
        figure.savefig(buffer, format=file_format, dpi=200)
    return {file_format: buffer.getvalue() for file_format, buffer in buffers.items()}


def save_figure(output: OutputSet, name: str, figure: Figure, data: pd.DataFrame) -> None:
    """Write a figure and its data as NAME.pdf, NAME.png and NAME.csv."""
    contents = render_figure(figure) | {"csv": encode_csv(data)}
    output.publish({f"{name}.{suffix}": content for suffix, content in contents.items()})
