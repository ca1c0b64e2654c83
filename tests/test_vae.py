"""Tests of the VAE, its losses and its Fisher against NumPy, SciPy and per-example autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from svcil_jax.generator.architectures.mlp import MlpArchitecture
from svcil_jax.generator.fisher import compute_fisher
from svcil_jax.generator.methods.aligned import AlignedState
from svcil_jax.generator.methods.paper import ElboLoss, EwcPenalty, SelectiveAmnesiaLoss
from svcil_jax.generator.samplers import ClassGroupSampler
from svcil_jax.losses import generative as losses
from svcil_jax.nets.vae import Vae

ARCHITECTURE = MlpArchitecture((2, 2, 3), latent_size=3, label_capacity=4, hidden_sizes=(7, 5))
VAE = Vae((7, 5), 3, 12, 4)  # the same network, as a Flax module
KEY = jax.random.key(0)


def make_random_params(seed):
    rng, template = np.random.default_rng(seed), ARCHITECTURE.initialize_weights(0)["params"]
    return jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32), template)


def apply_reference_mlp(params, x, labels):
    """Apply an MLP as in the paper, with the one-hot label concatenated to the input."""
    x = np.hstack([x, np.eye(VAE.label_capacity)[labels]])
    x = x @ np.vstack([params["kernel0"], params["labels"]]) + params["bias0"]
    x = np.maximum(x, 0) @ params["kernel1"] + params["bias1"]
    return np.maximum(x, 0) @ params["kernel2"] + params["bias2"]


def compute_reference_losses(params, x, labels, noise):
    """Compute each example's negative ELBO with SciPy."""
    mean, log_variance = np.split(apply_reference_mlp(params["encoder"], x, labels), 2, 1)
    std = np.exp(log_variance / 2)
    p = special.expit(apply_reference_mlp(params["decoder"], mean + std * noise, labels))
    cross_entropy = np.log(2 * np.pi) / 2 + (mean**2 + std**2) / 2
    kl = cross_entropy - stats.norm(mean, std).entropy()
    return kl.sum(1) - (x * np.log(p) + (1 - x) * np.log1p(-p)).sum(1)


def compute_reference_penalty(params, ewc):
    leaves = map(jax.tree.leaves, (params, ewc.frozen_weights["params"], ewc.fisher))
    return sum((f * (p - frozen) ** 2).sum() for p, frozen, f in zip(*leaves, strict=True))


def compute_reference_squared_gradients(weights, x, labels, noise):
    """Return the squared gradient of each example, from `vmap` over `grad`."""

    def compute_loss(params, *example):
        x, label, noise = (array[None] for array in example)
        return losses.negative_elbo(x, *VAE.apply({"params": params}, x, label, noise))[0]

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_loss), (None, 0, 0, 0)))
    return jax.tree.map(np.square, compute_gradients(weights["params"], x, labels, noise))


def zip_leaves(*trees):
    return zip(*map(jax.tree.leaves, trees), strict=True)


@jax.jit
def evaluate_loss(loss, params, batch):
    return loss({"params": params}, batch, KEY)["loss"]


@pytest.fixture
def ewc():
    fisher = jax.tree.map(np.abs, make_random_params(2))
    return EwcPenalty({"params": make_random_params(1)}, fisher, 0.7)


@pytest.fixture
def batch():
    rng = np.random.default_rng(3)
    images = rng.integers(256, size=(6, 2, 2, 3), dtype=np.uint8)
    return {"image": images, "label": rng.integers(4, size=6), "sample_mask": np.arange(6) < 5}


def test_vae_parameter_count_matches_paper():
    inputs = jnp.zeros((1, 784)), jnp.zeros(1, int), jnp.zeros((1, 8))
    shapes = jax.eval_shape(Vae((512, 256), 8, 784, 10).init, KEY, *inputs)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 1_081_120


def test_elbo_loss_sums_over_unmasked_rows(batch, ewc):
    params, noise = make_random_params(0), np.asarray(jax.random.normal(KEY, (6, 3)))
    pixels = batch["image"].reshape(6, -1) / 255
    expected = compute_reference_losses(params, pixels, batch["label"], noise)[:5].sum()
    actual = evaluate_loss(ElboLoss(ARCHITECTURE, None), params, batch)
    assert actual == pytest.approx(expected, rel=1e-5)
    expected += 0.7 * compute_reference_penalty(params, ewc)
    actual = evaluate_loss(ElboLoss(ARCHITECTURE, ewc), params, batch)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_selective_amnesia_loss_matches_reference(batch, ewc):
    params, noise = make_random_params(0), np.asarray(jax.random.normal(KEY, (12, 3)))
    latents = np.random.default_rng(4).normal(size=(6, 3)).astype(np.float32)
    labels, teacher = np.arange(6) % 3, ewc.frozen_weights["params"]["decoder"]
    samples = special.expit(apply_reference_mlp(teacher, latents, labels))
    pixels = batch["image"].reshape(6, -1) / 255
    surrogate_loss = compute_reference_losses(params, pixels, batch["label"], noise[::2])[:5].sum()
    replay_loss = compute_reference_losses(params, samples, labels, noise[1::2])[:5].sum()
    expected = surrogate_loss + 0.3 * replay_loss + 0.7 * compute_reference_penalty(params, ewc)
    replay = {"latent": latents, "label": labels, "sample_mask": batch["sample_mask"]}
    loss = SelectiveAmnesiaLoss(ARCHITECTURE, ewc, 0.3)
    actual = evaluate_loss(loss, params, {"surrogate": batch, "replay": replay})
    assert actual == pytest.approx(expected, rel=1e-5)


