"""Tests of the convolutional VAE against NumPy and per-example autodiff, and of its defaults."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from svcil_jax.errors import InputError
from svcil_jax.generator.architectures.conv import ConvArchitecture
from svcil_jax.generator.resolver import GENERATOR_RESOLVER
from svcil_jax.losses.generative import detail_loss, negative_elbo
from svcil_jax.nets import conv_vae
from svcil_jax.nets.convolution import convolve_with_xla

# Its grid has 2 × 3 patches, and both edges are padded.
ARCHITECTURE = ConvArchitecture((5, 9, 2), latent_size=3, label_capacity=4, width=3)
LABELS = np.array([0, 2, 2, 3, 1])


def trace_module(architecture):
    """Return the shapes of the outputs and of the variables, without compiling."""
    x, noise = np.zeros((2, architecture.pixel_count)), np.zeros((2, architecture.latent_size))
    initialize = architecture.build_module().init_with_output
    return jax.eval_shape(initialize, jax.random.key(0), x, np.zeros(2, np.int32), noise)


@pytest.fixture(scope="module")
def weights():
    rng, shapes = np.random.default_rng(0), trace_module(ARCHITECTURE)[1]
    return jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.2, leaf.shape)), shapes)


def test_squared_gradients_match_per_example_autodiff(weights):
    rng, mask = np.random.default_rng(1), np.arange(5) < 4
    inputs = np.float32(rng.random((5, 90))), LABELS, np.float32(rng.normal(size=(5, 3)))
    module = ARCHITECTURE.build_module().clone(
        convolution=lambda x, kernel, bias: convolve_with_xla(x, kernel, 1) + bias
    )

    @jax.jit
    @jax.grad
    def compute_gradient(params, x, label, noise):
        return negative_elbo(x, *module.apply({"params": params}, x, label, noise))[0]

    gradients = [
        jax.device_get(compute_gradient(weights["params"], *(a[i : i + 1] for a in inputs)))
        for i in range(4)
    ]
    expected = jax.tree.map(lambda *leaves: np.square(leaves).sum(0), *gradients)
    actual = jax.jit(ARCHITECTURE.sum_squared_gradients)(weights, *inputs, mask)
    for (path, sums), squares in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert squares.any(), path
        np.testing.assert_allclose(sums, squares, rtol=1e-3, atol=1e-6 * squares.max())


def test_patches_are_blocks_of_image_and_merge_back():
    images = np.arange(2 * 90, dtype=np.float32).reshape(2, 5, 9, 2)

    @jax.jit
    def split_and_merge(x):
        patches = conv_vae.split_patches(x, (5, 9, 2))
        return patches, conv_vae.merge_patches(patches, (5, 9, 2))

    patches, merged = jax.device_get(split_and_merge(images.reshape(2, -1)))
    np.testing.assert_array_equal(patches[0, 1, 1], images[1, :4, 4:8].ravel())
    np.testing.assert_array_equal(patches[1, 2, 0], [*images[0, 4, 8], *[0] * 30])
    np.testing.assert_array_equal(merged, images.reshape(2, -1))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 7, 5), (128, 128, 3), (1, 49152, 1), (9830, 5, 1), (1, 1, 49152)]
)
def test_every_supported_shape_has_bounded_size(shape):
    architecture = ConvArchitecture(shape, 128, 16, width=48)
    (logits, _, _), variables = trace_module(architecture)
    assert logits.shape == (2, math.prod(shape))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) < 55_000_000
    assert architecture.max_batch_size >= 4


@pytest.mark.parametrize("surrogate", [None, np.uint8(np.linspace(0, 255, 90)).reshape(5, 9, 2)])
def test_reset_labels_yields_surrogate_and_preserves_other_labels(weights, surrogate):
    latents = np.random.default_rng(0).normal(size=(5, 3))
    reset_weights = ARCHITECTURE.reset_labels(weights, np.array([2]), surrogate)
    initial, actual = (ARCHITECTURE.sample(w, latents, LABELS) for w in (weights, reset_weights))
    assert (initial[1] != initial[2]).any()
    assert (actual[LABELS == 2] == (128 if surrogate is None else surrogate)).all()
    np.testing.assert_array_equal(actual[LABELS != 2], initial[LABELS != 2])
    for layer in "encoder", "decoder", "shortcut":
        assert not reset_weights["params"][layer]["labels"][2].any()


def compute_reference_detail_loss(output, target):
    loss = 0
    for axis in 0, 1:
        actual, expected = np.diff(output, axis=axis), np.diff(target, axis=axis)
        loss += np.square(actual - expected).sum()
        for top in range(0, actual.shape[0], 4):
            for left in range(0, actual.shape[1], 4):
                blocks = (d[top : top + 4, left : left + 4] for d in (actual, expected))
                first, second = (np.sqrt(np.square(block).sum() + 1e-3) for block in blocks)
                loss += 1.5 * (first - second) ** 2
    return loss


@pytest.mark.parametrize("shape", [(6, 9, 2), (1, 5, 1)])
def test_detail_loss_matches_reference(shape):
    outputs, targets = special.expit(np.random.default_rng(0).normal(size=(2, 3, *shape)))
    actual = jax.jit(detail_loss)(jnp.asarray(outputs), jnp.asarray(targets))
    expected = [*map(compute_reference_detail_loss, outputs, targets, strict=True)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("conv", 128, 16, 0)),
        ({"prior.components": 0}, ("conv", 8, 0, 0)),
        ({"vae.architecture": "mlp"}, ("mlp", 8, 0, 400)),
        ({"vae.hidden": [8]}, ("mlp", 8, 0, 400)),
        ({"method": "ewc"}, ("mlp", 8, 0, 500)),
        ({"method": "ewc", "vae.architecture": "conv"}, ("conv", 8, 0, 500)),
    ],
)
def test_defaults_follow_method_and_architecture(settings, expected):
    config = GENERATOR_RESOLVER.resolve(settings)
    vae, component_count = config.vae, config.prior.components
    assert (vae.architecture, vae.latents, component_count, config.forget.steps) == expected
    assert GENERATOR_RESOLVER.resolve(GENERATOR_RESOLVER.get_effective_settings(config)) == config


@pytest.mark.parametrize(
    "settings", [{"vae.architecture": "mlp"}, {"method": "ewc", "vae.architecture": "conv"}]
)
def test_zero_forget_steps_are_refused_where_forgetting_needs_training(settings):
    with pytest.raises(InputError, match=r"forget\.steps must be positive"):
        GENERATOR_RESOLVER.resolve(settings | {"forget.steps": 0})
