"""Tests of the feature bank and the SVM heads of a frozen backbone, on synthetic features."""

from unittest.mock import Mock

import numpy as np
import pytest
from helpers import FEATURE_SIZE, InMemoryClassifier, make_features
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.svm import SVC

from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.heads.calibration import estimate_leave_one_out
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.memory import feature_bank
from svcil_jax.experiment.classification import metrics
from svcil_jax.svm.predict import compute_pair_decisions


def test_incremental_svms_match_scikit_learn_on_all_examples():
    features, labels = make_features([30, 20, 30, 9], seed=1)
    learner, deferred_mask = InMemoryClassifier(), np.arange(len(labels)) % 3 == 0
    for task_mask in (labels < 2) & ~deferred_mask, labels >= 2, (labels < 2) & deferred_mask:
        learner.learn(features[task_mask], labels[task_mask])
    reference = SVC(C=10, gamma=1, tol=1e-6, decision_function_shape="ovo")
    queries = dequantize_features(make_features([20] * 4, seed=2)[0])
    expected = reference.fit(dequantize_features(features), labels).decision_function(queries)
    assert_allclose(compute_pair_decisions(learner.bank.to_svm(1), queries), expected, atol=3e-3)


def test_only_stale_pairs_are_solved(monkeypatch):
    features, labels = make_features([20] * 4, seed=1)
    learner = InMemoryClassifier().learn(features[:60], labels[:60])
    solve_pairs = Mock(wraps=feature_bank.solve_pairs)
    monkeypatch.setattr(feature_bank, "solve_pairs", solve_pairs)
    learner.learn(features[60:], labels[60:]).learn(*make_features([0, 3], seed=2))
    learner.forget(np.array([True, False, True, True]))
    actual = [call.args[2].tolist() for call in solve_pairs.call_args_list]
    assert actual == [[[0, 3], [1, 3], [2, 3]], [[0, 1], [1, 2], [1, 3]]]


@pytest.mark.parametrize(("class_size", "min_recall"), [(1, 0.25), (2, 0.4), (5, 0.65), (20, 0.8)])
def test_balanced_head_recalls_small_classes_at_low_cost_to_large_ones(class_size, min_recall):
    task = make_features([class_size] * 2 + [120] * 6, seed=3)
    balanced = InMemoryClassifier().learn(*task).compute_recalls(8)
    voting = (
        InMemoryClassifier(method="svcil_paper", **{"memory.size": None})
        .learn(*task)
        .compute_recalls(8)
    )
    assert balanced[:2].mean() > max(min_recall, voting[:2].mean() + 0.1)
    assert balanced[2:].mean() > voting[2:].mean() - 0.025


@pytest.mark.parametrize("noise", [1.6, 2.5, 3.5])
def test_balanced_head_is_calibrated_at_every_noise_level(noise):
    learner = InMemoryClassifier().learn(*make_features([120] * 8, 4, noise))
    features, labels = make_features([300] * 8, 5, noise)
    actual = metrics.compute_calibration_metrics(
        softmax(learner.compute_logits(features), 1), labels
    )
    assert actual["calibration_error"] < 0.05


def test_leave_one_out_estimate_approximates_refitting():
    def compute_unscaled_logits(learner, rows):
        return learner.compute_logits(bank.features[rows]) / learner.kept["sharpness"]

    learner, rows = (
        InMemoryClassifier().learn(*make_features([30] * 3, seed=6)),
        np.arange(0, 90, 9),
    )
    bank, expected = learner.bank, []
    for row in rows:
        refitted = InMemoryClassifier().learn(
            np.delete(bank.features, row, 0), np.delete(bank.labels, row)
        )
        expected.append(compute_unscaled_logits(refitted, [row])[0])
    actual, _ = estimate_leave_one_out(bank, WhitenedPrototypes.fit(bank), rows, 1)
    in_sample = compute_unscaled_logits(learner, rows)
    assert abs(actual - expected).mean() < 0.3 * abs(in_sample - expected).mean()


def test_prototype_scores_match_whitened_cosines():
    features, labels = make_features([40, 25, 1], seed=7)
    bank = feature_bank.FeatureBank.create_empty(FEATURE_SIZE)
    bank = bank.append_samples(features, np.arange(66, dtype="u8"), labels)
    means = np.array([bank.points[labels == label].mean(0) for label in range(3)])
    residuals = bank.points - means[labels]
    scatter = residuals.T @ residuals
    ridge = np.trace(scatter) / FEATURE_SIZE * (0.5 + 2 * FEATURE_SIZE / 63)
    whitening = np.linalg.inv(np.linalg.cholesky(scatter + ridge * np.eye(FEATURE_SIZE))).T
    points, means = bank.points @ whitening, means @ whitening
    rms_norm = np.sqrt(np.square(points).sum(1).mean())
    expected = points @ means.T / np.linalg.norm(means, axis=1) / rms_norm
    assert_allclose(bank.points @ WhitenedPrototypes.fit(bank).directions.T, expected, atol=1e-4)


def test_familiarity_is_mean_kernel_of_five_nearest_class_examples():
    features, labels = make_features([30, 2], seed=8, noise=0.3)
    queries = np.vstack(
        [make_features(sizes, seed=9, noise=0.3)[0] for sizes in ([1, 1], [0, 0, 1])]
    )
    _, actual = InMemoryClassifier().learn(features, labels).predict(queries)
    points, queries = dequantize_features(features), dequantize_features(queries)
    for label in 0, 1:
        kernel = np.exp(-np.square(points[labels == label] - queries[label]).sum(1))
        assert actual[label] == pytest.approx(np.sort(kernel)[-5:].mean(), abs=1e-5)
    assert actual[2] < actual[:2].min() / 2  # The last query is of an unknown class.


def test_support_herding_selects_support_vectors_and_refits():
    task = make_features([120] * 4, seed=10, noise=1)
    uncapped = InMemoryClassifier().learn(*task).bank
    capped = (
        InMemoryClassifier(**{"memory.size": 80, "memory.rule": "support_herding"})
        .learn(*task)
        .bank
    )
    assert list(capped.row_counts) == [20] * 4
    assert np.isin(capped.hashes, uncapped.hashes[uncapped.support]).all()
    refitted = InMemoryClassifier().learn(capped.features, capped.labels.astype(np.int32)).bank
    actual = compute_pair_decisions(capped.to_svm(1), uncapped.points)
    expected = compute_pair_decisions(refitted.to_svm(1), uncapped.points)
    assert_allclose(actual, expected, atol=5e-3)


def test_svcil_paper_drops_excess_vectors_in_next_task():
    features, labels = make_features([30] * 3, seed=11)
    learner = InMemoryClassifier(**{"method": "svcil_paper", "memory.size": 12})
    learner.learn(features[:60], labels[:60])
    assert learner.metrics["memory_items"] == 12
    assert learner.metrics["excess_vectors"] > 20
    assert learner.learn(features[60:], labels[60:]).bank.row_counts[:2].max() <= 6


def test_calibration_metrics_match_formulas():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]])
    actual = metrics.compute_calibration_metrics(probabilities, np.array([0, 1, 1]))
    assert actual["log_loss"] == pytest.approx(-np.log(0.9 * 0.1 * 0.7) / 3)
    assert actual["calibration_error"] == pytest.approx((2 * 0.4 + 0.3) / 3)
