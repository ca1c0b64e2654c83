"""The diagonal Fisher information of a VAE."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from svcil_jax.generator.architectures import Architecture
from svcil_jax.runtime import devices
from svcil_jax.storage.store import ArrayTree

_BATCH_SIZE = 1000


def compute_fisher(
    architecture: Architecture, weights: ArrayTree, labels: np.ndarray, sample_count: int, seed: int
) -> ArrayTree:
    """Estimate the diagonal Fisher information from generated samples.

    Args:
        architecture: The VAE.
        weights: Its weights, which also generate the samples.
        labels: The labels to sample, uniformly.
        sample_count: The number of samples.
        seed: Determines the samples.

    Returns:
        The mean squared per-example ELBO gradient of each parameter, or zeros if `labels` is empty.
    """
    total = jax.tree.map(np.zeros_like, weights["params"])
    if not len(labels):
        return total
    rng = np.random.default_rng(seed)
    latents, noise = rng.standard_normal((2, sample_count, architecture.latent_size), np.float32)
    columns = latents, rng.choice(labels, sample_count), noise, np.ones(sample_count, np.float32)
    total, weights = devices.replicate((total, weights))
    size = devices.round_up_to_device_count(min(_BATCH_SIZE, architecture.max_batch_size))
    local = devices.get_local_batch_slice(size)
    for start in range(0, sample_count, size):
        batch = [devices.pad_rows(column[start : start + size], size)[local] for column in columns]
        total = _accumulate_batch(architecture, total, weights, devices.shard_batch(batch))
    return jax.tree.map(lambda leaf: np.asarray(leaf) / np.float32(sample_count), total)


@partial(devices.jit, donate_argnums=1)
def _accumulate_batch(
    architecture: Architecture, total: ArrayTree, weights: ArrayTree, batch: list[jax.Array]
) -> ArrayTree:
    latents, labels, noise, sample_mask = batch
    samples = architecture.generate(weights, latents, labels)
    squares = architecture.sum_squared_gradients(weights, samples, labels, noise, sample_mask)
    return devices.constrain_replicated(jax.tree.map(jnp.add, total, squares))
