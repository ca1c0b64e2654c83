"""The default classifier's head as an in-memory scikit-learn estimator."""

import hashlib
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from svcil_jax.classifier.features import quantize_features
from svcil_jax.classifier.heads.svm import build_balanced_predictor, fit_balanced_head
from svcil_jax.classifier.memory.feature_bank import FeatureBank, choose_neighbor_count
from svcil_jax.classifier.predictor import Predictor
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.svm.config import Backend, SvmConfig

_INPUT_DTYPES = [np.float64, np.float32]


@dataclass(kw_only=True, eq=False, repr=False)
class IncrementalSVC(ClassifierMixin, BaseEstimator):
    """A calibrated RBF SVM for embeddings, which adds and removes classes exactly.

    It stores the direction of each row, at one byte per value, and ignores the row's length. The
    result depends only on the stored rows, and not on the calls that added and removed them.

    Attributes:
        C: The cost of a margin violation.
        gamma: The RBF kernel's gamma, for rows of unit length.
        tol: The solver's tolerance on the optimality conditions.
        backend: The solver, as for `svm.backend`.
        classes_: The sorted labels.
    """

    C: float = 10.0
    gamma: float = 1.0
    tol: float = 1e-3
    backend: Backend = "auto"

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        **{name: [Interval(Real, 0, None, closed="neither")] for name in ("C", "gamma", "tol")},
        "backend": [StrOptions(set(get_args(Backend)))],
    }

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Discard any earlier rows, and learn these. See `partial_fit`."""
        return self._add_rows(X, y, reset=True)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Add rows of known or new classes.

        Args:
            X: Rows of shape (rows, features).
            y: The label of each row.
            classes: Ignored. `classes_` always lists the classes that have rows.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If an argument is invalid, or `y` and `classes_` mix text and numbers.
        """
        return self._add_rows(X, y, reset=not hasattr(self, "classes_"))

    def remove_classes(self, labels: ArrayLike) -> Self:
        """Remove classes and their rows, as if they had never been learned.

        Args:
            labels: One label or several.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a label is unknown, or no class would remain. Nothing has changed then.
        """
        check_is_fitted(self)
        removed = set(labels if isinstance(labels, set) else np.ravel(labels).tolist())
        known = self.classes_.tolist()
        if unknown := removed.difference(known):
            raise ValueError(f"labels must be in classes_, got {sorted(unknown, key=str)}.")
        retained_mask = np.array([label not in removed for label in known])
        if not retained_mask.any():
            raise ValueError(
                f"labels must leave at least 1 class, got all {len(known)}. Call fit to start over."
            )
        return self._refit(self._bank.select_classes(retained_mask), self.classes_[retained_mask])

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label for each row of `X`."""
        indices = self.predict_log_proba(X).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the calibrated probabilities for `X`, with a column for each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the logarithm of `predict_proba` for `X`."""
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=_INPUT_DTYPES)
        logits, _ = self._predictor(quantize_features(x))
        return log_softmax(logits.astype(np.float64), axis=1)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return `predict_log_proba` for `X` or, with two classes, the second one's log odds."""
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _add_rows(self, X: ArrayLike, y: ArrayLike, *, reset: bool) -> Self:
        x, y = validate_data(self, X, y, reset=reset, dtype=_INPUT_DTYPES)
        check_classification_targets(y)
        if reset:
            bank, classes = FeatureBank.create_empty(x.shape[1]), np.unique(y)
        else:
            unique_labels(self.classes_, y)  # It rejects a mix of text and numbers.
            classes = np.union1d(self.classes_, y)
            positions = np.searchsorted(self.classes_, np.setdiff1d(classes, self.classes_))
            bank = self._bank.insert_classes(positions)
        features = quantize_features(x)
        bank = bank.append_samples(features, _hash_rows(features), np.searchsorted(classes, y))
        return self._refit(bank, classes)

    def _refit(self, bank: FeatureBank, classes: np.ndarray) -> Self:
        self._validate_params()
        config = SvmConfig(**self.get_params())
        if config != getattr(self, "_config", config):  # after `set_params`
            bank = bank.mark_stale()
        bank = bank.refit_pairs(config, NULL_MONITOR, choose_neighbor_count(bank.class_count))
        self._head = fit_balanced_head(bank, self.gamma)
        # The copy drops the cached float32 rows.
        self._bank, self._config, self.classes_ = replace(bank), config, classes
        self._build_predictor()
        return self

    def _build_predictor(self) -> None:
        chain = build_balanced_predictor(self._bank, float(self._config.gamma), self._head)
        self._predictor = Predictor.create(chain, len(self.classes_))

    def __getstate__(self) -> dict[str, Any]:
        # The predictor holds a second copy of the arrays, on this machine's devices.
        return {key: value for key, value in super().__getstate__().items() if key != "_predictor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "classes_"):
            self._build_predictor()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")


def _hash_rows(features: np.ndarray) -> np.ndarray:
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in features)
    return np.frombuffer(b"".join(digests), "<u8")
