"""Tests of `IncrementalSVC`."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import InMemoryClassifier, make_features
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from svcil_jax import IncrementalSVC
from svcil_jax.classifier.memory import feature_bank

X, INDICES = make_features([30, 20, 30, 9], seed=1)
Y = np.array(["ant", "bee", "cat", "dragonfly"])[INDICES]
QUERIES = make_features([10] * 4, seed=2)[0]


@pytest.mark.filterwarnings("ignore")
def test_incremental_svc_passes_estimator_checks():
    results = check_estimator(IncrementalSVC(), on_fail=None, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_probabilities_match_default_classifier():
    expected = softmax(InMemoryClassifier().learn(X, INDICES).compute_logits(QUERIES), 1)
    assert_allclose(IncrementalSVC().fit(X, Y).predict_proba(QUERIES), expected, atol=5e-3)


@pytest.mark.parametrize("dtype", [str, object])
def test_partial_fit_in_any_order_matches_fit(dtype):
    estimator, y = IncrementalSVC(), Y.astype(dtype)
    task_indices = np.where(np.arange(len(Y)) % 7 == 0, 2, np.array([1, 2, 0, 1])[INDICES])
    for task_index in range(3):
        estimator.partial_fit(X[task_indices == task_index], y[task_indices == task_index])
    expected = IncrementalSVC().fit(X, y)
    assert estimator.classes_.tolist() == ["ant", "bee", "cat", "dragonfly"]
    assert_array_equal(estimator.predict_proba(QUERIES), expected.predict_proba(QUERIES))


def test_partial_fit_inserts_class_among_many(monkeypatch):
    monkeypatch.setattr(feature_bank, "ALL_PAIRS_LIMIT", feature_bank.NEIGHBOR_COUNT)
    x, y = make_features([6] * 48, seed=3)
    actual = IncrementalSVC().fit(x[y != 9], y[y != 9]).partial_fit(x[y == 9], y[y == 9])
    expected = IncrementalSVC().fit(x, y)
    assert_array_equal(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES))


@pytest.mark.parametrize("labels", ["bee", ["bee"], {"bee"}])
def test_remove_classes_matches_fit_without_them(labels):
    actual = IncrementalSVC().fit(X, Y).remove_classes(labels)
    expected = IncrementalSVC().fit(X[Y != "bee"], Y[Y != "bee"])
    assert_array_equal(actual.classes_, expected.classes_)
    assert_array_equal(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES))


def test_partial_fit_applies_changed_parameters_to_all_classes():
    estimator = IncrementalSVC().fit(X[:-1], Y[:-1])
    before = estimator.predict_proba(QUERIES)
    assert_array_equal(estimator.set_params(gamma=2).predict_proba(QUERIES), before)
    expected = IncrementalSVC(gamma=2).fit(X, Y).predict_proba(QUERIES)
    assert_array_equal(estimator.partial_fit(X[-1:], Y[-1:]).predict_proba(QUERIES), expected)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("remove_classes", [["bee", "eel"]], r"must be in classes_, got \['eel'\]"),
        ("remove_classes", [Y], "must leave at least 1 class"),
        ("partial_fit", [X[:2], [1, 1]], "Mix of label input types"),
        ("partial_fit", [X[:2, :5], Y[:2]], "has 5 features"),
    ],
)
def test_invalid_update_changes_nothing(method, arguments, message):
    estimator = IncrementalSVC().fit(X, Y)
    expected = estimator.predict_proba(QUERIES)
    with pytest.raises(ValueError, match=message):
        getattr(estimator, method)(*arguments)
    assert_array_equal(estimator.predict_proba(QUERIES), expected)


def test_unpickled_estimator_continues_and_clone_is_unfitted():
    estimator = IncrementalSVC(C=3).fit(X[:50], Y[:50])
    actual = pickle.loads(pickle.dumps(estimator)).partial_fit(X[50:], Y[50:])
    expected = clone(estimator).fit(X, Y)
    assert_array_equal(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES))
    with pytest.raises(NotFittedError):
        clone(estimator).remove_classes(["ant"])


def test_grid_search_selects_gamma_of_pipeline():
    pipeline, grid = make_pipeline(StandardScaler(), IncrementalSVC()), [100, 1]
    search = GridSearchCV(pipeline, {"incrementalsvc__gamma": grid}, scoring="neg_log_loss", cv=2)
    assert search.fit(X, Y).best_params_ == {"incrementalsvc__gamma": 1}
    assert np.mean(search.predict(QUERIES) == search.classes_.repeat(10)) > 0.8


def test_docs_example_predicts_remaining_classes():
    page = (Path(__file__).parents[1] / "docs/svm.md").read_text("utf-8")
    exec(page.split("```python")[2].split("```")[0], variables := {})
    predicted = variables["model"].classes_[variables["probabilities"].argmax(1)]
    assert predicted[[0, 1, 2, 4]].tolist() == [0, 1, 2, 4]
    assert 3 not in variables["model"].classes_
