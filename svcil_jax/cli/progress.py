"""Progress on standard error: bars at a terminal, and periodic lines in a log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor

_LOG_INTERVAL_SECONDS = 30


class _ConsoleMonitor(Monitor):
    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._task_ids: dict[str, progress.TaskID] = {}
        self._last_log_time = time.monotonic()

    def notice(self, text: str) -> None:
        self._bars.console.print(text, soft_wrap=True)
        self._last_log_time = time.monotonic()

    def progress(self, label: str, done: int, total: int) -> None:
        if label not in self._task_ids:
            self._task_ids[label] = self._bars.add_task(label, total=total, completed=done, loss="")
        self._bars.update(self._task_ids[label], completed=done)
        is_log_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if done == total:
            self._bars.remove_task(self._task_ids.pop(label))
        elif done and self._bars.disable and is_log_due:
            (task,) = (task for task in self._bars.tasks if task.id == self._task_ids[label])
            eta = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            self.notice(f"{label}: {done} of {total}{eta}  {task.fields['loss']}")

    def scalars(self, label: str, step: int, values: Mapping[str, float]) -> None:
        if label in self._task_ids:
            self._bars.update(self._task_ids[label], loss=f"loss {values['loss']:.3f}")


@contextmanager
def show_progress() -> Iterator[Monitor]:
    """Yield a monitor that writes to standard error on process 0, and is silent on the others."""
    quiet = cluster.get_process_index() > 0
    console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
    with progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "left  {task.fields[loss]}",
        console=console,
        transient=True,
        disable=not console.is_interactive,
        speed_estimate_period=600,
    ) as bars:
        yield _ConsoleMonitor(bars)
