"""Tests of the feature bank and the head with more classes than a class has neighbors."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from helpers import FEATURE_SIZE, InMemoryClassifier, make_features
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.svm import SVC

from svcil_jax.classifier.features import dequantize_features, quantize_features
from svcil_jax.classifier.heads import calibration, shortlist_scoring
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.memory import feature_bank
from svcil_jax.classifier.memory.class_neighbors import ClassNeighborSearch
from svcil_jax.classifier.memory.feature_bank import ALL_PAIRS_LIMIT, NEIGHBOR_COUNT
from svcil_jax.experiment.classification.metrics import compute_calibration_metrics
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor
from svcil_jax.storage.store import count_tree_bytes
from svcil_jax.svm.config import SvmConfig

CLASS_COUNT = 48
CLASS_SIZES = [1, 2, *[5, 8, 6, 7] * 11, 8, 8]
FEATURES, LABELS = make_features(CLASS_SIZES, seed=1, noise=1.2)
QUERIES, QUERY_LABELS = make_features([20] * CLASS_COUNT, seed=2, noise=1.2)

assert_trees_equal = partial(jax.tree.map, partial(assert_array_equal, strict=True))


@pytest.fixture(scope="module", autouse=True)
def lower_all_pairs_limit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_bank, "ALL_PAIRS_LIMIT", NEIGHBOR_COUNT)
        yield


@pytest.fixture(scope="module")
def joint():
    """A model that has learned all classes at once."""
    return InMemoryClassifier().learn(FEATURES, LABELS)


@pytest.fixture(scope="module")
def all_pairs():
    """The same model with an SVM for every pair, as formats 2 to 5 store it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_bank, "ALL_PAIRS_LIMIT", CLASS_COUNT)
        return InMemoryClassifier().learn(FEATURES, LABELS)


def copy_model(model):
    copy = InMemoryClassifier()
    copy.kept, copy.class_count = model.kept, model.class_count
    return copy


def learn_selected_classes(class_mask):
    row_mask = class_mask[LABELS]
    labels = (np.cumsum(class_mask, dtype=np.int32) - 1)[LABELS[row_mask]]
    return InMemoryClassifier().learn(FEATURES[row_mask], labels)


def search_neighbors(sums, keys, count):
    unknown, changed_mask = np.full((len(sums), 0), -1), np.ones(len(sums), bool)
    return ClassNeighborSearch(sums, keys).update_neighbors(
        unknown, changed_mask, count, NULL_MONITOR
    )


def test_neighbor_search_matches_sorted_cosines():
    sums = np.random.default_rng(0).integers(-500, 500, (300, 12))
    directions = dequantize_features(quantize_features(sums)).astype(np.float64)
    expected = np.sort(np.argsort(-directions @ directions.T, axis=1)[:, :6], axis=1)
    assert_array_equal(search_neighbors(sums, np.arange(300), 6), expected)


@given(st.integers(0, 999))
def test_neighbor_ties_do_not_depend_on_class_order(seed):
    rng = np.random.default_rng(seed)
    sums, keys, order = rng.integers(-1, 2, (40, 2)), rng.permutation(40), rng.permutation(40)
    actual = order[search_neighbors(sums[order], keys[order], 5)]
    assert_array_equal(np.sort(actual, axis=1), search_neighbors(sums, keys, 5)[order])


@given(st.integers(0, 999), st.sampled_from([1, 50]))
def test_neighbor_update_matches_new_search(seed, max_value):
    rng = np.random.default_rng(seed)
    (before, after), keys = rng.integers(-max_value, max_value + 1, (2, 60, 3)), rng.permutation(60)
    changed_mask = rng.random(60) < 0.05
    sums, previous = (
        np.where(changed_mask[:, None], after, before),
        search_neighbors(before, keys, 4),
    )
    previous[rng.random(previous.shape) < 0.02] = -1
    search = ClassNeighborSearch(sums, keys)
    actual = search.update_neighbors(previous, changed_mask, 4, NULL_MONITOR)
    assert_array_equal(actual, search_neighbors(sums, keys, 4))


