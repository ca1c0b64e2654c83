"""Readers for ImageNet-100, ImageNet-R and CUB-200, which users unpack themselves.

The images remain files. Class indices follow the sorted directory names, as in torchvision.
"""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from svcil_jax.data.directories import find_images
from svcil_jax.data.formats import Dataset, Provenance, Split, report_read_errors
from svcil_jax.data.lazy_images import to_object_array
from svcil_jax.errors import InputError, escape_text, format_list
from svcil_jax.runtime.monitor import NULL_MONITOR

type LabelledFiles = Iterable[tuple[Path, str]]

_IMAGENET_CLASS_COUNT, _SUBSET_CLASS_COUNT, _SUBSET_SEED = 1000, 100, 1993
_KAGGLE_IMAGES, _KAGGLE_LABELS = "ILSVRC/Data/CLS-LOC", "LOC_val_solution.csv"
_DEVKIT_DATA = "ILSVRC2012_devkit_t12/data"
_REMEDY = "Unpack the data set again."


@dataclass(frozen=True, kw_only=True)
class PhotoDataset:
    """A data set that is never downloaded.

    Attributes:
        directory_names: The usual names of its directory, in order of preference.
        markers: Entries of which that directory has at least one.
        read: Reads that directory.
    """

    directory_names: tuple[str, ...]
    markers: tuple[str, ...]
    read: Callable[[Path], Dataset]

    def find_directory(self, root: Path) -> Path:
        """Return the data set's directory, which is in `root` or is `root`, or raise InputError."""
        for directory in *(root / name for name in self.directory_names), root:
            if any((directory / marker).exists() for marker in self.markers):
                return directory
        raise InputError(
            f"data.root must be the data set's directory or contain it as one of "
            f"{', '.join(self.directory_names)}, got {escape_text(root)}. That directory must "
            f"contain {' or '.join(self.markers)}. This data set is not downloaded automatically."
        )


def read_imagenet100(directory: Path) -> Dataset:
    """Read 100 classes as they are, or select the standard 100 from all of ILSVRC 2012."""
    images = directory / _KAGGLE_IMAGES if (directory / _KAGGLE_IMAGES).is_dir() else directory
    names = _list_class_names(images / "train", _SUBSET_CLASS_COUNT, _IMAGENET_CLASS_COUNT)
    if len(names) == _IMAGENET_CLASS_COUNT:  # the subset of LUCIR, FOSTER and PyCIL
        indices = np.random.RandomState(_SUBSET_SEED).permutation(len(names))[:_SUBSET_CLASS_COUNT]
        names = [names[index] for index in sorted(indices)]
    test_directory = _find_test_directory(images, "val", "test")
    if any((test_directory / name).is_dir() for name in names):
        test = _list_class_files(test_directory, names)
    else:
        labels = _read_validation_labels(directory).items()
        test = [(test_directory / f"{stem}.JPEG", name) for stem, name in sorted(labels)]
    return _build_dataset(_list_class_files(images / "train", names), test, names)


def read_imagenet_r(directory: Path) -> Dataset:
    """Read split directories, or the publisher's class directories, which have no test split."""
    if (directory / "train").is_dir():
        return _read_split_directories(directory)
    names = _list_class_names(directory, 200)
    notice = "The ImageNet-R archive has no test split, so this is not a published one."
    dataset = _build_dataset(_list_class_files(directory, names), [], names)
    return dataset._replace(provenance=Provenance(notices=(notice,)))


def read_cub200(directory: Path) -> Dataset:
    """Read the publisher's images and split file, or else split directories."""
    if not (directory / "train_test_split.txt").exists():
        return _read_split_directories(directory)
    names = _list_class_names(directory / "images", 200)
    with report_read_errors(directory / "images.txt", _REMEDY) as path:
        paths = {key: directory / "images" / name for key, name in _read_pairs(path)}
    files: dict[str, list[tuple[Path, str]]] = {"1": [], "0": []}
    with report_read_errors(directory / "train_test_split.txt", _REMEDY) as path:
        for key, is_training in _read_pairs(path):
            files[is_training].append((paths[key], paths[key].parent.name))
    return _build_dataset(files["1"], files["0"], names)


