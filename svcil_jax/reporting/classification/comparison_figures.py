"""Column-wide figures that compare groups of runs. Their layout depends on the group count."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import batched

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from svcil_jax.errors import escape_text
from svcil_jax.reporting.classification.groups import RunGroup, compute_std
from svcil_jax.reporting.plots import COLUMN_WIDTH, SMALL_FONT_SIZE, use_report_style

_MAX_LEGEND_ENTRIES = 8  # More curves or markers cannot be told apart.
_PANEL_COLUMN_COUNT = 3
_TEXT_LINE_HEIGHT = 0.14  # inches
_SIZE_TITLES = {"memory_bytes": "memory", "parameter_bytes": "parameters"}


def get_series_style(index: int) -> dict:
    """Return the color and marker of the series `index`, which also differ in grayscale."""
    color = matplotlib.colormaps["tab10"](index)
    return {"color": color, "marker": "osD^vPX*"[index], "markersize": 3.5, "linewidth": 1}


@use_report_style
def plot_task_curves(groups: Sequence[RunGroup], metric: str, axis_label: str) -> Figure:
    """Plot the mean and standard deviation of `metric` after each task, for each of `groups`."""
    if len(groups) > _MAX_LEGEND_ENTRIES:
        return _plot_curve_panels(groups, metric, axis_label)
    figure = Figure((COLUMN_WIDTH, 2.4), layout="constrained")
    axes = figure.subplots()
    for index, group in enumerate(groups):
        _draw_curve(axes, group, metric, get_series_style(index))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="classes learned", ylabel=f"{axis_label}, %")
    axes.grid()
    _add_legend(figure, axes.lines, groups)
    return figure


@use_report_style
def plot_costs(groups: Sequence[RunGroup]) -> Figure:
    """Plot the AVG of each of `groups` with its stored bytes and its training time."""
    known = {
        metric
        for metric in (*_SIZE_TITLES, "training_seconds")
        if all(np.isfinite(group.get_values(metric)).all() for group in groups)
    }
    titles = {metric: title for metric, title in _SIZE_TITLES.items() if metric in known}
    if "training_seconds" in known:
        titles["training_seconds"] = "training seconds"
    else:  # Runs of formats 1 to 5 have only the time that includes compilation.
        titles["seconds"] = "total seconds"
    if len(groups) > _MAX_LEGEND_ENTRIES:
        return _plot_cost_rows(groups, titles)
    figure = Figure((COLUMN_WIDTH, 1.5 * len(titles)), layout="constrained")
    for axes, metric in zip(figure.subplots(len(titles), sharey=True), titles, strict=True):
        costs = _get_means(groups, metric)
        for index, group in enumerate(groups):
            values, style = group.get_values("average_accuracy"), get_series_style(index)
            axes.errorbar(costs[index], values.mean(), compute_std(values), ls="", **style)
        _scale_cost_axis(axes, costs, is_size=metric in _SIZE_TITLES, tick_count=5)
        axes.set(xlabel=titles[metric], ylabel="AVG, %")
        axes.margins(y=0.1)
    _add_legend(figure, [bars.lines[0] for bars in axes.containers], groups)
    return figure


def _plot_curve_panels(groups: Sequence[RunGroup], metric: str, axis_label: str) -> Figure:
    """Plot each group in a panel of its own, over the other groups' curves in gray."""
    labels = _wrap_labels(groups, 14)
    title_line_counts = [
        max(label.count("\n") + 1 for label in row)
        for row in batched(labels, _PANEL_COLUMN_COUNT, strict=False)
    ]
    row_count = len(title_line_counts)
    height = 0.5 + 0.66 * row_count + _TEXT_LINE_HEIGHT * sum(title_line_counts)
    figure = Figure((COLUMN_WIDTH, height), layout="constrained")
    panels = figure.subplots(row_count, _PANEL_COLUMN_COUNT, sharex=True, sharey=True).ravel()
    class_counts = groups[0].get_task_values("classes")[0]
    means = np.transpose([group.get_task_values(metric).mean(0) for group in groups])
    for axes, group, label in zip(panels, groups, labels, strict=False):
        axes.plot(class_counts, means, color="0.82", linewidth=0.4)
        _draw_curve(axes, group, metric, get_series_style(0) | {"markersize": 1.5})
        axes.set_title(label, size=7, pad=2)
    for index in range(len(groups), len(panels)):
        panels[index].set_visible(False)
        panels[index - _PANEL_COLUMN_COUNT].tick_params(labelbottom=True)
    panels[0].xaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 4, 5, 10]))
    panels[0].yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    figure.supxlabel("classes learned", size=8)
    figure.supylabel(f"{axis_label}, %", size=8)
    return figure


