"""Formatting of tables as Markdown, CSV or LaTeX. Cells are escaped, so they remain plain text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from svcil_jax.errors import escape_text

# In both, the first row is the header.
type Table = list[list[str]]
type Rows = Sequence[Sequence[object]]

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "→": r"$\to$",
}
# An underscore inside a word is not markup.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+@]|\s*-(?!\d+(\.\d+)?$)")


def format_markdown(table: Rows) -> str:
    """Format `table` as a Markdown pipe table."""
    header, *rows = ([*map(_escape_markdown, row)] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_count(count: int, noun: str = "image") -> str:
    """Format `count` with the singular or plural of `noun`, as in "1,200 images"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""

    def escape_cell(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return f"'{escape_text(cell)}" if _SPREADSHEET_FORMULA.match(cell) else escape_text(cell)

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return file.getvalue()


def format_latex(table: Rows) -> str:
    """Format `table` as a LaTeX tabular that requires no package."""
    escapes = str.maketrans(_LATEX_ESCAPES)
    header, *rows = (
        " & ".join(escape_text(cell).translate(escapes) for cell in row) + r" \\" for row in table
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def format_markdown_blocks(blocks: Iterable[str | Rows]) -> str:
    """Format each of `blocks` as a Markdown paragraph or table."""
    return "\n".join(
        f"{_escape_markdown(block)}\n" if isinstance(block, str) else format_markdown(block)
        for block in blocks
    )


def format_latex_blocks(blocks: Iterable[str | Rows]) -> str:
    """Format each of `blocks` as a LaTeX comment or tabular."""
    return "".join(
        f"% {escape_text(block)}\n" if isinstance(block, str) else format_latex(block)
        for block in blocks
    )


def _escape_markdown(value: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_text(value))
