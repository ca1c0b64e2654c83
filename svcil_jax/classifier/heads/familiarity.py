"""Familiarity: a query's mean kernel with the nearest examples of its predicted class."""

import jax
import jax.numpy as jnp
from jax import Array

NEAREST_EXAMPLE_COUNT = 5


def compute_familiarity(kernel: Array, class_sizes: Array) -> Array:
    """Average the largest kernel values of each query.

    Args:
        kernel: Shape (queries, examples), with 0 for the examples outside the predicted class.
        class_sizes: The number of examples in each query's predicted class.

    Returns:
        A value from 0 to 1 for each query.
    """
    nearest, _ = jax.lax.top_k(kernel, NEAREST_EXAMPLE_COUNT)
    return nearest.sum(1) / jnp.clip(class_sizes, 1, NEAREST_EXAMPLE_COUNT)
