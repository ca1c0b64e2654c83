"""The random resized crop of ImageNet training (Szegedy et al., 2015)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

_MAX_LOG_ASPECT_RATIO = math.log(4 / 3)


def apply_resized_crop(
    images: Real[Array, "batch h w c"], key: Array, min_area: float
) -> Float[Array, "batch h w c"]:
    """Enlarge a random rectangle of each image to the image's size, with bilinear interpolation.

    Args:
        images: A batch of images.
        key: The PRNG key.
        min_area: The rectangle's fraction of the area is uniform between this and 1.

    Returns:
        The crops, with values in the range of `images`.
    """
    offsets, sizes = sample_crop_boxes(key, len(images), min_area)
    shape = images.shape[1:]

    def enlarge_box(image: Array, offset: Array, size: Array) -> Array:
        translation = -offset * jnp.array(shape[:2]) / size
        return jax.image.scale_and_translate(image, shape, (0, 1), 1 / size, translation, "linear")

    return jax.vmap(enlarge_box)(images.astype(jnp.float32), offsets, sizes)


def sample_crop_boxes(
    key: Array, box_count: int, min_area: float
) -> tuple[Float[Array, "boxes 2"], Float[Array, "boxes 2"]]:
    """Return the (top, left) and (height, width) of random boxes, as fractions of the image."""
    draws = jax.random.uniform(key, (box_count, 4))
    area = min_area + (1 - min_area) * draws[:, :1]
    # Rejection sampling has no fixed shape, so the aspect ratio is drawn from those that fit.
    log_ratio = (2 * draws[:, 1:2] - 1) * jnp.minimum(_MAX_LOG_ASPECT_RATIO, -jnp.log(area))
    sizes = jnp.minimum(jnp.sqrt(area * jnp.exp(jnp.hstack([-log_ratio, log_ratio]))), 1)
    return draws[:, 2:] * (1 - sizes), sizes
