"""Reconstruction of images by latent optimization.

The encoder is not used, because it may fail on a class that the decoder can still generate.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from svcil_jax.generator.architectures.base import Architecture, flatten_images
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree

type _SearchState = tuple[Array, optax.OptState]

_CANDIDATE_COUNT, _STEP_COUNT, _LEARNING_RATE, _BATCH_SIZE = 256, 40, 0.1, 128
_LATENT_BOUND = 3  # in standard deviations of the prior


def compute_psnr(
    architecture: Architecture, weights: ArrayTree, images: np.ndarray, labels: list[int]
) -> float | None:
    """Measure how accurately a decoder can reproduce images.

    Args:
        architecture: The VAE.
        weights: Its unpadded weights.
        images: uint8 images.
        labels: The label indices to try. Each image uses the one with the lowest error.

    Returns:
        The peak signal-to-noise ratio in decibels, or None if `labels` is empty.
    """
    if not labels:
        return None
    shape = _CANDIDATE_COUNT, architecture.latent_size
    candidates = np.random.default_rng(0).standard_normal(shape, np.float32)
    weights = jax.device_put(architecture.resize_labels(weights, architecture.label_capacity))
    errors = [
        BatchedFunction(_minimize_errors, (architecture,), arrays, _BATCH_SIZE)(images)
        for arrays in ((weights, candidates, np.int32(label)) for label in labels)
    ]
    return float(-10 * np.log10(max(np.min(errors, 0).mean(), 1e-10)))


def _minimize_errors(
    architecture: Architecture, weights: ArrayTree, candidates: Array, label: Array, images: Array
) -> Array:
    """Return each image's lowest mean squared error, starting from its nearest candidate latent."""
    targets, adam = flatten_images(images), optax.adam(_LEARNING_RATE)

    def generate(latents: Array) -> Array:
        return architecture.generate(weights, latents, jnp.full(len(latents), label))

    def compute_loss(latents: Array) -> tuple[Array, Array]:
        errors = jnp.square(generate(latents) - targets).mean(1)
        return errors.sum(), errors

    def take_step(state: _SearchState, _: None) -> tuple[_SearchState, Array]:
        gradient, errors = jax.grad(compute_loss, has_aux=True)(state[0])
        updates, adam_state = adam.update(gradient, state[1])
        return (jnp.clip(state[0] + updates, -_LATENT_BOUND, _LATENT_BOUND), adam_state), errors

    samples = generate(candidates)
    nearest = candidates[(jnp.square(samples).sum(1) - 2 * targets @ samples.T).argmin(1)]
    return jax.lax.scan(take_step, (nearest, adam.init(nearest)), length=_STEP_COUNT)[1].min(0)
