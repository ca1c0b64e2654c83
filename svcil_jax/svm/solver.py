"""The JAX solver backend, which distributes class pairs over devices and threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, zip_longest

import jax
import numpy as np

from svcil_jax.svm import batched, decomposed
from svcil_jax.svm.problem import Problem, Solution

_MIN_PAIRS_PER_DEVICE = 4  # Fewer do not amortize the compilation for another device.


def solve_with_jax(problem: Problem, pairs: np.ndarray, solution: Solution) -> None:
    """Solve the class `pairs` of `problem` on the local devices, and record them in `solution`."""
    devices = jax.local_devices()[: max(len(pairs) // _MIN_PAIRS_PER_DEVICE, 1)]
    queues = []
    for index, device in enumerate(devices):
        shard = pairs[index :: len(devices)]
        is_large = problem.counts[shard].max(1) > batched.MAX_CLASS_SIZE
        jobs = [partial(decomposed.solve_pair, problem, pair, solution) for pair in shard[is_large]]
        with jax.default_device(device):
            jobs += batched.build_jobs(problem, shard[~is_large], solution)
        queues.append([partial(_run_on_device, job, device) for job in jobs])
    # An SMO step is too small to parallelize, so each core runs separate jobs.
    with ThreadPoolExecutor(max(min(os.cpu_count() or 1, 8), len(devices))) as pool:
        list(pool.map(lambda job: job(), filter(None, chain(*zip_longest(*queues)))))


def _run_on_device(job: Callable[[], None], device: jax.Device) -> None:
    with jax.default_device(device):
        job()
