"""The tags of PNG and TIFF files that decoders parse but do not apply."""

import struct
from dataclasses import dataclass
from typing import IO

from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from svcil_jax.data.value_range import ValueRange

_DISPLAY_GAMMA = 2.2
_GAMMA_TOLERANCE = 0.05  # as in libpng
_NOMINAL_RANGES = {(-1, 1), *((0, 2**bit_depth - 1) for bit_depth in range(8, 32))}


@dataclass(frozen=True, kw_only=True)
class ImageTags:
    """How a file's stored values map to displayed levels."""

    size: tuple[int, int] = (0, 0)  # of a PNG, whose decoders reject huge sizes as corrupt
    bit_depth: int = 8
    value_range: ValueRange | None = None
    exponent: float = 1  # of the gamma correction
    white_is_zero: bool = False
    has_unspecified_band: bool = False  # an extra band that is not alpha, such as infrared


def read_tags(file: IO[bytes]) -> ImageTags:
    """Read the tags of an open image file. Formats other than PNG and TIFF get the defaults."""
    file.seek(0)
    signature = file.read(8)
    if signature.startswith(b"\x89PNG"):
        return _read_png_tags(file)
    if signature.startswith((b"II", b"MM")):
        return _read_tiff_tags(file)
    return ImageTags()


def _read_png_tags(file: IO[bytes]) -> ImageTags:
    stream, chunks = PngImagePlugin.ChunkStream(file), {}
    while b"IDAT" not in chunks:
        chunk_type, position, length = stream.read()
        chunks[chunk_type] = file.read(min(length, 16))
        file.seek(position + length + 4)
    gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 100_000
    exponent = 1 / (gamma * _DISPLAY_GAMMA) if gamma else 1
    # A color profile takes precedence over the gamma chunk.
    if chunks.keys() & {b"iCCP", b"sRGB"} or abs(exponent - 1) <= _GAMMA_TOLERANCE:
        exponent = 1
    width, height, bit_depth = struct.unpack_from(">IIB", chunks[b"IHDR"])
    return ImageTags(size=(width, height), bit_depth=bit_depth, exponent=exponent)


def _read_tiff_tags(file: IO[bytes]) -> ImageTags:
    directory = Image.Exif()
    file.seek(0)
    directory.load_from_fp(file)

    def get_tag(tag: Tag, default: float) -> float:
        value = directory.get(tag, default)
        return value[0] if isinstance(value, tuple) else value

    bit_depth = int(get_tag(Tag.BitsPerSample, 1))
    black = get_tag(Tag.SMinSampleValue, 0)
    white = get_tag(Tag.SMaxSampleValue, get_tag(Tag.MaxSampleValue, 2**bit_depth - 1))
    # Some writers store the image's minimum and maximum in these tags, which is not its range.
    is_declared = (black, white) in _NOMINAL_RANGES
    # Nor is the full range of a 16-bit or 32-bit container, which is the tags' default.
    is_default = bit_depth % 8 == 0 and white == 2**bit_depth - 1
    return ImageTags(
        bit_depth=bit_depth,
        value_range=(black, white) if is_declared and not is_default else None,
        white_is_zero=get_tag(Tag.PhotometricInterpretation, 1) == 0,
        has_unspecified_band=get_tag(Tag.ExtraSamples, 2) == 0,
    )
