"""The CIFAR ResNets, the large stem and the random resized crop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import map_coordinates

from svcil_jax.classifier import inference
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER
from svcil_jax.classifier.network import Network
from svcil_jax.config.fields import build_config
from svcil_jax.data.augmentation.resized_crop import apply_resized_crop, sample_crop_boxes
from svcil_jax.nets.convolution import convolve, convolve_with_xla
from svcil_jax.nets.resnet import ResidualBlock

KEY = jax.random.key(0)
NO_ATTENTION = {f"backbone.{kind}_attention": False for kind in ("channel", "spatial", "class")}


def infer_shapes(settings, image_size):
    """Return the resolved backbone config, and its network's abstract outputs and variables."""
    config = CLASSIFIER_RESOLVER.resolve(settings).backbone
    images, class_mask = np.zeros((1, image_size, image_size, 3), np.uint8), np.ones(10, bool)
    return config, *jax.eval_shape(Network(config).init_with_output, KEY, images, class_mask)


def count_elements(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(("name", "expected"), [("resnet20", 269_722), ("resnet32", 464_154)])
def test_cifar_resnet_has_published_parameter_count(name, expected):
    config, outputs, weights = infer_shapes({"backbone.name": name} | NO_ATTENTION, 32)
    assert count_elements(weights["params"]) == expected  # 0.27M and 0.46M in He et al., table 6
    assert [maps.shape[1:] for maps in outputs.maps] == [(32, 32, 16), (16, 16, 32), (8, 8, 64)]
    assert inference.get_feature_size(config) == outputs.features.shape[1]


def test_padded_shortcut_subsamples_and_appends_zero_channels():
    block = ResidualBlock(4, 2, bottleneck=False, padded_shortcut=True)
    x = np.random.default_rng(0).random((5, 5, 1, 2), np.float32)
    shapes = jax.eval_shape(block.init, KEY, x, None)
    weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    expected = np.concatenate([x[::2, ::2], np.zeros((3, 3, 1, 2))], -1)
    assert_allclose(jax.jit(block.apply)(weights, x, None), expected)


def test_large_images_select_imagenet_resnet18():
    settings = {"backbone.name": "resnet18", "backbone.image_size": 224} | NO_ATTENTION
    _, outputs, weights = infer_shapes(settings, 224)
    assert count_elements(weights["params"]["backbone"]) == 11_176_512
    assert [maps.shape[1] for maps in outputs.maps] == [56, 28, 14, 7]


def test_stored_config_without_stem_keeps_small_stem():
    stored_settings = {"backbone.name": "resnet18", "backbone.image_size": 224}
    assert build_config(ClassifierConfig, stored_settings).backbone.stem == "small"


def test_large_stem_gradient_matches_xla():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((12, 12, 2, 3), np.float32), rng.random((7, 7, 3, 2), np.float32)

    def compute_gradient(function):
        return jax.jit(jax.grad(lambda w, x: jnp.square(function(x, w, 2)).sum()))(kernel, x)

    assert_allclose(compute_gradient(convolve), compute_gradient(convolve_with_xla), rtol=1e-3)


def test_crop_boxes_cover_area_and_ratio_ranges_inside_image():
    offsets, sizes = jax.device_get(jax.jit(lambda: sample_crop_boxes(KEY, 4000, 0.08))())
    ratios = sizes[:, 1] / sizes[:, 0]
    assert_allclose(np.quantile(sizes.prod(1), [0, 0.5, 1]), [0.08, 0.54, 1], atol=0.02)
    assert_allclose([ratios.min(), ratios.max()], [3 / 4, 4 / 3], atol=0.01)
    assert offsets.min() >= 0
    assert (offsets + sizes).max() <= 1 + 1e-6


def test_resized_crop_matches_bilinear_interpolation():
    images = np.random.default_rng(0).integers(256, size=(6, 9, 12, 1), dtype=np.uint8)
    crop = jax.jit(lambda x: (apply_resized_crop(x, KEY, 0.2), sample_crop_boxes(KEY, 6, 0.2)))
    with jax.default_matmul_precision("highest"):
        actual, boxes = jax.device_get(crop(images))
    for image, result, offset, size in zip(images, actual, *boxes, strict=True):
        axes = [offset[i] * n + (np.arange(n) + 0.5) * size[i] - 0.5 for i, n in enumerate((9, 12))]
        grid = np.meshgrid(*axes, indexing="ij")
        expected = map_coordinates(image[..., 0].astype(float), grid, order=1, mode="nearest")
        assert_allclose(result[..., 0], expected, atol=0.01)
