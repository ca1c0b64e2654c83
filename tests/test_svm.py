"""Tests of the SVM solvers and predictor against scikit-learn and NumPy references."""

import sys
import types
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC as ReferenceSVC

from svcil_jax import SVC
from svcil_jax.errors import InputError
from svcil_jax.runtime.compile_time import get_compile_seconds
from svcil_jax.svm import batched, estimator, fit, predict
from svcil_jax.svm.config import SvmConfig
from svcil_jax.svm.margins import compute_boundary_distances
from svcil_jax.svm.parameters import SvmParameters, count_svm_bytes

JaxSVC = partial(SVC, backend="jax")  # The default solves small problems with libsvm.


def assert_matches_reference(x, y, x_test, sample_weight=None, backend="jax", **parameters):
    parameters = {"C": 10, "tol": 1e-5, "decision_function_shape": "ovo"} | parameters
    actual = SVC(backend=backend, **parameters).fit(x, y, sample_weight)
    expected = ReferenceSVC(**parameters).fit(x, y, sample_weight)
    assert actual.dual_coef_.dtype == np.float32  # The float64 fallback would bypass `backend`.
    np.testing.assert_allclose(
        actual.decision_function(x_test), expected.decision_function(x_test), atol=3e-3
    )
    assert np.mean(actual.predict(x_test) == expected.predict(x_test)) >= 0.995
    return actual, expected


@pytest.mark.parametrize("backend", ["jax", "sklearn", "auto"])
@pytest.mark.parametrize("class_sizes", [[60, 50], [40, 30, 50, 20], [300, 1, 5, 70]], ids=str)
def test_fit_matches_reference_decisions_and_attributes(class_sizes, backend):
    actual, expected = assert_matches_reference(*make_blobs(class_sizes), backend=backend)
    np.testing.assert_array_equal(actual.support_, expected.support_)
    np.testing.assert_array_equal(actual.n_support_, expected.n_support_)
    np.testing.assert_allclose(actual.support_vectors_, expected.support_vectors_, rtol=1e-6)
    np.testing.assert_allclose(actual.dual_coef_, expected.dual_coef_, atol=0.02)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=2e-3)


@given(
    class_sizes=st.lists(st.integers(1, 16), min_size=3, max_size=3),
    cost=st.sampled_from([0.01, 1, 100]),
    gamma=st.sampled_from(["scale", "auto", 0.02, 3.0]),
)
def test_fit_matches_reference_on_random_small_problems(class_sizes, cost, gamma):
    x, y, x_test = make_blobs(class_sizes, seed=sum(class_sizes))
    parameters = {"C": cost, "gamma": gamma, "tol": 1e-5, "decision_function_shape": "ovo"}
    with mock.patch.object(estimator, "is_ill_conditioned", return_value=False):
        actual = JaxSVC(**parameters).fit(x, y).decision_function(x_test)
    expected = ReferenceSVC(**parameters).fit(x, y).decision_function(x_test)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


@pytest.mark.parametrize("feature_count", [8, 200])
def test_small_problem_compiles_nothing(feature_count):
    x, y, x_test = make_blobs([30, 20, 25], feature_count, spread=0.3)
    compile_seconds = get_compile_seconds()
    assert_matches_reference(x, y, x_test, backend="auto")
    assert get_compile_seconds() == compile_seconds


def test_fit_decomposes_class_above_max_size():
    assert_matches_reference(*make_blobs([batched.MAX_CLASS_SIZE + 900, 400, 3], spread=0.5))


def test_fit_matches_reference_on_slowly_converging_pair():
    x, y, x_test = make_blobs([300, 500], features=3, spread=0.5)
    actual, expected = (cls(C=1000).fit(x, y) for cls in (JaxSVC, ReferenceSVC))
    assert expected.n_iter_[0] > 20 * len(x)
    assert np.mean(actual.predict(x_test) == expected.predict(x_test)) >= 0.995


def test_compute_pair_decisions_avoids_cancellation():
    x, _, x_test = make_blobs([8000], features=2)
    vectors = np.vstack([x, x + 1e-4]).astype(np.float32)
    coefficients = np.repeat(np.float32([[300], [-300]]), 8000, axis=0)
    svm = SvmParameters(vectors, np.array([8000, 8000]), coefficients, np.zeros(1), np.float32(0.1))
    expected = rbf_kernel(x_test, vectors.astype(float), 0.1) @ coefficients.astype(float)
    np.testing.assert_allclose(predict.compute_pair_decisions(svm, x_test), expected, atol=0.1)


