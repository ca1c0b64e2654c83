"""Atomic storage of a JSON record together with a tree of arrays."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from svcil_jax.config.fields import flatten_tree, unflatten_tree
from svcil_jax.runtime.cluster import run_on_primary_process
from svcil_jax.runtime.digest import compute_digest
from svcil_jax.storage.arrays import list_files, restore_arrays, save_arrays
from svcil_jax.storage.directory import ManagedDirectory, Record

ArrayTree = dict[str, Any]  # nested dicts of arrays
# Other errors, such as a denied permission, do not imply that the stored data is corrupt.
_CORRUPTION_ERRORS = ValueError, LookupError, TypeError, FileNotFoundError


def count_tree_bytes(tree: ArrayTree) -> int:
    """Return the total size in bytes of the arrays in `tree`."""
    return sum(array.nbytes for array in flatten_tree(tree).values())


class Store(ManagedDirectory):
    """A managed directory whose record refers to one numbered generation of arrays."""

    @run_on_primary_process
    def commit(self, record: Record, tree: ArrayTree) -> None:
        """Store a new generation and delete the previous one. The caller holds the write lock.

        Replacing the record is the commit point, so a writer that is killed at any time leaves
        either the complete old generation or the complete new one.

        Args:
            record: JSON metadata. The generation number, checksum and sizes are added to it.
            tree: The arrays.

        Raises:
            OSError: If a file cannot be written or deleted.
        """
        if tree and not self.exists():
            self.commit({}, {})  # `check_ownership` rejects arrays without a record.
        generation = self.read()["generation"] + 1 if self.exists() else 0
        arrays = {name: np.asarray(array) for name, array in flatten_tree(tree, "/").items()}
        self._remove_other_generations(generation - 1)
        # Orbax rejects arrays with no elements, so the record stores their shapes and types.
        empty = {name: [x.shape, x.dtype.name] for name, x in arrays.items() if not x.size}
        if nonempty := {name: array for name, array in arrays.items() if array.size}:
            save_arrays(self._get_arrays_path(generation), nonempty)
        layout = {"generation": generation, "arrays": len(nonempty), "empty": empty}
        checks = {"sha256": compute_digest(arrays), "file_bytes": self._count_bytes(generation)}
        self.write(record | layout | checks)
        self._remove_other_generations(generation)

    @run_on_primary_process
    def remove_stale_generations(self) -> None:
        """Delete the arrays that a killed writer left. The caller holds the write lock."""
        self._remove_other_generations(self.read()["generation"])

    def load(self) -> tuple[dict[str, Any], ArrayTree]:
        """Return the record and the arrays of the current generation. This needs no lock.

        Raises:
            InputError: If the record is missing or invalid, or the arrays fail their checksum.
        """
        return self._read_consistently(self._load_arrays)

    def read_verified_record(self) -> dict[str, Any]:
        """Return the record, after checking only the total size of the array files.

        Raises:
            InputError: If the record is missing or invalid, or the array files are truncated.
        """
        return self._read_consistently(self._check_file_sizes)[0]

    @run_on_primary_process
    def _read_consistently[T](self, read_arrays: Callable[[Record], T]) -> tuple[Record, T]:
        """Return the record and `read_arrays(record)`, retrying after a concurrent commit."""
        while True:
            record = self.read()
            try:
                return record, read_arrays(record)
            except Exception as error:
                if self.read() != record:
                    continue
                if isinstance(error, _CORRUPTION_ERRORS):
                    raise self.build_corruption_error("its arrays fail verification") from error
                raise

    def _load_arrays(self, record: Record) -> ArrayTree:
        path = self._get_arrays_path(record["generation"])
        arrays = restore_arrays(path) if record["arrays"] else {}
        arrays |= {name: np.zeros(shape, dtype) for name, (shape, dtype) in record["empty"].items()}
        if compute_digest(arrays) != record["sha256"]:
            raise ValueError("The checksum of the arrays differs from the record's sha256.")
        return unflatten_tree(arrays, "/")

    def _check_file_sizes(self, record: Record) -> None:
        if self._count_bytes(record["generation"]) < record.get("file_bytes", 0):
            raise ValueError("The array files are smaller than the record's file_bytes.")

    def _count_bytes(self, generation: int) -> int:
        return sum(file.stat().st_size for file in list_files(self._get_arrays_path(generation)))

    def _get_arrays_path(self, generation: int) -> Path:
        return self.path / f"arrays-{generation}"

    def _remove_other_generations(self, generation: int) -> None:
        for path in set(self.path.glob("arrays-[0-9]*")) - {self._get_arrays_path(generation)}:
            shutil.rmtree(path)
