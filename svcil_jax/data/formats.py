"""The data set types, and readers for the file formats of the published data sets."""

import gzip
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from svcil_jax.errors import InputError

_DOWNLOAD_REMEDY = "Replace it, or delete the data set's directory to have it downloaded again."


class Split(NamedTuple):
    """Labelled images.

    Attributes:
        images: A uint8 array (count, height, width, channels), or an array of paths or records.
        labels: Indices into the data set's class names.
    """

    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> Split:
        """Return the images and labels at `rows`, an array of indices or a boolean mask."""
        return Split(self.images[rows], self.labels[rows])


class Provenance(NamedTuple):
    """Where a data set's test split comes from, and which images were excluded."""

    is_validation: bool = False  # whether `Dataset.test` is a validation split
    test_directory: str | None = None  # the name of the user's directory that it was read from
    excluded_counts: dict[str, int] | None = None  # by reason; None for a published data set
    notices: tuple[str, ...] = ()
    base_classes: tuple[int, ...] | None = None  # those of the first session of data.train_index


class Dataset(NamedTuple):
    """A training split and a test split, with their class names and provenance."""

    train: Split
    test: Split
    names: list[str]
    provenance: Provenance = Provenance()


class Digits(NamedTuple):
    """A data set without provenance, which users unpack into three values."""

    train: Split
    test: Split
    names: list[str]


def read_digits() -> Digits:
    """Return scikit-learn's 8×8 digits, with every fifth image in the test split."""
    from sklearn.datasets import load_digits  # The import is slow, and only this data set needs it.

    digits = load_digits()
    split = Split(np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None], digits.target)
    test_mask = np.arange(len(split.labels)) % 5 == 4
    return Digits(split.take(~test_mask), split.take(test_mask), list("0123456789"))


def find_idx_file(path: Path) -> Path:
    """Return the gzipped file `path`, or its decompressed copy if only that exists."""
    decompressed = path.with_suffix("")
    return decompressed if decompressed.is_file() and not path.exists() else path


def read_idx(directory: Path, class_names: list[str]) -> Dataset:
    """Read a data set in MNIST's IDX format: a magic number, big-endian sizes, then bytes.

    Args:
        directory: Contains the four IDX files, gzipped or not.
        class_names: The name of each label, which the files lack.

    Returns:
        The data set.

    Raises:
        InputError: If a file is missing or corrupt.
    """

    def read_array(path: Path, rank: int) -> np.ndarray:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"it is not an IDX file with a uint8 array of rank {rank}")
        shape = np.frombuffer(content, ">u4", count=rank, offset=4).tolist()
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)

    def read_split(name: str) -> Split:
        with report_read_errors(find_idx_file(directory / f"{name}-images-idx3-ubyte.gz")) as path:
            images = read_array(path, 3)
        with report_read_errors(find_idx_file(directory / f"{name}-labels-idx1-ubyte.gz")) as path:
            return build_split(images[..., None], read_array(path, 1), len(class_names))

    return Dataset(read_split("train"), read_split("t10k"), class_names)


def read_tiny_imagenet(directory: Path) -> Dataset:
    """Read Tiny ImageNet from `directory`. `val/` is the test split, as `test/` has no labels."""
    with report_read_errors(directory / "wnids.txt") as path:
        class_names = sorted(path.read_text("utf-8-sig").split())
    label_by_name = {name: label for label, name in enumerate(class_names)}
    train = [
        (file, label_by_name[name])
        for name in class_names
        for file in sorted((directory / "train" / name / "images").glob(f"{name}_*.JPEG"))
    ]
    with report_read_errors(directory / "val" / "val_annotations.txt") as path:
        rows = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        test = [(directory / "val" / "images" / row[0], label_by_name[row[1]]) for row in rows]

    def read_split(files: list[tuple[Path, int]]) -> Split:
        images = np.empty((len(files), 64, 64, 3), np.uint8)

        def decode_row(row: int) -> None:
            with report_read_errors(files[row][0]) as path, Image.open(path) as image:
                images[row] = np.asarray(image.convert("RGB"))

        with ThreadPoolExecutor() as pool:
            list(pool.map(decode_row, range(len(files))))
        return Split(images, np.array([label for _, label in files], np.int64))

    return Dataset(read_split(train), read_split(test), class_names)


def build_split(images: np.ndarray, labels: np.ndarray, class_count: int) -> Split:
    """Return the split of `images` and `labels`, or raise ValueError if they are inconsistent."""
    if len(images) != len(labels) or not len(labels):
        raise ValueError(f"there are {len(labels)} labels for {len(images)} images")
    if labels.max() >= class_count:
        raise ValueError(f"it has label {labels.max()}, but there are only {class_count} classes")
    return Split(np.ascontiguousarray(images), labels.astype(np.int64))


@contextmanager
def report_read_errors(
    path: Path, remedy: str = _DOWNLOAD_REMEDY, *error_types: type[Exception]
) -> Iterator[Path]:
    """Convert I/O errors, parsing errors and `error_types` to an InputError that names `path`."""
    error_types += OSError, EOFError, ValueError, LookupError, OverflowError, zlib.error
    try:
        yield path
    except error_types as error:
        raise InputError(
            f"Could not read {path}: {error}. It may be missing or truncated. {remedy}"
        ) from None
