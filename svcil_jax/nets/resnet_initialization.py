"""The trainable ResNet's initial weights, equal to those of `Module.init`.

That takes seconds to compile, because every parameter gets its own kernels. Here the small
ones share a program that draws a flat array, whose prefix is the sample of any smaller shape.
"""

import math

import jax
import numpy as np
from flax.core.scope import LazyRng
from jaxtyping import PyTree

_UNIT_VARIABLE_NAMES = {"scale", "var"}
_GATE_SUFFIXES = ("_channel", "_spatial")
_TRUNCATED_NORMAL_STD = 0.87962566103423978  # of a standard normal within ±2
_MIN_SAMPLE_SIZE = 2**16


def draw_initial_weights(shapes: PyTree, seed: int) -> PyTree:
    """Return the variables that the layers' initializers give.

    Args:
        shapes: The abstract variables of a network whose only kernels are a ResNet's.
        seed: Seeds the kernels.

    Returns:
        The variables, as float32 host arrays.
    """
    root_key = jax.random.key(np.uint32(seed), impl="rbg")

    def draw_variable(path: jax.tree_util.KeyPath, variable: jax.ShapeDtypeStruct) -> np.ndarray:
        _, *module_names, name = (entry.key for entry in path)
        if name != "kernel":
            return np.full(variable.shape, name in _UNIT_VARIABLE_NAMES, np.float32)
        key = LazyRng.create(root_key, *module_names, 1).as_jax_rng()  # a layer's first parameter
        sample_shape = (max(variable.size, _MIN_SAMPLE_SIZE),)
        *window, input_count, output_count = variable.shape
        if any(module.endswith(_GATE_SUFFIXES) for module in module_names):
            sample = jax.random.truncated_normal(key, -2, 2, sample_shape)
            std = math.sqrt(1 / (input_count * math.prod(window))) / _TRUNCATED_NORMAL_STD  # LeCun
        else:
            sample = jax.random.normal(key, sample_shape)
            std = math.sqrt(2 / (output_count * math.prod(window)))  # He
        return np.asarray(sample)[: variable.size].reshape(variable.shape) * np.float32(std)

    return jax.tree.map_with_path(draw_variable, shapes)