def test_squared_gradients_match_per_example_autodiff(batch):
    weights, noise = {"params": make_random_params(0)}, jax.random.normal(KEY, (6, 3))
    inputs = jnp.asarray(batch["image"].reshape(6, -1) / 255), jnp.asarray(batch["label"]), noise
    sums = jax.jit(ARCHITECTURE.sum_squared_gradients)(weights, *inputs, batch["sample_mask"])
    for actual, squares in zip_leaves(sums, compute_reference_squared_gradients(weights, *inputs)):
        np.testing.assert_allclose(actual, squares[:5].sum(0), rtol=1e-4, atol=1e-7)


def test_fisher_averages_over_samples_of_given_labels():
    weights, rng = {"params": make_random_params(0)}, np.random.default_rng(9)
    fisher = compute_fisher(ARCHITECTURE, weights, np.array([0, 2]), 20_500, seed=0)
    latents, noise = rng.normal(size=(2, 20_000, 3)).astype(np.float32)
    labels = rng.choice([0, 2], 20_000)
    samples = special.expit(apply_reference_mlp(weights["params"]["decoder"], latents, labels))
    reference = compute_reference_squared_gradients(weights, np.float32(samples), labels, noise)
    for actual, squares in zip_leaves(fisher, reference):
        assert actual.sum() == pytest.approx(squares.mean(0).sum(), rel=0.1)
    assert fisher["decoder"]["labels"].any(1).tolist() == [True, False, True, False]


def test_reset_labels_masks_latents_of_only_those_labels():
    weights, labels = {"params": make_random_params(0)}, np.array([1, 1, 2, 2])
    latents = np.random.default_rng(0).normal(size=(4, 3))
    reset_weights = ARCHITECTURE.reset_labels(weights, np.array([1]), surrogate=None)
    initial, actual = (ARCHITECTURE.sample(w, latents, labels) for w in (weights, reset_weights))
    assert (initial[0] != initial[1]).any()
    np.testing.assert_array_equal(actual[0], actual[1])
    np.testing.assert_array_equal(actual[2:], initial[2:])


def test_aligned_state_round_trips_through_stored_arrays():
    arrays = {"seen": np.array([7, 0]), "blanks": np.ones((2, 2, 2, 3), np.uint8)}
    state = AlignedState.from_arrays(arrays, ARCHITECTURE)
    assert state.image_counts.tolist() == [7, 0, 0, 0]
    np.testing.assert_equal(state.to_arrays(2), arrays)


def estimate_alignment_loss(center, covariance, variance):
    """Average the loss over many batches of 8 posteriors with means from N(center, covariance)."""
    means = np.random.default_rng(0).multivariate_normal(center, covariance, (200_000, 8))
    log_variance, mask = jnp.full((8, 2), np.log(variance)), jnp.ones((8, 8), bool)
    compute_losses = jax.jit(jax.vmap(lambda mean: losses.alignment_loss(mean, log_variance, mask)))
    return float(compute_losses(means.astype(np.float32)).mean())


def test_alignment_loss_approximates_class_kl_without_small_batch_bias():
    assert estimate_alignment_loss([0, 0], 0.95 * np.eye(2), 0.05) == pytest.approx(0, abs=0.003)
    center, covariance = np.array([0.25, -0.1]), np.array([[0.75, 0.15], [0.15, 0.9]])
    total = covariance + 0.1 * np.eye(2)
    expected = (center @ center + np.trace(total) - 2 - np.linalg.slogdet(total)[1]) / 2
    assert estimate_alignment_loss(center, covariance, 0.1) == pytest.approx(expected, rel=0.2)


def test_alignment_loss_pairs_only_examples_of_same_class():
    mean, log_variance = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    labels = np.array([0, 1, 0, 0, 2])
    moments = [
        np.outer(m, m) + np.diag(np.exp(v)) - np.eye(3)
        for m, v in zip(mean, log_variance, strict=True)
    ]
    pair_terms = [mean[0] @ mean[j] / 2 + (moments[0] * moments[j]).sum() / 4 for j in (2, 3)]
    same_class_mask = labels[:, None] == labels
    actual = losses.alignment_loss(*map(jnp.asarray, (mean, log_variance, same_class_mask)))
    assert actual[0] == pytest.approx(np.mean(pair_terms), rel=1e-4)
    assert actual[1] == 0
    assert actual[4] == 0


def test_class_group_sampler_balances_classes_and_resumes_at_any_step():
    labels = np.repeat([3, 5, 8], [500, 20, 1])
    sampler = ClassGroupSampler.create(0, np.arange(521), labels, batch_size=64)
    batches = [sampler(step) for step in range(300)]
    for batch in batches:
        np.testing.assert_array_equal(labels[batch["image"].indices], batch["label"])
    fractions = np.bincount(np.concatenate([batch["label"] for batch in batches])) / (300 * 64)
    np.testing.assert_allclose(fractions[[3, 5, 8]], 1 / 3, atol=0.04)
    np.testing.assert_equal(sampler(17)["image"].indices, batches[17]["image"].indices)
