"""Stateless batch samplers, which resume at any step and on any number of devices.

A sampler maps a step index to that step's batch. It is a pytree, so that the stage cache can hash
it. A batch is padded to a fixed size, and its "sample_mask" column is false for the padding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from flax import struct

from svcil_jax.runtime.devices import pad_rows, round_up_to_device_count

Batch = dict[str, Any]  # columns by name, or nested batches
type Sampler = Callable[[int], Batch]


@dataclass(frozen=True)
class RowSelection:
    """A lazy batch column, `table[indices]`, of which each process loads only its local rows.

    Attributes:
        table: An array, or `LazyImages`.
        indices: The row indices.
    """

    table: Any
    indices: np.ndarray


@struct.dataclass
class EpochSampler:
    """Samples rows without replacement, with a new permutation for each epoch.

    The batches of an epoch differ in size by at most one, which avoids a small final batch.

    Attributes:
        columns: Tables of equal length, by column name.
        batch_size: The maximum number of rows in a batch, excluding padding.
        seed: Determines the permutations.
    """

    columns: Batch
    batch_size: int
    seed: int

    @property
    def row_count(self) -> int:
        """The length of each column."""
        return len(next(iter(self.columns.values())))

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch."""
        return -(-self.row_count // self.batch_size)

    def __call__(self, step: int) -> Batch:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        indices = _split_epoch(self.seed, epoch, self.row_count, self.steps_per_epoch)[batch_index]
        padded = pad_rows(indices, round_up_to_device_count(self.batch_size))
        batch = {name: RowSelection(table, padded) for name, table in self.columns.items()}
        return {**batch, "sample_mask": np.arange(len(padded)) < len(indices)}


@lru_cache(maxsize=2)
def _split_epoch(seed: int, epoch: int, row_count: int, batch_count: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng([seed, epoch]).permutation(row_count), batch_count)


class RandomSampler(struct.PyTreeNode):
    """Base class of samplers that draw each batch independently, from `seed` and the step."""

    seed: int

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        """Draw an unpadded batch from `rng`. It must have a column "label"."""
        raise NotImplementedError

    def __call__(self, step: int) -> Batch:
        batch = self.draw_batch(np.random.default_rng([self.seed, step]))
        batch["sample_mask"] = np.ones(len(batch["label"]), bool)
        padded_size = round_up_to_device_count(len(batch["label"]))
        return {name: _pad_column(column, padded_size) for name, column in batch.items()}


def _pad_column(column: RowSelection | np.ndarray, size: int) -> RowSelection | np.ndarray:
    if isinstance(column, RowSelection):
        return RowSelection(column.table, pad_rows(column.indices, size))
    return pad_rows(column, size)


@struct.dataclass
class CombinedSampler:
    """Returns a nested batch with one entry for each of the named `samplers`."""

    samplers: Mapping[str, Sampler]

    def __call__(self, step: int) -> Batch:
        return {name: sampler(step) for name, sampler in self.samplers.items()}
