"""Self-supervised label augmentation (Lee et al., 2020): each rotation of a class is a label."""

import jax.numpy as jnp
from jax import Array

from svcil_jax.errors import InputError
from svcil_jax.training.samplers import Batch


def add_rotations(batch: Batch) -> Batch:
    """Replace each row of `batch` with four, whose image has 0 to 3 quarter turns."""
    images = jnp.stack([jnp.rot90(batch["image"], turns, (1, 2)) for turns in range(4)], axis=1)
    return {name: column.repeat(4, axis=0) for name, column in batch.items()} | {
        "image": images.reshape(-1, *images.shape[2:]),
        "rotation": jnp.tile(jnp.arange(4), len(images)),
    }


def compute_rotation_logits(features: Array, rows: Array, biases: Array) -> Array:
    """Return the logit of class c and k quarter turns, `rows[c, k]`'s, at index 4c + k."""
    return (jnp.einsum("nd,ctd->nct", features, rows) + biases).reshape(len(features), -1)


def check_square(method_name: str, shape: tuple[int, ...]) -> None:
    """Raise InputError unless images of `shape` are square."""
    if shape[0] != shape[1]:
        raise InputError(
            f"method {method_name} rotates its images, so they must be square, got "
            f"height={shape[0]}, width={shape[1]}. Set backbone.image_size."
        )
