"""Tests of the network layers, convolutions and augmentation against independent references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import correlate
from scipy.special import expit, softmax

from svcil_jax.classifier.network import Network, initialize_network, resize_class_rows
from svcil_jax.nets.attention import ChannelAttention, SpatialAttention, apply_class_attention
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.convolution import convolve, convolve_with_xla, is_winograd_faster
from svcil_jax.nets.layers import BatchNorm, initialize_weights

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 4, 5, 8)).astype(np.float32)
NO_ATTENTION = {"channel_attention": False, "spatial_attention": False, "class_attention": False}


@pytest.fixture(autouse=True)
def use_highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def infer_shapes(**settings):
    """Return the abstract outputs and variables of a ResNet-18 with 100 classes."""
    network = Network(BackboneConfig(name="resnet18", **settings))
    images, class_mask = jnp.zeros((1, 32, 32, 3)), jnp.ones(100, bool)
    return jax.eval_shape(network.init_with_output, KEY, images, class_mask)


def count_elements(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def test_backbone_without_attention_matches_cifar_resnet18():
    outputs, weights = infer_shapes(**NO_ATTENTION)
    assert count_elements(weights["params"]["backbone"]) == 11_168_832
    expected_shapes = [(32, 32, 64), (16, 16, 128), (8, 8, 256), (4, 4, 512)]
    assert [maps.shape[1:] for maps in outputs.maps] == expected_shapes
    assert outputs.features.shape == (1, 512)


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("channel_attention", sum(c * c // 8 + c // 16 + c for c in (64, 128, 256, 512))),
        ("spatial_attention", 2 * 7 * 7 * 2),
        ("class_attention", 100 * 512),
    ],
)
def test_attention_flag_adds_expected_parameter_count(name, expected_count):
    _, baseline_weights = infer_shapes(**NO_ATTENTION)
    _, weights = infer_shapes(**NO_ATTENTION | {name: True})
    assert count_elements(weights) - count_elements(baseline_weights) == expected_count


def test_initialize_network_matches_flax_initializers():
    config = BackboneConfig(name="resnet10", width=4)
    inputs = np.zeros((1, 8, 8, 3), np.float32), np.ones(1, bool)
    expected = resize_class_rows(initialize_weights(Network(config), 5, *inputs), 0)
    actual = initialize_network(config, 3, seed=5)
    jax.tree.map(partial(assert_allclose, rtol=1e-5, atol=1e-7, strict=True), actual, expected)


def test_channel_attention_matches_formula():
    actual, weights = ChannelAttention().init_with_output(KEY, jnp.asarray(X))
    squeeze, excite = (jax.device_get(weights["params"][name]) for name in ("squeeze", "excite"))
    hidden = np.maximum(X.mean((0, 1)) @ squeeze["kernel"] + squeeze["bias"], 0)
    gate = expit(hidden @ excite["kernel"] + excite["bias"])
    assert_allclose(actual, X * gate, atol=1e-5)


def test_spatial_attention_matches_formula():
    actual, weights = SpatialAttention().init_with_output(KEY, jnp.asarray(X))
    kernel = np.asarray(weights["params"]["conv"]["kernel"])[:, :, None, :, 0]
    scores = sum(correlate(x, kernel[..., i], "same") for i, x in enumerate([X.mean(3), X.max(3)]))
    assert_allclose(actual, X * expit(scores)[..., None], atol=1e-5)


def test_class_attention_ignores_masked_classes():
    weights = np.random.default_rng(1).normal(size=(6, 8)).astype(np.float32)
    pooled = X.mean((0, 1))
    actual = apply_class_attention(jnp.asarray(pooled), jnp.asarray(weights), jnp.arange(6) < 4)
    gate = 2 * expit(softmax(pooled @ weights[:4].T, 1) @ weights[:4])
    assert_allclose(actual, (X * gate).mean((0, 1)), atol=1e-5)


def test_batch_norm_excludes_padding_samples():
    weights = BatchNorm().init(KEY, jnp.asarray(X), None)
    actual, updated = BatchNorm().apply(weights, jnp.asarray(X), jnp.arange(5) < 3, mutable=True)
    samples = X[:, :, :3]
    mean, var = samples.mean((0, 1, 2)), samples.var((0, 1, 2))
    assert_allclose(actual[:, :, :3], (samples - mean) / np.sqrt(var + 1e-5), atol=1e-5)
    assert_allclose(updated["batch_stats"]["mean"], 0.1 * mean, atol=1e-6)
    assert_allclose(updated["batch_stats"]["var"], 0.9 + 0.1 * var, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride", "output_channels"),
    [
        ((32, 31, 3, 4), 3, 2, 5),
        ((1, 2, 2, 3), 7, 1, 1),
        ((5, 6, 2, 3), 1, 2, 4),
        *(
            (shape, 3, stride, 33)  # These shapes select Winograd's method.
            for shape in [(8, 8, 16, 32), (7, 13, 17, 35), (1, 2, 16, 32)]
            for stride in (1, 2)
        ),
    ],
)
def test_convolve_matches_xla_values_and_gradients(shape, kernel_size, stride, output_channels):
    rng = np.random.default_rng(0)
    shapes = shape, (kernel_size, kernel_size, shape[-1], output_channels)
    x, kernel = (jnp.float32(rng.normal(size=s) / shape[-1] ** 0.25) for s in shapes)
    assert is_winograd_faster(x, kernel) == (output_channels == 33)

    def compute_value_and_gradients(function):
        value_and_grad = jax.value_and_grad(lambda *a: jnp.sin(function(*a, stride)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(value_and_grad)(x, kernel))

    results = map(compute_value_and_gradients, (convolve, convolve_with_xla))
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
