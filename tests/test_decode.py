"""Decoding of high-bit-depth, large and malformed image files."""

import io
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
import pyvips
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from svcil_jax.data import decode, libvips
from svcil_jax.data.decode import decode_image
from svcil_jax.data.limits import UnreadableError
from svcil_jax.data.parallel_decode import infer_input_shape
from svcil_jax.data.resize import ResizeSpec

RAMP = np.linspace(0, 255, 32 * 48).round().reshape(32, 48).astype(np.uint8)
RAMP_16 = RAMP.astype(np.uint16) * 257
RAMP_FLOAT = RAMP / np.float32(255)
RESIZE_SPEC = ResizeSpec(32, 48)
WHITE_IS_ZERO, GRAY, RGB, CMYK = 0, 1, 2, 5


def encode_image(array, file_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_tiff(bands, photometric=GRAY, **extra_tags):
    """Encode a list of bands as an uncompressed TIFF. Pillow cannot write most such layouts."""
    array = np.dstack(bands)
    height, width, band_count = array.shape
    tags = {
        "ImageWidth": [width],
        "ImageLength": [height],
        "BitsPerSample": [8 * array.itemsize] * band_count,
        "PhotometricInterpretation": [photometric],
        "StripOffsets": [8],
        "SamplesPerPixel": [band_count],
        "StripByteCounts": [array.nbytes],
        "SampleFormat": ["uif".index(array.dtype.kind) + 1] * band_count,
    } | extra_tags
    body, entries = array.tobytes(), b""
    for name, values in sorted(tags.items(), key=lambda item: Tag[item[0]]):
        field_type, code = (11, "f") if isinstance(values[0], float) else (3, "H")
        data = struct.pack(f"<{len(values)}{code}", *values)
        if len(data) > 4:
            data, body = struct.pack("<I", 8 + len(body)), body + data
        entries += struct.pack("<HHI4s", Tag[name], field_type, len(values), data)
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


def encode_png_with_gamma(array, gamma, *other_chunks):
    chunks = PngImagePlugin.PngInfo()
    for chunk_type, data in (b"gAMA", round(gamma * 100_000).to_bytes(4)), *other_chunks:
        chunks.add(chunk_type, data)
    return encode_image(array, "PNG", pnginfo=chunks)


def set_first_pixel(array, value):
    changed = array.copy()
    changed[0, 0] = value
    return changed


@pytest.fixture
def decode_bytes(tmp_path):
    def decode_content(content, **spec_fields):
        (tmp_path / "image").write_bytes(content)
        return decode_image(tmp_path / "image", replace(RESIZE_SPEC, **spec_fields))[0].astype(int)

    return decode_content


def compute_max_error(pixels):
    """Return the largest difference from RAMP, apart from the first pixel."""
    return abs(pixels - RAMP[..., None]).reshape(-1, 3)[1:].max()


OPAQUE_16, ZEROS = np.full_like(RAMP_16, 65535), np.zeros_like(RAMP)
EXACT_FILES = {
    "float-overshoot": encode_tiff([set_first_pixel(RAMP_FLOAT, 1.001)]),
    "float-infinite": encode_tiff([set_first_pixel(RAMP_FLOAT, np.inf)]),
    "float-nan": encode_tiff([set_first_pixel(RAMP_FLOAT, np.nan)]),
    "float-hot-pixel": encode_tiff([set_first_pixel(RAMP_FLOAT, 300)]),
    "float-rgb": encode_tiff([RAMP_FLOAT] * 3, RGB),
    "float-tagged": encode_tiff(
        [2 * RAMP_FLOAT - 1], SMinSampleValue=[-1.0], SMaxSampleValue=[1.0]
    ),
    "rgb-16": encode_tiff([RAMP_16] * 3, RGB),
    "rgb-16-infrared": encode_tiff([RAMP_16] * 4, RGB, ExtraSamples=[0]),
    "tagged-12-bit": encode_tiff([(RAMP_FLOAT * 4095).astype("u2")], MaxSampleValue=[4095]),
    "tagged-with-data-maximum": encode_tiff([RAMP_16], MaxSampleValue=[30000]),
    "white-is-zero-16": encode_tiff([~RAMP_16], WHITE_IS_ZERO),
    "white-is-zero-float": encode_tiff([1 - RAMP_FLOAT], WHITE_IS_ZERO),
    "unsigned-32": encode_tiff([RAMP.astype("u4") * 0x01010101]),
    "gray-alpha-16": encode_tiff([RAMP_16, OPAQUE_16], ExtraSamples=[2]),
    "black-with-ramp-alpha": encode_tiff([0 * RAMP_16, ~RAMP_16], ExtraSamples=[2]),
    "cmyk-alpha": encode_tiff([ZEROS] * 3 + [~ZEROS, ~RAMP], CMYK, ExtraSamples=[2]),
    "zstd-16": encode_image(RAMP_16, "TIFF", compression="zstd"),
    "linear-png-16": encode_png_with_gamma(((RAMP / 255) ** 2.2 * 65535).round().astype("u2"), 1),
    "standard-gamma-png": encode_png_with_gamma(RAMP, 1 / 2.2),
    "gamma-overridden-by-srgb": encode_png_with_gamma(RAMP, 1, (b"sRGB", b"\0")),
    "large-png-comment": encode_png_with_gamma(
        RAMP, 1 / 2.2, (b"zTXt", b"Comment\0\0" + zlib.compress(b"edit\n" * 300_000))
    ),
}


@pytest.mark.parametrize("name", EXACT_FILES)
def test_decode_matches_8_bit_copy(decode_bytes, name):
    assert compute_max_error(decode_bytes(EXACT_FILES[name])) <= 1


def test_decode_names_unsupported_bit_depth(decode_bytes):
    with pytest.raises(UnreadableError, match="64 bits"):
        decode_bytes(encode_tiff([RAMP / 255]))


def test_decode_applies_gamma_of_8_bit_png(decode_bytes):
    linear_gray = np.full_like(RAMP, 56)  # (128 / 255) ** 2.2
    assert (decode_bytes(encode_png_with_gamma(linear_gray, 1)) == 128).all()


UNDECLARED_RANGES = [
    ([(RAMP_FLOAT * 1023).round().astype("u2")], GRAY, (0, 1023)),
    ([(RAMP_FLOAT * 4095).astype("u2")] * 3, RGB, (0, 4095)),
    ([4095 - (RAMP_FLOAT * 4095).astype("u2")], WHITE_IS_ZERO, (0, 4095)),
    ([RAMP.astype("i4")], GRAY, (0, 255)),
    ([RAMP.astype("u4")], GRAY, (0, 255)),
    ([RAMP.astype("i2") * 8 - 1024], GRAY, (-1024, 1016)),
    ([RAMP_16.astype("f4")], GRAY, (0, 65535)),
    ([2 * RAMP_FLOAT - 1], GRAY, (-1, 1)),
]


@pytest.mark.parametrize(("bands", "photometric", "value_range"), UNDECLARED_RANGES)
def test_decode_needs_setting_for_undeclared_range(decode_bytes, bands, photometric, value_range):
    content = encode_tiff(bands, photometric)
    with pytest.raises(UnreadableError, match=r"values span .*backbone\.value_range"):
        decode_bytes(content)
    assert compute_max_error(decode_bytes(content, value_range=value_range)) <= 1


def test_value_range_does_not_affect_8_bit_files(decode_bytes):
    assert compute_max_error(decode_bytes(encode_image(RAMP, "PNG"), value_range=(0, 4095))) == 0


def test_value_range_applies_to_pil_images():
    image = Image.fromarray(RAMP.astype("u2") * 16)
    pixels, _ = decode_image(image, replace(RESIZE_SPEC, value_range=(0, 4080)))
    assert compute_max_error(pixels) == 0


def test_legacy_decode_clips_float_overshoot(decode_bytes):
    assert compute_max_error(decode_bytes(EXACT_FILES["float-overshoot"], legacy=True)) == 0


def build_exif(*entries):
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_decode_tolerates_malformed_exif(decode_bytes, file_format):
    text_resolution = build_exif((Tag.Orientation, 3, 1, b"\6"), (Tag.XResolution, 2, 3, b"96"))
    for array, exif in (np.rot90(RAMP), text_resolution), (RAMP, b"Exif\0\0II*\0\x08"):
        content = encode_image(array, file_format, exif=exif, quality=100, dpi=(96, 96))
        assert compute_max_error(decode_bytes(content)) <= 3


@pytest.mark.parametrize("progressive", [False, True])
def test_decode_reads_jpeg_without_end_marker(decode_bytes, progressive):
    content = encode_image(RAMP, "JPEG", quality=100, progressive=progressive)
    assert compute_max_error(decode_bytes(content[:-2])) <= 2


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_decode_refuses_file_that_lacks_pixels(decode_bytes, file_format):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    content = encode_image(noise, file_format)
    with pytest.raises(UnreadableError, match="truncated"):
        decode_bytes(content[: len(content) * 3 // 4])


def test_large_image_is_reduced_while_decoding(tmp_path, monkeypatch):
    for module in decode, libvips:
        monkeypatch.setattr(module, "LARGE_PIXEL_COUNT", 100_000)
    # Black whose opacity follows the ramp shows the ramp over a white background.
    rgba = np.dstack([ZEROS] * 3 + [~RAMP]).repeat(20, 0).repeat(20, 1)
    pyvips.Image.new_from_array(rgba, interpretation="srgb").pngsave(path := tmp_path / "a.png")
    assert decode.load_image(path, RESIZE_SPEC).size == (160, 107)
    assert compute_max_error(decode_image(path, RESIZE_SPEC)[0].astype(int)) <= 3


def test_jpeg_above_pillow_limit_has_same_pixels(decode_bytes, monkeypatch):
    content = encode_image(RAMP.repeat(16, 0).repeat(16, 1), "JPEG")
    expected = decode_bytes(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    np.testing.assert_array_equal(decode_bytes(content), expected)


def test_input_shape_covers_files_that_pillow_rejects(tmp_path):
    (tmp_path / "a.tif").write_bytes(EXACT_FILES["gray-alpha-16"])
    assert infer_input_shape([tmp_path / "a.tif"], None) == (32, 48, 1)


def test_import_does_not_change_pillow():
    script = (
        "from PIL import Image; Image.init(); before = Image.MAX_IMAGE_PIXELS, list(Image.OPEN);"
        "import svcil_jax.data.decode;"
        "assert before == (Image.MAX_IMAGE_PIXELS, list(Image.OPEN))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
