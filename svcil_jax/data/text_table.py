"""Delimited text files as people and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from svcil_jax.errors import InputError, escape_text

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 100

type Row = tuple[int, dict[str, str]]  # a line number, and the cells by column


class LineError(Exception):
    """An invalid line. The arguments are its number and the message."""


@contextmanager
def open_lines(path: Path, description: str) -> Iterator[list[str]]:
    """Yield the lines of `path`, and convert read errors and LineError to InputError."""
    name = escape_text(path)
    try:
        yield io.StringIO(_decode_text(path.read_bytes()), newline=None).readlines()
    except OSError as error:
        raise InputError(f"Could not read the {description} {name}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"The {description} {name} has an unknown encoding. Use UTF-8.") from None
    except LineError as error:
        raise InputError(f"{name}, line {error.args[0]}: {error.args[1]}") from None


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    """The columns of a table. Its header may have them in any order and any case.

    Attributes:
        columns: The names of the columns to read, in lower case.
        required_columns: Those that identify the header.
        allows_other_columns: Whether other named columns are ignored, or are an error.
    """

    columns: Collection[str]
    required_columns: Sequence[str]
    allows_other_columns: bool

    def parse_rows(self, lines: list[str]) -> Iterator[Row]:
        """Yield the nonempty rows below the header. Raise LineError for an invalid one."""
        header_line, delimiter, header = self._find_header(lines)
        indices = self.index_columns(header, header_line)
        # Without `strict`, an unclosed quote in an extra column would absorb the remaining rows.
        reader = csv.reader(
            lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        line_number = header_line + 1
        try:
            for cells in reader:
                if "".join(cells[len(header) :]).strip():
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
                row = {column: cells[i] if i < len(cells) else "" for column, i in indices.items()}
                if any("\n" in cell.strip() for cell in row.values()):
                    raise LineError(line_number, "a cell has a line break, or an unclosed quote.")
                if self._is_header(cells):  # Concatenated files repeat it.
                    header, indices = cells, self.index_columns(cells, line_number)
                elif "".join(cells).strip():
                    yield line_number, row
                line_number = header_line + reader.line_num + 1
        except csv.Error as error:
            remedy = f"Enclose a cell that contains {delimiter!r} in a pair of double quotes."
            raise LineError(line_number, f"{error}. {remedy}") from None

    def index_columns(self, names: Sequence[str], line_number: int) -> dict[str, int]:
        """Return the index in `names` of each of `columns` that is present."""
        names = [*map(_normalize_name, names)]
        if repeated := [column for column in self.columns if names.count(column) > 1]:
            raise LineError(line_number, f"the column {repeated[0]!r} is repeated. Rename one.")
        unknown = [name for name in names if name and name not in self.columns]
        if unknown and not self.allows_other_columns:
            columns = ", ".join(self.columns)
            raise LineError(line_number, f"unknown column {unknown[0]!r}. Use one of {columns}.")
        return {column: names.index(column) for column in self.columns if column in names}

    def _is_header(self, cells: Sequence[str]) -> bool:
        return {*self.required_columns} <= {*map(_normalize_name, cells)}

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """Return the header's line number, delimiter and cells, below any title or `sep=` line."""
        for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
            for delimiter in _DELIMITERS:
                prefix = line[: csv.field_size_limit()]
                reader = csv.reader([prefix], delimiter=delimiter, skipinitialspace=True)
                if self._is_header(cells := next(reader)):
                    return line_number, delimiter, cells
        columns = " and ".join(map(repr, self.required_columns))
        raise LineError(
            1,
            f"expected a header with the columns {columns} on this line or a later one, got "
            f"{''.join(lines[:1]).strip()[:80]!r}. Add the header, or rename its columns.",
        )


def _decode_text(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32
    except UnicodeDecodeError:
        return content.decode("cp1252")  # Excel's default on Western systems


def _normalize_name(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()
