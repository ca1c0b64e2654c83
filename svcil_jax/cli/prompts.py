"""Confirmations, which are asked only at a terminal."""

import sys

from svcil_jax.errors import InputError
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor


def ask_confirmation(monitor: Monitor, warning: str) -> bool:
    """Return whether the user accepts `warning`. Without a terminal, return False."""
    if cluster.get_process_count() > 1 or not _is_interactive():
        return False
    monitor.notice(f"{warning} Continue? [y/N]")
    return _read_answer()


def confirm_irreversible(question: str) -> None:
    """Raise InputError if the user declines `question`. Without a terminal, do nothing."""
    if _is_interactive():
        print(f"{question} This cannot be undone. [y/N] ", end="", file=sys.stderr, flush=True)
        if not _read_answer():
            raise InputError("Canceled. The model is unchanged.")


def _is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _read_answer() -> bool:
    return sys.stdin.readline().strip().lower() in ("y", "yes")
