"""Validation and normalization of the images that users pass to the Python API."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from svcil_jax.data.decode import ImageRecord, ImageSource
from svcil_jax.data.directories import find_images
from svcil_jax.data.huggingface import is_huggingface_dataset, list_dataset_images
from svcil_jax.data.lazy_images import LazyImages
from svcil_jax.data.parallel_decode import ImageSources
from svcil_jax.errors import InputError, escape_text
from svcil_jax.runtime.monitor import Monitor

_MAX_CHANNEL_COUNT = 4
_BYTES_TYPES = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class EncodedImage(ImageRecord):
    """The bytes of an image file, and a name for messages that is never used as a path."""

    content: bytes = field(repr=False)
    name: str

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name


def normalize_image_inputs(images: object, monitor: Monitor) -> ImageSources:
    """Convert a user's `images` argument to a sequence of sources, without decoding any.

    Args:
        images: One image, an iterable of images, a uint8 array of images, or a Hugging Face data
            set. An image is a path, a PIL image, a uint8 array, the bytes of a file, or a binary
            file object. A directory is expanded to the images in its tree.
        monitor: Receives notices about skipped files.

    Returns:
        One uint8 array (count, height, width, channels) if all images are arrays of the same
        shape, and otherwise a list.

    Raises:
        InputError: If a type, dtype or rank is invalid, or a directory contains no image.
    """
    if is_huggingface_dataset(images):
        return list_dataset_images(images)
    if _is_single_image(images):
        images = [images]
    if isinstance(images, LazyImages):
        return list(images.sources)
    if hasattr(images, "__array__") and np.asarray(images).dtype.kind not in "OU":
        return _to_image_array(images, rank=4)
    if not isinstance(images, Iterable):
        raise InputError(
            f"images must be arrays, PIL images, paths, bytes or file objects, got {images!r}."
        )
    sources: list[ImageSource] = []
    for image in images:
        if isinstance(image, str | os.PathLike):
            path = Path(os.path.expanduser(image))  # noqa: PTH111 (Path.expanduser raises on ~name)
            sources += find_images(path, monitor) if path.is_dir() else [path]
        elif isinstance(image, Image.Image | ImageRecord):
            sources.append(image)
        elif isinstance(image, _BYTES_TYPES):
            sources.append(EncodedImage(bytes(image), f"image {len(sources)}"))
        elif hasattr(image, "read"):
            sources.append(_read_file_object(image, len(sources)))
        else:
            sources.append(_to_image_array(image, rank=3))
    shapes = {source.shape if isinstance(source, np.ndarray) else None for source in sources}
    return np.array(sources) if len(shapes) == 1 and None not in shapes else sources


def check_array_shape(sources: ImageSources, shape: Sequence[int] | None) -> None:
    """Check the shape of images that are given as one array. Other sources are always resized.

    Args:
        sources: The result of `normalize_image_inputs`.
        shape: The required (height, width, channels), or None if the images will be resized.

    Raises:
        InputError: If the images do not have `shape`, or cannot be resized.
    """
    if not isinstance(sources, np.ndarray):
        return
    if shape and sources.shape[1:] != tuple(shape):
        constraint = f"The model takes images of shape {tuple(shape)}"
    elif not shape and (
        sources.shape[3] > _MAX_CHANNEL_COUNT or sources.shape[2:] in ((3, 1), (4, 1))
    ):
        constraint = "Each image must have shape (height, width, channels), with up to 4 channels"
    else:
        return
    raise InputError(
        f"{constraint}, got {sources.shape[1:]}. "
        "In an array of several images, the first axis counts them and channels come last."
    )


def _is_single_image(value: object) -> bool:
    if isinstance(value, str | os.PathLike | Image.Image | ImageRecord | _BYTES_TYPES):
        return True
    if not hasattr(value, "__array__"):
        return hasattr(value, "read")
    array = np.asarray(value)
    # Three axes are (count, height, width), unless only the last is as short as a channel axis.
    has_channel_axis = array.ndim == 3 and array.shape[2] <= _MAX_CHANNEL_COUNT < array.shape[1]
    return array.dtype == np.uint8 and (array.ndim == 2 or has_channel_axis)


def _read_file_object(file: IO[bytes], index: int) -> EncodedImage:
    """Read a file object from its start, as Pillow does. It is left open."""
    name = name if isinstance(name := getattr(file, "name", None), str) else f"image {index}"
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return EncodedImage(bytes(memoryview(file.read())), name)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Could not read bytes from the file object of {escape_text(name)}: {error}. "
            'It must be open in the mode "rb".'
        ) from None


def _to_image_array(value: object, *, rank: int) -> np.ndarray:
    """Return `value` as a uint8 array of `rank` dimensions, adding a missing channel axis."""
    array = np.asarray(value)
    has_valid_shape = array.ndim in (rank - 1, rank) and 0 not in array.shape[rank - 3 :]
    if array.dtype != np.uint8 or not has_valid_shape:
        raise InputError(
            "images must be a uint8 array of shape (count, height, width) or (count, height, "
            f"width, channels), PIL images, paths, bytes or file objects, got {array.dtype} of "
            f"shape {array.shape}."
        )
    return array if array.ndim == rank else array[..., None]
