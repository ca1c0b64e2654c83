"""An array-like sequence of labelled tiles, and its stored form."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from svcil_jax.data.tiles import Tile, map_on_threads
from svcil_jax.storage.store import ArrayTree


@dataclass(frozen=True, eq=False)
class TiledImages:
    """A substitute for a uint8 array of images. Its tiles are decoded at their first access.

    The tiles are sorted by class, and within a class the compressed ones come first.
    """

    tiles: tuple[Tile, ...]
    image_shape: tuple[int, ...]

    dtype = np.dtype(np.uint8)

    @classmethod
    def from_arrays(cls, arrays: ArrayTree) -> tuple[TiledImages, np.ndarray]:
        """Deserialize the images and their labels, without decoding."""
        image_shape = arrays["raw_images"].shape[1:]
        files = np.split(arrays["data"], np.cumsum(arrays["sizes"]))[:-1]
        hashes = np.split(arrays["hashes"], np.cumsum(arrays["counts"]))[:-1]
        tiles = [Tile(x.tobytes(), h, image_shape) for x, h in zip(files, hashes, strict=True)]
        tiles += map(Tile.from_raw_image, arrays["raw_images"])
        labels = np.concatenate([arrays["labels"], arrays["raw_labels"]])
        order = np.argsort(labels, kind="stable")
        images = cls(tuple(tiles[index] for index in order), image_shape)
        return images, np.repeat(labels[order], images.counts)

    def to_arrays(self, labels: np.ndarray) -> ArrayTree:
        """Serialize the images and their `labels`, in the sum of the tiles' `byte_count`."""
        compressed_mask = np.array([tile.is_compressed for tile in self.tiles], bool)
        compressed = [tile for tile in self.tiles if tile.is_compressed]
        raw_images = [tile.pixels for tile in self.tiles if not tile.is_compressed]
        tile_labels = labels[self.offsets].astype(np.int32)
        return {
            "data": np.frombuffer(b"".join(tile.data for tile in compressed), np.uint8),
            "sizes": np.array([len(tile.data) for tile in compressed], np.int32),
            "counts": self.counts[compressed_mask],
            "labels": tile_labels[compressed_mask],
            "hashes": self.hashes[np.repeat(compressed_mask, self.counts)],
            "raw_images": np.array(raw_images, np.uint8).reshape(-1, *self.image_shape),
            "raw_labels": tile_labels[~compressed_mask],
        }

    @property
    def counts(self) -> np.ndarray:
        """The number of images in each tile."""
        return np.array([*map(len, self.tiles)], np.int32)

    @property
    def offsets(self) -> np.ndarray:
        """The row of each tile's first image."""
        return np.cumsum(self.counts) - self.counts

    @property
    def hashes(self) -> np.ndarray:
        """The hash of each original image."""
        return np.fromiter(chain.from_iterable(tile.hashes for tile in self.tiles), np.uint64)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return sum(map(len, self.tiles))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        no_images = np.zeros((0, *self.image_shape), self.dtype)
        return np.concatenate([no_images, *map_on_threads(lambda tile: tile.pixels, self.tiles)])

    def select_rows(self, retained_mask: np.ndarray, quality: int) -> TiledImages:
        """Return the retained images. Only partly retained tiles are encoded, at `quality`."""
        masks = np.split(retained_mask, np.cumsum(self.counts))[:-1]
        pairs = [(tile, mask) for tile, mask in zip(self.tiles, masks, strict=True) if mask.any()]
        tiles = map_on_threads(lambda p: p[0].select_images(np.flatnonzero(p[1]), quality), pairs)
        return TiledImages(tuple(tiles), self.image_shape)
