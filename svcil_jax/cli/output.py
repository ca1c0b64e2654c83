"""Formatting of results for standard output."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from svcil_jax.errors import escape_text
from svcil_jax.reporting.markup import format_count, format_csv

if TYPE_CHECKING:
    from svcil_jax.classifier.curation import SampleChanges


def print_table(
    headers: Sequence[str], *rows: Sequence[object], text_column_count: int = 1
) -> None:
    """Print an aligned table, with control characters escaped.

    Args:
        headers: The column titles.
        *rows: The cells of each row.
        text_column_count: The number of leading left-aligned columns. The rest are right-aligned.
    """
    cells = [[escape_text(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - cell_len(cell))
            row[index] = cell + padding if index < text_column_count else padding + cell
        print("  ".join(row).rstrip())


def print_sample_changes(verb: str, changes: SampleChanges, path: Path, class_count: int) -> None:
    """Print `changes`, after which the model in `path` has `class_count` classes."""
    samples = format_count(changes.sample_count, "sample")
    print(f"{verb} {samples}." if changes else "Nothing has changed.")
    for label in changes.added:
        print(f"Added the class {escape_text(label)}.")
    for label in changes.emptied:
        print(f"Removed the class {escape_text(label)}: it has no sample left.")
    print(f"{path} knows {format_count(class_count, 'class')}.")


def print_records(
    records: Sequence[dict[str, Any]], columns: Sequence[str], style: str, text_column_count: int
) -> None:
    """Print flat `records` as a "table", as "csv" or as "jsonl". See `print_table`."""
    rows = ([record[column] for column in columns] for record in records)
    if style == "jsonl":
        for record in records:
            print(json.dumps(record))
    elif style == "csv":
        print(format_csv([columns, *rows]), end="")
    else:
        cells = ([*map(_format_cell, row)] for row in rows)
        print_table(columns, *cells, text_column_count=text_column_count)


def _format_cell(cell: object) -> object:
    return "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else cell
