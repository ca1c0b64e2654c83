"""A user's directory as a data set in which every image occurs once."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from svcil_jax.data import splits
from svcil_jax.data.decode import load_image
from svcil_jax.data.directories import find_splits, list_labelled_images, skip_wrapper
from svcil_jax.data.formats import Dataset, Provenance, Split
from svcil_jax.data.lazy_images import to_object_array
from svcil_jax.data.limits import UnreadableError
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError, escape_text, format_list
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.runtime.prefetch import prefetch_ordered

# Independent of the model, so that every run on a directory has the same splits. It is large
# because a JPEG that is decoded at reduced size differs from its lossless copy.
_HASH_RESIZE_SPEC = ResizeSpec(2048, 2048)
_WORKER_COUNT = min(os.cpu_count() or 1, 8)
_EXCLUSION_DESCRIPTIONS = {
    "duplicate": "duplicate images",
    "overlapping": "test images that are also training images",
    "ambiguous": "images that have two labels",
    "unknown_class": "test images of classes that the training split lacks",
}


class _NoticeRecorder(Monitor):
    def __init__(self) -> None:
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)


def read_directory(directory: Path) -> Dataset:
    """Read class directories, or split directories that contain them, without duplicates.

    Args:
        directory: The data set's root.

    Returns:
        The data set, whose images are paths. Its test split is empty if the directory has no
        labelled evaluation image that differs from every training image.

    Raises:
        InputError: If the layout is invalid or ambiguous, or a file cannot be opened.
    """
    recorder = _NoticeRecorder()
    training_directory, test_directory = _select_directories(directory, recorder)
    paths, labels = list_labelled_images(skip_wrapper(training_directory), recorder)
    names, training_count = sorted(set(labels)), len(paths)
    if test_directory:
        test_paths, test_labels = list_labelled_images(skip_wrapper(test_directory), recorder)
        paths, labels = paths + test_paths, labels + test_labels

    images = Split(to_object_array(paths), _index_labels(labels, names))
    is_training = np.arange(len(paths)) < training_count
    hashes = prefetch_ordered(_hash_image, paths, worker_count=_WORKER_COUNT, buffer_size=64)
    reasons = _find_exclusions(list(hashes), images.labels.tolist(), training_count)
    excluded_counts = {}
    for reason, description in _EXCLUSION_DESCRIPTIONS.items():
        excluded = images.images[reasons == reason].tolist()
        excluded_counts[reason] = len(excluded)
        if excluded:
            recorder.notice(f"Excluded {description} ({len(excluded):,}): {format_list(excluded)}.")

    train, test = (images.take(mask & (reasons == "")) for mask in (is_training, ~is_training))
    provenance = Provenance(
        is_validation=bool(test_directory and splits.get_role(test_directory) == "validation"),
        test_directory=test_directory.name if test_directory else None,
        excluded_counts=excluded_counts,
        notices=tuple(recorder.notices),
    )
    return Dataset(train, test, names, provenance)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or raise InputError if it cannot be opened."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(
            f"Could not read {escape_text(path)}: {error.strerror}. Repair or remove it."
        ) from None


def _select_directories(directory: Path, monitor: Monitor) -> tuple[Path, Path | None]:
    contents = find_splits(directory)
    if not contents:
        return directory, None
    training_directory = splits.select_training_split(contents)
    if not training_directory:
        remedy = (
            "Their names do not determine the training and test splits: rename those to train/ "
            "and test/, or set data.name to one of them."
        )
        raise InputError(splits.describe_splits(directory, list(contents), remedy))
    test_directory = splits.select_evaluation_split(contents, training_directory)
    if unused := [path for path in contents if path not in (training_directory, test_directory)]:
        monitor.notice(f"Skipped splits that are unlabelled or not needed: {format_list(unused)}.")
    return training_directory, test_directory


def _index_labels(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return each label's index in `names`, or -1. A unique match may differ in case."""
    indices_by_key = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_key[splits.normalize_name(name)].append(index)
    index_by_label = {name: index for index, name in enumerate(names)}
    for label in set(labels) - set(names):
        matches = indices_by_key[splits.normalize_name(label)]
        index_by_label[label] = matches[0] if len(matches) == 1 else -1
    return np.array([index_by_label[label] for label in labels], np.int64)


def _hash_image(path: Path) -> str:
    try:
        image = load_image(path, _HASH_RESIZE_SPEC)
    except UnreadableError:  # It may decode with the model's value_range.
        return hash_file(path)
    return f"{image.size} {hashlib.sha256(image.convert('RGB').tobytes()).hexdigest()}"


def _find_exclusions(
    hashes: Sequence[str], labels: Sequence[int], training_count: int
) -> np.ndarray:
    """Return why each image is excluded, or "". The training images come first."""
    reasons = np.full(len(hashes), "", object)
    rows_by_hash = defaultdict(list)
    for row, image_hash in enumerate(hashes):
        if labels[row] < 0:
            reasons[row] = "unknown_class"
        else:
            rows_by_hash[image_hash].append(row)
    for rows in rows_by_hash.values():
        if len({labels[row] for row in rows}) > 1:
            reasons[rows] = "ambiguous"
            continue
        for row in rows[1:]:
            reasons[row] = "overlapping" if rows[0] < training_count <= row else "duplicate"
    return reasons
