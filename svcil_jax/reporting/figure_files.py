"""The figures of a report as PDF and SVG files."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from svcil_jax.errors import InputError
from svcil_jax.reporting.page import NamedFigure
from svcil_jax.reporting.plots import CREATOR, render_figure
from svcil_jax.storage.directory import write_bytes

_MAX_STEM_LENGTH = 100


def write_figure_files(directory: Path, figures: Sequence[NamedFigure]) -> None:
    """Write each figure as a PDF and an SVG file.

    Args:
        directory: Is created if it is missing.
        figures: The figures, whose names are reduced to portable and distinct file names.

    Raises:
        InputError: If `directory` is a file, or a file that no report wrote would be replaced.
    """
    if directory.is_file():
        raise InputError(f"--figures must be a directory, but {directory} is a file.")
    files: dict[Path, Figure] = {}
    for name, figure in figures:
        stem = prefix = "-".join(re.findall(r"[a-z0-9_.]+", name.lower()))[:_MAX_STEM_LENGTH]
        number = 1
        while directory / f"{stem}.pdf" in files:
            stem = f"{prefix}-{(number := number + 1)}"
        files |= {directory / f"{stem}.{suffix}": figure for suffix in ("pdf", "svg")}
    for path in files:
        if path.exists() and CREATOR.encode() not in path.read_bytes():
            raise InputError(
                f"{path} exists and is not a svcil figure. Choose another --figures, or delete it."
            )
    directory.mkdir(parents=True, exist_ok=True)
    for path, figure in files.items():
        write_bytes(path, render_figure(figure, path.suffix.removeprefix(".")))
