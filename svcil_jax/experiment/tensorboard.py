"""Logging of metrics to TensorBoard."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor


@contextmanager
def log_to_tensorboard(directory: Path, monitor: Monitor) -> Iterator[Monitor]:
    """Yield a wrapper of `monitor` that, on process 0, also logs its scalars to `directory`."""
    if cluster.get_process_index():
        yield monitor
        return
    from tensorboardX import SummaryWriter  # The import is slow, and a finished run needs none.

    class LoggingMonitor(Monitor):
        def notice(self, text: str) -> None:
            monitor.notice(text)

        def progress(self, label: str, done: int, total: int) -> None:
            monitor.progress(label, done, total)

        def scalars(self, label: str, step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(f"{label.replace(' ', '_')}/{name}", value, step)
            monitor.scalars(label, step, values)

    with SummaryWriter(str(directory), flush_secs=10) as writer:
        yield LoggingMonitor()
