"""Augmentations that replace a rectangle of each image."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from svcil_jax.data.augmentation.trivial import FILL_VALUE, Images


def apply_cutout(images: Images, key: Array, size: int) -> Images:
    """Fill a square of `size` pixels with gray (DeVries and Taylor, 2017). It may cross an edge."""
    extents = jnp.array(images.shape[1:3])
    starts = jnp.floor(jax.random.uniform(key, (len(images), 2)) * extents) - size // 2
    return jnp.where(_build_box_mask(images, starts, starts + size), FILL_VALUE, images)


def apply_cutmix(
    images: Images, sample_mask: Bool[Array, " batch"], key: Array, probability: float
) -> tuple[Images, Int[Array, " batch"], Float[Array, " batch"]]:
    """Paste a rectangle of the next image of the batch into each image (Yun et al., 2019).

    The rectangle covers at most half of the image, so that the image's own label stays the best
    single label for a loss that ignores the second one.

    Args:
        images: A shuffled batch.
        sample_mask: False for the padding at the end of the batch, which is never pasted.
        key: The PRNG key.
        probability: The probability that an image is mixed.

    Returns:
        The mixed images, the row that each rectangle came from, and its fraction of the area.
    """
    draws, extents = jax.random.uniform(key, (len(images), 4)), jnp.array(images.shape[1:3])
    areas = jnp.where(draws[:, :1] < probability, draws[:, 1:2] / 2, 0)
    sizes = jnp.floor(jnp.sqrt(areas) * extents)
    starts = jnp.floor(draws[:, 2:] * (extents - sizes + 1))
    source_rows = (jnp.arange(len(images)) + 1) % sample_mask.sum()
    mixed = jnp.where(_build_box_mask(images, starts, starts + sizes), images[source_rows], images)
    return mixed, source_rows, sizes.prod(1) / extents.prod()


def _build_box_mask(
    images: Images, starts: Float[Array, "batch 2"], stops: Float[Array, "batch 2"]
) -> Bool[Array, "batch h w 1"]:
    def build_axis_mask(axis: int) -> Array:
        positions = jnp.arange(images.shape[1 + axis])
        return (starts[:, axis, None] <= positions) & (positions < stops[:, axis, None])

    return (build_axis_mask(0)[:, :, None] & build_axis_mask(1)[:, None])[..., None]
