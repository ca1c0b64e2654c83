"""The figures of a generator's report."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from svcil_jax.reporting.markup import Table
from svcil_jax.reporting.plots import add_color_bar, annotate_cells, draw_heat_map, use_report_style


@use_report_style
def plot_gains(title: str, labels: list[str], gains: np.ndarray) -> Figure:
    """Plot a heat map of `gains`, whose rows and columns are the classes in `labels`."""
    figure = Figure((4.8, 4.1), layout="constrained")
    axes, limit = figure.subplots(), max(float(np.nanmax(np.abs(gains))), 0.01)
    colormap = matplotlib.colormaps["RdBu"].with_extremes(bad="black")
    mesh = draw_heat_map(axes, gains, colormap, (-limit, limit))
    add_color_bar(axes, mesh, "what forgetting by noise adds to the new class's score")
    rotation, alignment = (45, "right") if max(map(len, labels)) > 2 else (0, "center")
    axes.set_xticks(range(len(labels)), labels, rotation=rotation, ha=alignment)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(title=title, xlabel="new class", ylabel="forgotten class")
    annotate_cells(axes, gains, "+.2f", abs(gains) > 0.6 * limit)
    return figure


@use_report_style
def plot_table(table: Table) -> Figure:
    """Draw `table` as an image."""
    (header, *rows), figure = table, Figure((9, 0.18 * len(table)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    widths = [max(map(len, column)) + 2.0 for column in zip(*table, strict=True)]
    style: dict = {"colColours": ["#e8e8e8"] * len(header), "cellLoc": "center"}
    artist = axes.table(rows, colLabels=header, colWidths=widths, bbox=Bbox.unit(), **style)
    artist.auto_set_font_size(False)
    return figure
