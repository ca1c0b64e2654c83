import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageEnhance, ImageOps
from scipy.special import log_softmax

from svcil_jax.classifier import variant_head
from svcil_jax.classifier.network import Outputs
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.training import View
from svcil_jax.data.augmentation.basic import augment_images
from svcil_jax.data.augmentation.batch import augment_batch, check_augmentable
from svcil_jax.data.augmentation.regions import apply_cutout
from svcil_jax.data.augmentation.trivial import OPERATIONS, apply_operations
from svcil_jax.data.config import AugmentConfig
from svcil_jax.errors import InputError

KEY = jax.random.key(0)
IMAGE = np.random.default_rng(0).triangular(20, 60, 230, (20, 20, 3)).astype(np.uint8)
GRAY = (128,) * 3
MAGNITUDE = 0.5


def shear(image, x, y):
    coefficients = 1, x, -10 * x, y, 1, -10 * y
    return image.transform(image.size, Image.Transform.AFFINE, coefficients, fillcolor=GRAY)


PILLOW_OPERATIONS = {
    "identity": lambda image: image,
    "shear_x": lambda image: shear(image, 0.15, 0),
    "shear_y": lambda image: shear(image, 0, 0.15),
    "translate_x": lambda image: image.rotate(0, translate=(-3, 0), fillcolor=GRAY),
    "translate_y": lambda image: image.rotate(0, translate=(0, -3), fillcolor=GRAY),
    "rotate": lambda image: image.rotate(15, fillcolor=GRAY),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.45),
    "color": lambda image: ImageEnhance.Color(image).enhance(1.45),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.45),
    "sharpness": lambda image: ImageEnhance.Sharpness(image).enhance(1.45),
    "posterize": lambda image: ImageOps.posterize(image, 6),
    "solarize": lambda image: ImageOps.solarize(image, 128),
    "autocontrast": ImageOps.autocontrast,
}


@pytest.fixture(scope="module")
def operation_results():
    count = len(OPERATIONS)
    images = jnp.tile(IMAGE.astype(np.float32), (count, 1, 1, 1))
    results = jax.jit(apply_operations)(images, jnp.arange(count), jnp.full(count, MAGNITUDE))
    return dict(zip(OPERATIONS, np.asarray(results), strict=True))


def augment(images, labels, sample_count=None, **settings):
    config = AugmentConfig(shift=0, flip=False, brightness=0, **settings)
    sample_mask = np.arange(len(labels)) < (sample_count or len(labels))
    batch = {"image": images, "label": labels, "sample_mask": sample_mask}
    return jax.device_get(jax.jit(augment_batch, static_argnums=2)(batch, KEY, config))


@pytest.mark.parametrize("name", PILLOW_OPERATIONS)
def test_trivial_operation_matches_pillow(operation_results, name):
    expected = np.asarray(PILLOW_OPERATIONS[name](Image.fromarray(IMAGE)))
    # Pillow truncates its results, and does not filter the border.
    assert_allclose(operation_results[name][1:-1, 1:-1], expected[1:-1, 1:-1], atol=1.5)


def test_equalize_approximates_rank_of_each_value(operation_results):
    values = IMAGE.reshape(-1, 3)
    expected = 255 * (values[:, None] > values).mean(1).reshape(IMAGE.shape)
    assert_allclose(operation_results["equalize"], expected, atol=8)


def test_trivial_augment_changes_configured_fraction_of_grayscale_images():
    images = np.tile(IMAGE[:9, :12, :1], (400, 1, 1, 1))
    actual = augment(images, np.zeros(400, np.int32), trivial=0.5)["image"]
    # Identity, color and the smallest magnitudes change nothing.
    assert 0.3 < (actual != images).any((1, 2, 3)).mean() < 0.5


def test_cutout_fills_one_square():
    mask = (
        np.asarray(jax.jit(apply_cutout, static_argnums=2)(jnp.zeros((200, 10, 12, 1)), KEY, 4))[
            ..., 0
        ]
        > 0
    )
    heights, widths = mask.any(2).sum(1), mask.any(1).sum(1)
    assert_array_equal(mask.sum((1, 2)), heights * widths)
    assert {*heights, *widths} == {2, 3, 4}


