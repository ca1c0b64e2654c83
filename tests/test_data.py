"""Published data sets: file formats, downloads and validation splits."""

import dataclasses
import gzip
import hashlib
import os
import pickle
import shutil
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import write_cifar100, write_idx, write_tiny_imagenet

from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.data.download import DOWNLOAD_SOURCES
from svcil_jax.errors import InputError


def assert_splits_equal(dataset, expected_splits):
    np.testing.assert_equal([tuple(split) for split in dataset[:2]], expected_splits)


def test_load_reads_binary_cifar100(tmp_path):
    splits = write_cifar100(tmp_path)
    dataset = load_dataset(DataConfig("cifar100", str(tmp_path)))
    assert_splits_equal(dataset, splits)
    assert len(dataset.names) == 100


@pytest.mark.parametrize(("name", "last_class"), [("mnist", "9"), ("fashion_mnist", "Ankle boot")])
def test_load_reads_idx_files(tmp_path, name, last_class):
    splits = write_idx(tmp_path / DOWNLOAD_SOURCES[name].directory)
    dataset = load_dataset(DataConfig(name, str(tmp_path)))
    assert_splits_equal(dataset, splits)
    assert dataset.names[9] == last_class


def encode_python2_string(value):
    if len(value) < 256:
        return b"U" + bytes([len(value)]) + value + b"q\x01"
    return b"T" + struct.pack("<i", len(value)) + value


def encode_python2_list(items):
    return b"]q\x02(" + b"".join(items) + b"e"


def encode_python2_array(rows, order):
    return (
        b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87R"
        + (b"(K\x01M" + struct.pack("<H", len(rows)) + b"M\x00\x0c\x86")
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        + (pickle.NEWTRUE if order == "F" else pickle.NEWFALSE)
        + encode_python2_string(rows.tobytes(order))
        + b"tb"
    )


def write_python2_dict(path, **fields):
    items = (encode_python2_string(key.encode()) + value for key, value in fields.items())
    path.write_bytes(b"\x80\x02}q\x00(" + b"".join(items) + b"u.")


