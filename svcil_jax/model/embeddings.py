"""Embeddings as inputs: their validation, their hashes and their .npz files."""

import hashlib
import io
import os
import zlib
from pathlib import Path
from typing import TypeGuard
from zipfile import BadZipFile

import numpy as np

from svcil_jax.errors import InputError, escape_text
from svcil_jax.storage.directory import write_bytes

MAX_WIDTH = 16384  # The default classifier inverts a matrix of width × width float64 values.
_ARRAY_NAMES = "embeddings", "labels", "ids", "paths"
_EXPECTED_INPUT = "backbone.name is none, so the model takes embeddings"


def is_embedding_file(value: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `value` is a path with the suffix .npz, and is not a directory."""
    if not isinstance(value, str | os.PathLike):
        return False
    return Path(value).suffix.lower() == ".npz" and not Path(value).is_dir()


def to_embedding_array(values: object) -> np.ndarray:
    """Return `values`, which are one embedding or several, as an array of shape (count, width).

    Raises:
        InputError: If they are not real numbers of such a shape.
    """
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{_EXPECTED_INPUT}: rows of numbers of one width ({error}).") from None
    if array.dtype == bool or not np.can_cast(array.dtype, np.float32, "same_kind"):
        description = f"{type(values).__name__} of dtype {array.dtype}"
        if isinstance(values, str | os.PathLike):
            description = escape_text(values)
        raise InputError(f"{_EXPECTED_INPUT}: a float array or an .npz file, got {description}.")
    if array.ndim not in (1, 2) or not 0 < array.shape[-1] <= MAX_WIDTH:
        raise InputError(
            f"{_EXPECTED_INPUT} of shape (count, width), with a width from 1 to {MAX_WIDTH}, got "
            f"shape {array.shape}."
        )
    return np.atleast_2d(array)


def find_invalid_rows(rows: np.ndarray) -> dict[int, str]:
    """Return the cause for each of the float32 `rows` that has no direction, by its index."""
    largest = abs(rows).max(1)
    return {
        index: "it is a zero vector" if largest[index] == 0 else "it has a NaN or infinite value"
        for index in np.flatnonzero((largest == 0) | ~np.isfinite(largest)).tolist()
    }


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return 64 bits of the SHA-256 of each of the float32 `rows`."""
    canonical = np.ascontiguousarray(rows + 0, "<f4")  # The addition turns -0.0 into 0.0.
    return np.frombuffer(b"".join([hashlib.sha256(row).digest()[:8] for row in canonical]), "<u8")


def read_embedding_file(path: Path) -> dict[str, np.ndarray]:
    """Read `embeddings` and, if present, `labels`, `ids` and `paths` from an .npz file.

    Raises:
        InputError: If the file is unreadable, needs pickle, or its arrays do not match.
    """
    name = escape_text(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names, arrays = archive.files, {k: archive[k] for k in _ARRAY_NAMES if k in archive}
    except OSError as error:
        raise InputError(f"Could not read {name}: {error.strerror or error}.") from None
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(
            f"{name} must be an .npz file of numbers and strings, as numpy.savez writes: {error}. "
            "Convert an array of objects with .astype(str)."
        ) from None
    if "embeddings" not in arrays:
        raise InputError(f"{name} must have an array named 'embeddings', got {names}.")
    embeddings = to_embedding_array(arrays.pop("embeddings"))
    for key, array in arrays.items():
        if np.shape(array) != (len(embeddings),):
            raise InputError(
                f"{key} in {name} must have shape ({len(embeddings)},), one value for each "
                f"embedding, got {np.shape(array)}."
            )
        if array.dtype.kind == "S":
            arrays[key] = np.strings.decode(array, "utf-8", "surrogateescape")
    return arrays | {"embeddings": embeddings}


def write_embedding_file(path: Path, embeddings: np.ndarray, paths: list[str]) -> None:
    """Atomically write the arrays `embeddings` and `paths` to the .npz file `path`."""
    content = io.BytesIO()
    np.savez(content, embeddings=embeddings, paths=np.array(paths, str))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content.getvalue())
