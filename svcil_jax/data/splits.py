"""Rules that distinguish a data set's split directories from class directories."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from svcil_jax.errors import InputError, escape_text, format_list

CLASSES_MARKER = ".svcil-classes"
# Roles and names are in order of preference.
_NAMES_BY_ROLE = {
    "train": ("train", "training"),
    "test": ("test", "testing", "holdout", "heldout"),
    "validation": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "unlabelled": ("unlabelled", "unlabeled", "pred", "predict"),
}
_ROLE_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names}


class SplitContents(NamedTuple):
    """The classes and files in a directory that may be a split."""

    class_keys: frozenset[str]  # the normalized names of its subdirectories that have images
    has_image_files: bool


def normalize_name(name: str) -> str:
    """Return a key that ignores case, Unicode form and surrounding whitespace."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def get_role(directory: Path) -> str | None:
    """Return the role that a word of the name indicates, as in `seg_train` or `TestSet`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", directory.name)]
    stems = (re.sub(r"(set|data)$", "", word) for word in words)
    return next((_ROLE_BY_NAME[stem] for stem in stems if stem in _ROLE_BY_NAME), None)


def are_splits(contents: Mapping[Path, SplitContents]) -> bool:
    """Return whether sibling directories are the splits of a data set, rather than classes."""
    exact_roles = {_ROLE_BY_NAME.get(path.name.lower()) for path in contents}
    if "train" in exact_roles and exact_roles & {"test", "validation"}:
        return True
    roles = {get_role(path) for path in contents}
    has_training_classes = any(
        get_role(path) == "train" and len(contents[path].class_keys) > 1 for path in contents
    )
    if has_training_classes and (len(contents) == 1 or roles - {"train", None}):
        return True
    # A directory that is named as an evaluation split may be unlabelled.
    labelled = [c for path, c in contents.items() if len(c.class_keys) > 1 or not get_role(path)]
    return (
        len(labelled) > 1
        and len(set(labelled)) == 1
        and len(labelled[0].class_keys) > 1
        and not labelled[0].has_image_files
    )


def select_training_split(contents: Mapping[Path, SplitContents]) -> Path | None:
    """Return the training split, or None if the directories' names do not determine it."""
    roles = {path: get_role(path) for path in contents}
    if len(contents) > 1 and not set(roles.values()) - {"train", None}:
        return None  # `train/` beside `bus/` may be a class.
    candidates = [path for path in contents if roles[path] == "train"]
    return _select_by_name(candidates or [path for path in contents if not roles[path]])


def select_evaluation_split(contents: Mapping[Path, SplitContents], train: Path) -> Path | None:
    """Select the labelled test split, or else the labelled validation split.

    Args:
        contents: The contents of each split directory.
        train: The training split. Another split counts as labelled if it has two of the same
            classes, or the only class.

    Returns:
        The directory, or None if there is none.

    Raises:
        InputError: If several directories have the same role and none has a standard name.
    """
    class_keys = contents[train].class_keys
    min_shared_count = 2 if len(class_keys) > 1 else 1
    labelled = [p for p in contents if len(contents[p].class_keys & class_keys) >= min_shared_count]
    for role in "test", "validation":
        paths = [path for path in labelled if get_role(path) == role]
        if selected := _select_by_name(paths):
            return selected
        if paths:
            raise InputError(
                f"data.name must contain one {role} split, but has {format_list(paths)}. "
                f"Rename the one to evaluate on to {role}/."
            )
    return None


def describe_splits(directory: Path, split_directories: Sequence[Path], remedy: str) -> str:
    """Return an error message with `remedy`, and with the remedy if they are in fact classes."""
    paths = sorted(split_directories, key=lambda path: get_role(path) != "train")
    names = [f"{path.name}/" for path in paths]
    shown_names = escape_text(" and ".join(names)) if len(names) <= 3 else format_list(names)
    return (
        f"{escape_text(directory)} contains {shown_names}, whose names or identical subdirectories "
        f"indicate the splits of a data set, not classes. {remedy} If they are classes, create "
        f"the empty file {escape_text(directory / CLASSES_MARKER)} and run the command again."
    )


def _select_by_name(paths: Sequence[Path]) -> Path | None:
    if len(paths) == 1:
        return paths[0]
    return next((p for name in _ROLE_BY_NAME for p in paths if p.name.lower() == name), None)
