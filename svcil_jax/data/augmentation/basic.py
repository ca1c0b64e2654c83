"""The standard augmentation of small images: shift, flip and brightness."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from svcil_jax.data.config import AugmentConfig


def augment_images(
    images: Real[Array, "batch h w c"], key: Array, config: AugmentConfig
) -> Float[Array, "batch h w c"]:
    """Apply a random shift, horizontal flip and brightness factor to each image.

    Args:
        images: A batch of images.
        key: The PRNG key.
        config: The strength of each transformation.

    Returns:
        The augmented images, with values from 0 to 255.
    """
    # A single draw compiles faster, and makes each row's values independent of the batch size.
    draws = jax.random.uniform(key, (len(images), 4))
    if shift := config.shift:
        shape = images.shape[1:]
        padded = jnp.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)))
        offsets = (draws[:, :2] * (2 * shift + 1)).astype(jnp.int32)
        crop = jax.vmap(lambda image, yx: jax.lax.dynamic_slice(image, (*yx, jnp.int32(0)), shape))
        images = crop(padded, offsets)
    if config.flip:
        images = jnp.where(draws[:, 2, None, None, None] < 0.5, images[:, :, ::-1], images)
    brightness_factors = 1 + config.brightness * (2 * draws[:, 3, None, None, None] - 1)
    return jnp.minimum(images * brightness_factors, 255)
