"""The `svcil predict` command."""

from argparse import Namespace
from typing import Any

from svcil_jax.classifier.model import Classifier
from svcil_jax.classifier.prediction_rows import build_prediction_rows
from svcil_jax.cli import output, progress
from svcil_jax.errors import InputError
from svcil_jax.model.encoders import format_unreadable

_COLUMNS = ["path", "label", "probability", "familiarity"]
_COLUMN_PREFIXES = {"top": "", "neighbors": "neighbor_"}


def run(arguments: Namespace) -> None:
    """Print predictions for `arguments.paths`, then raise InputError if an image is unreadable."""
    model = Classifier.open(arguments.model)
    with progress.show_progress() as monitor:
        predictions = model.assess(
            arguments.paths,
            neighbors=arguments.neighbors or 0,
            skip_unreadable=True,
            monitor=monitor,
        )
    top, reject_below = arguments.top or 0, arguments.reject_below
    rows = build_prediction_rows(predictions, top=top, reject_below=reject_below)
    if arguments.format != "jsonl":
        rows = [*map(_flatten_row, rows)]
    if arguments.format == "table":
        rows = [row | {"label": "(unfamiliar)"} if row["label"] is None else row for row in rows]
    if rows or arguments.format == "csv":
        columns = [*rows[0]] if rows else _COLUMNS
        output.print_records(rows, columns, arguments.format, text_column_count=2)
    if predictions.unreadable:
        raise InputError(format_unreadable(predictions.unreadable))


def _flatten_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in _COLUMNS} | {
        f"{prefix}{name}_{rank}": value
        for key, prefix in _COLUMN_PREFIXES.items()
        for rank, entry in enumerate(row.get(key, ()), start=1)
        for name, value in entry.items()
    }
