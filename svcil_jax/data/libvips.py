"""Decoding with libvips, which preserves high bit depths, streams, and tolerates bad metadata."""

import math
from functools import partial

import numpy as np
import pyvips
from PIL import Image

from svcil_jax.data.image_tags import ImageTags
from svcil_jax.data.limits import LARGE_PIXEL_COUNT, check_pixel_count
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.data.value_range import infer_value_range, scale_to_levels

# Chosen by signature, because libvips would also parse formats such as SVG.
_LOADERS = {b"\xff\xd8": "jpeg", b"\x89P": "png", b"II": "tiff", b"MM": "tiff", b"RI": "webp"}
_MODES = {"b-w": "L", "grey16": "L", "srgb": "RGB", "rgb16": "RGB", "scrgb": "RGB", "cmyk": "CMYK"}
_JPEG_END_MARKER = b"\xff\xd9"


def load_image(content: bytes, tags: ImageTags, resize_spec: ResizeSpec) -> Image.Image | None:
    """Decode a JPEG, PNG, TIFF or WebP file to an upright, opaque 8-bit image.

    Args:
        content: The bytes of the file.
        tags: The file's tags.
        resize_spec: Supplies the value range, and the size to which a large image may be reduced.

    Returns:
        An image in mode L, RGB or CMYK, with any color profile in its `info`. None if the file
        is corrupt or in another format.

    Raises:
        UnreadableError: If the file is too large, or its value range is unknown.
    """
    if (loader := _LOADERS.get(content[:2])) is None:
        return None
    attempts = [(content, "error")]
    if loader == "jpeg":  # With the marker restored, missing pixels only cause a warning.
        attempts.append((content + _JPEG_END_MARKER, "warning"))
    for data, fail_on in attempts:
        load = partial(getattr(pyvips.Image, f"{loader}load_buffer"), data, access="sequential")
        try:
            image = load(fail_on=fail_on)
            check_pixel_count(image.width, image.height)
            if loader == "jpeg":  # The same reduction as Pillow's, so that the pixels agree.
                ratio = max(min(image.width, image.height) // resize_spec.decode_size, 1)
                image = load(fail_on=fail_on, shrink=min(2 ** int(math.log2(ratio)), 8))
            try:
                return _to_pil_image(image, tags, resize_spec)
            finally:
                image.invalidate()  # The operation cache would retain the file in memory.
        except pyvips.Error:
            continue  # Its message is shared between threads, so it may be another file's.
    return None


def read_pixel_count(content: bytes) -> int:
    """Return the pixel count in a file's header, or 0 if it is corrupt or in another format."""
    try:
        image = getattr(pyvips.Image, f"{_LOADERS[content[:2]]}load_buffer")(content)
    except KeyError, pyvips.Error:
        return 0
    image.invalidate()
    return image.width * image.height


def _to_pil_image(image: pyvips.Image, tags: ImageTags, resize_spec: ResizeSpec) -> Image.Image:
    if image.interpretation not in _MODES:
        image = image.colourspace("srgb")
    mode = _MODES[image.interpretation]
    color_count = Image.getmodebands(mode)
    has_alpha = image.bands > color_count and not tags.has_unspecified_band
    image = image[: color_count + has_alpha]
    if image.width * image.height > LARGE_PIXEL_COUNT:
        image = _shrink_image(image, has_alpha, resize_spec)
    # Rotation needs random access, so it follows the sequential pass.
    values = np.atleast_3d(image.copy_memory().autorot().numpy())
    levels = _convert_to_levels(values[..., :color_count], tags, resize_spec)
    if has_alpha:
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        opacity = (values[..., color_count:] / opaque).clip(0, 1)
        white = 0 if mode == "CMYK" else 255
        levels = (opacity * levels + (1 - opacity) * white).round().astype(np.uint8)
    result = Image.frombytes(mode, levels.shape[1::-1], levels.tobytes())
    if image.get_typeof("icc-profile-data"):
        result.info["icc_profile"] = image.get("icc-profile-data")
    return result


def _shrink_image(image: pyvips.Image, has_alpha: bool, resize_spec: ResizeSpec) -> pyvips.Image:
    area_factor = math.isqrt(4 * image.width * image.height // LARGE_PIXEL_COUNT)
    factor = max(min(image.width, image.height) // resize_spec.decode_size, area_factor)
    factors = min(factor, image.width), min(factor, image.height)
    if not has_alpha:
        return image.shrink(*factors)
    return image.premultiply().shrink(*factors).unpremultiply().cast(image.format)


def _convert_to_levels(values: np.ndarray, tags: ImageTags, resize_spec: ResizeSpec) -> np.ndarray:
    if values.dtype == np.uint8:
        return scale_to_levels(values, (0, 255), tags.exponent)
    if tags.white_is_zero and values.dtype.kind == "u":
        values = ~values  # libvips has inverted the container's range, and not the data's.
    value_range = resize_spec.value_range or tags.value_range
    black, white = value_range or infer_value_range(values, legacy=resize_spec.legacy)
    value_range = (white, black) if tags.white_is_zero else (black, white)
    return scale_to_levels(values, value_range, tags.exponent)