def write_cifar100_python(root, order="C"):
    splits, directory = write_cifar100(root / "binary"), root / "cifar-100-python"
    directory.mkdir()
    names = [encode_python2_string(b"c%d" % index) for index in range(100)]
    write_python2_dict(
        directory / "meta",
        fine_label_names=encode_python2_list(names),
        coarse_label_names=encode_python2_list(names[:20]),
    )
    for name, (images, labels) in zip(["train", "test"], splits, strict=True):
        write_python2_dict(
            directory / name,
            filenames=encode_python2_list([encode_python2_string(b"a.png")] * len(labels)),
            batch_label=encode_python2_string(b"batch 1 of 1"),
            fine_labels=encode_python2_list(b"K" + bytes([label]) for label in labels),
            coarse_labels=encode_python2_list(b"K" + bytes([label // 5]) for label in labels),
            data=encode_python2_array(images.transpose(0, 3, 1, 2).reshape(-1, 3072), order),
        )
    return splits


def write_cifar10(root, is_pickled):
    """Write six batches of ten random images. Return each split's images and labels."""
    directory = root / ("cifar-10-batches-py" if is_pickled else "cifar-10-batches-bin")
    directory.mkdir(parents=True)
    rng, names = np.random.default_rng(0), [b"c%d" % index for index in range(10)]
    images, labels = rng.integers(256, size=(60, 32, 32, 3), dtype=np.uint8), np.arange(60) % 7
    rows = images.transpose(0, 3, 1, 2).reshape(6, 10, 3072)
    files = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for name, batch, batch_labels in zip(files, rows, labels.reshape(6, 10), strict=True):
        if is_pickled:
            write_python2_dict(
                directory / name,
                batch_label=encode_python2_string(b"training batch 1 of 5"),
                labels=encode_python2_list(b"K" + bytes([label]) for label in batch_labels),
                data=encode_python2_array(batch, "C"),
                filenames=encode_python2_list([encode_python2_string(b"a.png")] * 10),
            )
        else:
            np.column_stack([batch_labels, batch]).astype(np.uint8).tofile(
                directory / f"{name}.bin"
            )
    if is_pickled:
        write_python2_dict(
            directory / "batches.meta",
            num_cases_per_batch=b"K\x0a",
            label_names=encode_python2_list(map(encode_python2_string, names)),
            num_vis=b"M\x00\x0c",
        )
    else:
        (directory / "batches.meta.txt").write_bytes(b"\n".join(names) + b"\n\n")
    return [(images[:50], labels[:50]), (images[50:], labels[50:])]


@pytest.mark.usefixtures("forbid_download")
@pytest.mark.parametrize("is_pickled", [False, True])
def test_load_reads_cifar10(tmp_path, is_pickled):
    splits = write_cifar10(tmp_path, is_pickled)
    dataset = load_dataset(DataConfig("cifar10", str(tmp_path)))
    assert_splits_equal(dataset, splits)
    assert dataset.names == [f"c{index}" for index in range(10)]


@pytest.fixture
def forbid_download(monkeypatch):
    monkeypatch.setattr("pooch.retrieve", lambda url, *_, **__: pytest.fail(f"Requested {url}"))


@pytest.mark.usefixtures("forbid_download")
@pytest.mark.parametrize("order", ["C", "F"])
def test_load_reads_torchvision_cifar100(tmp_path, order):
    splits = write_cifar100_python(tmp_path, order)
    dataset = load_dataset(DataConfig("cifar100", str(tmp_path)))
    assert_splits_equal(dataset, splits)
    assert dataset.names == [f"c{index}" for index in range(100)]
    unpickled = pickle.loads((tmp_path / "cifar-100-python/test").read_bytes(), encoding="latin1")
    planes = dataset.test.images.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(planes.reshape(-1, 3072), unpickled["data"])


@pytest.mark.usefixtures("forbid_download")
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_load_refuses_pickle_with_function_call(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    write_cifar100_python(tmp_path)
    (tmp_path / "cifar-100-python/train").write_bytes(pickle.dumps({"data": Payload()}, protocol))
    with pytest.raises(InputError, match=r"train: .* nothing in it was executed"):
        load_dataset(DataConfig("cifar100", str(tmp_path)))
    assert not (tmp_path / "executed").exists()


@pytest.mark.usefixtures("forbid_download")
@pytest.mark.parametrize("content", [b"", b"<html>", b"\x80\x02}.", b"T\xff\xff\xff\x7fshort"])
def test_load_names_corrupt_pickle(tmp_path, content):
    write_cifar100_python(tmp_path)
    (tmp_path / "cifar-100-python/test").write_bytes(content)
    with pytest.raises(InputError, match="cifar-100-python/test"):
        load_dataset(DataConfig("cifar100", str(tmp_path)))


@pytest.mark.usefixtures("forbid_download")
@pytest.mark.parametrize("is_compressed", [True, False])
@pytest.mark.parametrize(
    ("name", "directory"),
    [("mnist", "MNIST/raw"), ("fashion_mnist", "FashionMNIST/raw"), ("mnist", "mnist")],
)
def test_load_reads_existing_idx_files(tmp_path, name, directory, is_compressed):
    splits = write_idx(tmp_path / directory)
    if not is_compressed:
        for path in list((tmp_path / directory).iterdir()):
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
            path.unlink()
    assert_splits_equal(load_dataset(DataConfig(name, str(tmp_path))), splits)


def test_load_reads_tiny_imagenet_with_grayscale_images(tmp_path):
    write_tiny_imagenet(tmp_path)
    train, test, names, _ = load_dataset(DataConfig("tiny_imagenet", str(tmp_path)))
    assert train.images.shape == (8, 64, 64, 3)
    assert len(test.labels) == 4
    assert names[1] == "n00000001"
    for images, labels in train, test:
        np.testing.assert_allclose(images.mean((1, 2, 3)), 10 * labels, atol=1)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cifar100", "cifar-100-binary/train.bin"),
        ("mnist", "mnist/t10k-images-idx3-ubyte.gz"),
        ("tiny_imagenet", "tiny-imagenet-200/val/images/val_1.JPEG"),
    ],
)
def test_load_names_truncated_file(tmp_path, name, file):
    write_cifar100(tmp_path)
    write_idx(tmp_path / "mnist")
    write_tiny_imagenet(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:100])
    with pytest.raises(InputError, match=file):
        load_dataset(DataConfig(name, str(tmp_path)))


def test_validation_split_partitions_training_split(digits):
    train, validation, *_ = load_dataset(DataConfig(validation=0.1))
    class_counts = np.bincount(digits.train.labels)
    np.testing.assert_array_equal(np.bincount(validation.labels), np.round(0.1 * class_counts))
    actual = sorted(image.tobytes() for image in [*train.images, *validation.images])
    assert actual == sorted(image.tobytes() for image in digits.train.images)


@pytest.fixture
def serve_dataset(tmp_path, monkeypatch):
    """Return a function that redirects a data set's download to tmp_path/site on 127.0.0.1."""
    site = tmp_path / "site"
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def redirect_download(name):
        source, base_url = DOWNLOAD_SOURCES[name], f"http://127.0.0.1:{server.server_port}/"
        checksums = {
            file_name: hashlib.sha256((site / file_name).read_bytes()).hexdigest()
            for file_name in source.checksums
        }
        source = dataclasses.replace(source, base_url=base_url, checksums=checksums)
        monkeypatch.setitem(DOWNLOAD_SOURCES, name, source)
        return DataConfig(name, str(tmp_path / "root"))

    yield redirect_download
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "write_dataset", "archive_format"),
    [("cifar100", write_cifar100, "gztar"), ("tiny_imagenet", write_tiny_imagenet, "zip")],
)
def test_load_downloads_archive_once(tmp_path, serve_dataset, name, write_dataset, archive_format):
    write_dataset(original := tmp_path / "original")
    archive_stem = tmp_path / "site" / DOWNLOAD_SOURCES[name].directory
    shutil.make_archive(archive_stem, archive_format, original)
    config, expected = serve_dataset(name), load_dataset(DataConfig(name, str(original)))
    np.testing.assert_equal(load_dataset(config), expected)
    shutil.rmtree(tmp_path / "site")
    np.testing.assert_equal(load_dataset(config), expected)


def test_load_discards_download_with_wrong_checksum(tmp_path, serve_dataset):
    splits = write_idx(tmp_path / "site")
    config, file = serve_dataset("mnist"), tmp_path / "site/train-labels-idx1-ubyte.gz"
    valid_content = file.read_bytes()
    file.write_bytes(b"<html>Sign in to the network</html>")
    with pytest.raises(InputError, match="SHA256"):
        load_dataset(config)
    file.unlink()
    with pytest.raises(InputError, match="Put the file at"):
        load_dataset(config)
    file.write_bytes(valid_content)
    assert_splits_equal(load_dataset(config), splits)


def test_read_digits_unpacks_into_three_values(digits):
    train, test, names = digits
    assert len(train.labels) == 1438
    assert len(test.labels) == 359
    assert len(names) == 10
