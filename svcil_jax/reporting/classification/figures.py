"""The figures of one method in a classifier's report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from svcil_jax.config.fields import format_config_value
from svcil_jax.reporting import plots
from svcil_jax.reporting.classification.comparison_figures import get_series_style
from svcil_jax.reporting.classification.groups import RunGroup, compute_std

_MAX_CLASS_TICK_COUNT = 20
_MIN_ACCURACY_RANGE = 4  # in percentage points, so that noise does not look like a trend


@plots.use_report_style
def plot_sweep(groups: Sequence[RunGroup], keys: Sequence[str]) -> Figure:
    """Plot the AVG of `groups` against numeric `keys`: a line for one, a heat map for two."""
    figure = Figure((plots.COLUMN_WIDTH, 2.5), layout="constrained")
    axes, groups = figure.subplots(), sorted(groups, key=lambda group: group.settings[keys[0]])
    accuracies = [group.get_values("average_accuracy") for group in groups]
    means = [values.mean() for values in accuracies]
    coordinates = [[group.settings[key] for group in groups] for key in keys]
    if len(keys) == 1:
        (xs,) = coordinates
        axes.errorbar(xs, means, [*map(compute_std, accuracies)], **get_series_style(0))
        axes.set(xlabel=keys[0], ylabel="AVG, %")
        axes.grid()
        low, high = axes.get_ylim()
        margin = max(_MIN_ACCURACY_RANGE - (high - low), 0) / 2
        axes.set_ylim(low - margin, high + margin)
        if 0 < 30 * xs[0] < xs[-1]:
            axes.set_xscale("log")
            axes.set_xticks(xs, [*map(format_config_value, xs)])
        return figure
    (y_values, rows), (x_values, columns) = (np.unique(c, return_inverse=True) for c in coordinates)
    grid = np.full((len(y_values), len(x_values)), np.nan)
    grid[rows, columns] = means
    mesh = plots.draw_heat_map(axes, grid, "Blues", (min(means), max(means)))
    plots.add_color_bar(axes, mesh, "AVG, %")
    axes.invert_yaxis()
    plots.annotate_cells(axes, grid, ".1f", grid > (min(means) + max(means)) / 2)
    axes.set_xticks(range(len(x_values)), [*map(format_config_value, x_values.tolist())])
    axes.set_yticks(range(len(y_values)), [*map(format_config_value, y_values.tolist())])
    axes.set(xlabel=keys[1], ylabel=keys[0])
    return figure


@plots.use_report_style
def plot_matrices(group: RunGroup) -> Figure:
    """Plot the task accuracy matrix of `group`, and the confusion matrix of one class order."""
    labels = group.runs[0].results["class_order"]
    counts = np.zeros((len(labels), len(labels)))
    for results in (run.results for run in group.runs if run.results["class_order"] == labels):
        if entries := results["tasks"][-1].get("confusion"):
            counts[entries["true"], entries["predicted"]] += entries["count"]
    # A report has one of these for each group, and automatic layout is slow.
    height = 5.9 if counts.any() else 2.7
    figure = Figure((plots.COLUMN_WIDTH, height))

    axes = figure.add_axes((0.28, 1 - 2.25 / height, 0.68, 2 / height))
    triangles = [[task["accuracy_by_task"] for task in run.results["tasks"]] for run in group.runs]
    task_count = len(triangles[0])
    matrix = np.full((task_count, task_count), np.nan)
    matrix[np.tril_indices(task_count)] = np.mean([np.concatenate(rows) for rows in triangles], 0)
    mesh = plots.draw_heat_map(axes, matrix, "Blues", (0, 100))
    plots.add_color_bar(axes, mesh, "")
    plots.annotate_cells(axes, matrix, ".0f", matrix > 55)
    ticks = range(0, task_count, -(-task_count // 12))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(ticks, [str(tick + 1) for tick in ticks])
    axes.set(xlabel="the classes of task", ylabel="after task", title="accuracy, %")

    if counts.any():
        axes = figure.add_axes((0.28, 0.95 / height, 0.61, 2 / height))
        plots.draw_heat_map(axes, 100 * counts / counts.sum(1, keepdims=True), "Blues", (0, 100))
        if len(labels) <= _MAX_CLASS_TICK_COUNT:
            names, size = plots.truncate_labels(labels), plots.SMALL_FONT_SIZE
            axes.set_xticks(range(len(labels)), names, rotation=90, size=size)
            axes.set_yticks(range(len(labels)), names, size=size)
        axes.set(xlabel="predicted", ylabel="true", title="confusion after the last task")
    return figure


@plots.use_report_style
def plot_exemplars(images: np.ndarray, classes: np.ndarray, labels: list, count: int) -> Figure:
    """Plot a row for each of `labels`: the first `count` `images` with its index in `classes`."""
    height, width = (side + 1 for side in images.shape[1:3])
    grid = np.full((len(labels), height, count, width, 3), 255, np.uint8)
    for row in range(len(labels)):
        for column, image in enumerate(images[classes == row][:count]):
            grid[row, 1:, column, 1:] = image[..., :3] if image.shape[-1] > 2 else image[..., :1]
    figure = Figure((5.8, 0.23 * len(labels) * height / width + 0.1))
    axes = figure.add_axes((0.2, 0, 0.8, 1), frameon=False)
    axes.imshow(grid.reshape(len(labels) * height, -1, 3))
    axes.set_yticks((np.arange(len(labels)) + 0.5) * height, plots.truncate_labels(labels), size=8)
    axes.set_xticks([])
    return figure
