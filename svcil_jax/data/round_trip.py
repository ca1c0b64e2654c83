"""Encoding and decoding of training images, which gives them the artifacts of stored tiles."""

from itertools import batched
from typing import NamedTuple, cast

import numpy as np

from svcil_jax.data.lazy_images import LazyImages
from svcil_jax.data.tiles import (
    Tile,
    compute_image_hashes,
    encode_tile,
    get_tile_capacity,
    map_on_threads,
)


class _TileImage(NamedTuple):
    tile: Tile
    position: int


class _LazyTileImages(LazyImages):
    """Holds compressed tiles, and decodes them on each access. A source may also be an array."""

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        tiles = list({source.tile for source in self.sources if isinstance(source, _TileImage)})
        pixels = dict(zip(tiles, map_on_threads(Tile.decode, tiles), strict=True))
        images = np.empty(self.shape, self.dtype)
        for row, source in enumerate(self.sources):
            is_tiled = isinstance(source, _TileImage)
            images[row] = pixels[source.tile][source.position] if is_tiled else source
        return images


def round_trip_images(images: np.ndarray, labels: np.ndarray, quality: int) -> np.ndarray:
    """Return `images` as they would be decoded from tiles of one class each.

    Args:
        images: A uint8 array, or a LazyImages. The result is then lazy too, and only the
            compressed tiles stay in memory, since encoding on each access would be too slow.
        labels: The class of each image.
        quality: The AVIF quality.
    """
    capacity = get_tile_capacity(images.shape[1:])
    class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    groups = [np.array(x) for rows in class_rows for x in batched(rows, capacity, strict=False)]
    if isinstance(images, LazyImages):
        return cast(np.ndarray, _round_trip_lazily(images, groups, quality))
    result = np.empty(images.shape, np.uint8)

    def process_tile(rows: np.ndarray) -> None:
        result[rows] = encode_tile(images[rows], quality).decode()

    map_on_threads(process_tile, groups)
    return result


def _round_trip_lazily(images: LazyImages, groups: list[np.ndarray], quality: int) -> LazyImages:
    sources, hashes = np.empty(len(images), object), np.empty(len(images), np.uint64)

    def process_tile(rows: np.ndarray) -> None:
        tile = encode_tile(np.asarray(images[rows]), quality)
        hashes[rows] = compute_image_hashes(tile.decode())
        for position, row in enumerate(rows):
            sources[row] = _TileImage(tile, position)

    map_on_threads(process_tile, groups)
    return _LazyTileImages(sources, hashes, images.resize_spec)
