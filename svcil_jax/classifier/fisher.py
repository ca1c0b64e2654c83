"""The diagonal of a classifier's Fisher information."""

from functools import partial
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier import network
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.runtime import devices
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import ParameterFilter, stop_frozen_gradients


def compute_fisher(
    config: BackboneConfig,
    weights: ArrayTree,
    images: np.ndarray,
    rng: np.random.Generator,
    is_trainable: ParameterFilter | None = None,
    module: nn.Module | None = None,
) -> ArrayTree:
    """Compute the mean of (∂ log p(y | x) / ∂θ)², with each y drawn from p(· | x).

    Args:
        config: The network's settings.
        weights: Its unpadded weights.
        images: The inputs x.
        rng: Draws the labels y.
        is_trainable: Selects the parameters. The others get zeros.
        module: Replaces the default network.

    Returns:
        A tree with the structure of `weights["params"]`.
    """
    module = module or network.Network(config)
    padded, class_mask = network.pad_class_rows(weights)
    noise = rng.gumbel(size=(len(images), len(class_mask))).astype(np.float32)
    total, padded = jax.tree.map(np.zeros_like, padded["params"]), jax.device_put(padded)
    for image, image_noise in zip(images, noise, strict=True):
        total = _accumulate(module, is_trainable, total, padded, class_mask, image, image_noise)
    mean = jax.tree.map(lambda squares: np.asarray(squares) / len(images), total)
    return network.resize_parameter_tree(mean, network.get_class_count(weights), weights)


@partial(devices.jit, static_argnums=(0, 1))
def _accumulate(
    module: nn.Module,
    is_trainable: ParameterFilter | None,
    total: ArrayTree,
    weights: ArrayTree,
    class_mask: Array,
    image: Array,
    gumbel_noise: Array,
) -> ArrayTree:
    def compute_log_probability(params: ArrayTree) -> Array:
        variables = weights | {"params": stop_frozen_gradients(params, is_trainable)}
        outputs = module.apply(variables, image[None], class_mask)
        logits = jnp.where(class_mask, cast(network.Outputs, outputs).logits[0], -jnp.inf)
        return jax.nn.log_softmax(logits)[(logits + gumbel_noise).argmax()]

    gradients = jax.grad(compute_log_probability)(weights["params"])
    return jax.tree.map(lambda squares, gradient: squares + gradient**2, total, gradients)
