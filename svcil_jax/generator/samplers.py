"""The random batch samplers that train a generator."""

from typing import Self

import numpy as np

from svcil_jax.generator.prior import LatentPrior
from svcil_jax.training.samplers import Batch, RandomSampler, RowSelection

_GROUP_SIZE = 32  # enough images of one class to estimate the moments of its latents


class PriorSampler(RandomSampler):
    """Samples latents from `prior`, each with a random element of `labels`."""

    labels: np.ndarray
    batch_size: int
    prior: LatentPrior

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        noise = rng.standard_normal((self.batch_size, self.prior.means.shape[1]), np.float32)
        labels = rng.choice(self.labels, self.batch_size)
        return {"latent": self.prior.transform_noise(noise, labels, rng), "label": labels}


class SurrogateSampler(RandomSampler):
    """Samples `images`, or noise if that is empty, each with a random element of `labels`."""

    labels: np.ndarray
    batch_size: int
    images: np.ndarray

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        images: RowSelection | np.ndarray
        if len(self.images):
            images = RowSelection(self.images, rng.integers(len(self.images), size=self.batch_size))
        else:
            images = sample_noise_images(rng, self.batch_size, self.images.shape[1:])
        return {"image": images, "label": rng.choice(self.labels, self.batch_size)}


class ClassGroupSampler(RandomSampler):
    """Samples groups of images of one class. All classes are equally frequent."""

    images: np.ndarray
    class_labels: np.ndarray
    class_indices: list[np.ndarray]  # for each class, the indices of its images
    batch_size: int

    @classmethod
    def create(cls, seed: int, images: np.ndarray, labels: np.ndarray, batch_size: int) -> Self:
        """Create a sampler of `images`, grouped by their `labels`."""
        class_labels = np.unique(labels)
        class_indices = [np.flatnonzero(labels == label) for label in class_labels]
        return cls(seed, images, class_labels, class_indices, batch_size)

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        group_count = max(self.batch_size // _GROUP_SIZE, 1)
        group_size = self.batch_size // group_count
        classes = np.resize(rng.permutation(len(self.class_labels)), group_count)
        indices = np.concatenate([rng.choice(self.class_indices[i], group_size) for i in classes])
        labels = self.class_labels[classes].repeat(group_size)
        return {"image": RowSelection(self.images, indices), "label": labels}


def sample_noise_images(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Sample `count` uint8 images of `shape` with uniformly distributed pixels."""
    return rng.integers(256, size=(count, *shape), dtype=np.uint8)
