"""Decoding of image files and in-memory images to the pixels that a viewer shows.

Pillow decodes ordinary 8-bit files: it has the lowest overhead for each file, and stored models
identify images by its output. libvips decodes deep and large files, and those that Pillow rejects.
"""

import io
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from pillow_heif import HeifImageFile

from svcil_jax.data.image_tags import ImageTags, read_tags
from svcil_jax.data.limits import LARGE_PIXEL_COUNT, UnreadableError, check_pixel_count
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.data.value_range import infer_value_range, scale_to_levels


class ImageRecord(ABC):
    """An encoded image that is not a separate file. Its string form is a stable identifier."""

    __slots__ = ()

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the encoded image."""


type ImageSource = Path | ImageRecord | Image.Image | np.ndarray

# Pillow reads more formats, but some only by starting another program.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_PIL_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by channel count
# Only the size and mode matter, so the value range must not cause an error.
_HEADER_RESIZE_SPEC = ResizeSpec(1024, 1024, value_range=(0, 1))
_LOAD_LOCK = Lock()


def decode_image(source: ImageSource, resize_spec: ResizeSpec) -> tuple[np.ndarray, np.ndarray]:
    """Decode an image upright, in sRGB or gray, on a white background.

    Args:
        source: A file, a record, a PIL image or a uint8 array.
        resize_spec: The output size and the preprocessing.

    Returns:
        Two uint8 arrays of `resize_spec.shape`: the network's input, and the uncropped image
        stretched to that shape. They are the same object if `resize_spec.cover` is None.

    Raises:
        UnreadableError: If the image cannot be decoded. The message is the cause.
    """
    shape = resize_spec.shape
    if isinstance(source, np.ndarray) and source.shape == shape and not resize_spec.always_crops:
        return source, source
    image = load_image(source, resize_spec)
    pixels = _to_array(image, resize_spec)
    stretch_spec = replace(resize_spec, cover_size=None)
    return pixels, _to_array(image, stretch_spec) if resize_spec.cover_size else pixels


def load_image(source: ImageSource, resize_spec: ResizeSpec) -> Image.Image:
    """Load an image, and apply its orientation, transparency and value range.

    Args:
        source: A file, a record, a PIL image or a uint8 array.
        resize_spec: Supplies the value range, and the size to which a large image may be reduced.

    Returns:
        An upright, opaque image in mode L, RGB or CMYK.

    Raises:
        UnreadableError: If the image cannot be decoded. The message is the cause.
    """
    try:
        if isinstance(source, Path | ImageRecord):
            with _open_binary(source) as file:
                return _load_file(file, resize_spec)
        if isinstance(source, np.ndarray):
            source = Image.fromarray(source[..., 0] if source.shape[-1] == 1 else source)
        with _LOAD_LOCK:  # A list may hold the same lazily loaded image twice.
            source.load()
        return _to_8_bit(source, ImageTags(), resize_spec)
    except MemoryError:
        raise
    except Exception as error:  # Each decoder has different exception types.
        raise UnreadableError(getattr(error, "strerror", None) or str(error).strip()) from None


def read_header(source: ImageSource) -> tuple[int, int, bool]:
    """Return the height and width of `source` and whether it is gray, decoding only if needed."""
    image = source if isinstance(source, Image.Image) else None
    if isinstance(source, Path | ImageRecord):
        with suppress(Exception), _open_binary(source) as file:
            image = _open_with_pillow(file)
    image = image or load_image(source, _HEADER_RESIZE_SPEC)
    return image.height, image.width, image.mode != "P" and Image.getmodebase(image.mode) == "L"


def read_pixel_count(content: bytes) -> int:
    """Return the pixel count in an image file's header, or 0 if no decoder reads the header."""
    with suppress(Exception):
        if pixel_count := math.prod(read_tags(io.BytesIO(content)).size):
            return pixel_count
    with suppress(Exception):
        return math.prod(_open_with_pillow(io.BytesIO(content)).size)
    from svcil_jax.data import libvips

    return libvips.read_pixel_count(content)


def _open_binary(source: Path | ImageRecord) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source.read_bytes())


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        return HeifImageFile(file)  # Registering it would change Pillow for the whole process.


def _load_file(file: IO[bytes], resize_spec: ResizeSpec) -> Image.Image:
    if not file.read(1):
        raise UnreadableError("it is empty")
    tags, header, cause = ImageTags(), None, "it is not an image, or is truncated or corrupt"
    with suppress(Exception):  # A decoder may accept a header that these parsers reject.
        tags = read_tags(file)
    check_pixel_count(*tags.size)
    if tags.bit_depth > 32:
        raise UnreadableError(f"it has {tags.bit_depth} bits in a sample; save it with at most 32")
    with suppress(Exception):
        try:
            header = _open_with_pillow(file)
        except Image.DecompressionBombError:
            cause = "it is corrupt, or has more pixels than Pillow reads; save it as JPEG or PNG"

    def load_with_pillow() -> Image.Image | None:
        if header is None:
            return None
        check_pixel_count(*header.size)
        header.draft(None, (resize_spec.decode_size,) * 2)  # A reduced JPEG decodes much faster.
        try:
            return _to_8_bit(header, ImageTags() if resize_spec.legacy else tags, resize_spec)
        except UnreadableError, MemoryError:
            raise
        except Exception:
            return None

    def load_with_libvips() -> Image.Image | None:
        from svcil_jax.data import libvips  # Most commands never need it.

        file.seek(0)
        return libvips.load_image(file.read(), tags, resize_spec)

    if header and _needs_libvips(header, tags, resize_spec):
        image = load_with_libvips() or load_with_pillow()
    else:
        image = load_with_pillow() or load_with_libvips()
    if image is None:
        raise UnreadableError(cause)
    return image


def _needs_libvips(image: Image.Image, tags: ImageTags, resize_spec: ResizeSpec) -> bool:
    if resize_spec.legacy or image.format not in ("PNG", "TIFF", "WEBP"):
        return False
    # Pillow truncates or misreads 16 and 32 bits, but only it unpacks 12.
    return tags.bit_depth >= 16 or image.width * image.height > LARGE_PIXEL_COUNT


def _to_8_bit(image: Image.Image, tags: ImageTags, resize_spec: ResizeSpec) -> Image.Image:
    """Return `image` upright and opaque, in mode L, RGB or CMYK."""
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255.
        values = np.asarray(image)
        value_range = resize_spec.value_range or tags.value_range
        value_range = value_range or infer_value_range(values, legacy=resize_spec.legacy)
        levels = scale_to_levels(values, value_range)
        levels[values == image.info.get("transparency")] = 255
        image = Image.fromarray(levels)
    elif image.has_transparency_data:
        image = _correct_gamma(image.convert("RGBA"), tags.exponent)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    else:
        image = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
        image = _correct_gamma(image, tags.exponent)
    image.info["icc_profile"] = profile
    return image


def _correct_gamma(image: Image.Image, exponent: float) -> Image.Image:
    if exponent == 1:
        return image
    table = scale_to_levels(np.arange(256), (0, 255), exponent).tolist()
    tables = (range(256) if band == "A" else table for band in image.getbands())
    return image.point([level for band_table in tables for level in band_table])


def _to_array(image: Image.Image, resize_spec: ResizeSpec) -> np.ndarray:
    profile, image = image.info.get("icc_profile"), resize_spec.resize_image(image)
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    return np.asarray(image.convert(_PIL_MODES[resize_spec.channels])).reshape(resize_spec.shape)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # Viewers also ignore a profile that is corrupt or does not match the mode.
