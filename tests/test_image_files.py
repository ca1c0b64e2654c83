"""Samples as single files, in directories that are named after users' labels."""

import errno
import unicodedata
from pathlib import PureWindowsPath
from unittest.mock import Mock
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from svcil_jax.errors import InputError
from svcil_jax.generator.image_files import build_directory_names, write_image_files


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Ankle boot", "Ankle boot"),
        ("grün", "grün"),
        ("T-shirt/top", "T-shirt%2Ftop"),
        ("..", "%2E%2E"),
        ("../x", "%2E.%2Fx"),
        ("C:\\x", "C%3A%5Cx"),
        ("a\0\n\x85", "a%00%0A%C2%85"),
        ("50%2F", "50%252F"),
        ("nul.txt", "%6Eul.txt"),
        ("null", "null"),
    ],
)
def test_directory_name_is_reversibly_escaped(label, expected):
    assert build_directory_names([label]) == {label: expected}
    assert unquote(expected) == label


@given(st.sets(st.text("aAéÉe\u0301./\\ ~2%", max_size=3), max_size=12))
def test_directory_names_are_distinct_single_components(labels):
    labels |= {"", "cat", "Cat", "cat~2", "/" * 300, "/" * 301, "€" * 100, "a" * 199 + ".b"}
    names = build_directory_names(labels).values()
    assert len({unicodedata.normalize("NFC", name.lower()) for name in names}) == len(labels)
    for name in names:
        assert PureWindowsPath(name).name == name
        assert not name.startswith(".")
        assert 0 < len(name.encode()) <= 255


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_files_hold_exact_pixels(tmp_path, channels):
    images = np.random.default_rng(0).integers(256, size=(2, 3, 5, channels), dtype=np.uint8)
    write_image_files(tmp_path, {"a": images})
    actual = [np.atleast_3d(Image.open(tmp_path / f"a/000{index}.png")) for index in (0, 1)]
    np.testing.assert_array_equal(actual, images)


def test_five_channels_are_refused_before_writing(tmp_path):
    with pytest.raises(InputError, match="up to 4 channels, got 5"):
        write_image_files(tmp_path / "new", {"a": np.zeros((1, 2, 2, 5), np.uint8)})
    assert not list(tmp_path.iterdir())


def test_failed_write_removes_only_its_own_directories(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("user content")
    monkeypatch.setattr(Image.Image, "save", Mock(side_effect=[None, OSError(errno.ENOSPC, "")]))
    with pytest.raises(OSError, match="Errno 28"):
        write_image_files(tmp_path, dict.fromkeys("ab", np.zeros((1, 2, 2, 1), np.uint8)))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
