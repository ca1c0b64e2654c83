"""Tests of wa, bic, der and foster against NumPy formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_outputs, make_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

from svcil_jax.classifier import expansion, inference, network
from svcil_jax.classifier.methods import bic, der, foster, wa
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Teacher
from svcil_jax.nets.config import BackboneConfig

# The unpadded rows and classes of `make_view`.
LABELS = np.array([0, 0, 0, 1, 2])
NEW, OLD = (np.asarray(make_outputs(seed).logits, np.float64)[:5, :4] for seed in (0, 1))
FEATURES = np.asarray(make_outputs(0).features)[:5]
RNG = np.random.default_rng(0)
AUXILIARY = {
    "auxiliary_head": RNG.normal(size=(128, 3)),
    "auxiliary_head_bias": RNG.normal(size=128),
}
AUXILIARY_LOGITS = (
    FEATURES[:, 2:] @ AUXILIARY["auxiliary_head"][:4].T + AUXILIARY["auxiliary_head_bias"][:4]
)
CROSS_ENTROPY = CrossEntropy.over(LABELS, 4)
CLASS_WEIGHTS = np.concatenate([[1.5, 1.25, 0.75, 0.5], np.ones(124)])
BACKBONE = BackboneConfig("resnet10", width=4, channel_attention=False, spatial_attention=False)


def build_teacher(class_count):
    return Teacher({}, np.arange(128) < class_count)


def compute_cross_entropy(logits, labels):
    return -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()


def compute_divergence(targets, logits):
    return (targets * (np.log(targets) - log_softmax(logits, 1))).sum(1).mean()


@pytest.mark.parametrize(("old_count", "weight"), [(3, 0.75), (4, 0.5)])
def test_interpolated_loss_matches_formula(old_count, weight):
    loss = wa.InterpolatedLoss.from_teacher(build_teacher(old_count), 4, temperature=2.0)
    kd = compute_divergence(softmax(OLD[:, :old_count] / 2, 1), NEW[:, :old_count] / 2)
    expected = (1 - weight) * compute_cross_entropy(NEW, LABELS) + weight * kd
    assert_allclose(loss(make_view())["loss"], expected, rtol=1e-5)


@pytest.mark.parametrize(("old_count", "factors"), [(2, [1, 1, 0.3, 0.3]), (4, [1, 1, 1, 1])])
def test_alignment_scales_only_new_rows_to_old_mean_norm(old_count, factors):
    head = np.float32([[1, 0], [0, 2], [3, 4], [-5, 0]])
    actual = wa.align_head_norms({"params": {"head": head}}, old_count)["params"]["head"]
    assert_allclose(actual, head * np.c_[factors], rtol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "expected"), [([9, 5, 30], 3), ([9, 3, 30], 2), ([9, 1, 30], 0), ([9, 0, 30], 0)]
)
def test_bic_holds_out_equal_counts_and_never_whole_class(sizes, expected):
    labels = np.repeat(np.arange(3), sizes)
    mask = bic.select_validation_mask(labels, 3, np.random.default_rng(0))
    assert_array_equal(np.bincount(labels[mask], minlength=3), expected)


def test_bic_correction_is_stationary_point_of_its_loss():
    rng, labels = np.random.default_rng(0), np.arange(200) % 4
    logits = rng.normal(size=(200, 4)) + np.eye(4)[labels]
    logits[:, 2:] = 3 * logits[:, 2:] + 6
    scale, offset = bic.fit_correction(logits, labels, 2, weight_decay=0.01)
    corrected = np.hstack([logits[:, :2], scale * logits[:, 2:] + offset])
    errors = (softmax(corrected, 1) - np.eye(4)[labels])[:, 2:] / 200
    gradient = (errors * logits[:, 2:]).sum() + 0.01 * (scale - 1), errors.sum() + 0.01 * offset
    assert_allclose(gradient, 0, atol=1e-4)
    assert scale == pytest.approx(1 / 3, abs=0.1)


def test_bic_correction_changes_only_new_logits():
    params = {"head": RNG.normal(size=(4, 5)), "head_bias": RNG.normal(size=4)}
    corrected = bic.apply_correction({"params": params}, 3, 0.5, -2)["params"]
    before, after = (FEATURES @ p["head"].T + p["head_bias"] for p in (params, corrected))
    assert_allclose(after, before * [1, 1, 1, 0.5] - [0, 0, 0, 2], atol=1e-5)


def test_der_loss_matches_formula():
    actual = der.DerLoss(CROSS_ENTROPY, 2, 0.5)(make_view(AUXILIARY))["loss"]
    auxiliary = compute_cross_entropy(AUXILIARY_LOGITS[:, 1:], [0, 0, 0, 0, 1])
    assert_allclose(actual, compute_cross_entropy(NEW, LABELS) + 0.5 * auxiliary, rtol=1e-5)


def test_foster_class_weights_are_inverse_effective_counts():
    effective_counts = np.array([1 + 0.5 + 0.25, 1, 1 + 0.5])
    actual = foster.compute_class_weights(np.array([0, 0, 0, 1, 2, 2]), 3, beta=0.5)
    assert_allclose(actual[:3], 1 / effective_counts / (1 / effective_counts).mean(), rtol=1e-6)


def test_foster_boosting_loss_matches_formula():
    loss = foster.BoostingLoss(CROSS_ENTROPY, CLASS_WEIGHTS, build_teacher(2), 3.0, 2.0)
    expected = compute_cross_entropy(NEW / CLASS_WEIGHTS[:4], LABELS)
    expected += compute_cross_entropy(AUXILIARY_LOGITS, LABELS)
    expected += 3 * compute_divergence(softmax(OLD[:, :2] / 2, 1), NEW[:, :2] / 2)
    assert_allclose(loss(make_view(AUXILIARY))["loss"], expected, rtol=1e-5)


def test_foster_compression_loss_matches_formula():
    loss = foster.CompressionLoss(CLASS_WEIGHTS, build_teacher(4), 2.0)
    targets = softmax(OLD / 2, 1) * CLASS_WEIGHTS[:4]
    expected = compute_divergence(targets / targets.sum(1, keepdims=True), NEW / 2)
    assert_allclose(loss(make_view())["loss"], expected, rtol=1e-5)


@pytest.fixture(scope="module")
def expansion_task():
    """A task that adds two classes to a random network of three."""
    rng = np.random.default_rng(0)
    old = network.add_class_rows(network.initialize_network(BACKBONE, 1, seed=0), 3, rng)
    images, labels = rng.integers(256, size=(4, 8, 8, 1), dtype=np.uint8), np.int32([3, 3, 4, 4])
    return Task(examples=images, labels=labels, hashes=labels, classes=5, rng=rng, old=old)


def test_frozen_backbone_keeps_its_features_and_statistics_in_training(expansion_task):
    images, old = expansion_task.examples, expansion_task.old
    weights, class_mask = network.pad_class_rows(expansion.expand_weights(expansion_task, 32))
    module = expansion.ExpandedNetwork(BACKBONE)
    apply = jax.jit(lambda *arguments: module.apply(*arguments, mutable="batch_stats"))
    with jax.default_matmul_precision("highest"):
        outputs, updated = apply(weights, images, class_mask, jnp.ones(4, bool))
    expected = inference.build_feature_extractor(BACKBONE, old, normalize=False)(images)
    assert_allclose(outputs.features[:, :32], expected, atol=1e-5)
    statistics, old_statistics = jax.device_get(updated["batch_stats"]), old["batch_stats"]
    np.testing.assert_equal(statistics["frozen_backbone_0"], old_statistics["backbone"])
    assert statistics["backbone"]["stem_norm"]["mean"].all()


def test_expansion_keeps_old_head_and_freezes_only_earlier_backbones(expansion_task):
    params = expansion.expand_weights(expansion_task, 32)["params"]
    assert params["head"].shape == (5, 64)
    assert_array_equal(params["head"][:3, :32], expansion_task.old["params"]["head"])
    frozen_names = {name for name in params if not expansion.is_unfrozen(name)}
    assert frozen_names == {"frozen_backbone_0", "frozen_attention_0"}


@pytest.mark.parametrize("name", ["wa", "bic", "der", "foster"])
def test_only_der_cannot_forget(name):
    config = CLASSIFIER_RESOLVER.resolve({"method": name, "backbone.name": "resnet10"})
    assert build_method(config).can_forget == (name != "der")
