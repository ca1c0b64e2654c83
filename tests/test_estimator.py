"""Tests of `SVC` against scikit-learn, including ill-conditioned and sparse inputs."""

from functools import partial

import numpy as np
import pytest
from helpers import make_blobs
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn.ensemble import BaggingClassifier
from sklearn.svm import SVC as ReferenceSVC
from sklearn.utils.estimator_checks import check_estimator

from svcil_jax import SVC
from svcil_jax.svm.conditioning import is_ill_conditioned


@pytest.fixture(params=["jax", "auto"])
def svc(request):
    """`SVC` with the JAX solver, and with the default, which is libsvm for a small problem."""
    return partial(SVC, backend=request.param)


def run_estimator_checks(estimator):
    """Return the names of the passed checks, and the exception of each failed check."""
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    return {r["check_name"] for r in results if r["status"] == "passed"} - set(failures), failures


@pytest.mark.filterwarnings("ignore")
def test_svc_passes_same_estimator_checks_as_reference(svc):
    expected, _ = run_estimator_checks(ReferenceSVC())
    actual, failures = run_estimator_checks(svc())
    assert len(expected) > 40
    assert not {name: failures.get(name, "not run") for name in expected - actual}


def append_column(x, values):
    return np.column_stack([x, np.broadcast_to(values, len(x))])


def replace_first_row(x, value):
    return np.vstack([np.full(x.shape[1], value), x[1:]])


# Each case is a transform of the training and test rows, and the estimator's parameters.
NUMERICAL_CASES = {
    "constant_column": (lambda x: append_column(x, 70_000), {}),
    "constant_column_float32": (lambda x: append_column(x, 70_000).astype(np.float32), {}),
    "small_gamma": (np.asarray, {"gamma": 1e-9}),
    "small_gamma_large_c": (np.asarray, {"gamma": 1e-9, "C": 1e9}),
    "zero_gamma": (np.asarray, {"gamma": 0}),
    "large_gamma": (np.asarray, {"gamma": 10}),
    "small_c": (np.asarray, {"C": 1e-9}),
    "infinite_c": (np.asarray, {"C": np.inf}),
    "outlier_1e5": (lambda x: replace_first_row(x, 1e5), {}),
    "outlier_1e20": (lambda x: replace_first_row(x, 1e20), {}),
    "outlier_1e20_fixed_gamma": (lambda x: replace_first_row(x, 1e20), {"gamma": 0.1}),
    "large_scale": (lambda x: x * 1e40, {}),
    "small_scale": (lambda x: x * 1e-40, {}),
    "unscaled_features": (lambda x: x * np.logspace(-3, 4, x.shape[1]), {}),
    "duplicate_rows": (lambda x: np.sign(x[:, :3]), {}),
    "uint8": (lambda x: (x * 10 + 128).astype(np.uint8), {}),
}


