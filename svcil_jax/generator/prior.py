"""The class-conditional prior: a Gaussian mixture for each label, or N(0, I) if it has none."""

import warnings
from typing import Self

import numpy as np
from flax import struct
from scipy.cluster.vq import kmeans2, vq

from svcil_jax.storage.store import ArrayTree

# A component summarizes at least this many images, unless its class has fewer.
MIN_COMPONENT_SIZE = 50


class LatentPrior(struct.PyTreeNode):
    """The Gaussian components of all labels, with one row for each component.

    Attributes:
        labels: The label index that a component belongs to.
        counts: The number of images that it was fitted to, which is its relative weight.
        means: Its mean.
        factors: The lower Cholesky factor of its covariance. Stored as float16.
    """

    labels: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_arrays(cls, kept: ArrayTree, latent_size: int) -> Self:
        """Read the prior from a model's `kept` arrays, which may have none."""
        if not (arrays := kept.get("prior")):
            indices, means = np.zeros(0, np.int32), np.zeros((0, latent_size), np.float32)
            return cls(indices, indices, means, np.zeros((0, latent_size, latent_size), np.float32))
        factors = arrays["factors"].astype(np.float32)
        return cls(arrays["labels"], arrays["counts"], arrays["means"], factors)

    def to_arrays(self) -> ArrayTree:
        """Return the entries to add to a model's `kept` arrays."""
        arrays = {"labels": self.labels, "counts": self.counts, "means": self.means}
        arrays["factors"] = self.factors.astype(np.float16)
        return {"prior": arrays} if len(self.labels) else {}

    def remove_labels(self, labels: np.ndarray) -> Self:
        """Return this prior without the components of `labels`."""
        mask = ~np.isin(self.labels, labels)
        return self.replace(**{name: array[mask] for name, array in vars(self).items()})

    def append(self, others: list[Self]) -> Self:
        """Return this prior with the components of `others` after its own."""
        arrays = {name: [vars(prior)[name] for prior in (self, *others)] for name in vars(self)}
        return self.replace(**{name: np.concatenate(parts) for name, parts in arrays.items()})

    def transform_noise(
        self, noise: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Convert standard normal samples to samples of the prior.

        Args:
            noise: One row for each sample. Scaling it scales every component about its mean.
            labels: The label of each row.
            rng: Selects the components. Nothing is drawn for a label that has none.

        Returns:
            The latents, with the shape and dtype of `noise`.
        """
        latents = noise.copy()
        for label in np.intersect1d(labels, self.labels):
            rows, components = np.flatnonzero(labels == label), np.flatnonzero(self.labels == label)
            counts = self.counts[components]
            choices = rng.choice(components, len(rows), p=counts / counts.sum())
            for component in np.unique(choices):
                selected = rows[choices == component]
                deviations = noise[selected] @ self.factors[component].T
                latents[selected] = self.means[component] + deviations
        return latents


def fit_class_prior(
    label: int, mean: np.ndarray, log_variance: np.ndarray, max_component_count: int, seed: int
) -> LatentPrior:
    """Fit a mixture to the aggregate posterior of one class.

    Args:
        label: The class's label index.
        mean: The posterior mean of each of its images.
        log_variance: The posterior log variance of each.
        max_component_count: The limit on the number of components.
        seed: Determines the clusters.

    Returns:
        One Gaussian for each k-means cluster, with the first two moments of its posteriors.
    """
    mean, variance = mean.astype(np.float64), np.exp(log_variance, dtype=np.float64)
    assignments = _assign_clusters(mean, max_component_count, seed)
    clusters, counts = np.unique(assignments, return_counts=True)
    means, factors = [], []
    for mask in assignments == clusters[:, None]:
        means.append(mean[mask].mean(0))
        centered = mean[mask] - means[-1]
        # The posterior variance makes the covariance positive definite.
        covariance = centered.T @ centered / len(centered) + np.diag(variance[mask].mean(0) + 1e-6)
        factors.append(np.linalg.cholesky(covariance))
    labels = np.full(len(counts), label, np.int32)
    moments = np.array(means, np.float32), np.array(factors, np.float32)
    return LatentPrior(labels, counts.astype(np.int32), *moments)


def _assign_clusters(points: np.ndarray, max_cluster_count: int, seed: int) -> np.ndarray:
    """Return each point's k-means cluster. Clusters below MIN_COMPONENT_SIZE are dissolved."""
    cluster_count = min(max_cluster_count, max(len(points) // (2 * MIN_COMPONENT_SIZE), 1))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about empty clusters
        centers, _ = kmeans2(points, cluster_count, iter=15, minit="points", rng=seed)
    while True:
        assignments = vq(points, centers)[0]
        sizes = np.bincount(assignments, minlength=len(centers))
        if len(centers) == 1 or sizes.min() >= MIN_COMPONENT_SIZE:
            return assignments
        centers = np.delete(centers, sizes.argmin(), 0)
