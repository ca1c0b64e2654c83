"""Outputs are written atomically, and only an export replaces an export."""

import errno
import io
import lzma
import os
import stat
import zipfile
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from helpers import make_images
from PIL import Image

from svcil_jax import Generator
from svcil_jax.classifier.export_file import check_output_path, write_export
from svcil_jax.errors import InputError
from svcil_jax.storage.directory import write_bytes

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"


def read_export(filename):
    """Read release 0.5.0's export of stored/format-2/frozen."""
    return lzma.decompress((Path(__file__).parent / f"exports/{filename}.xz").read_bytes())


@pytest.fixture
def output_path(tmp_path):
    path = tmp_path / "output.npy"
    path.write_bytes(b"old")
    return path


def test_sample_preserves_old_file_when_disk_is_full(svcil, output_path, monkeypatch):
    generator = Mock(classes=["a"], sample=Mock(return_value=np.zeros((1, 8, 8, 1), np.uint8)))
    monkeypatch.setattr(Generator, "open", Mock(return_value=generator))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    _, _, stderr = svcil("sample", "model", "--out", output_path)
    assert f"No space left: '{output_path}'" in stderr
    assert output_path.read_bytes() == b"old"
    assert list(output_path.parent.iterdir()) == [output_path]


def test_write_bytes_follows_symlink(output_path):
    link = output_path.with_name("link")
    link.symlink_to(output_path.name)
    write_bytes(link, b"new")
    assert link.is_symlink()
    assert output_path.read_bytes() == b"new"


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_write_bytes_preserves_mode(output_path, mode):
    output_path.chmod(mode)
    write_bytes(output_path, b"new")
    assert stat.S_IMODE(output_path.stat().st_mode) == mode


def test_write_bytes_creates_file_with_default_mode(output_path):
    write_bytes(new_path := output_path.with_name("n" * 255), b"new")
    assert new_path.stat().st_mode == output_path.stat().st_mode


def test_write_bytes_rejects_read_only_file(output_path, monkeypatch):
    monkeypatch.setattr(os, "access", Mock(return_value=False))  # Root may write any file.
    with pytest.raises(PermissionError):
        write_bytes(output_path, b"new")
    assert output_path.read_bytes() == b"old"


def test_write_bytes_writes_into_pipe(tmp_path):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(pipe_path, b"new")
        assert reader.read() == b"new"


def test_write_bytes_does_not_mix_concurrent_writers(output_path, monkeypatch):
    def run_second_writer(_):
        monkeypatch.undo()
        write_bytes(output_path, b"second writer")

    monkeypatch.setattr(os, "fsync", run_second_writer)
    write_bytes(output_path, b"first")
    assert output_path.read_bytes() == b"first"


def test_export_command_preserves_unrelated_file(svcil, tmp_path):
    Image.fromarray(make_images("cat", 1)[0]).save(path := tmp_path / "photo.png")
    original = path.read_bytes()
    status, _, stderr = svcil("export", FIXTURE_DIRECTORY / "format-2/frozen", path)
    assert status == 2
    assert "is not an svcil export" in stderr
    assert path.read_bytes() == original


@pytest.mark.parametrize("filename", ["model.jax", "model.onnx"])
def test_write_export_replaces_earlier_export(output_path, filename):
    output_path.write_bytes(read_export(filename))
    write_export(output_path, b"new")
    assert output_path.read_bytes() == b"new"


def test_check_output_path_accepts_empty_file(output_path):
    output_path.write_bytes(b"")
    check_output_path(output_path)


def serialize_other_function():
    return jax.export.export(jax.jit(lambda x: {"label": x}))(np.zeros(1)).serialize()


def serialize_other_onnx_model():
    return read_export("model.onnx").replace(b"familiarity", b"other_value")


def archive_export():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.jax", read_export("model.jax"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "create_content",
    [
        serialize_other_function,
        serialize_other_onnx_model,
        archive_export,
        lambda: b"label probabilities familiarity classes",
        lambda: bytes(1000),
        lambda: b"\xff" * 1000,
    ],
)
def test_write_export_rejects_other_content(output_path, create_content):
    output_path.write_bytes(content := create_content())
    with pytest.raises(InputError, match="is not an svcil export"):
        write_export(output_path, b"new")
    assert output_path.read_bytes() == content
