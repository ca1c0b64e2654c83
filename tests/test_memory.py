"""Tests of the memories: merging, packing, whitening, drift compensation and serialization."""

from dataclasses import asdict, replace
from functools import partial

import jax
import numpy as np
import pytest
from helpers import FEATURE_SIZE, InMemoryClassifier, make_features
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.heads.calibration import fit_logit_scale
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.memory.bank_memory import FeatureBankMemory
from svcil_jax.classifier.memory.drift import DriftCompensatedMemory, DriftState
from svcil_jax.classifier.memory.drift_regression import is_drift_predictable, predict_drift
from svcil_jax.classifier.memory.exemplars import (
    HerdingMemory,
    SupportVectorMemory,
    SupportVectorState,
)
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.memory.merging import assign_clusters
from svcil_jax.classifier.memory.whitening import WhiteningTransform, count_whitening_bytes
from svcil_jax.classifier.methods.ranpac import GramMemory, GramState
from svcil_jax.classifier.task import ExemplarSet
from svcil_jax.storage.store import Store, count_tree_bytes
from svcil_jax.svm.predict import compute_pair_decisions


def build_same_cluster_mask(clusters):
    return clusters[:, None] == clusters


def make_embeddings(row_count=600, size=32):
    """Return anisotropic Gaussian embeddings of three classes, and their labels."""
    rng, labels = np.random.default_rng(0), np.arange(row_count) % 3
    offsets = rng.normal(size=(row_count, size)) * np.geomspace(0.3, 5, size)
    return (3 + rng.normal(size=(3, size))[labels] + offsets).astype(np.float32), labels


@given(st.integers(0, 99), st.integers(1, 30))
def test_assign_clusters_matches_ward_on_repeated_points(seed, cluster_count):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(30, 6)), rng.integers(1, 4, 30)
    linkage = ward(points.repeat(weights, 0))
    expected = fcluster(linkage, cluster_count, "maxclust")[np.cumsum(weights) - 1]
    actual = assign_clusters(points, weights, cluster_count)
    assert_array_equal(build_same_cluster_mask(actual), build_same_cluster_mask(expected))


def test_assign_clusters_merges_identical_points():
    assert len(set(assign_clusters(np.ones((9, 4)), np.ones(9), 3))) == 3


def test_merge_rule_counts_every_sample_and_outperforms_herding():
    features, labels = make_features([120] * 6, seed=1)
    merging = InMemoryClassifier(**{"memory.size": 24})
    for task_mask in labels < 3, labels >= 3:
        merging.learn(features[task_mask], labels[task_mask])
    bank, points = merging.bank, dequantize_features(features)
    assert list(bank.row_counts) == [4] * 6
    assert list(np.bincount(bank.labels, bank.sample_counts)) == [120] * 6
    for label in range(6):
        actual = bank.sample_counts * (bank.labels == label) @ bank.points
        expected = points[labels == label].mean(0)
        assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.99

    reference = SVC(C=10, gamma=1, tol=1e-6, decision_function_shape="ovo")
    expected = reference.fit(bank.points, bank.labels).decision_function(points)
    assert_allclose(compute_pair_decisions(bank.to_svm(1), points), expected, atol=3e-3)

    herding = InMemoryClassifier(**{"memory.size": 24, "memory.rule": "herding"}).learn(
        features, labels
    )
    assert merging.compute_recalls(6).mean() > herding.compute_recalls(6).mean() + 0.02


def test_fit_logit_scale_corrects_for_merged_rows():
    bank = InMemoryClassifier(**{"memory.size": 36}).learn(*make_features([36] * 4, seed=4)).bank
    unmerged = replace(bank, sample_counts=np.ones(36, np.int32))
    prototypes = WhitenedPrototypes.fit(bank)
    ratio = fit_logit_scale(bank, prototypes, 1) / fit_logit_scale(unmerged, prototypes, 1)
    assert ratio == pytest.approx(1 + 2 * (1 - 9 / 36) ** 2 / 3)


@pytest.mark.parametrize("feature_size", [FEATURE_SIZE, FEATURE_SIZE - 1])
def test_packing_preserves_decisions_and_is_idempotent(feature_size):
    reduced = (
        InMemoryClassifier().learn(*make_features([40, 25, 1], seed=2)).bank.reduce_precision()
    )
    bank = InMemoryClassifier().learn(reduced.features, reduced.labels).bank
    bank = replace(bank, features=bank.features[:, :feature_size])
    packed = FeatureBank.from_arrays(bank.to_arrays(packed=True))
    assert_array_equal(packed.features, bank.features)
    actual, expected = (compute_pair_decisions(b.to_svm(1), bank.points) for b in (packed, bank))
    assert_allclose(actual, expected, atol=0.02)
    repacked = FeatureBank.from_arrays(packed.to_arrays(packed=True))
    assert_array_equal(repacked.coefficients, packed.coefficients)


@pytest.mark.parametrize("rule", ["merge", "herding"])
def test_byte_cap_is_filled_and_packing_doubles_row_count(rule):
    features, labels = make_features([150] * 4, seed=3)
    row_counts = {}
    for packed in False, True:
        learner = InMemoryClassifier(
            **{"memory.bytes": 12000, "memory.packed": packed, "memory.rule": rule}
        )
        for task_mask in labels < 2, labels >= 2:
            learner.learn(features[task_mask], labels[task_mask])
            assert 11500 < count_tree_bytes(learner.kept) <= 12000
        row_counts[packed] = len(learner.bank.labels)
    assert row_counts[True] > 1.8 * row_counts[False]


