"""The augmentation of a labelled batch, in the order in which it is applied."""

from functools import partial

import jax
from jax import Array

from svcil_jax.data.augmentation.basic import augment_images
from svcil_jax.data.augmentation.regions import apply_cutmix, apply_cutout
from svcil_jax.data.augmentation.resized_crop import apply_resized_crop
from svcil_jax.data.augmentation.trivial import apply_trivial_augment
from svcil_jax.data.augmentation.variants import apply_variants
from svcil_jax.data.config import AugmentConfig
from svcil_jax.errors import InputError


def augment_batch(batch: dict[str, Array], key: Array, config: AugmentConfig) -> dict[str, Array]:
    """Augment the images of a batch.

    Args:
        batch: Has the columns "image", "label" and "sample_mask".
        key: The PRNG key. The caller may use its derived key 1.
        config: Selects the transformations.

    Returns:
        The batch with float images. CutMix adds the columns "mixed_label" and "mixed_fraction", and
        a rotation or permutation adds "variant".
    """
    derive_key = partial(jax.random.fold_in, key)
    columns: dict[str, Array] = {}
    images = batch["image"]
    if config.min_crop_area < 1:
        images = apply_resized_crop(images, derive_key(6), config.min_crop_area)
    images = augment_images(images, key, config)
    if config.trivial:
        images = apply_trivial_augment(images, derive_key(2), config.trivial)
    if config.cutout:
        images = apply_cutout(images, derive_key(3), config.cutout)
    if config.cutmix:
        sample_mask = batch["sample_mask"]
        images, rows, fractions = apply_cutmix(images, sample_mask, derive_key(4), config.cutmix)
        columns |= {"mixed_label": batch["label"][rows], "mixed_fraction": fractions}
    if config.has_variants:
        images, columns["variant"] = apply_variants(images, derive_key(5), config)
    return batch | columns | {"image": images}


def check_augmentable(shape: tuple[int, ...], config: AugmentConfig) -> None:
    """Raise InputError if `config` cannot be applied to images of `shape`."""
    height, width, channel_count = shape
    if config.rotate and height != width:
        raise InputError(
            f"augment.rotate requires square images, got {height=}, {width=}. Set "
            "backbone.image_size, or set augment.rotate to 0."
        )
    if config.permute and channel_count != 3:
        raise InputError(
            f"augment.permute requires color images, got {channel_count=}. Set it to 0."
        )
