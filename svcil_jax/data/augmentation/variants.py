"""Transformations whose results are labelled as classes of their own (Lee et al., 2020)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from svcil_jax.data.augmentation.trivial import Images
from svcil_jax.data.config import AugmentConfig

# Variant 0 is the original image. Then come the quarter turns, and the cyclic channel shifts.
_ROTATION_COUNT, _PERMUTATION_COUNT = 3, 2
VARIANT_COUNT = 1 + _ROTATION_COUNT + _PERMUTATION_COUNT


def get_variant_probabilities(config: AugmentConfig) -> np.ndarray:
    """Return the probability of each variant. A rotation takes precedence over a permutation."""
    permuted = (1 - config.rotate) * config.permute
    totals = np.array([(1 - config.rotate) * (1 - config.permute), config.rotate, permuted])
    counts = [1, _ROTATION_COUNT, _PERMUTATION_COUNT]
    return np.repeat(totals / counts, counts)


def apply_variants(
    images: Images, key: Array, config: AugmentConfig
) -> tuple[Images, Int[Array, " batch"]]:
    """Replace each image with a random variant of it, and return the variant indices too."""
    probabilities = get_variant_probabilities(config)
    variants = jax.random.choice(key, VARIANT_COUNT, (len(images),), p=probabilities)
    result = images
    for variant in np.flatnonzero(probabilities[1:]) + 1:
        if variant <= _ROTATION_COUNT:
            transformed = jnp.rot90(images, int(variant), (1, 2))
        else:
            transformed = jnp.roll(images, variant - _ROTATION_COUNT, 3)
        result = jnp.where(variants[:, None, None, None] == variant, transformed, result)
    return result, variants
