"""Transfer of batches to the device mesh, in chunks of several steps."""

from collections.abc import Generator
from contextlib import closing

import jax
import numpy as np

from svcil_jax.runtime.devices import get_local_batch_slice, is_cpu_backend, replicate, shard_batch
from svcil_jax.runtime.prefetch import prefetch_ordered
from svcil_jax.training.samplers import Batch, RowSelection, Sampler

_MAX_DEVICE_TABLE_BYTES = 2**31


def load_batches(sampler: Sampler, steps: range, chunk_size: int) -> Generator[tuple[range, Batch]]:
    """Load the batches of a range of steps onto the mesh.

    On accelerators, tables of up to 2 GiB are replicated once, so that only indices are
    transferred for each chunk. Lazy images are decoded ahead, on threads.

    Args:
        sampler: Returns the batch of a step.
        steps: The step indices.
        chunk_size: The number of steps in a chunk.

    Yields:
        The steps of a chunk, and their batches stacked along a leading axis of `chunk_size`. The
        last chunk is padded by repeating its last batch.
    """
    chunks = [steps[start : start + chunk_size] for start in range(0, len(steps), chunk_size)]
    tables = [leaf.table for leaf in jax.tree.leaves(sampler(0)) if isinstance(leaf, RowSelection)]
    arrays = [table for table in tables if isinstance(table, np.ndarray)]
    small = [array for array in arrays if array.nbytes <= _MAX_DEVICE_TABLE_BYTES]
    # The CPU backend uses host memory, so a copy would gain nothing.
    device_tables = {} if is_cpu_backend() else {id(array): replicate(array) for array in small}

    def stack_columns(*columns: RowSelection | np.ndarray) -> RowSelection | np.ndarray:
        values = np.stack([x.indices if isinstance(x, RowSelection) else x for x in columns])
        values = values[:, get_local_batch_slice(values.shape[1])]
        if not isinstance(first := columns[0], RowSelection):
            return values
        if id(first.table) in device_tables:
            return RowSelection(device_tables[id(first.table)], values.astype(np.int32))
        rows = np.asarray(first.table[values.ravel()])
        return rows.reshape(*values.shape, *rows.shape[1:])

    def load_chunk(chunk: range) -> Batch:
        batches = (sampler(min(chunk[0] + offset, chunk[-1])) for offset in range(chunk_size))
        return jax.tree.map(stack_columns, *batches)

    if len(arrays) == len(tables):
        loader = (load_chunk(chunk) for chunk in chunks)
    else:
        loader = prefetch_ordered(load_chunk, chunks, worker_count=4, buffer_size=4)
    with closing(loader):
        for chunk, batches in zip(chunks, loader, strict=True):
            yield chunk, jax.tree.map(_shard_column, batches)


def _shard_column(column: RowSelection | np.ndarray) -> jax.Array:
    if isinstance(column, RowSelection):
        return _gather_rows(column.table, shard_batch(column.indices, axis=1))
    return shard_batch(column, axis=1)


@jax.jit
def _gather_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]
