"""FeCAM (Goswami et al., 2023): Mahalanobis distances under each class's correlation matrix."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.heads.base import scorer
from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.config.fields import Settings, dump_config
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree

_LOGIT_SCALE = 50  # It changes no label.
_FEW_SHOT_SHRINKAGE = 100


class Fecam(Settled):
    """Accumulates each class's first and second moments, and scores by Mahalanobis distance."""

    reads = ["fecam"]

    def get_defaults(self) -> Settings:
        # Only an experiment's config has `protocol.shots`. Its model gets the resolved value.
        is_few_shot = dump_config(self.config).get("protocol.shots") is not None
        return {"fecam.shrinkage": _FEW_SHOT_SHRINKAGE} if is_few_shot else {}

    def sums(self, features: np.ndarray) -> ArrayTree:
        points = _apply_tukey_transform(features.astype(np.float64), self._power)
        return {"counts": len(points), "sums": points.sum(0), "products": points.T @ points}

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        means = kept["sums"] / kept["counts"][:, None].astype(np.float64)
        precisions = [
            self._compute_precision(products / count - np.outer(mean, mean)).astype(np.float32)
            for products, count, mean in zip(kept["products"], kept["counts"], means, strict=True)
        ]
        power = np.float32(self._power)
        return scorer(_compute_logits, normalize_rows(means), np.array(precisions), shared=(power,))

    def _compute_precision(self, covariance: np.ndarray) -> np.ndarray:
        """Shrink toward the mean variance and covariance, scale to a unit diagonal, and invert."""
        config, is_trained, size = self.config.fecam, self.trainer.is_trainable, len(covariance)
        off_diagonal = is_trained if config.off_diagonal is None else config.off_diagonal
        diagonal_mask, shrunk = np.eye(size, dtype=bool), covariance
        for _ in range(config.shrinkage_passes or (2 if is_trained else 1)):
            mean_covariance = shrunk.mean(where=~diagonal_mask) if off_diagonal else 0
            target = np.where(diagonal_mask, np.trace(shrunk) / size, mean_covariance)
            shrunk = shrunk + config.shrinkage * target
        # The covariance of a class of one example is zero; this term makes it isotropic.
        shrunk = shrunk + 1e-4 / size * np.eye(size)
        deviations = np.sqrt(np.diag(shrunk))
        return np.linalg.inv(shrunk / np.outer(deviations, deviations))

    @property
    def _power(self) -> float:
        return self.config.fecam.power or (0.5 if self.trainer.is_trainable else 1)


def _apply_tukey_transform[T: (np.ndarray, Array)](features: T, power: float | Array) -> T:
    """Raise the magnitudes to `power`, keep the signs, and restore unit length."""
    points = features.__array_namespace__().sign(features) * abs(features) ** power
    return points / (points * points).sum(1, keepdims=True).clip(1e-24) ** 0.5


def _compute_logits(features: Array, means: Array, precisions: Array, power: Array) -> Array:
    offsets = _apply_tukey_transform(features, power) - means[:, None]
    return -_LOGIT_SCALE * (jnp.matmul(offsets, precisions) * offsets).sum(-1).T