def test_fit_supports_multiple_padded_sizes(monkeypatch):
    monkeypatch.setattr(
        batched, "_choose_padded_sizes", lambda counts, *_: np.where(counts > 16, 64, 16)
    )
    assert_matches_reference(*make_blobs([5, 60, 12, 40, 50]))


def test_choose_padded_sizes_balances_padding_and_compilation(monkeypatch):
    monkeypatch.setattr(batched, "is_cpu_backend", lambda: True)
    assert set(batched._choose_padded_sizes(np.array([50, 5, 20]), 64)) == {64}
    class_sizes = batched._choose_padded_sizes(np.array([1000] * 10 + [20] * 200), 512)
    assert set(class_sizes) == {1024, 20}


def test_fit_matches_reference_with_many_classes():
    assert_matches_reference(*make_blobs([4] * 70, features=16))


@pytest.mark.parametrize("backend", ["jax", "sklearn"])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.1, 2: 5}], ids=["balanced", "explicit"])
def test_fit_applies_class_and_sample_weights(class_weight, backend):
    x, y, x_test = make_blobs([40, 30, 50, 20], spread=0.5)
    weights = np.random.default_rng(0).uniform(0.01, 2, len(x))
    assert_matches_reference(x, y, x_test, weights, backend, class_weight=class_weight, C=1)


def test_fit_excludes_rows_with_zero_weight():
    x, y, x_test = make_blobs([40, 30, 50, 20])
    sample_mask = np.arange(len(x)) % 3 > 0
    actual, _ = assert_matches_reference(x, y, x_test, sample_mask * 1.0, gamma=0.1)
    assert sample_mask[actual.support_].all()


def test_fit_accepts_duplicate_rows_with_conflicting_labels():
    x, y, x_test = make_blobs([30, 25])
    assert_matches_reference(np.vstack([x, x]), np.r_[y, 1 - y[:10], y[10:]], x_test)


def test_fit_terminates_with_tolerance_below_float32_resolution():
    assert_matches_reference(*make_blobs([60, 50]), tol=1e-12)


@pytest.mark.parametrize("break_ties", [False, True])
def test_predict_resolves_ties_like_reference(break_ties):
    x, y, x_test = make_blobs([40, 30, 50, 20], spread=0.2)
    actual, expected = assert_matches_reference(
        x, y, x_test, decision_function_shape="ovr", break_ties=break_ties
    )
    votes = np.sort(expected.decision_function(x_test).round())
    tie_mask = votes[:, -1] == votes[:, -2]
    assert tie_mask.sum() > 5
    np.testing.assert_array_equal(
        actual.predict(x_test[tie_mask]), expected.predict(x_test[tie_mask])
    )


def test_predict_classes_assigns_zero_decision_to_second_class():
    zeros = [np.zeros(shape, np.float32) for shape in [(2, 3), (2, 1), (1,)]]
    svm = SvmParameters(zeros[0], np.array([1, 1]), zeros[1], zeros[2], np.float32(1))
    assert predict.predict_classes(svm, np.ones((1, 3))).tolist() == [1]


def test_predict_matches_reference_on_digits(digits):
    x, x_test = (split.images.reshape(-1, 64) for split in digits[:2])
    actual, expected = (
        cls(C=10).fit(x, digits.train.labels).predict(x_test) for cls in (JaxSVC, ReferenceSVC)
    )
    assert np.mean(actual == expected) >= 0.995


def test_fit_svm_accepts_single_class():
    svm, support = fit.fit_svm(np.eye(3), np.zeros(3, int), SvmConfig())
    assert len(support) == 0
    assert predict.predict_classes(svm, np.eye(3)).tolist() == [0, 0, 0]


def test_to_arrays_round_trips_through_stored_keys():
    expected = SvmParameters(*(np.full(2, value) for value in range(5)))
    arrays = expected.to_arrays()
    assert list(arrays) == ["vectors", "counts", "coefficients", "intercepts", "gamma"]
    actual = SvmParameters.from_arrays(dict(sorted(arrays.items())))
    np.testing.assert_array_equal(actual, expected)


def test_count_svm_bytes_matches_fitted_arrays():
    x, y, _ = make_blobs([40, 30, 50, 20])
    svm, support = fit.fit_svm(x.astype(np.float32), y, SvmConfig())
    assert sum(array.nbytes for array in svm) == count_svm_bytes(len(support), 4, 8)


