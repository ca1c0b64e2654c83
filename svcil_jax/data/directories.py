"""Discovery of the image files in a directory tree, and of their class labels."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from svcil_jax.data import splits
from svcil_jax.errors import InputError, escape_text, format_list
from svcil_jax.runtime.monitor import Monitor

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"}
_IMAGE_SUFFIXES |= {".gif", ".heic", ".heif", ".hif", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"}
# Created by operating systems and file managers. Names that start with a dot are also ignored.
_IGNORED_FILE_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db"}
_IGNORED_FILE_NAMES |= {"desktop.ini", "system volume information", "lost+found"}


class LabelledPaths(NamedTuple):
    """Image files, and the class label of each."""

    paths: list[Path]
    labels: list[str]


def find_images(directory: Path, monitor: Monitor) -> list[Path]:
    """List the image files in a directory tree.

    Args:
        directory: The root of the tree.
        monitor: Receives a notice about files that are not images.

    Returns:
        The sorted paths.

    Raises:
        InputError: If there is no image, or a directory cannot be listed.
    """
    images = _filter_images(list(_walk_files(directory, {*directory.resolve().parents})), monitor)
    if not images:
        raise InputError(f"The directory {escape_text(directory)} contains no image.")
    return images


def list_labelled_images(directory: Path, monitor: Monitor) -> LabelledPaths:
    """List the image files of a directory that has one subdirectory for each class.

    Args:
        directory: The parent of the class directories.
        monitor: Receives notices about skipped files.

    Returns:
        The sorted paths, each labelled with the name of its class directory.

    Raises:
        InputError: If `directory` has another layout, or a class directory has no image.
    """
    name = escape_text(directory)
    if not directory.is_dir():
        cause = "is a file" if directory.exists() else "does not exist"
        raise InputError(f"{name} {cause}. Give a directory with a subdirectory for each class.")
    class_walks = dict(_walk_subdirectories(directory))
    top_level_files = [path for path in _list_entries(directory) if not path.is_dir()]
    unlabelled = list(filter(_is_image, top_level_files))
    if not class_walks:
        raise InputError(
            f"{name} contains {'images, but ' if unlabelled else ''}no classes. Put the images of "
            f"each class in a subdirectory with its name, such as {escape_text(directory / 'cat')}."
        )
    if contents := find_splits(directory):
        example = splits.select_training_split(contents) or next(iter(contents))
        remedy = f"Give one of them, such as {escape_text(skip_wrapper(example))}."
        raise InputError(splits.describe_splits(directory, list(contents), remedy))
    files_by_class = {path: list(files) for path, files in class_walks.items()}
    if empty := [path for path, files in files_by_class.items() if not any(map(_is_image, files))]:
        raise InputError(
            f"There is no image in the class directory {format_list(empty)}. Add one, or remove it."
        )
    class_files = [path for files in files_by_class.values() for path in files]
    other_files = [path for path in top_level_files if not _is_image(path)]
    paths = _filter_images(class_files + other_files, monitor)
    if unlabelled:
        monitor.notice(f"Skipped images outside the class directories: {format_list(unlabelled)}.")
    # File systems differ in their Unicode normalization form, while keyboard input is NFC.
    depth = len(directory.parts)
    return LabelledPaths(paths, [unicodedata.normalize("NFC", path.parts[depth]) for path in paths])


def find_splits(directory: Path) -> dict[Path, splits.SplitContents]:
    """Return the contents of each split in `directory`, or nothing if it contains classes."""
    if (directory / splits.CLASSES_MARKER).exists():
        return {}
    contents = {}
    for path in _list_image_directories(directory):
        root = skip_wrapper(path)
        names = [subdirectory.name for subdirectory in _list_image_directories(root)]
        class_keys = frozenset(map(splits.normalize_name, names))
        contents[path] = splits.SplitContents(class_keys, any(map(_is_image, _list_entries(root))))
    return contents if splits.are_splits(contents) else {}


def skip_wrapper(directory: Path) -> Path:
    """Return `NAME/NAME` if it is all that `NAME` contains, as after unpacking an archive."""
    inner = directory / directory.name
    is_wrapper = inner.is_dir() and _list_entries(directory) == [inner]
    return inner if is_wrapper and _list_image_directories(inner) else directory


def _list_image_directories(directory: Path) -> list[Path]:
    return [path for path, files in _walk_subdirectories(directory) if any(map(_is_image, files))]


def _walk_subdirectories(directory: Path) -> Iterator[tuple[Path, Iterator[Path]]]:
    """Yield each subdirectory, with a lazy iterator over the files in its tree."""
    # A symbolic link to an ancestor would add files from outside the subdirectory.
    ancestors = {directory.resolve(), *directory.resolve().parents}
    for path in _list_entries(directory):
        if path.is_dir() and path.resolve() not in ancestors:
            yield path, _walk_files(path, set(ancestors))


def _walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files in a tree, following symbolic links except to `visited` directories."""
    visited.add(directory.resolve())
    for path in _list_entries(directory):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk_files(path, visited)


def _list_entries(directory: Path) -> list[Path]:
    try:
        # The "." also requires search permission, without which subdirectories look like files.
        names = os.listdir(f"{directory}/.")  # noqa: PTH208 (Path drops the ".")
    except OSError as error:
        raise InputError(
            f"Could not list the directory {escape_text(directory)}: {error.strerror}. "
            "Make it readable, or move it out of the image directory."
        ) from None
    names = [name for name in names if name[0] != "." and name.lower() not in _IGNORED_FILE_NAMES]
    paths = sorted(directory / name for name in names)
    return [path for path in paths if _is_image(path) or not _is_output_directory(path)]


def _is_output_directory(path: Path) -> bool:
    marker_files = (path / f"svcil-{kind}.json" for kind in ("model", "run", "sweep"))
    return path.suffix == ".svcil-checkpoints" or any(map(Path.exists, marker_files))


def _is_image(path: Path) -> bool:
    # A broken link is included, to be reported as unreadable. A FIFO would block its reader.
    return path.suffix.lower() in _IMAGE_SUFFIXES and (path.is_file() or not path.exists())


def _filter_images(paths: list[Path], monitor: Monitor) -> list[Path]:
    """Return the images among `paths`, and report the other files."""
    if skipped := dict.fromkeys(path for path in paths if not _is_image(path)):
        monitor.notice(f"Skipped files that are not images: {format_list(list(skipped))}.")
    return [path for path in paths if path not in skipped]
