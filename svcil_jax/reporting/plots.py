"""Matplotlib helpers for the figures of all reports."""

import io
import warnings
from collections.abc import Iterable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

from svcil_jax.errors import escape_text

CREATOR = "svcil report"  # in the metadata of every file, which identifies it as replaceable
COLUMN_WIDTH = 3.3  # inches, in a two-column paper
SMALL_FONT_SIZE = 6.5

_PNG_DPI = 150
_MAX_ANNOTATED_SIDE, _MAX_VECTOR_CELL_COUNT = 12, 100 * 100
# Without dates, the same results give the same file.
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": CREATOR},
    "pdf": {"Creator": CREATOR, "CreationDate": None},
    "svg": {"Creator": CREATOR, "Date": None},
}

# A decorator for each function that creates or renders a figure.
use_report_style = matplotlib.rc_context(
    {
        "text.parse_math": False,  # A label with two dollar signs is not a formula.
        "font.size": 8,
        "axes.titlesize": 8,
        "xtick.labelsize": 7,
        "ytick.labelsize": 7,
        "legend.fontsize": 7,
        "axes.linewidth": 0.6,
        "grid.alpha": 0.3,
        "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
        "svg.fonttype": "path",
        "svg.hashsalt": CREATOR,
    }
)


def draw_heat_map(
    axes: Axes, values: np.ndarray, colormap: str | Colormap, limits: tuple[float, float]
) -> QuadMesh:
    """Draw a cell centered on (column, row) for each of `values`, with row 0 at the top."""
    row_edges, column_edges = (np.arange(size + 1) - 0.5 for size in values.shape)
    mesh = axes.pcolormesh(column_edges, row_edges, values, cmap=colormap)
    # Viewers show seams between vector cells that have no edge.
    mesh.set(clim=limits, edgecolor="face", lw=0.1, rasterized=values.size > _MAX_VECTOR_CELL_COUNT)
    axes.invert_yaxis()
    return mesh


def add_color_bar(axes: Axes, mesh: QuadMesh, label: str) -> None:
    """Add the color scale of `mesh` beside `axes`, as vector graphics."""
    if solids := axes.figure.colorbar(mesh, ax=axes, label=label, pad=0.02).solids:
        solids.set(rasterized=False, edgecolor="face")


def truncate_labels(labels: Iterable[object]) -> list[str]:
    """Return `labels` as text that is short enough for an axis."""
    return [text if len(text) <= 12 else f"{text[:11]}…" for text in map(escape_text, labels)]


def annotate_cells(axes: Axes, values: np.ndarray, format_spec: str, is_dark: np.ndarray) -> None:
    """Write the finite `values` on a small heat map's cells, in white where `is_dark`."""
    if max(values.shape) <= _MAX_ANNOTATED_SIDE:
        for row, column in np.argwhere(np.isfinite(values)).tolist():
            text = format(values[row, column], format_spec)
            color = "white" if is_dark[row, column] else "black"
            axes.text(column, row, text, ha="center", va="center", size=SMALL_FONT_SIZE, c=color)


@use_report_style
def render_figure(figure: Figure, file_format: str = "png") -> bytes:
    """Return `figure` as a file in `file_format`: png, pdf or svg."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        # A glyph that the font lacks is harmless: the tables show the same label.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
        dpi = _PNG_DPI if file_format == "png" else 300
        figure.savefig(file, format=file_format, dpi=dpi, metadata=_METADATA[file_format])
    figure.set_layout_engine("none")  # The other formats reuse this layout.
    return file.getvalue()
