"""The table of a model's learned samples: their hashes, classes and ids."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from svcil_jax.errors import InputError, format_list
from svcil_jax.model.labels import Label
from svcil_jax.storage.store import ArrayTree, count_tree_bytes

type SampleIds = str | int | Iterable[str | int]

_ID_SEPARATOR = "\0"
_CONTENT_ID = re.compile("[0-9a-f]{16}")


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleTable:
    """One row for each sample, sorted by hash so that the order of learning is not revealed.

    Attributes:
        classes: The labels that `labels` indexes.
        hashes: The uint64 content hashes.
        labels: The int32 class indices.
        encoded_ids: `custom_ids` as UTF-8 with NUL separators, or empty if all are "".
    """

    classes: list[Label]
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    encoded_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def from_arrays(cls, arrays: ArrayTree, classes: list[Label]) -> Self:
        """Deserialize a table whose class indices refer to `classes`."""
        columns = {"encoded_ids" if name == "ids" else name: rows for name, rows in arrays.items()}
        return cls(classes=classes, **columns)

    def to_arrays(self) -> ArrayTree:
        """Return the columns that are not empty."""
        arrays = {"hashes": self.hashes, "labels": self.labels, "ids": self.encoded_ids}
        return {name: rows for name, rows in arrays.items() if len(rows)}

    def __len__(self) -> int:
        return len(self.hashes)

    def __contains__(self, sample_hash: object) -> bool:
        return bool(self.find_rows(np.array([sample_hash], np.uint64))[0] >= 0)

    @property
    def nbytes(self) -> int:
        """The size of the stored arrays."""
        return count_tree_bytes(self.to_arrays())

    @cached_property
    def custom_ids(self) -> np.ndarray:
        """An object array of the ids that the user gave, with "" for the other samples."""
        if not len(self.encoded_ids):
            return np.full(len(self), "", object)
        text = self.encoded_ids.tobytes().decode(errors="surrogatepass")
        return np.array(text.split(_ID_SEPARATOR), object)

    def find_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row of each of `hashes`, or -1 if it has none, by binary search."""
        if not len(self):
            return np.full(len(hashes), -1)
        rows = np.searchsorted(self.hashes, hashes).clip(max=len(self) - 1)
        return np.where(self.hashes[rows] == hashes, rows, -1)

    def find_labels(self, hashes: np.ndarray) -> np.ndarray:
        """Return the class index of each of `hashes`, or -1 if it has no row."""
        return _take_rows(self.labels, self.find_rows(hashes), -1)

    def find_custom_ids(self, hashes: np.ndarray) -> np.ndarray:
        """Return the element of `custom_ids` for each of `hashes`, or "" if it has no row."""
        if not len(self.encoded_ids):
            return np.full(len(hashes), "", object)
        return _take_rows(self.custom_ids, self.find_rows(hashes), "")

    def get_ids(self, hashes: np.ndarray) -> list[str]:
        """Return the id of each of `hashes`: the user's, or else 16 hexadecimal digits."""
        hashes = np.asarray(hashes, np.uint64)
        content_ids = hashes.astype(">u8").tobytes().hex(" ", 8).split()
        custom_ids = self.find_custom_ids(hashes)
        return np.where(custom_ids == "", np.array(content_ids, object), custom_ids).tolist()

    def resolve_ids(self, ids: Sequence[str]) -> np.ndarray:
        """Return the hash of each of `ids`. A sample with a custom id also has its content id.

        Raises:
            InputError: If no sample has one of `ids`.
        """
        requested = set(ids) - {""}
        mask = np.fromiter(map(requested.__contains__, self.custom_ids), bool, len(self))
        hashes = {key: int(key, 16) for key in requested if _CONTENT_ID.fullmatch(key)}
        hashes = {key: value for key, value in hashes.items() if value in self}
        hashes |= zip(self.custom_ids[mask], self.hashes[mask].tolist(), strict=True)
        if unknown := [repr(key) for key in ids if key not in hashes]:
            raise InputError(
                f"The model has no sample with the id {format_list(unknown)}. Nothing has changed. "
                "`svcil samples` lists the ids."
            )
        return np.array([hashes[key] for key in ids], np.uint64)

    def count_samples(self) -> np.ndarray:
        """Return the number of rows of each class."""
        return np.bincount(self.labels, minlength=len(self.classes))

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the table of the rows in `mask`."""
        if mask.all():
            return self
        ids = _encode_ids(self.custom_ids[mask]) if len(self.encoded_ids) else self.encoded_ids
        return replace(self, hashes=self.hashes[mask], labels=self.labels[mask], encoded_ids=ids)

    def select_classes(self, classes: list[Label]) -> Self:
        """Return the rows whose label is among `classes`, with indices into that list."""
        indices = {label: index for index, label in enumerate(classes)}
        labels = np.array([indices.get(label, -1) for label in self.classes], np.int32)[self.labels]
        return replace(self, classes=classes, labels=labels).select_rows(labels >= 0)

    def upsert_rows(self, hashes: np.ndarray, labels: np.ndarray, custom_ids: np.ndarray) -> Self:
        """Insert rows, which replace those with the same hash.

        Args:
            hashes: Their content hashes.
            labels: Their indices into `classes`.
            custom_ids: Their ids as an object array, with "" for the content id.

        Returns:
            The new table.

        Raises:
            InputError: If two samples would have the same id.
        """
        hashes, rows = np.unique(np.concatenate([hashes, self.hashes]), return_index=True)
        labels = np.concatenate([labels, self.labels])[rows].astype(np.int32)
        table = replace(self, hashes=hashes, labels=labels)
        if len(self.encoded_ids) or custom_ids.astype(bool).any():
            ids = np.concatenate([custom_ids, self.custom_ids])[rows]
            table = replace(table, encoded_ids=_encode_ids(ids))
            _check_unique(table.get_ids(hashes))
        return table


def validate_ids(ids: object) -> list[str]:
    """Return a user's `ids`, one or an iterable of strings or integers, as a list of strings.

    Raises:
        InputError: If one has another type, is empty or contains a NUL character.
    """
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    values = [ids] if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) else list(ids)
    for id_type in set(map(type, values)):
        if id_type is bool or not issubclass(id_type, str | int | np.integer):
            raise InputError(f"ids must be strings or integers, got {id_type.__name__}.")
    texts = [*map(str, values)]
    if "" in texts or _ID_SEPARATOR in "".join(texts):
        raise InputError("ids must not be empty or contain a NUL character.")
    return texts


def _take_rows(column: np.ndarray, rows: np.ndarray, missing_value: object) -> np.ndarray:
    values = np.full(len(rows), missing_value, column.dtype)
    values[rows >= 0] = column[rows[rows >= 0]]
    return values


def _encode_ids(ids: np.ndarray) -> np.ndarray:
    text = _ID_SEPARATOR.join(ids) if ids.astype(bool).any() else ""
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def _check_unique(ids: list[str]) -> None:
    if len(set(ids)) < len(ids):
        repeated = [repr(key) for key, count in Counter(ids).items() if count > 1]
        raise InputError(
            f"Samples with different content would share the id {format_list(repeated)}. Nothing "
            "has changed. Give each a unique id or, if a learned image was edited, delete its "
            "sample first with `svcil forget --sample`."
        )
