"""AVIF compression of images. Small ones share a picture, and so the container's overhead."""

import io
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from svcil_jax.data.parallel_decode import hash_pixels
from svcil_jax.runtime.prefetch import prefetch_ordered

# The container alone takes about 310 bytes, so below this size AVIF cannot beat one raw image.
MIN_COMPRESSIBLE_BYTES = 512

_TILE_SIZE = 160  # in pixels. It is part of the stored format.
# On CIFAR, speed 6 gains 0.3 dB in 2.7 times the time, and speed 9 loses 0.7 dB.
_ENCODER_SPEED = 8
_TILE_METADATA_BYTES = 3 * 4  # its size, image count and label
_QUALITY_STEP = 10
_WORKER_COUNT = min(os.process_cpu_count() or 1, 16)
# An operation may deserialize a tile several times. Its copies share one decoded array.
_decoded_pixels: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Tile:
    """Images in one AVIF picture, or one uncompressed image.

    Attributes:
        data: The AVIF file, or the pixels.
        hashes: The hash of each original image.
        image_shape: The height, width and channel count of one image.
        is_compressed: Whether `data` is an AVIF file.
    """

    data: bytes
    hashes: np.ndarray
    image_shape: tuple[int, ...]
    is_compressed: bool = True

    @classmethod
    def from_raw_image(cls, image: np.ndarray) -> Tile:
        return cls(image.tobytes(), compute_image_hashes([image]), image.shape, False)

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def byte_count(self) -> int:
        """The stored size, with the label and any hashes."""
        if not self.is_compressed:
            return count_raw_bytes(self.image_shape)
        return len(self.data) + self.hashes.nbytes + _TILE_METADATA_BYTES

    @property
    def is_smaller_than_raw(self) -> bool:
        return self.byte_count < len(self) * count_raw_bytes(self.image_shape)

    @cached_property
    def pixels(self) -> np.ndarray:
        """The cached result of `decode`."""
        key = self.data, len(self), self.image_shape
        if (pixels := _decoded_pixels.get(key)) is None:
            pixels = _decoded_pixels[key] = self.decode()
        return pixels

    def decode(self) -> np.ndarray:
        """Return the uint8 images."""
        if not self.is_compressed:
            return np.frombuffer(self.data, np.uint8).reshape(1, *self.image_shape)
        with Image.open(io.BytesIO(self.data), formats=["AVIF"]) as file:
            picture = np.asarray(file.convert("RGB" if self.image_shape[-1] == 3 else "L"))
        return _split_picture(picture, len(self), self.image_shape)

    def select_images(self, indices: np.ndarray, quality: int) -> Tile:
        """Encode the decoded images at `indices` again, as a tile with no data of the others.

        The originals are gone, so a tile that is not smaller than raw images cannot be stored
        uncompressed instead. Its quality is lowered until it is smaller.
        """
        if len(indices) == len(self):
            return self
        tile = encode_tile(self.pixels[indices], quality, self.hashes[indices])
        if tile.is_smaller_than_raw or not quality or not is_compressible(self.image_shape):
            return tile
        return self.select_images(indices, max(quality - _QUALITY_STEP, 0))


def encode_tile(images: np.ndarray, quality: int, hashes: np.ndarray | None = None) -> Tile:
    """Compress images into one tile.

    Args:
        images: Up to `get_tile_capacity` uint8 images.
        quality: The AVIF quality, from 0 to 100.
        hashes: The hashes of the originals, if `images` are not the originals.
    """
    buffer = io.BytesIO()
    Image.fromarray(_join_images(images)).save(
        buffer,
        "AVIF",
        quality=quality,
        speed=_ENCODER_SPEED,
        subsampling="4:4:4" if images.shape[-1] == 3 else "4:0:0",
        max_threads=1,  # The output would otherwise depend on the core count.
        autotiling=False,
    )
    hashes = compute_image_hashes(images) if hashes is None else hashes
    return Tile(buffer.getvalue(), hashes, images.shape[1:])


def compute_image_hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    """Return the uint64 hash of each image's pixels."""
    return np.fromiter(map(hash_pixels, images), np.uint64)


def count_raw_bytes(image_shape: tuple[int, ...]) -> int:
    """Return the size of an uncompressed uint8 image with its int32 label."""
    return math.prod(image_shape) + 4


def is_compressible(image_shape: tuple[int, ...]) -> bool:
    """Return whether a tile of any number of such images can be smaller than the raw images."""
    return math.prod(image_shape) >= MIN_COMPRESSIBLE_BYTES


def get_tile_capacity(image_shape: tuple[int, ...]) -> int:
    """Return the number of images in a full tile."""
    return math.prod(max(_TILE_SIZE // side, 1) for side in image_shape[:2])


def map_on_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` on all cores. Pillow's AVIF codec releases the GIL."""
    workers = _WORKER_COUNT
    return list(prefetch_ordered(function, items, worker_count=workers, buffer_size=4 * workers))


def _get_grid_shape(image_count: int, width: int) -> tuple[int, int]:
    column_count = min(max(_TILE_SIZE // width, 1), image_count)
    return math.ceil(image_count / column_count), column_count


def _join_images(images: np.ndarray) -> np.ndarray:
    """Return a row-major grid of `images`: in RGB, or as a vertical stack of gray channels."""
    count, height, width, channels = images.shape
    rows, columns = _get_grid_shape(count, width)
    grid = np.zeros((rows, columns, height, width, channels), np.uint8)
    grid.reshape(-1, height, width, channels)[:count] = images
    picture = grid.swapaxes(1, 2).reshape(rows * height, columns * width, channels)
    return picture if channels == 3 else picture.transpose(2, 0, 1).reshape(-1, columns * width)


def _split_picture(picture: np.ndarray, count: int, image_shape: tuple[int, ...]) -> np.ndarray:
    """Invert `_join_images`."""
    height, width, channels = image_shape
    rows, columns = _get_grid_shape(count, width)
    if channels != 3:
        picture = picture.reshape(channels, rows * height, columns * width).transpose(1, 2, 0)
    grid = picture.reshape(rows, height, columns, width, channels).swapaxes(1, 2)
    return grid.reshape(-1, *image_shape)[:count]
