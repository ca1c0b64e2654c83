"""Loading a data set by name, with its validation split and per-class limit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from svcil_jax.data import formats, tfds
from svcil_jax.data.cifar import CIFAR_LAYOUTS
from svcil_jax.data.config import PUBLISHED_DATASETS, TFDS_PREFIX, DataConfig
from svcil_jax.data.directory_dataset import hash_file, read_directory
from svcil_jax.data.download import DOWNLOAD_SOURCES, fetch_dataset
from svcil_jax.data.formats import Dataset, Provenance, Split
from svcil_jax.data.photo_datasets import PHOTO_DATASETS
from svcil_jax.data.train_index import read_train_index
from svcil_jax.errors import InputError, escape_text, find_closest_match
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.runtime.prefetch import prefetch_ordered

_TEST_FRACTION = 0.2  # for a data set without a test split
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_READERS: dict[str, Callable[[Path], Dataset]] = {
    **{name: layout.read_binary for name, layout in CIFAR_LAYOUTS.items()},
    "tiny_imagenet": formats.read_tiny_imagenet,
    "mnist": partial(formats.read_idx, class_names=list("0123456789")),
    "fashion_mnist": partial(formats.read_idx, class_names=_FASHION_CLASSES.split(",")),
}
_TORCHVISION_IDX_DIRECTORIES = {"mnist": "MNIST/raw", "fashion_mnist": "FashionMNIST/raw"}


def load_dataset(config: DataConfig) -> Dataset:
    """Load a data set, and hold out and limit its images as `config` specifies.

    Args:
        config: The data set's name and location, and the images of it to use.

    Returns:
        The data set. With `config.validation`, its test split is the validation images.

    Raises:
        InputError: If the data set is missing, unreadable or has an ambiguous layout.
    """
    train, test, class_names, provenance = _read_dataset(config)
    if not len(test.labels):
        test_mask = _sample_held_out_mask(train.labels, _TEST_FRACTION)
        train, test = train.take(~test_mask), train.take(test_mask)
        notice = f"Held out {_TEST_FRACTION:.0%} of each class, as there is no separate test split."
        notices = (*provenance.notices, notice)
        provenance = Provenance(excluded_counts=provenance.excluded_counts, notices=notices)
    train_mask = np.ones(len(train.labels), bool)
    if config.train_index:
        index_path = _resolve_under_root(config.train_index, config)
        train_mask, base_classes = read_train_index(index_path, train)
        provenance = provenance._replace(base_classes=base_classes)
    if config.validation:
        # A few-shot class keeps all its listed images, and is validated on unlisted ones.
        shot_mask = train_mask & np.isin(train.labels, train.labels[~train_mask])
        test_mask = _sample_held_out_mask(train.labels, config.validation) & ~shot_mask
        test, train_mask = train.take(test_mask), train_mask & ~test_mask
        provenance = provenance._replace(is_validation=True, test_directory=None)
    train = train if train_mask.all() else train.take(train_mask)
    train, test = (take_first_per_class(split, config.per_class) for split in (train, test))
    return Dataset(train, test, class_names, provenance)


def compute_dataset_digest(dataset: Dataset) -> str:
    """Return a hash of `dataset` that depends on the content of its files, not on their paths."""

    def identify_image(image: object) -> str:
        return hash_file(image) if isinstance(image, Path) else str(image)

    def identify_images(split: Split) -> object:
        if split.images.dtype != object:
            return split.images
        return [*prefetch_ordered(identify_image, split.images, worker_count=8, buffer_size=64)]

    splits = ((identify_images(split), split.labels) for split in (dataset.train, dataset.test))
    return compute_digest((*splits, dataset.names))


def require_classes(dataset: Dataset, class_indices: list[int]) -> None:
    """Raise InputError unless each of `class_indices` has images in both splits of `dataset`."""
    for split_name, split in ("training", dataset.train), ("test", dataset.test):
        if len(missing := np.setdiff1d(class_indices, split.labels)):
            message = (
                f"The class {escape_text(dataset.names[missing[0]])} has no {split_name} image. "
                "Check the files under data.root, and data.validation."
            )
            raise InputError("\n".join([message, *dataset.provenance.notices]))


def take_first_per_class(split: Split, count: int | None) -> Split:
    """Return the first `count` images of each class in `split`, or all if `count` is None."""
    return split if count is None else split.take(_rank_within_class(split.labels) < count)


def _read_dataset(config: DataConfig) -> Dataset:
    if config.name == "digits":
        return Dataset(*formats.read_digits())
    if config.name.startswith(TFDS_PREFIX):
        root = config.root and str(Path(config.root).expanduser())
        return tfds.read_tfds(config.name.removeprefix(TFDS_PREFIX), root)
    if config.is_published:
        cache_directory = user_cache_path("svcil-jax") / "data"
        return _read_published(config.name, Path(config.root or cache_directory).expanduser())
    directory = _resolve_under_root(config.name, config)
    if not config.name or not directory.is_dir():
        raise InputError(
            f"data.name must be a known data set or an existing directory, got {config.name!r}. "
            f"Did you mean {find_closest_match(config.name, PUBLISHED_DATASETS)}?"
        )
    return read_directory(directory)


def _resolve_under_root(path: str, config: DataConfig) -> Path:
    return Path(config.root or "").expanduser() / Path(path).expanduser()


def _read_published(name: str, root: Path) -> Dataset:
    """Read the publisher's layout, or else torchvision's, and download only if both are absent."""
    if photo_dataset := PHOTO_DATASETS.get(name):
        return photo_dataset.read(photo_dataset.find_directory(root))
    source, layout = DOWNLOAD_SOURCES[name], CIFAR_LAYOUTS.get(name)
    has_pickles = layout and (root / layout.pickle_directory).is_dir()
    if layout and has_pickles and not (root / source.directory).exists():
        return layout.read_pickles(root / layout.pickle_directory)
    if name in _TORCHVISION_IDX_DIRECTORIES:
        for directory in root / source.directory, root / _TORCHVISION_IDX_DIRECTORIES[name]:
            if all(formats.find_idx_file(directory / file).exists() for file in source.checksums):
                return _READERS[name](directory)
    return _READERS[name](fetch_dataset(source, root))


def _sample_held_out_mask(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of a `fraction` of each class in `labels`."""
    # The seed is fixed, so that runs with different seeds are evaluated on the same images.
    order = np.random.RandomState(0).permutation(len(labels))
    labels = labels[order]
    held_out_counts = np.maximum(np.round(fraction * np.bincount(labels)), 1)
    held_out_mask = np.empty(len(order), bool)
    held_out_mask[order] = _rank_within_class(labels) < held_out_counts[labels]
    return held_out_mask


def _rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of earlier rows with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return ranks
