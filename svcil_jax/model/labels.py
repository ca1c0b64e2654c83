"""Class labels. They are stored as given, and compared as NFC-normalized text."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from svcil_jax.errors import InputError, escape_text, find_closest_match

type Label = str | int
type LabelInputs = Label | Iterable[Label] | None  # or an array


def normalize_label(label: object) -> str:
    """Return the text by which `label` is compared."""
    return unicodedata.normalize("NFC", str(label))


def validate_labels(labels: object, image_count: int, known_labels: Sequence[Label]) -> list[Label]:
    """Validate a user's labels, and unify their Unicode forms.

    Args:
        labels: One label, or an iterable or array of them.
        image_count: The expected number of labels.
        known_labels: The model's labels, whose spelling takes precedence.

    Returns:
        The labels as Python values.

    Raises:
        InputError: If the count is wrong, the types are mixed, or a label is not valid UTF-8.
    """
    if hasattr(labels, "tolist"):
        labels = labels.tolist()
    values: list[Any] = [labels]
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        values = list(labels)
    if len(values) != image_count or not image_count:
        raise InputError(
            f"Give at least one image, and one label for each: there are {image_count} images and "
            f"{len(values)} labels."
        )
    if not set(map(type, values)) <= {str, int}:
        values = [item.item() if getattr(item, "shape", None) == () else item for item in values]
    types = {*map(type, known_labels), *map(type, values)}
    if types not in ({str}, {int}):
        type_names = " and ".join(sorted(label_type.__name__ for label_type in types))
        raise InputError(f"A model's labels must be all str or all int, not {type_names}.")
    by_text = {normalize_label(label): label for label in known_labels}
    canonical = {label: label for label in known_labels}
    for label in dict.fromkeys(values):
        if any("\ud800" <= character <= "\udfff" for character in str(label)):
            raise InputError(f"The label {escape_text(label)} is not valid UTF-8. Rename it.")
        canonical.setdefault(label, by_text.setdefault(normalize_label(label), label))
    return [*map(canonical.__getitem__, values)]


def find_similar_labels(
    labels: Iterable[Label], known_labels: Sequence[Label]
) -> list[list[Label]]:
    """Group the labels that differ only in letter case, whitespace or compatibility characters.

    Args:
        labels: The labels of a `learn`.
        known_labels: The model's labels.

    Returns:
        The groups of two or more labels that contain a label that is not known.
    """
    groups = defaultdict(list)
    for label in dict.fromkeys([*known_labels, *labels]):
        text = unicodedata.normalize("NFKC", str(label)).casefold()
        visible = "".join(c for c in text if unicodedata.category(c) != "Cf")
        groups[" ".join(visible.split())].append(label)
    known = set(known_labels)
    return [group for group in groups.values() if len(group) > 1 and group[-1] not in known]


def parse_label(known_labels: Sequence[Label], text: str) -> Label:
    """Convert a directory name or an argument to the type of `known_labels`.

    Raises:
        InputError: If the labels are integers and `text` is not one.
    """
    if not known_labels or isinstance(known_labels[0], str):
        return text
    if not (text.removeprefix("-").isdecimal() and str(int(text)) == text):
        raise InputError(f"The model's labels are integers, and {text!r} is not one.")
    return int(text)


def resolve_target_label(known_labels: Sequence[Label], label: Label) -> Label:
    """Return the known or new class `label` in the type and spelling of `known_labels`.

    Raises:
        InputError: If it is blank or has another type.
    """
    parsed = parse_label(known_labels, label) if isinstance(label, str) else label
    (parsed,) = validate_labels([parsed], 1, known_labels)
    if not str(parsed).strip():
        raise InputError(f"A class cannot have the label {label!r}: it is empty.")
    return parsed


def find_label_indices(labels: Iterable[object], known_labels: Sequence[Label]) -> list[int]:
    """Return the index in `known_labels` of each of `labels`, compared as text.

    Raises:
        InputError: If a label is not known.
    """
    indices = {normalize_label(label): index for index, label in enumerate(known_labels)}
    indices |= {str(label): index for index, label in enumerate(known_labels)}
    result = []
    for text in map(str, labels):
        index = indices.get(text, indices.get(normalize_label(text)))  # An exact match wins.
        if index is None:
            hint = f"Did you mean {find_closest_match(text, indices)!r}?" if indices else ""
            raise InputError(f"The model has no class {text!r}. {hint or 'It has none.'}")
        result.append(index)
    return result
