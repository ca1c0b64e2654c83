"""Multithreaded decoding of many images, with a bounded number of them in memory."""

import hashlib
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from itertools import batched
from typing import NamedTuple

import numpy as np

from svcil_jax.data.decode import ImageRecord, ImageSource, decode_image, read_header
from svcil_jax.data.limits import UnreadableError
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import escape_text
from svcil_jax.runtime.prefetch import prefetch_ordered

type ImageSources = Sequence[ImageSource] | np.ndarray

_WORKER_COUNT = min(os.cpu_count() or 1, 16)
_ALL_ROWS = slice(None)
_IMAGES_PER_JOB = 8
_MAX_NATIVE_SIZE, _DEFAULT_IMAGE_SIZE = 64, 32


class DecodedImage(NamedTuple):
    """The result of decoding one source.

    Attributes:
        row: The index of the source.
        pixels: The network's input, or None if the source is unreadable.
        cause: Why the source is unreadable, or "".
        sample_hash: The hash of the uncropped image, which identifies the sample.
        pixel_hash: The hash of `pixels`.
    """

    row: int
    pixels: np.ndarray | None
    cause: str = ""
    sample_hash: int = 0
    pixel_hash: int = 0


def decode_images(
    sources: ImageSources, resize_spec: ResizeSpec, rows: slice = _ALL_ROWS
) -> Generator[DecodedImage]:
    """Decode and hash images on a thread pool.

    Args:
        sources: The images.
        resize_spec: The output shape and the preprocessing.
        rows: The slice of `sources` to decode.

    Yields:
        One result for each row, in order. An unreadable image raises no error.
    """

    def decode_row(row: int) -> DecodedImage:
        try:
            pixels, uncropped = decode_image(sources[row], resize_spec)
        except UnreadableError as error:
            return DecodedImage(row, None, str(error) or "it is corrupt")
        pixel_hash = hash_pixels(pixels)
        sample_hash = pixel_hash if uncropped is pixels else hash_pixels(uncropped)
        return DecodedImage(row, pixels, "", sample_hash, pixel_hash)

    batches = prefetch_ordered(
        lambda job_rows: [decode_row(row) for row in job_rows],
        batched(range(len(sources))[rows], _IMAGES_PER_JOB, strict=False),
        worker_count=_WORKER_COUNT,
        buffer_size=4 * _WORKER_COUNT,
    )
    with closing(batches):
        for batch in batches:
            yield from batch


def hash_pixels(image: np.ndarray) -> int:
    """Return 64 bits of the SHA-256 of `image`, which is independent of file name and format."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8], "little")


def describe_source(sources: ImageSources, row: int) -> str:
    """Return a name for `sources[row]` in messages: its path, its identifier or its index."""
    source = sources[row]
    return escape_text(source) if isinstance(source, os.PathLike | ImageRecord) else f"image {row}"


def build_resize_spec(shape: Sequence[int]) -> ResizeSpec:
    """Return the center-cropping spec of a network that trains from scratch on `shape`."""
    height, width, channels = shape
    return ResizeSpec(height, width, channels, cover_size=(height, width))


def infer_input_shape(sources: ImageSources, image_size: int | None) -> tuple[int, ...]:
    """Choose the input shape of a network that trains from scratch.

    Args:
        sources: The training images.
        image_size: The height and width. With None, arrays and small images of a single size
            retain their size, and others get 32.

    Returns:
        The height, width and channel count. Files get one channel if all are grayscale.
    """
    if isinstance(sources, np.ndarray) and sources.ndim == 4:
        return (image_size, image_size, sources.shape[3]) if image_size else sources.shape[1:]
    sizes, all_gray = set(), True
    for source in sources:
        with suppress(UnreadableError):  # It is reported when it is decoded.
            height, width, is_gray = read_header(source)
            sizes.add((height, width))
            all_gray &= is_gray
    use_native_size = not image_size and len(sizes) == 1 and max(max(sizes)) <= _MAX_NATIVE_SIZE
    size = sizes.pop() if use_native_size else (image_size or _DEFAULT_IMAGE_SIZE,) * 2
    return *size, 1 if all_gray else 3


def select_sources(sources: ImageSources, rows: np.ndarray) -> ImageSources:
    """Return the elements of `sources` at the indices `rows`."""
    return sources[rows] if isinstance(sources, np.ndarray) else [sources[i] for i in rows.tolist()]