def test_compute_boundary_distances_matches_formula():
    x, y, _ = make_blobs([40, 30, 50, 20], spread=0.5)
    svm, support = fit.fit_svm(x, y, SvmConfig(C=2, gamma=0.1, tol=1e-5))
    expected = np.full(len(x), np.inf)
    for pair in zip(*np.triu_indices(4, 1), strict=True):
        pair_mask = np.isin(y, pair)
        binary = ReferenceSVC(C=2, gamma=0.1, tol=1e-6).fit(x[pair_mask], y[pair_mask])
        beta = binary.dual_coef_[0]
        norm = np.sqrt(beta @ rbf_kernel(binary.support_vectors_, gamma=0.1) @ beta)
        expected[pair_mask] = np.minimum(
            expected[pair_mask], abs(binary.decision_function(x[pair_mask])) / norm
        )
    distances, _ = compute_boundary_distances(svm, 1e-5)
    np.testing.assert_allclose(distances, expected[support], atol=1e-3)


def test_compute_boundary_distances_is_equal_for_free_vectors():
    svm, _ = fit.fit_svm(*make_blobs([60, 50], spread=0.5)[:2], SvmConfig(C=2))
    distances, coefficients = compute_boundary_distances(svm, 1e-3)
    np.testing.assert_array_equal(coefficients, abs(svm.coefficients[:, 0]))
    assert (coefficients < 2).sum() > 10
    assert len(set(distances[coefficients < 2])) == 1


def mock_cuml(monkeypatch, sign):
    """Install a mock of cuML's binary SVC that multiplies scikit-learn's solution by `sign`."""

    class MockSvc:
        def __init__(self, *, C, kernel, gamma, tol, output_type, cache_size):
            assert 1 <= cache_size < 2
            assert output_type == "numpy"
            assert isinstance(gamma, float)
            self.reference = ReferenceSVC(C=C, kernel=kernel, gamma=gamma, tol=tol)

        def fit(self, x, y, sample_weight):
            assert x.dtype == np.float32
            assert len(set(y)) == 2
            fitted = self.reference.fit(x, y, sample_weight)
            assert devices == [0]
            self.support_ = fitted.support_.astype("i4")
            self.dual_coef_ = sign * fitted.dual_coef_.astype("f4")
            self.intercept_ = sign * fitted.intercept_.astype("f4")

    devices = []
    cuda = types.SimpleNamespace(Device=lambda index: nullcontext(devices.append(index)))
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "cuml.svm", types.SimpleNamespace(SVC=MockSvc))
    monkeypatch.setattr(fit, "find_spec", lambda _: True)


def test_cuml_backend_matches_reference(monkeypatch):
    mock_cuml(monkeypatch, 1)
    assert_matches_reference(*make_blobs([40, 30, 50, 20]), backend="cuml")


def test_cuml_backend_rejects_inverted_sign(monkeypatch):
    mock_cuml(monkeypatch, -1)
    with pytest.raises(InputError, match="differ from the JAX solver's"):
        SVC(backend="cuml").fit(*make_blobs([40, 30, 50, 20])[:2])


def test_resolve_backend_reports_missing_cuml(monkeypatch):
    monkeypatch.setattr(fit, "find_spec", lambda _: None)
    assert fit.resolve_backend("auto") == "jax"
    with pytest.raises(InputError, match="not installed"):
        fit.resolve_backend("cuml")


@pytest.mark.parametrize("backend", ["jax", "auto"])
def test_fit_accepts_offset_beyond_float32_resolution(backend):
    x, y, x_test = make_blobs([60, 50])
    actual = SVC(C=10, backend=backend).fit(x + 1e9, y).decision_function(x_test + 1e9)
    np.testing.assert_allclose(
        actual, ReferenceSVC(C=10).fit(x, y).decision_function(x_test), atol=0.01
    )


def test_fit_accepts_kernel_narrower_than_data_range():
    x, y, x_test = make_blobs([60, 50])
    for points in x, x_test:
        points[::2] += 500
    assert_matches_reference(x, y, x_test, gamma=0.1)


def test_fit_reuses_compiled_solver_for_small_problems():
    JaxSVC().fit(*make_blobs([5, 5], features=2)[:2])
    program_count = batched._run_batched_smo._cache_size()
    for class_sizes, feature_count in ([3, 60, 7], 30), ([20] * 6, 5):
        JaxSVC().fit(*make_blobs(class_sizes, feature_count)[:2])
    assert batched._run_batched_smo._cache_size() == program_count