PHOTO_DATASETS = {
    "imagenet100": PhotoDataset(
        directory_names=("imagenet100", "imagenet-100", "imagenet-sub", "imagenet", "ILSVRC2012"),
        markers=("train", _KAGGLE_IMAGES),
        read=read_imagenet100,
    ),
    "imagenet_r": PhotoDataset(
        directory_names=("imagenet-r", "imagenet_r"),
        markers=("train", "n01443537"),  # its first class
        read=read_imagenet_r,
    ),
    "cub200": PhotoDataset(
        directory_names=("CUB_200_2011", "cub200", "cub"),
        markers=("train_test_split.txt", "train"),
        read=read_cub200,
    ),
}


def _read_split_directories(directory: Path) -> Dataset:
    names = _list_class_names(directory / "train", 200)
    test = _list_class_files(_find_test_directory(directory, "test", "val"), names)
    return _build_dataset(_list_class_files(directory / "train", names), test, names)


def _find_test_directory(directory: Path, *names: str) -> Path:
    for name in names:
        if (directory / name).is_dir():
            return directory / name
    raise InputError(f"{escape_text(directory)} has train/, but lacks {names[0]}/. {_REMEDY}")


def _list_class_names(directory: Path, *expected_counts: int) -> list[str]:
    names = sorted(path.name for path in directory.glob("[!._]*/"))
    if len(names) not in expected_counts:
        raise InputError(
            f"{escape_text(directory)} must have {' or '.join(map(str, expected_counts))} class "
            f"directories, got {len(names)}. Unpack every archive in it, check data.root, or set "
            "data.name to the path of a data set with other classes."
        )
    return names


def _list_class_files(directory: Path, names: list[str]) -> LabelledFiles:
    if missing := [name for name in names if not (directory / name).is_dir()]:
        raise InputError(
            f"{escape_text(directory)} lacks the class directory {format_list(missing)}. {_REMEDY}"
        )
    return [(path, name) for name in names for path in find_images(directory / name, NULL_MONITOR)]


def _read_validation_labels(directory: Path) -> dict[str, str]:
    """Return the class of each ILSVRC 2012 validation image, by file name without the suffix."""
    if (directory / _KAGGLE_LABELS).exists():
        with report_read_errors(directory / _KAGGLE_LABELS, _REMEDY) as path:
            rows = csv.DictReader(path.read_text("utf-8-sig").splitlines(), restval="")
            return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}
    if not (data := directory / _DEVKIT_DATA).is_dir():
        raise InputError(
            f"The validation images in {escape_text(directory)} are not in class directories, so "
            f"their labels must be there too: unpack {_DEVKIT_DATA}/, or add {_KAGGLE_LABELS}."
        )
    from scipy.io import loadmat, matlab  # Only this layout needs the slow import.

    with report_read_errors(data / "meta.mat", _REMEDY, matlab.MatReadError) as path:
        synsets = loadmat(str(path), squeeze_me=True)["synsets"].tolist()
        names = {int(synset[0]): str(synset[1]) for synset in synsets}
    with report_read_errors(data / "ILSVRC2012_validation_ground_truth.txt", _REMEDY) as path:
        identifiers = enumerate(map(int, path.read_text("utf-8-sig").split()), start=1)
        return {f"ILSVRC2012_val_{number:08}": names[key] for number, key in identifiers}


def _read_pairs(path: Path) -> list[list[str]]:
    lines = filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines()))
    return [line.split(maxsplit=1) for line in lines]


def _build_dataset(train: LabelledFiles, test: LabelledFiles, names: list[str]) -> Dataset:
    """Build the data set of those files whose class is in `names`."""
    indices = {name: index for index, name in enumerate(names)}

    def build_split(files: LabelledFiles) -> Split:
        labels = {path: indices[name] for path, name in files if name in indices}
        return Split(to_object_array(list(labels)), np.array(list(labels.values()), np.int64))

    return Dataset(build_split(train), build_split(test), names)