def test_cutmix_reports_pasted_label_and_area():
    labels = np.arange(200, dtype=np.int32)
    images = np.tile(labels.astype(np.uint8)[:, None, None, None], (1, 10, 12, 1))
    batch = augment(images, labels, 190, cutmix=0.7)
    pixels, fractions = batch["image"].reshape(200, -1), batch["mixed_fraction"]
    assert_allclose((pixels == batch["mixed_label"][:, None]).mean(1), fractions, atol=1e-6)
    assert_allclose((pixels == labels[:, None]).mean(1), 1 - fractions, atol=1e-6)
    assert 0.6 < (fractions > 0).mean() < 0.8
    assert 0.4 < fractions.max() <= 0.5
    assert batch["mixed_label"].max() < 190


def test_variant_column_identifies_transformation():
    image = IMAGE[:4, :4]
    images, labels = np.tile(image, (1000, 1, 1, 1)), np.zeros(1000, np.int32)
    batch = augment(images, labels, rotate=0.6, permute=0.5)
    rotations = [np.rot90(image, turns) for turns in range(4)]
    variants = np.array([*rotations, image[..., [2, 0, 1]], image[..., [1, 2, 0]]])
    assert_array_equal(batch["image"], variants[batch["variant"]])
    assert_allclose(np.bincount(batch["variant"]) / 1000, [0.2] * 4 + [0.1] * 2, atol=0.04)


def test_class_and_variant_losses_sum_to_joint_cross_entropy_of_mixed_labels():
    rng, row_count = np.random.default_rng(0), 128
    features, logits = rng.normal(size=(5, 7)), rng.normal(size=(5, row_count))
    head, bias = rng.normal(size=(row_count, 5, 7)), rng.normal(size=(row_count, 5))
    labels, mixed_labels, variants = rng.integers(3, size=(3, 5))
    fractions, class_mask = rng.uniform(0, 0.5, 5), jnp.arange(row_count) < 3
    params, config = {"variant_head": head, "variant_bias": bias}, AugmentConfig(rotate=0.5)
    batch = {"label": labels, "mixed_label": mixed_labels, "mixed_fraction": fractions}

    @jax.jit
    def compute_loss(outputs, batch, variants):
        selected = variant_head.select_variant_logits(params, outputs, variants)
        view = View(selected, batch | {"sample_mask": jnp.ones(5, bool)}, class_mask, {}, KEY, None)
        joint_logits = variant_head.compute_joint_logits(params, outputs)
        losses = variant_head.compute_variant_losses(joint_logits, variants, class_mask, config)
        return CrossEntropy.over(labels, 3)(view)["loss"] + losses.mean()

    rotated = [features @ head[:3, index].T + bias[:3, index] for index in range(3)]
    joint = log_softmax(np.stack([logits[:, :3], *rotated], 1), (1, 2))[np.arange(5), variants]
    targets = (
        np.eye(3)[labels] * (1 - fractions[:, None]) + np.eye(3)[mixed_labels] * fractions[:, None]
    )
    actual = compute_loss(Outputs([], features, logits), batch, variants)
    assert_allclose(actual, -(targets * joint).sum(1).mean(), rtol=1e-5)


@pytest.mark.parametrize(("key", "shape"), [("rotate", (8, 9, 3)), ("permute", (8, 8, 1))])
def test_unsupported_image_shape_is_rejected(key, shape):
    with pytest.raises(InputError, match=f"augment.{key} requires"):
        check_augmentable(shape, AugmentConfig(**{key: 0.1}))


def test_augment_images_produces_exactly_all_crops_and_flips():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    actual = augment_images(jnp.tile(image, (500, 1, 1, 1)), KEY, AugmentConfig(1, True, 0))
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [
        padded[i : i + 4, j : j + 4][:, ::s] for i in range(3) for j in range(3) for s in (1, -1)
    ]
    expected = {tuple(crop.ravel()) for crop in crops}
    assert {tuple(crop.ravel()) for crop in np.asarray(actual)} == expected


def test_augment_images_clips_brightness():
    actual = augment_images(
        jnp.full((500, 1, 1, 1), 200, jnp.uint8), KEY, AugmentConfig(0, False, 0.5)
    )
    assert 100 <= actual.min() < 105
    assert actual.max() == 255