def test_only_mutual_neighbors_have_svms(joint):
    bank = joint.bank
    lists = bank.rivals.tolist()
    expected = [[i, j] for i, row in enumerate(lists) for j in row if i < j and i in lists[j]]
    solved_mask = bank.sum_by_class(abs(bank.coefficients), np.float64) > 0
    assert bank.coefficients.shape == (len(LABELS), NEIGHBOR_COUNT)
    assert bank.pairs.list_pairs().tolist() == expected
    assert_array_equal(solved_mask, bank.pairs.pair_mask)


def test_neighbor_svms_match_scikit_learn(joint):
    bank, queries = joint.bank, dequantize_features(QUERIES[::40])
    kernel = np.exp(2 * (queries @ bank.points.T - 1))
    for first, second in bank.pairs.list_pairs()[::37]:
        row_mask = np.isin(bank.labels, [first, second])
        reference = SVC(C=10, gamma=1, tol=1e-6)
        reference.fit(bank.points[row_mask], bank.labels[row_mask] == first)
        column, other_column = np.argmax(bank.rivals[[first, second]] == [[second], [first]], 1)
        beta = bank.coefficients[
            row_mask, np.where(bank.labels == first, column, other_column)[row_mask]
        ]
        actual = kernel[:, row_mask] @ beta + bank.intercepts[first, column]
        assert_allclose(actual, reference.decision_function(queries), atol=3e-3)


def test_learning_in_steps_stores_same_arrays_as_learning_at_once(joint):
    deferred_mask = np.isin(np.arange(len(LABELS)), [4, 100, 101, 200])
    task_indices = np.where(deferred_mask, 3, np.digitize(LABELS, [NEIGHBOR_COUNT, 47]))
    model = InMemoryClassifier()
    for task_index in range(4):
        model.learn(FEATURES[task_indices == task_index], LABELS[task_indices == task_index])
    assert_trees_equal(model.kept, joint.kept)


@pytest.mark.parametrize("forgotten_count", [1, CLASS_COUNT - NEIGHBOR_COUNT])
def test_forgetting_stores_same_arrays_as_never_learning(joint, forgotten_count):
    class_mask = np.random.default_rng(0).permutation(CLASS_COUNT) >= forgotten_count
    actual = copy_model(joint).forget(class_mask)
    assert_trees_equal(actual.kept, learn_selected_classes(class_mask).kept)


def test_new_class_solves_few_pairs_and_reports_progress(joint, monkeypatch):
    monkeypatch.setattr(feature_bank, "solve_pairs", solve := Mock(wraps=feature_bank.solve_pairs))
    features, labels = make_features([0] * CLASS_COUNT + [8], seed=3)
    bank, monitor = (
        joint.bank.append_samples(features, np.arange(8, dtype="u8"), labels),
        Mock(Monitor),
    )
    bank.refit_pairs(SvmConfig(gamma=1), monitor, NEIGHBOR_COUNT)
    pairs = solve.call_args.args[2]
    assert set(pairs[:, 1]) == {CLASS_COUNT}
    completed = [
        call.args[0] for call in monitor.progress.mock_calls if call.args[1] == call.args[2]
    ]
    assert completed == ["neighboring classes", "binary SVMs"]


def test_model_with_all_pairs_keeps_them_until_it_changes(all_pairs):
    class_mask = np.arange(CLASS_COUNT) != 7
    assert "rivals" not in all_pairs.kept
    assert all_pairs.bank.pairs.is_complete
    actual = copy_model(all_pairs).forget(class_mask)
    assert_trees_equal(actual.kept, learn_selected_classes(class_mask).kept)


