"""Initialization of the variables that a custom network adds to the default one."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from svcil_jax.classifier import network
from svcil_jax.storage.store import ArrayTree


def adapt_to_module(
    weights: ArrayTree, module: nn.Module, image_shape: tuple[int, ...], seed: int
) -> ArrayTree:
    """Convert the default network's initial `weights` to those of `module`.

    The variables that both have, with equal shapes, keep their values. The arguments are those of
    `add_missing_variables`, and `weights` has no class row.
    """
    inputs = np.zeros((1, *image_shape), np.float32), np.ones(1, bool)
    expected = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
    actual = network.resize_class_rows(weights, 1)["params"]
    mismatched = {
        name
        for name, value in actual.items()
        if jax.tree.map(np.shape, value) != jax.tree.map(np.shape, expected.get(name))
    }
    weights = network.remove_variables(weights, mismatched)
    # The length of "head" is the class count, also in a module that has no linear head.
    head = np.zeros((0, expected.get("head", actual["head"]).shape[1]), np.float32)
    weights["params"] = weights.get("params", {}) | {"head": head}
    return add_missing_variables(weights, module, image_shape, seed)


def add_missing_variables(
    weights: ArrayTree, module: nn.Module, image_shape: tuple[int, ...], seed: int
) -> ArrayTree:
    """Initialize the top-level parameters and submodules of `module` that `weights` lacks.

    A parameter is class-indexed if its first dimension follows the length of the class mask.

    Args:
        weights: Unpadded weights.
        module: Has the signature of `Network`.
        image_shape: The shape of one image.
        seed: Seeds the new variables.

    Returns:
        The completed weights.
    """
    class_count = network.get_class_count(weights)
    row_count = network.round_up_row_count(class_count + 1)

    def initialize(row_count: int, seed: jax.Array) -> ArrayTree:
        inputs = jnp.zeros((1, *image_shape)), jnp.ones(row_count, bool)
        variables = module.init(jax.random.key(seed, impl="rbg"), *inputs)
        return {
            collection: {
                name: value
                for name, value in variables.get(collection, {}).items()
                if name not in weights.get(collection, {})
            }
            for collection in ("params", "batch_stats")
        }

    shapes = jax.eval_shape(partial(initialize, row_count + 1), np.uint32(seed))
    if not jax.tree.leaves(shapes):
        return weights
    added = jax.device_get(jax.jit(partial(initialize, row_count))(np.uint32(seed)))

    def get_lengths(tree: object) -> set[tuple[int, ...]]:
        return {leaf.shape[:1] for leaf in jax.tree.leaves(tree)}

    class_rows = {
        name: jax.tree.map(lambda rows: rows[:class_count], value)
        for name, value in added["params"].items()
        if get_lengths(value).isdisjoint(get_lengths(shapes["params"][name]))
    }
    weights = network.set_parameters(weights, added["params"] | class_rows, class_rows.keys())
    return network.set_statistics(weights, added["batch_stats"])
