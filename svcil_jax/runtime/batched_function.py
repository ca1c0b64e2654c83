"""A row-wise function, compiled for a fixed batch size and sharded over the device mesh."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from svcil_jax.runtime import devices

_MIN_LARGE_BATCH_COUNT = 8  # Fewer would not repay compiling a second program.
SMALL_BATCH_SIZES = (1, 32)
_small_batch_sizes: ContextVar[tuple[int, ...]] = ContextVar("small_batch_sizes", default=())


@contextmanager
def use_small_batches() -> Iterator[None]:
    """Within the block and in this thread, pad short inputs only to one of SMALL_BATCH_SIZES.

    Each size compiles another program, whose results differ by rounding. So this suits repeated
    prediction, and no result that is stored or cached may be computed in the block.
    """
    with _small_batch_sizes.set(SMALL_BATCH_SIZES):
        yield


@dataclass(frozen=True)
class BatchedFunction:
    """Applies `function(*static_arguments, *arrays, *batches)` to inputs of any length.

    Attributes:
        function: A pure function that treats the rows of its batches independently.
        static_arguments: Are compiled into the program.
        arrays: Pytrees that are arguments of the program.
        batch_size: The number of rows in a call. The last batch is padded.
        select_outputs: Picks from the results, so that several functions can share one program.
        large_batch_size: A faster batch size for long inputs, or 0.
        default_rows: One row of each further input, used when only the first is given.
    """

    function: Callable[..., object]
    static_arguments: tuple[Hashable, ...]
    arrays: tuple[object, ...]
    batch_size: int
    select_outputs: Callable[[Any], object] = lambda outputs: outputs
    large_batch_size: int = 0
    default_rows: tuple[np.ndarray, ...] = ()

    def to_device(self) -> Self:
        """Return this function with its arrays on the devices, so that no call copies them."""
        return replace(self, arrays=devices.replicate(self.arrays))

    def __call__(self, *inputs: np.ndarray) -> Any:
        """Return the outputs for all rows of `inputs`, as host arrays."""
        row_count = len(inputs[0])
        if len(inputs) == 1:
            inputs += tuple(np.broadcast_to(r, (row_count, *r.shape)) for r in self.default_rows)
        batch_size = devices.round_up_to_device_count(self._choose_batch_size(row_count))
        arrays, local = devices.replicate(self.arrays), devices.get_local_batch_slice(batch_size)

        def run_batch(start: int) -> object:
            rows, size = slice(start + local.start, start + local.stop), local.stop - local.start
            batches = [devices.pad_rows(np.asarray(column[rows]), size) for column in inputs]
            batches = devices.shard_batch(batches)
            outputs = _run_compiled(self.function, self.static_arguments, arrays, *batches)
            return jax.device_get(self.select_outputs(outputs))

        # A second thread keeps a single device busy. Several devices need the calls in one order.
        with ThreadPoolExecutor(2 if devices.get_mesh().size == 1 else 1) as pool:
            results = list(pool.map(run_batch, range(0, max(row_count, 1), batch_size)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:row_count], *results)

    def _choose_batch_size(self, row_count: int) -> int:
        if 0 < _MIN_LARGE_BATCH_COUNT * self.large_batch_size <= row_count:
            return self.large_batch_size
        return min([self.batch_size, *(n for n in _small_batch_sizes.get() if n >= row_count)])


@partial(devices.jit, static_argnums=(0, 1))
def _run_compiled(
    function: Callable[..., object], static_arguments: tuple, arrays: tuple, *batches: jax.Array
) -> object:
    return devices.constrain_replicated(function(*static_arguments, *arrays, *batches))
