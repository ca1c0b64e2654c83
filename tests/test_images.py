"""Decoding of common image formats, and discovery of images in directories."""

import os
import struct
import unicodedata
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import write_class_images
from PIL import ExifTags, Image, ImageCms

from svcil_jax.data import directories, parallel_decode
from svcil_jax.data.decode import decode_image
from svcil_jax.data.limits import UnreadableError
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor

pillow_heif.register_heif_opener()  # Only for writing the test files.

COLOR_SUFFIXES = ("JPG", "png", "webp", "bmp", "tiff", "gif", "heic", "avif")
ALPHA_SUFFIXES = ("png", "webp", "tif", "gif")
RESIZE_SPEC = ResizeSpec(32, 48)
# Four uniform quadrants, whose colors survive lossy compression. The last is white.
QUADRANT_COLORS = np.uint8([[[200, 40, 40], [40, 160, 60]], [[50, 60, 190], [255, 255, 255]]])
REFERENCE = Image.fromarray(QUADRANT_COLORS.repeat(16, 0).repeat(24, 1))
GRAY_PIXELS = np.asarray(REFERENCE.convert("L"))


def decode_pixels(source):
    return decode_image(source, RESIZE_SPEC)[0]


def decode_quadrants(source):
    """Return the color at the center of each quadrant."""
    return decode_pixels(source)[8::16, 12::24].astype(int)


def build_transparent_image():
    rgba = np.array(REFERENCE.convert("RGBA"))
    rgba[16:, 24:] = 0  # transparent black
    return Image.fromarray(rgba)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"a.{suffix}", REFERENCE) for suffix in COLOR_SUFFIXES),
        ("palette.png", REFERENCE.quantize(4)),
        ("cmyk.jpg", REFERENCE.convert("CMYK")),
        ("cmyk.tif", REFERENCE.convert("CMYK")),
        ("large.jpg", REFERENCE.resize((1200, 800), Image.Resampling.NEAREST)),
        *((f"alpha.{suffix}", build_transparent_image()) for suffix in ALPHA_SUFFIXES),
    ],
)
def test_decode_color_file_matches_reference(tmp_path, name, image):
    image.save(tmp_path / name)
    assert directories.find_images(tmp_path, NULL_MONITOR) == [tmp_path / name]
    assert abs(decode_quadrants(tmp_path / name) - QUADRANT_COLORS).max() <= 5
    assert abs(decode_quadrants(image) - QUADRANT_COLORS).max() <= 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", GRAY_PIXELS),
        *((f"16.{suffix}", GRAY_PIXELS.astype("u2") * 257) for suffix in ("png", "tif", "pgm")),
        ("big-endian.tif", (GRAY_PIXELS.astype("u2") * 257).astype(">u2")),
        ("float.tif", GRAY_PIXELS / np.float32(255)),
    ],
)
def test_decode_scales_grayscale_of_any_bit_depth(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    expected = GRAY_PIXELS[..., None].repeat(3, 2)
    np.testing.assert_array_equal(decode_pixels(tmp_path / name), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
def test_decode_applies_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    REFERENCE.rotate(90, expand=True).save(path := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert abs(decode_quadrants(path) - QUADRANT_COLORS).max() <= 5
    with Image.open(path) as image:
        assert abs(decode_quadrants(image) - QUADRANT_COLORS).max() <= 5


def test_decode_applies_color_profile(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile under another name, with its red and green primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    for profile, order in (srgb, [0, 1, 2]), (b"broken", [0, 1, 2]), (swapped, [1, 0, 2]):
        REFERENCE.save(tmp_path / "a.png", icc_profile=profile)
        assert abs(decode_quadrants(tmp_path / "a.png") - QUADRANT_COLORS[..., order]).max() <= 1


def encode_png_header(size):
    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    checksum = struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + checksum + b"\0\0\0\0IDAT"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_png_header(30), "truncated"),
        (encode_png_header(25_000), "more than 500,000,000 pixels"),
        (encode_png_header(2**30), "more than 500,000,000 pixels"),
        (None, "No such file"),
    ],
)
def test_decode_error_names_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableError, match=cause):
        decode_pixels(tmp_path / "a.png")


def test_decode_images_bounds_prefetching():
    requested_rows = []

    class RecordingSources(list):
        def __getitem__(self, row):
            requested_rows.append(row)
            return REFERENCE

    images = parallel_decode.decode_images(RecordingSources(range(100_000)), RESIZE_SPEC)
    assert [next(images).row for _ in range(20)] == list(range(20))
    images.close()
    assert len(requested_rows) < 1000


def test_infer_input_shape_follows_size_and_channels():
    gray, large = REFERENCE.convert("L"), REFERENCE.resize((99, 99))
    assert parallel_decode.infer_input_shape([gray, gray], None) == (32, 48, 1)
    assert parallel_decode.infer_input_shape([gray, REFERENCE.quantize(4)], 20) == (20, 20, 3)
    assert parallel_decode.infer_input_shape([large], None) == (32, 32, 3)


def test_listing_skips_system_files_and_symlink_cycles(tmp_path):
    class NoticeRecorder(list, Monitor):
        notice = list.append

    root = write_class_images(tmp_path / "photos", ["007", "10", "2"], 1)
    write_class_images(root, ["__MACOSX", ".ipynb_checkpoints", "2/.thumbnails", "2/deep/er"], 1)
    write_class_images(tmp_path, ["elsewhere", "unrelated"], 1)
    for name in ".DS_Store", "Thumbs.db", "2/._0.png", "2/notes.txt", "unlabelled.jpg":
        (root / name).write_bytes(b"not an image")
    os.mkfifo(root / "2/pipe.jpg")
    links = {"2/self": ".", "2/up": "..", "2/above": "../..", "loop": ".", "link": "../elsewhere"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    paths, labels = directories.list_labelled_images(root, notices := NoticeRecorder())
    actual = [path.relative_to(root).as_posix() for path in paths]
    assert actual == ["007/0.png", "10/0.png", "2/0.png", "2/deep/er/0.png", "link/0.png"]
    assert labels == ["007", "10", "2", "2", "link"]
    assert "notes.txt" in notices[0]
    assert "unlabelled.jpg" in notices[1]


def test_listing_merges_unicode_normalization_forms(tmp_path):
    write_class_images(tmp_path, ["café", unicodedata.normalize("NFD", "café"), "猫, gray"], 1)
    _, labels = directories.list_labelled_images(tmp_path, NULL_MONITOR)
    assert set(labels) == {"café", "猫, gray"}


@pytest.mark.parametrize(
    ("classes", "subdirectory", "message"),
    [
        (["a", "b/.hidden"], "", "no image in the class directory .*b"),
        (["a"], "a", "images, but no classes"),
        (["train/a", "Test/a"], "", "train/ and Test/.* such as .*train"),
        (["train/a", "train/b"], "", "splits"),
        ([], "", "contains no classes"),
        ([], "missing", "does not exist"),
    ],
)
def test_listing_explains_invalid_layout(tmp_path, classes, subdirectory, message):
    write_class_images(tmp_path, classes, 1)
    with pytest.raises(InputError, match=message):
        directories.list_labelled_images(tmp_path / subdirectory, NULL_MONITOR)


def test_directory_named_train_is_valid_class(tmp_path):
    write_class_images(tmp_path, ["bus", "train"], 1)
    assert directories.list_labelled_images(tmp_path, NULL_MONITOR).labels == ["bus", "train"]