def test_whitening_shrinks_principal_axes_and_is_invertible():
    embeddings, labels = make_embeddings()
    whitening = WhiteningTransform.fit(embeddings, labels, np.ones(len(labels)))
    points = whitening.transform(embeddings)

    def compute_within_class_variances(rows):
        means = np.array([rows[labels == label].mean(0) for label in range(3)])
        return np.linalg.eigvalsh(np.cov((rows - means[labels]).T, bias=True))

    before = compute_within_class_variances(embeddings)
    ridge = before.mean() * (0.3 + 32 / 597)
    expected = before * np.minimum((before[-8] + ridge) / (before + ridge), 1)
    assert_allclose(compute_within_class_variances(points * whitening.scale), expected, rtol=5e-3)
    assert abs(points.mean(0)).max() < 1e-5
    assert np.square(points).sum(1).mean() == pytest.approx(1)
    assert_allclose(whitening.inverse_transform(points), embeddings, atol=0.02)
    assert count_tree_bytes(whitening.to_arrays()) == count_whitening_bytes(32)


def test_predict_drift_generalizes_to_unobserved_class():
    before, labels = make_embeddings()
    drift = before @ np.random.default_rng(1).normal(0, 0.05, (32, 32)).astype("f4") + 1
    points = WhiteningTransform.fit(before, labels, np.ones(len(labels))).transform(before)
    actual = predict_drift(points[labels == 0], points[labels > 0], drift[labels > 0])
    assert abs(actual - drift[labels == 0]).mean() < 0.2 * abs(drift).mean()


@pytest.mark.parametrize(
    ("offset", "reference_count", "expected"), [(0.2, 100, True), (1, 100, False), (0, 15, False)]
)
def test_drift_is_predictable_from_many_nearby_references(offset, reference_count, expected):
    points, references = np.random.default_rng(0).normal(size=(2, 100, 16))
    assert is_drift_predictable(points - offset, references[:reference_count] + offset) == expected


def test_predict_drift_matches_ridge_plus_kernel_ridge():
    points, references = np.random.default_rng(0).normal(0, 0.5, (2, 200, 4)).astype("f4")
    drift = np.sin(3 * references)
    linear = Ridge((0.03 * 200 + 4) * max(references.var(0).mean(), 1 / 4)).fit(references, drift)
    kernel = KernelRidge(0.3, kernel="rbf", gamma=1)
    kernel.fit(normalize(references), drift - linear.predict(references))
    expected = linear.predict(points) + kernel.predict(normalize(points))
    assert_allclose(predict_drift(points, references, drift), expected, atol=1e-4)


@pytest.fixture(scope="module")
def memory_states():
    """By name, a memory and a state of it. Together they have every optional stored field."""
    rng, config, task = (
        np.random.default_rng(0),
        ClassifierConfig(),
        make_features([30] * 3, seed=11),
    )
    exemplars = ExemplarSet(rng.integers(256, size=(6, 4, 4, 1), dtype="u1"), np.arange(6) // 2)
    support = SupportVectorState(exemplars.images, exemplars.labels)
    merged = InMemoryClassifier(**{"memory.size": 12}).learn(*task).bank
    excess = InMemoryClassifier(**{"memory.size": 12, "method": "svcil_paper"}).learn(*task).bank
    assert merged.sample_counts.max() > 1
    assert not excess.exemplar_mask.all()
    packing = InMemoryClassifier(**{"memory.bytes": 3000}).learn(*task)
    whitening = WhiteningTransform.fit(*make_embeddings(), np.ones(600))
    drift = DriftState(bank=merged, whitening=whitening, example_count=90, exemplars=exemplars)
    gram = GramState(*(rng.standard_normal((count, 5), np.float32) for count in (4, 5, 3)))
    return {
        "merged_bank": (FeatureBankMemory(config), merged),
        "excess_bank": (FeatureBankMemory(config), excess),
        "packed_bank": (packing.method.memory, packing.bank),
        "exemplars": (HerdingMemory(config), exemplars),
        "svm": (SupportVectorMemory(config), replace(support, svm=excess.to_svm(0.5))),
        "no_svm": (SupportVectorMemory(config), support),
        "drift": (DriftCompensatedMemory(config), drift),
        "drift_features": (DriftCompensatedMemory(config), replace(drift, exemplars=None)),
        "gram": (GramMemory(config, extract_features=None), gram),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("merged_bank", "excess_bank", "packed_bank", "exemplars", "svm", "no_svm"),
        *("drift", "drift_features", "gram"),
    ],
)
def test_memory_state_survives_serialization(memory_states, tmp_path, name):
    memory, expected = memory_states[name]
    store = Store(tmp_path, "checkpoint")
    with store.acquire_write_lock():
        store.commit({}, memory.to_arrays(expected))
    actual = memory.from_arrays(store.load()[1])
    assert type(actual) is type(expected)
    jax.tree.map(partial(assert_array_equal, strict=True), asdict(actual), asdict(expected))
    assert memory.from_arrays({}) is None


def test_drift_memory_lists_exemplars_as_unmerged_samples(memory_states):
    memory, state = memory_states["drift"]
    samples = memory.list_samples(state)
    expected = [*state.bank.labels[state.bank.sample_counts == 1], *state.exemplars.labels]
    assert samples.labels[~samples.merged_mask].tolist() == expected
