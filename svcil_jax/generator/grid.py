"""Rendering of samples as a grid with one row for each class."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from svcil_jax.errors import InputError

_TAG_COLORS = {"": "#1c1c1c", "forgotten": "#d62728", "new": "#1f77b4"}
_MIN_TILE_SIZE, _GAP, _MARGIN, _MAX_LABEL_LENGTH = 48, 2, 4, 40
_MAX_PIXEL_COUNT = 80_000_000  # Pillow warns when it opens a much larger image.


def draw_sample_grid(samples: np.ndarray, labels: Sequence[str], tags: list[str]) -> Image.Image:
    """Render samples as a grid with a caption for each row.

    Args:
        samples: uint8 images, equally many for each label, grouped by label.
        labels: The caption of each row.
        tags: For each row, "forgotten" or "new", which highlight it, or "".

    Returns:
        An RGB image.

    Raises:
        InputError: If the samples have more than 4 channels, or the grid is too large.
    """
    sample_count, height, width, channels = samples.shape
    if channels > 4:
        raise InputError(f"A grid supports up to 4 channels, got {channels}. Write a .npy file.")
    column_count, zoom = sample_count // len(labels), -(-_MIN_TILE_SIZE // max(height, width))
    # Pillow's default font covers little more than ASCII.
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 15)
    captions = [" ".join(label.split())[:_MAX_LABEL_LENGTH] for label in labels]
    left = int(max(map(font.getlength, [*captions, *tags]))) + 4 * _MARGIN
    column_width, row_height = width * zoom + _GAP, max(height * zoom, 40) + 2 * _MARGIN
    size = left + column_count * column_width + _MARGIN, len(labels) * row_height
    if size[0] * size[1] > _MAX_PIXEL_COUNT:
        raise InputError(f"{sample_count} samples are too many for one picture. Reduce the count.")

    grid = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(grid)
    for index, sample in enumerate(samples):
        row, column = divmod(index, column_count)
        pixels = sample.repeat(zoom, 0).repeat(zoom, 1)
        tile = Image.fromarray(pixels[..., 0] if channels == 1 else pixels).convert("RGBA")
        grid.paste(tile, (left + column * column_width, row * row_height + _MARGIN), tile)
    for row, (caption, tag) in enumerate(zip(captions, tags, strict=True)):
        top, color = row * row_height, _TAG_COLORS[tag]
        position = left - 2 * _MARGIN, top + row_height // 2
        draw.text(position, f"{caption}\n{tag}".strip(), color, font, anchor="rm", align="right")
        if tag:
            draw.rectangle((left - _MARGIN, top, size[0] - 1, top + row_height - 1), None, color, 3)
    return grid
