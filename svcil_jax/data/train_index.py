"""Index files that list the training images to use, such as those of the few-shot protocols."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from svcil_jax.data.formats import Split, report_read_errors
from svcil_jax.errors import InputError, escape_text

_REMEDY = "Check data.train_index."


class TrainIndex(NamedTuple):
    """The content of `data.train_index`.

    Attributes:
        listed_mask: Whether each training image is listed.
        base_classes: The class indices in session_1.txt, or None if the index is a single file.
    """

    listed_mask: np.ndarray
    base_classes: tuple[int, ...] | None


def read_train_index(path: Path, train: Split) -> TrainIndex:
    """Find the images that an index lists.

    Args:
        path: A file, or a directory of files named session_1.txt, session_2.txt and so on. A line
            is a zero-based row of `train`, or a path that ends in a directory and a file name.
        train: The complete training split.

    Returns:
        The listed images.

    Raises:
        InputError: If a file is missing or empty, a line does not identify one training image, or
            two sessions share a class.
    """
    files = [path]
    if path.is_dir():
        file_count = max(len([*path.glob("session_*.txt")]), 1)
        files = [path / f"session_{number + 1}.txt" for number in range(file_count)]
    rows_by_key = defaultdict(list)
    for row in range(len(train.labels)):
        rows_by_key[str(row)].append(row)
        if isinstance(image := train.images[row], Path):
            rows_by_key[_get_path_key(image.as_posix())].append(row)
    sessions = [_read_rows(file, rows_by_key) for file in files]
    listed_mask = np.isin(np.arange(len(train.labels)), np.concatenate(sessions))
    classes = [np.unique(train.labels[rows]) for rows in sessions]
    if (np.bincount(np.concatenate(classes)) > 1).any():
        raise InputError(
            f"The sessions in {escape_text(path)} must have different classes, but share some. "
            "Row numbers require the publisher's order of images: use the original files under "
            "data.root."
        )
    return TrainIndex(listed_mask, tuple(classes[0].tolist()) if path.is_dir() else None)


def _read_rows(path: Path, rows_by_key: dict[str, list[int]]) -> list[int]:
    with report_read_errors(path, _REMEDY):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    rows = []
    for number, line in enumerate(lines, start=1):
        matches = rows_by_key.get(_get_path_key(line), [])
        if line and len(matches) != 1:
            raise InputError(
                f"Line {number} of {escape_text(path)} must identify one training image, but "
                f"{line!r:.200} matches {len(matches)}. The index may be for another data set, or "
                f"for another split of it. {_REMEDY}"
            )
        rows += matches
    if not rows:
        raise InputError(f"{escape_text(path)} lists no image. {_REMEDY}")
    return rows


def _get_path_key(path: str) -> str:
    return "/".join(PurePosixPath(path.replace("\\", "/")).parts[-2:])
