"""Readers for CIFAR-10 and CIFAR-100, in the publisher's binary and pickled formats."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from svcil_jax.data.formats import Dataset, Split, build_split, report_read_errors
from svcil_jax.data.pickles import read_literals

_IMAGE_BYTES = 3 * 32 * 32  # three color planes
_PICKLE_KEYS = {"data", "filenames", "batch_label", "num_cases_per_batch", "num_vis"}
_PICKLE_KEYS |= {
    f"{prefix}{name}" for prefix in ("", "fine_", "coarse_") for name in ("labels", "label_names")
}


@dataclass(frozen=True, kw_only=True)
class CifarLayout:
    """The files of a CIFAR data set.

    Attributes:
        train_files: The pickles of the training split. The binary files add the suffix .bin.
        test_files: Likewise for the test split.
        names_file: The class names of the binary format.
        label_byte_count: The bytes before each image of the binary format. The last is its label.
        pickle_directory: The directory of the pickled format, which torchvision downloads.
        pickle_names_file: The pickle with the class names.
        pickle_key_prefix: The prefix of the keys "labels" and "label_names".
    """

    train_files: tuple[str, ...]
    test_files: tuple[str, ...]
    names_file: str
    label_byte_count: int
    pickle_directory: str
    pickle_names_file: str
    pickle_key_prefix: str

    def read_binary(self, directory: Path) -> Dataset:
        """Read the binary format from `directory`, or raise InputError."""
        with report_read_errors(directory / self.names_file) as path:
            class_names = path.read_text("utf-8-sig").split()

        def read_file(name: str) -> Split:
            with report_read_errors(directory / f"{name}.bin") as path:
                start = self.label_byte_count
                records = np.fromfile(path, np.uint8).reshape(-1, start + _IMAGE_BYTES)
                images = _to_images(records[:, start:])
                return build_split(images, records[:, start - 1], len(class_names))

        train, test = ([*map(read_file, names)] for names in (self.train_files, self.test_files))
        return Dataset(_concatenate_splits(train), _concatenate_splits(test), class_names)

    def read_pickles(self, directory: Path) -> Dataset:
        """Read the pickled format from `directory` without unpickling it, or raise InputError."""
        prefix = self.pickle_key_prefix
        with report_read_errors(directory / self.pickle_names_file) as path:
            class_names = list(map(str, read_literals(path, _PICKLE_KEYS)[f"{prefix}label_names"]))

        def read_file(name: str) -> Split:
            with report_read_errors(directory / name) as path:
                literals = read_literals(path, _PICKLE_KEYS)
                *_, is_fortran_order, buffer = literals["data"]  # the end of an array's state
                values = np.frombuffer(str(buffer).encode("latin-1"), np.uint8)
                rows = values.reshape(-1, _IMAGE_BYTES, order="F" if is_fortran_order else "C")
                labels = np.array(literals[f"{prefix}labels"], np.uint8)
                return build_split(_to_images(rows), labels, len(class_names))

        train, test = ([*map(read_file, names)] for names in (self.train_files, self.test_files))
        return Dataset(_concatenate_splits(train), _concatenate_splits(test), class_names)


CIFAR_LAYOUTS = {
    "cifar10": CifarLayout(
        train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
        test_files=("test_batch",),
        names_file="batches.meta.txt",
        label_byte_count=1,
        pickle_directory="cifar-10-batches-py",
        pickle_names_file="batches.meta",
        pickle_key_prefix="",
    ),
    "cifar100": CifarLayout(
        train_files=("train",),
        test_files=("test",),
        names_file="fine_label_names.txt",
        label_byte_count=2,
        pickle_directory="cifar-100-python",
        pickle_names_file="meta",
        pickle_key_prefix="fine_",
    ),
}


def _to_images(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _concatenate_splits(splits: list[Split]) -> Split:
    return Split(*map(np.concatenate, zip(*splits, strict=True)))
