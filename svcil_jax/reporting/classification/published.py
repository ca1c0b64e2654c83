"""Published results, which a report lists below its own rows and never ranks."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from svcil_jax.config.fields import PositiveInt
from svcil_jax.data.text_table import LineError, TableSchema, open_lines
from svcil_jax.errors import InputError, escape_text, resolve_local_path
from svcil_jax.reporting.classification.protocols import RunProtocol

_BUNDLED_FILES = {"cifar100": Path(__file__).with_name("cifar100.csv")}
_MAX_FILE_BYTES = 1_000_000

# A Decimal keeps the source's digits. Spreadsheets may write a decimal comma or a percent sign.
Percentage = Annotated[
    Decimal,
    Field(ge=0, le=100),
    BeforeValidator(lambda value: str(value).replace(",", ".").rstrip("% ")),
]


class PublishedResult(BaseModel, extra="forbid", frozen=True):
    """A row of a file of published results. docs/outputs.md describes the columns."""

    method: str
    source: str
    setting: str = ""
    data: str | None = None
    classes: PositiveInt | None = None
    base: PositiveInt | None = None
    increment: PositiveInt | None = None
    shots: PositiveInt | None = None
    average_accuracy: Percentage | None = None
    last_accuracy: Percentage | None = None
    average_top5_accuracy: Percentage | None = None
    last_top5_accuracy: Percentage | None = None

    @property
    def metrics(self) -> dict[str, Decimal]:
        """The given accuracies, by their keys in results.json."""
        return {key: value for key, value in self if isinstance(value, Decimal)}

    def matches_protocol(self, protocol: RunProtocol) -> bool:
        """Return whether `protocol` has all test images, and each value that this row gives."""
        base, *increments = protocol.task_sizes
        return (
            not (protocol.validation or protocol.per_class)
            and self.data in (None, protocol.data_name, protocol.data_name.removeprefix("tfds:"))
            and self.classes in (None, sum(protocol.task_sizes))
            and self.base in (None, base)
            and (self.increment is None or set(increments) == {self.increment})
            and (self.shots == protocol.shots or (self.shots is None and self.base is None))
        )


_SCHEMA = TableSchema(
    columns=PublishedResult.model_fields,
    required_columns=("method", "source"),
    allows_other_columns=False,
)


def read_published_results(name: str) -> list[PublishedResult]:
    """Read a table of published results.

    Args:
        name: The path of a CSV file or, if there is no such file, the name of a bundled table.

    Returns:
        Its rows, in order.

    Raises:
        InputError: If the file is missing, too large or empty, or a row is invalid.
    """
    if not (path := resolve_local_path(name, "--published")).is_file():
        if name not in _BUNDLED_FILES:
            raise InputError(
                f"--published must be a CSV file or {', '.join(_BUNDLED_FILES)}, got {name!r}."
            )
        path = _BUNDLED_FILES[name]
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(
            f"--published may have {_MAX_FILE_BYTES:,} bytes, but {path} has {size:,}."
        )
    with open_lines(path, "file of published results") as lines:
        results = [_parse_row(*row) for row in _SCHEMA.parse_rows(lines)]
    if not results:
        raise InputError(f"{path} has no row. It needs a header, and a row for each result.")
    return results


def _parse_row(line_number: int, row: dict[str, str]) -> PublishedResult:
    cells = {column: cell.strip() for column, cell in row.items() if cell.strip()}
    try:
        result = PublishedResult.model_validate(cells)
    except ValidationError as error:
        causes = "; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors())
        raise LineError(line_number, f"{escape_text(causes)}.") from None
    if not result.metrics:
        columns = ", ".join(_SCHEMA.columns)
        raise LineError(line_number, f"the row has no accuracy. The columns are {columns}.")
    return result
