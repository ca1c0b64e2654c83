"""Inference with a fixed state of a classifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from svcil_jax.runtime.batched_function import BatchedFunction


@dataclass(frozen=True)
class Predictor:
    """A method's chain of functions, whose arrays have been copied to the devices once."""

    chain: tuple[Callable, ...]
    class_count: int

    @classmethod
    def create(cls, chain: Sequence[Callable], class_count: int) -> Self:
        functions = (f.to_device() if isinstance(f, BatchedFunction) else f for f in chain)
        return cls(tuple(functions), class_count)

    def __call__(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits, of shape (examples, classes), and the familiarity of each example."""
        values = examples
        for function in self.chain:
            values = function(values)
        logits, familiarity = values
        return logits[:, : self.class_count], familiarity