def test_shortlist_of_all_classes_matches_all_pairs_scorer(all_pairs, monkeypatch):
    monkeypatch.setattr(shortlist_scoring, "CANDIDATE_COUNT", CLASS_COUNT)
    bank, rows = all_pairs.bank, np.arange(0, len(LABELS), 2)
    names = "rivals", "coefficients", "intercepts"
    reversed_bank = replace(bank, **{name: getattr(bank, name)[:, ::-1] for name in names})
    assert not reversed_bank.pairs.is_complete
    actual, expected = (
        calibration.estimate_leave_one_out(b, WhitenedPrototypes.fit(bank), rows, 1)
        for b in (reversed_bank, bank)
    )
    jax.tree.map(partial(assert_allclose, atol=1e-3), actual, expected)


def test_shortlist_is_as_accurate_and_calibrated_as_all_pairs(joint, all_pairs):
    actual, expected = (softmax(m.compute_logits(QUERIES), 1) for m in (joint, all_pairs))
    log_losses = [
        compute_calibration_metrics(p, QUERY_LABELS)["log_loss"] for p in (actual, expected)
    ]
    assert np.mean(actual.argmax(1) == expected.argmax(1)) > 0.98
    assert log_losses[0] < 1.03 * log_losses[1]


@pytest.mark.parametrize("model_name", ["joint", "all_pairs"])
def test_leave_one_out_familiarity_excludes_row(request, model_name):
    bank, rows = request.getfixturevalue(model_name).bank, np.arange(20)
    logits, actual = calibration.estimate_leave_one_out(bank, WhitenedPrototypes.fit(bank), rows, 1)
    assert logits[0, 0] == -np.inf  # Class 0 has no other row.
    for row, label in enumerate(logits.argmax(1)):
        others = bank.points[(bank.labels == label) & (np.arange(len(LABELS)) != row)]
        kernel = np.exp(-np.square(others - bank.points[row]).sum(1))
        assert actual[row] == pytest.approx(np.sort(kernel)[-5:].mean(), abs=1e-5)


def test_pooling_logits_by_rank_preserves_logit_scale(monkeypatch):
    rng, labels = np.random.default_rng(0), np.zeros(60, int)
    logits = rng.normal(size=(60, 3000)).astype(np.float32)
    logits[:, 0] += 3
    actual = calibration._maximize_posterior(logits, labels)
    monkeypatch.setattr(calibration, "_pool_by_rank", lambda values: (values.astype(float), 1))
    assert actual == pytest.approx(calibration._maximize_posterior(logits, labels), rel=1e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_count_bytes_matches_stored_arrays(packed):
    model = InMemoryClassifier(**{"memory.bytes": 10**6, "memory.packed": packed})
    model.learn(FEATURES, LABELS)
    row_bytes, fixed_bytes = model.method.memory.count_bytes(CLASS_COUNT, (FEATURE_SIZE,))
    # No row is merged, so the sample counts are not stored.
    assert count_tree_bytes(model.kept) == len(LABELS) * (row_bytes - 4) + fixed_bytes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [128, 32, 32]),
        ({"memory.bytes": 10**9}, [128, 128, 128]),
        ({"memory.size": 10**6, "memory.rule": "boundary"}, [128, 129, 999]),
        ({"method": "svcil_paper", "memory.size": None}, [128, 129, 999]),
    ],
)
def test_neighbor_count_follows_memory_settings(monkeypatch, settings, expected):
    monkeypatch.setattr(feature_bank, "ALL_PAIRS_LIMIT", ALL_PAIRS_LIMIT)
    memory = InMemoryClassifier(**settings).method.memory
    assert [memory.count_neighbors(class_count) for class_count in (128, 129, 999)] == expected


def test_packing_restores_coefficients_of_neighbor_pairs(joint):
    bank = joint.bank.reduce_precision()
    actual = feature_bank.FeatureBank.from_arrays(bank.to_arrays(packed=True))
    assert_allclose(actual.coefficients, bank.coefficients, atol=bank.coefficients.max() / 127)
