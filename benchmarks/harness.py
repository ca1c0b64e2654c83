"""Timing, process isolation and Markdown tables for the benchmarks."""

import multiprocessing
import operator
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from svcil_jax.runtime.monitor import Monitor


class StepTimer(Monitor):
    """Times training steps from their progress reports."""

    def __init__(self):
        self._reports = {}

    def progress(self, label, done, total):
        self._reports.setdefault(label, []).append((done, time.perf_counter()))

    def compute_timing(self, label):
        """Return the seconds per step and the compilation seconds of the stage `label`."""
        (_, start), (warmup_steps, warmup_end), *_, (step_count, end) = self._reports[label]
        step_seconds = (end - warmup_end) / (step_count - warmup_steps)
        return step_seconds, warmup_end - start - warmup_steps * step_seconds


def time_call(function, *args, **kwargs):
    """Call `function`, and return its result and the elapsed seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def get_peak_gb():
    """Return this process's peak resident memory in gigabytes."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9


def run_in_processes(calls, cache_directory):
    """Return the results of `calls`, each in a new process, concurrently and with shared caches."""
    # The libraries read these variables on import, which can precede a call.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(cache_directory, "jax"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cache_directory, "inductor"))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(calls), context, max_tasks_per_child=1) as pool:
        return list(pool.map(operator.call, calls))


def run_isolated(function, *args):
    """Return `function(*args)`, called in a new process with empty compilation caches."""
    with tempfile.TemporaryDirectory() as cache_directory:
        return run_in_processes([partial(function, *args)], cache_directory)[0]


def print_header(*column_names):
    """Print the header of a Markdown table."""
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
