"""The time that this process spends compiling, measured from JAX's monitoring events."""

import threading
import time
from dataclasses import dataclass, field

import jax.monitoring

# Tracing, lowering and XLA compilation. The last includes loading from the compilation cache.
_COMPILE_EVENT_PREFIX = "/jax/core/compile/"


@dataclass
class IntervalUnion:
    """The total length of time intervals that may overlap. Add them in the order of their ends."""

    total_seconds: float = 0.0
    _disjoint_intervals: list[tuple[float, float]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add_interval(self, start: float, end: float) -> None:
        """Add the part of the interval from `start` to `end` that no earlier one covers."""
        with self._lock:
            while self._disjoint_intervals and self._disjoint_intervals[-1][1] > start:
                other_start, other_end = self._disjoint_intervals.pop()
                self.total_seconds -= other_end - other_start
                start, end = min(start, other_start), max(end, other_end)
            self._disjoint_intervals.append((start, end))
            self.total_seconds += end - start


# Tracing a function includes tracing those that it calls, so a sum would count some twice.
_compile_intervals = IntervalUnion()


def get_compile_seconds() -> float:
    """Return the wall time spent compiling since this module was imported."""
    return _compile_intervals.total_seconds


def read_execution_clock() -> float:
    """Return the seconds on a clock like `time.monotonic` that excludes finished compilations."""
    return time.monotonic() - get_compile_seconds()


def _record_event(event: str, start_time: float, end_time: float, **metadata: str | int) -> None:
    if event.startswith(_COMPILE_EVENT_PREFIX):
        _compile_intervals.add_interval(start_time, end_time)


jax.monitoring.register_event_time_span_listener(_record_event)
