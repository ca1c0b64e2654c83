"""Exceptions that the command reports without a traceback, and helpers for their messages."""

import os
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# One slash, because `Path` collapses two. A scheme has two characters or more: C:/ is a drive.
_URL_PREFIX = re.compile(r"[A-Za-z][\w+.:-]+:/")


class InputError(ValueError):
    """An argument, setting or input file is invalid. The message names it and the remedy."""


class DivergedError(ArithmeticError):
    """Training produced a NaN or infinite value."""


def find_closest_match(word: str, choices: Iterable[str]) -> str:
    """Return the element of `choices` most similar to `word`. Letter case only breaks ties."""
    candidates = list(choices)
    (match,) = get_close_matches(word.casefold(), map(str.casefold, candidates), n=1, cutoff=0)
    spellings = [candidate for candidate in candidates if candidate.casefold() == match]
    return get_close_matches(word, spellings, n=1, cutoff=0)[0]


def resolve_local_path(path: str | os.PathLike[str], parameter: str = "path") -> Path:
    """Expand a leading `~` in a user's path, and reject URLs.

    Args:
        path: The path as the user gave it.
        parameter: Its name in the error message.

    Returns:
        The path. A relative path stays relative, and symbolic links are not followed.

    Raises:
        InputError: If `path` starts with a URL scheme such as `gs://`.
    """
    if _URL_PREFIX.match(text := os.fspath(path)):
        raise InputError(
            f"{parameter} must be on the local file system, got the URL {escape_text(text)}. "
            "Mount the storage, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on ~name.png)


def escape_text(value: object) -> str:
    """Return `str(value)` with control characters, direction overrides and surrogates escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def format_list(values: Sequence[object], max_count: int = 3) -> str:
    """Format the first `max_count` of `values`, escaped, as in "a, b, c and 2 more"."""
    suffix = f" and {len(values) - max_count} more" if len(values) > max_count else ""
    return ", ".join(map(escape_text, values[:max_count])) + suffix