@pytest.mark.parametrize("class_sizes", [[30, 30], [30, 30, 30], [40, 25, 10]], ids=str)
@pytest.mark.parametrize("case", NUMERICAL_CASES)
def test_predict_matches_reference(svc, case, class_sizes):
    transform, parameters = NUMERICAL_CASES[case]
    x, y, x_test = make_blobs(class_sizes, spread=2)
    actual, expected = (
        cls(**parameters).fit(transform(x), y).predict(transform(x_test))
        for cls in (svc, ReferenceSVC)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shape", ["ovo", "ovr"])
@pytest.mark.parametrize("class_sizes", [[30, 20], [30, 20, 10]], ids=str)
def test_decision_function_matches_reference_in_float64(class_sizes, shape):
    x, y, x_test = make_blobs(class_sizes, spread=0.5)
    actual, expected = (
        cls(C=np.inf, tol=1e-8, decision_function_shape=shape).fit(x, y).decision_function(x_test)
        for cls in (SVC, ReferenceSVC)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_predict_separates_close_classes_despite_distant_class(svc):
    x, y, _ = make_blobs([30, 30, 30], spread=2)
    x[y == 2] += 1e5
    np.testing.assert_array_equal(svc().fit(x, y).predict(x), y)


@pytest.mark.parametrize("value", [1e20, -1e38, 1e300])
@pytest.mark.parametrize("offset", [0, 500])
def test_decision_function_accepts_outlier_row(svc, value, offset):
    x, y, x_test = make_blobs([40, 25, 10])
    x[::2] += offset  # Selects the kernel's subtraction branch.
    actual, expected = (
        cls(gamma=0.1, tol=1e-5).fit(x, y).decision_function(replace_first_row(x_test[:20], value))
        for cls in (svc, ReferenceSVC)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("cost", [1, np.inf])
def test_fit_preserves_large_integers(svc, cost):
    x, y, x_test = make_blobs([30, 30, 30], spread=2)
    x, x_test = ((rows * 10).astype(np.int64) for rows in (x, x_test))
    actual = svc(C=cost).fit(x + 10**12, y).predict(x_test + 10**12)
    np.testing.assert_array_equal(actual, ReferenceSVC(C=cost).fit(x, y).predict(x_test))


def test_fit_ignores_outlier_with_zero_weight(svc):
    x, y, x_test = make_blobs([30, 30, 30], spread=2)
    actual = svc(gamma=0.1).fit(replace_first_row(x, 1e20), y, np.arange(len(x)) > 0)
    expected = ReferenceSVC(gamma=0.1).fit(x[1:], y[1:])
    np.testing.assert_array_equal(actual.predict(x_test), expected.predict(x_test))


@pytest.mark.parametrize("break_ties", [False, True])
@pytest.mark.parametrize("cost", [1, np.inf])
@pytest.mark.parametrize("excluded_classes", [[0], [1], [3], [0, 2]], ids=str)
def test_predict_excludes_classes_with_zero_weight(svc, excluded_classes, cost, break_ties):
    x, y, x_test = make_blobs([20, 15, 25, 10])
    row_mask = ~np.isin(y, excluded_classes)
    parameters = {"C": cost, "gamma": 0.1, "tol": 1e-5, "break_ties": break_ties}
    actual = svc(**parameters).fit(x, y, row_mask)
    expected = ReferenceSVC(**parameters).fit(x[row_mask], y[row_mask])
    np.testing.assert_array_equal(actual.predict(x_test), expected.predict(x_test))
    np.testing.assert_array_equal(actual.support_, np.flatnonzero(row_mask)[expected.support_])
    assert actual.decision_function(x_test).shape == (len(x_test), 4)


def test_fit_rejects_single_weighted_class(svc):
    x, y, _ = make_blobs([5, 5, 5])
    with pytest.raises(ValueError, match=r"all except \[1\]"):
        svc().fit(x, y, y == 1)


def test_bagging_with_rare_class_matches_reference(svc):
    x, y, x_test = make_blobs([30, 30, 1], spread=2)
    actual, expected = (
        BaggingClassifier(cls(tol=1e-5), random_state=0).fit(x, y) for cls in (svc, ReferenceSVC)
    )
    assert any(member.n_support_[2] == 0 for member in actual.estimators_)
    np.testing.assert_array_equal(actual.predict_proba(x_test), expected.predict_proba(x_test))


@pytest.mark.parametrize("cost", [0.1, 10, 1000])
@pytest.mark.parametrize("feature_count", [8, 512])
def test_is_ill_conditioned_accepts_unit_length_features(feature_count, cost):
    x, y, _ = make_blobs([50] * 20, feature_count)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    assert not is_ill_conditioned(x, y, np.full(len(x), cost), gamma=1)


def test_predict_matches_reference_with_balanced_group_column(svc):
    x, y, _ = make_blobs([40, 40], spread=2)
    order = np.argsort(y, kind="stable")
    x, y = append_column(x[order], 70_000 * (np.arange(len(x)) % 20)), y[order]
    actual, expected = (cls().fit(x, y).predict(x) for cls in (svc, ReferenceSVC))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("matrix_type", [csr_array, csr_matrix])
def test_fit_preserves_sparsity_of_wide_matrix(matrix_type):
    x, y, x_test = make_blobs([300, 200, 100])
    x, x_test = matrix_type(x), matrix_type(x_test)
    for matrix in x, x_test:
        matrix.resize(matrix.shape[0], 2**20)
    actual, expected = (cls(tol=1e-6).fit(x, y) for cls in (SVC, ReferenceSVC))
    assert set(SVC().fit(x, y, y != 1).predict(x_test)) == {0, 2}
    assert issparse(actual.support_vectors_)
    np.testing.assert_array_equal(actual.predict(x_test), expected.predict(x_test))
    np.testing.assert_array_equal(
        actual.predict(x_test[:2].toarray()), expected.predict(x_test[:2].toarray())
    )


def test_is_ill_conditioned_accepts_many_overlapping_classes():
    x, y, _ = make_blobs([200] * 100, features=2)
    assert not is_ill_conditioned(x, y, np.ones(len(x)), gamma=0.25)
