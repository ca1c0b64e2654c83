"""Manifests: CSV, TSV and JSON Lines files that list images with their labels and ids."""

import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from svcil_jax.data.text_table import LineError, Row, TableSchema, open_lines
from svcil_jax.errors import InputError, escape_text, resolve_local_path

_SUFFIXES = (".csv", ".tsv", ".jsonl")
_COLUMNS = ("path", "label", "id")
_SCHEMA = TableSchema(columns=_COLUMNS, required_columns=_COLUMNS[:2], allows_other_columns=True)


class Manifest(NamedTuple):
    """Image files, the class label of each and, if the manifest has that column, their ids."""

    paths: list[Path]
    labels: list[str]
    ids: list[str] | None


def is_manifest(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has a manifest's suffix and is not a directory. It may not exist."""
    path = resolve_local_path(path)
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read a manifest that has the columns `path`, `label` and optionally `id`.

    Args:
        path: A .csv, .tsv or .jsonl file.

    Returns:
        The rows in order. Relative paths are joined to the manifest's directory. Whether the
        files exist is not checked, so that missing ones can be skipped as unreadable.

    Raises:
        InputError: If the file is unreadable or lists no image, or a line is invalid.
    """
    path = resolve_local_path(path)
    parse = _parse_json_lines if path.suffix.lower() == ".jsonl" else _SCHEMA.parse_rows
    with open_lines(path, "manifest") as lines:
        manifest = _build_manifest(list(parse(lines)), path.parent)
    if not manifest.paths:
        name = escape_text(path)
        raise InputError(f"The manifest {name} lists no image. Add a row with a path and a label.")
    return manifest


def _parse_json_lines(lines: list[str]) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            pairs = json.loads(line, parse_int=str, object_pairs_hook=tuple)
        except ValueError, RecursionError:
            pairs = None
        if not isinstance(pairs, tuple):
            raise LineError(line_number, f"expected one JSON object, got {line[:80]!r}.")
        indices = _SCHEMA.index_columns([name for name, _ in pairs], line_number)
        row = {column: pairs[i][1] for column, i in indices.items() if pairs[i][1] is not None}
        for column, value in row.items():
            if not isinstance(value, str):
                message = f"{column} must be a string or an integer, got {value!r:.80}."
                raise LineError(line_number, message)
        yield line_number, row


def _build_manifest(rows: list[Row], directory: Path) -> Manifest:
    has_ids = any(row.get("id", "").strip() for _, row in rows)
    paths, labels, ids = [], [], []
    first_uses: dict[str, tuple[int, Path]] = {}
    for line_number, row in rows:
        cells = [row.get(column, "").strip() for column in _COLUMNS[: 3 if has_ids else 2]]
        if "" in cells:
            message = f"the {_COLUMNS[cells.index('')]} is missing. Fill it in, or delete the row."
            raise LineError(line_number, message)
        paths.append(path := _resolve_image_path(cells[0], directory, line_number))
        labels.append(unicodedata.normalize("NFC", cells[1]))
        if has_ids:
            ids.append(sample_id := cells[2])
            first_line, first_path = first_uses.setdefault(sample_id, (line_number, path))
            if first_path != path:
                message = f"line {first_line} has the id {sample_id!r} too. Make the ids unique."
                raise LineError(line_number, message)
    return Manifest(paths, labels, ids if has_ids else None)


def _resolve_image_path(text: str, directory: Path, line_number: int) -> Path:
    try:
        path = directory / resolve_local_path(text.replace("\\", "/"))
    except InputError as error:
        raise LineError(line_number, str(error)) from None
    if "\\" in text and (directory / text).is_file():  # POSIX allows a backslash in a name.
        return directory / text
    if path.is_dir():
        raise LineError(line_number, f"path must be an image file, got the directory {text!r}.")
    return path