def _plot_cost_rows(groups: Sequence[RunGroup], titles: dict[str, str]) -> Figure:
    """Plot a row for each group, with panels for AVG, the sizes and the last metric of `titles`."""
    labels, (*size_metrics, time_metric) = _wrap_labels(groups, 20), titles
    heights = np.array([label.count("\n") + 1.2 for label in labels])
    rows = np.cumsum(heights) - heights / 2
    figure = Figure((COLUMN_WIDTH, 0.8 + 0.12 * heights.sum()), layout="constrained")
    accuracy_axes, size_axes, time_axes = figure.subplots(1, 3, sharey=True, width_ratios=[3, 5, 3])
    stds = [compute_std(group.get_values("average_accuracy")) for group in groups]
    means, style = _get_means(groups, "average_accuracy"), get_series_style(0) | {"ls": ""}
    accuracy_axes.errorbar(means, rows, xerr=stds, **style)
    accuracy_axes.set_yticks(rows, labels, size=SMALL_FONT_SIZE)
    accuracy_axes.set(xlabel="AVG, %", ylim=(heights.sum(), 0), xmargin=0.15)
    accuracy_axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    accuracy_axes.grid()
    sizes = np.array([_get_means(groups, metric) for metric in size_metrics])
    for index, metric in enumerate(size_metrics):
        size_axes.plot(
            sizes[index], rows, label=titles[metric], ls="", **get_series_style(index + 1)
        )
    _scale_cost_axis(size_axes, sizes, is_size=True, tick_count=2)
    size_axes.set(xlabel="stored")
    time_axes.plot(seconds := _get_means(groups, time_metric), rows, **style)
    _scale_cost_axis(time_axes, seconds, is_size=False, tick_count=2)
    time_axes.set(xlabel=titles[time_metric].replace(" ", "\n"))
    figure.legend(loc="outside upper right", ncols=2, frameon=False, handletextpad=0)
    return figure


def _draw_curve(axes: Axes, group: RunGroup, metric: str, style: dict) -> None:
    class_counts, values = group.get_task_values("classes")[0], group.get_task_values(metric)
    mean, std = values.mean(0), compute_std(values)
    axes.plot(class_counts, mean, **style)
    axes.fill_between(class_counts, mean - std, mean + std, fc=style["color"], alpha=0.2, zorder=2)


def _scale_cost_axis(axes: Axes, costs: np.ndarray, *, is_size: bool, tick_count: int) -> None:
    low, high = costs.min(), costs.max()
    if is_size and high > max(100 * low, 1e4):
        axes.set_xscale("symlog", linthresh=1e3)  # A method may store 0 bytes.
        is_narrow = tick_count < 3
        decades_per_tick = 3 if is_narrow or high > 1e5 * max(low, 100) else 1
        ticks = [0, *10.0 ** np.arange(3, 13, decades_per_tick)]
        axes.set_xticks(ticks[1:] if is_narrow else ticks)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(low / 3 or -300, 3 * high)
    else:
        axes.set_xlim(-0.08 * (high or 1), 1.1 * (high or 1))
        axes.xaxis.set_major_locator(MaxNLocator(tick_count + 1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter("B") if is_size else EngFormatter(sep=""))
    axes.grid()


def _get_means(groups: Sequence[RunGroup], metric: str) -> np.ndarray:
    return np.array([group.get_values(metric).mean() for group in groups])


def _add_legend(figure: Figure, handles: Iterable[Artist], groups: Sequence[RunGroup]) -> None:
    """Add a legend below the axes, and the height that it needs."""
    if len(groups) == 1:
        return
    labels = _wrap_labels(groups, 48)
    column_count = max(min(54 // (max(map(len, labels)) + 6), 4), 1)
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(
        figure.get_figheight() + _TEXT_LINE_HEIGHT * -(-line_count // column_count)
    )
    figure.legend(
        list(handles), labels, loc="outside lower center", ncols=column_count, frameon=False,
        columnspacing=1, handlelength=1.5, handletextpad=0.5, labelspacing=0.3,
    )  # fmt: skip


def _wrap_labels(groups: Sequence[RunGroup], width: int) -> list[str]:
    return [textwrap.fill(escape_text(group.label), width, max_lines=8) for group in groups]
