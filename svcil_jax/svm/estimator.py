"""The RBF SVM as a scikit-learn estimator."""

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from svcil_jax.svm.conditioning import is_ill_conditioned
from svcil_jax.svm.config import Backend, SvmConfig
from svcil_jax.svm.fit import fit_svm
from svcil_jax.svm.float64 import fit_small_svm, fit_svm_in_float64
from svcil_jax.svm.kernel import compute_scale_gamma
from svcil_jax.svm.parameters import SvmParameters, insert_empty_classes
from svcil_jax.svm.predict import compute_pair_decisions, count_votes, predict_classes

_MAX_DENSE_SIZE = 2**27  # In elements. A larger sparse matrix is fitted without densifying it.
# Under backend="auto", these sizes take less time on the host than a compiled program's first call.
_MAX_HOST_FIT_ROW_COUNT = 2000
_MAX_HOST_PREDICTION_SIZE = 2**25  # rows × support vectors × (features + classes)
# Other dtypes convert to the first: float32 would round integers above 2**24.
_INPUT_OPTIONS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


@dataclass(kw_only=True, eq=False, repr=False)
class SVC(ClassifierMixin, BaseEstimator):
    """`sklearn.svm.SVC(kernel="rbf")`, solved and evaluated by JAX in float32.

    Problems that are ill-conditioned in float32 are solved by libsvm and evaluated in float64.
    `backend` selects the solver, as `svm.backend` does. The other parameters and the fitted
    attributes have the same meaning as in scikit-learn.
    """

    C: float = 1.0
    kernel: str = "rbf"
    gamma: float | str = "scale"
    tol: float = 1e-3
    class_weight: dict[Hashable, float] | str | None = None
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    backend: Backend = "auto"

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "C": [Interval(Real, 0, None, closed="right")],
        "kernel": [StrOptions({"rbf"})],
        "gamma": [Interval(Real, 0, None, closed="left"), StrOptions({"scale", "auto"})],
        "tol": [Interval(Real, 0, None, closed="neither")],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "backend": [StrOptions(set(get_args(Backend)))],
    }

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit one binary SVM for each pair of classes.

        Args:
            X: Training rows, dense or sparse, of shape (rows, features).
            y: The label of each row.
            sample_weight: A factor on `C` for each row. Rows of weight 0 or less are excluded.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If an argument is invalid, or fewer than 2 classes have a positive weight.
        """
        self._validate_params()
        x, y = validate_data(self, X, y, **_INPUT_OPTIONS)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must contain at least 2 classes, got 1 class: {classes.tolist()}.")
        class_weight = compute_class_weight(self.class_weight, classes=classes, y=y)
        weights = _check_sample_weight(sample_weight, x, dtype=np.float64) * class_weight[labels]
        rows = np.flatnonzero(weights > 0)
        weighted_classes, labels = np.unique(labels[rows], return_inverse=True)
        if len(weighted_classes) < 2:
            raise ValueError(
                "sample_weight and class_weight must be positive for at least 2 classes, but are "
                f"zero or negative for all except {classes[weighted_classes].tolist()}. "
                "Give another class a positive weight."
            )

        if issparse(x) and x.shape[0] * x.shape[1] <= _MAX_DENSE_SIZE:
            x = x.toarray()
        gamma = self._resolve_gamma(x)  # From all rows, as in scikit-learn.
        if len(rows) < x.shape[0]:
            x, weights = x[rows], weights[rows]
        config = SvmConfig(C=self.C, gamma=gamma, tol=self.tol, backend=self.backend)
        needs_float64 = issparse(x) or is_ill_conditioned(x, labels, self.C * weights, gamma)
        if needs_float64:
            svm, support = fit_svm_in_float64(x, labels, config, weights)
        elif self.backend == "auto" and len(x) <= _MAX_HOST_FIT_ROW_COUNT:
            svm, support = fit_small_svm(x, labels, config, weights)
        else:
            svm, support = fit_svm(x, labels, config, weights)
        if len(weighted_classes) < len(classes):
            svm = insert_empty_classes(svm, np.isin(np.arange(len(classes)), weighted_classes))
        self.svm_, self.classes_, self.class_weight_ = svm, classes, class_weight
        self.support_ = rows[support].astype(np.int32)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict labels by one-vs-one voting.

        Args:
            X: Rows of shape (rows, features).

        Returns:
            The label of each row.

        Raises:
            ValueError: If `break_ties` is combined with `decision_function_shape="ovo"`.
        """
        x = self._validate_input(X)
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        if self.break_ties and len(self.classes_) > 2:
            return self.classes_[self._compute_ovr_scores(x).argmax(1)]
        return self.classes_[predict_classes(self._select_predictor(x), x)]

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Evaluate the decision function.

        Args:
            X: Rows of shape (rows, features).

        Returns:
            Scores of shape (rows,) for two classes. Otherwise (rows, classes) if
            `decision_function_shape` is "ovr", and (rows, pairs) if it is "ovo".
        """
        x = self._validate_input(X)
        if len(self.classes_) > 2 and self.decision_function_shape == "ovr":
            return self._compute_ovr_scores(x)
        svm = self._select_predictor(x)
        decisions = self._sign * compute_pair_decisions(svm, x).astype(np.float64)
        return decisions if len(self.classes_) > 2 else decisions[:, 0]

    @property
    def support_vectors_(self) -> np.ndarray:
        """The support vectors, grouped by class."""
        return self.svm_.vectors

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support vectors of each class."""
        return self.svm_.counts

    @property
    def dual_coef_(self) -> np.ndarray:
        """The dual coefficients, of shape (classes − 1, vectors)."""
        return self._sign * self.svm_.coefficients.T

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept of each class pair."""
        return self._sign * self.svm_.intercepts

    @property
    def _sign(self) -> int:
        # With two classes, scikit-learn negates libsvm's decision so that it favors the second.
        return -1 if len(self.classes_) == 2 else 1

    def _resolve_gamma(self, x: np.ndarray) -> float:
        if self.gamma == "scale":
            return compute_scale_gamma(x)
        return 1 / x.shape[1] if self.gamma == "auto" else float(self.gamma)

    def _validate_input(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "svm_")
        x = validate_data(self, X, reset=False, **_INPUT_OPTIONS)
        return x.toarray() if issparse(x) and not issparse(self.svm_.vectors) else x

    def _select_predictor(self, x: np.ndarray) -> SvmParameters:
        """Return the parameters, in float64 if the host evaluates `x` faster."""
        size = x.shape[0] * len(self.support_) * (x.shape[1] + len(self.classes_))
        is_small = self.backend == "auto" and size <= _MAX_HOST_PREDICTION_SIZE
        return self.svm_.cast_coefficients(np.float64) if is_small else self.svm_

    def _compute_ovr_scores(self, x: np.ndarray) -> np.ndarray:
        # The summed decisions are mapped into (−1/3, 1/3), so that they only break ties.
        svm = self._select_predictor(x)
        votes, sums = (values.astype(np.float64) for values in count_votes(svm, x))
        return votes + sums / (3 * (abs(sums) + 1))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
