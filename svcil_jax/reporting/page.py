"""Rendering of a report as one self-contained HTML file."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from svcil_jax.config.fields import format_config_value
from svcil_jax.errors import InputError, escape_text
from svcil_jax.experiment.results import FinishedRun
from svcil_jax.reporting import markup
from svcil_jax.storage.directory import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In the template of every release.
_REPORT_SIGNATURE = b'<link rel="icon" href="data:,">\n<style>\nbody { font: 15px/1.5 system-ui'


class NamedFigure(NamedTuple):
    """A figure, and the name from which those of its files derive."""

    name: str
    figure: "Figure"


class Thumbnail(NamedTuple):
    """A JPEG file, which may be empty, with a caption and further lines of text."""

    jpeg: bytes
    caption: str
    details: Sequence[str]


@dataclass(frozen=True)
class Section:
    """A part of a report. It is omitted if it has only text. `images` are PNGs by caption."""

    title: str
    _: KW_ONLY
    note: str = ""
    table: markup.Rows = ()
    footnotes: Sequence[str] = ()
    images: dict[str, bytes] = field(default_factory=dict)
    thumbnails: Sequence[Thumbnail] = ()


@dataclass(frozen=True, kw_only=True)
class Report:
    """The content of report.html.

    Attributes:
        title: The page title.
        summary: A paragraph below it.
        tables: The main tables, formatted for reading. There is one for each protocol.
        csv_rows: Their rows, for programs.
        sections: The body of the page.
        figures: The plots in `sections`, for export as vector graphics.
        warnings: What the report lacks, such as the missing runs of a sweep.
    """

    title: str
    summary: str = ""
    tables: Sequence[Section]
    csv_rows: markup.Rows
    sections: Sequence[Section]
    figures: Sequence[NamedFigure] = ()
    warnings: Sequence[str] = ()

    def format_tables(self) -> dict[str, str]:
        """Return the main tables in each markup language, by the language's name."""
        blocks: list[str | markup.Rows] = [*self.warnings]
        for section in self.tables:
            heading = [section.title] if len(self.tables) > 1 else []
            blocks += [*heading, section.table, *section.footnotes]
        return {
            "Markdown": markup.format_markdown_blocks(blocks),
            "CSV": markup.format_csv(self.csv_rows),
            "LaTeX": markup.format_latex_blocks(blocks),
        }

    def write_html(self, path: Path) -> None:
        """Write the page to `path` atomically."""
        write_bytes(path, _load_template().render(report=self).encode())


def check_replaceable(path: Path) -> None:
    """Raise InputError if `path` is a non-empty file that is not a report."""
    if path.is_file() and (content := path.read_bytes()) and _REPORT_SIGNATURE not in content:
        raise InputError(
            f"{path} exists and is not a svcil report. Choose another path, or delete the file."
        )


def build_settings_section(runs: Sequence[FinishedRun]) -> Section:
    """Build the section that lists the settings which are equal in all `runs`."""
    rows = [
        [key, format_config_value(value)]
        for key, value in runs[0].settings.items()
        if all((key, value) in run.settings.items() for run in runs)
    ]
    note = "Those that all runs share." if len(runs) > 1 else ""
    return Section("Settings", note=note, table=[["key", "value"], *rows])


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    environment.filters["escape_text"] = escape_text
    return environment.get_template("page.html")
