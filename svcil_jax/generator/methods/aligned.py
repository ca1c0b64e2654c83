"""The `aligned` method: align each class's latents with its prior, and distill the old decoder."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.data.lazy_images import concatenate_images
from svcil_jax.generator.architectures.base import NOISE_MEAN, Architecture, flatten_images
from svcil_jax.generator.methods.base import Method, Phase, Task
from svcil_jax.generator.prior import fit_class_prior
from svcil_jax.generator.samplers import ClassGroupSampler
from svcil_jax.losses.classification import masked_mean
from svcil_jax.losses.generative import (
    alignment_loss,
    detail_loss,
    kl_to_prior,
    reconstruction_loss,
)
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, CombinedSampler
from svcil_jax.training.step import Loss, Metrics

_MAX_REPLAY_COUNT = 10_000  # generated samples that represent one class's earlier images
_REFERENCE_PIXEL_COUNT = 28 * 28  # the image size for which the KL weights were tuned


@dataclass(frozen=True, kw_only=True)
class AlignedState:
    """The arrays that `aligned` stores between tasks, with one row for each label.

    Attributes:
        image_counts: The number of images learned. Stored as "seen".
        surrogates: The uint8 image that a forgotten label generates, or zeros. Stored as "blanks".
    """

    image_counts: np.ndarray
    surrogates: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: ArrayTree, architecture: Architecture) -> Self:
        """Copy the stored `arrays`, which may be empty, and pad them for `architecture`."""
        counts = arrays.get("seen", np.zeros(0, np.int64))
        images = arrays.get("blanks", np.zeros((0, *architecture.image_shape), np.uint8))
        counts, images = (pad_rows(a, architecture.label_capacity).copy() for a in (counts, images))
        return cls(image_counts=counts, surrogates=images)

    def to_arrays(self, label_count: int) -> ArrayTree:
        """Return the arrays to store, without the padding after `label_count` rows."""
        return {"seen": self.image_counts[:label_count], "blanks": self.surrogates[:label_count]}


class AlignedElboLoss(struct.PyTreeNode):
    """The batch mean of reconstruction + β · per-image KL + the weighted optional terms.

    A term whose weight is None is not computed.
    """

    architecture: Architecture
    class_means: np.ndarray  # each label's flattened mean image
    beta: float
    alignment_weight: float | None
    detail_weight: float | None

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        targets, labels, mask = flatten_images(batch["image"]), batch["label"], batch["sample_mask"]
        # Without centering, the fastest way to align is to collapse latents permanently.
        inputs = targets - jnp.asarray(self.class_means)[labels]
        logits, mean, log_variance = self.architecture.autoencode(weights, inputs, labels, key)
        reconstruction = masked_mean(reconstruction_loss(logits, targets), mask)
        kl = masked_mean(kl_to_prior(mean, log_variance), mask)
        loss, metrics = (
            reconstruction + self.beta * kl,
            {"reconstruction": reconstruction, "kl": kl},
        )
        if self.alignment_weight is not None:
            losses = alignment_loss(mean, log_variance, (labels[:, None] == labels) & mask)
            metrics["alignment"] = masked_mean(losses, mask)
            loss += self.alignment_weight * metrics["alignment"]
        if self.detail_weight is not None:
            # Without the barrier, XLA recomputes the sigmoid for every difference.
            pixels = jax.lax.optimization_barrier((jax.nn.sigmoid(logits), targets))
            images = (rows.reshape(batch["image"].shape) for rows in pixels)
            metrics["detail"] = masked_mean(detail_loss(*images), mask)
            loss += self.detail_weight * metrics["detail"]
        return metrics | {"loss": loss}


class DecoderDistillationLoss(struct.PyTreeNode):
    """Matches the decoder to a teacher's output or, for a forgotten label, to its surrogate."""

    architecture: Architecture
    teacher_weights: ArrayTree
    surrogates: np.ndarray
    forgotten_mask: np.ndarray

    @classmethod
    def create(cls, task: Task, state: AlignedState, forgotten_labels: np.ndarray) -> Self:
        """Create the loss with `task.weights` as the teacher and the surrogates of `state`."""
        forgotten_mask = np.isin(np.arange(len(state.surrogates)), forgotten_labels)
        return cls(task.architecture, task.weights, state.surrogates, forgotten_mask)

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        latents, labels = batch["latent"], batch["label"]
        targets = jnp.where(
            jnp.asarray(self.forgotten_mask)[labels, None],
            flatten_images(jnp.asarray(self.surrogates)[labels]),
            self.architecture.generate(self.teacher_weights, latents, labels),
        )
        logits = self.architecture.decode(weights, latents, labels)
        return {"loss": masked_mean(reconstruction_loss(logits, targets), batch["sample_mask"])}


class WeightedLossSum(struct.PyTreeNode):
    """The loss of `batch["new"]` plus `old_weight` times the loss of `batch["old"]`."""

    new_loss: Loss
    old_loss: Loss
    old_weight: float

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        metrics = self.new_loss(weights, batch["new"], key)
        old_loss = self.old_loss(weights, batch["old"], key)["loss"]
        return metrics | {"loss": metrics["loss"] + self.old_weight * old_loss, "replay": old_loss}


class AlignedMethod(Method):
    """Learns and forgets classes without images of the other classes."""

    needs_old_images = False
    uses_large_label_weights = True

    def initialize_weights(self, architecture: Architecture, images: np.ndarray) -> ArrayTree:
        return architecture.initialize_weights(self.config.seed, _compute_mean_pixels(images))

    def build_learning_phase(self, task: Task, labels: np.ndarray) -> Phase:
        config, architecture = self.config, task.architecture
        state = AlignedState.from_arrays(task.kept, architecture)
        capacity = architecture.label_capacity
        state.image_counts[~np.isin(np.arange(capacity), task.active_labels)] = 0
        examples = _append_replay_samples(task, labels, state.image_counts)
        state.image_counts[:] += np.bincount(labels, minlength=capacity)
        state.surrogates[np.unique(labels)] = 0

        sampler = ClassGroupSampler.create(task.draw_seed(), *examples, config.train.batch_size)
        means = np.zeros((capacity, architecture.pixel_count), np.float32)
        for label, indices in zip(sampler.class_labels, sampler.class_indices, strict=True):
            means[label] = _compute_mean_pixels(sampler.images[indices])
        # The reconstruction loss is a sum over pixels, so the KL weights scale with their count.
        scale, align = architecture.pixel_count / _REFERENCE_PIXEL_COUNT, config.align
        term_weights = scale * align.weight or None, align.detail or None
        elbo = AlignedElboLoss(architecture, means, scale * align.beta, *term_weights)
        build_kept = partial(self._build_kept, task, state, sampler, means)
        old_labels = task.active_labels
        if not architecture.resets_labels_exactly:  # Otherwise no shared weight affects them.
            old_labels = np.union1d(old_labels, task.forgotten_labels)
        old_labels = np.setdiff1d(old_labels, labels)
        if not len(old_labels):
            return Phase(loss=elbo, sampler=sampler, build_kept=build_kept)
        distillation = DecoderDistillationLoss.create(task, state, task.forgotten_labels)
        old_weight = config.learn.replay * len(old_labels) / len(sampler.class_labels)
        loss = WeightedLossSum(elbo, distillation, old_weight)
        samplers = {"new": sampler, "old": self._build_prior_sampler(task, old_labels)}
        return Phase(loss=loss, sampler=CombinedSampler(samplers), build_kept=build_kept)

    def build_forgetting_phase(self, task: Task, labels: np.ndarray) -> Phase:
        state = AlignedState.from_arrays(task.kept, task.architecture)
        state.image_counts[labels] = 0
        state.surrogates[labels] = self.compute_surrogate_targets(task.images)
        surrogate = state.surrogates[labels[0]] if len(task.images) else None
        forgotten = task.forgotten_labels
        kept = state.to_arrays(task.label_count) | task.prior.remove_labels(labels).to_arrays()
        return Phase(
            loss=DecoderDistillationLoss.create(task, state, np.union1d(forgotten, labels)),
            sampler=self._build_prior_sampler(task, np.union1d(task.active_labels, forgotten)),
            weights=task.architecture.reset_labels(task.weights, labels, surrogate),
            build_kept=lambda weights: kept,
        )

    def compute_surrogate_targets(self, images: np.ndarray) -> np.ndarray:
        # Latents are independent of the sampled surrogate, so the optimal output is their mean.
        if not len(images):
            return np.full((1, *images.shape[1:]), NOISE_MEAN, np.uint8)
        return images.mean(0).astype(np.float32).round().astype(np.uint8)[None]

    def _build_kept(
        self,
        task: Task,
        state: AlignedState,
        examples: ClassGroupSampler,
        class_means: np.ndarray,
        weights: ArrayTree,
    ) -> ArrayTree:
        """Return the arrays to store after `learn`, with new priors for the classes it trained."""
        arrays, component_count = state.to_arrays(task.label_count), self.config.prior.components
        if not component_count:
            return arrays
        class_priors = []
        for label, indices in zip(examples.class_labels, examples.class_indices, strict=True):
            images, center = examples.images[indices], class_means[label]
            posteriors = task.architecture.compute_posteriors(weights, images, label, center)
            class_priors.append(
                fit_class_prior(label, *posteriors, component_count, task.draw_seed())
            )
        prior = task.prior.remove_labels(examples.class_labels).append(class_priors)
        return arrays | prior.to_arrays()


def _compute_mean_pixels(images: np.ndarray) -> np.ndarray:
    return images.mean(0).astype(np.float32).ravel() / 255


def _append_replay_samples(
    task: Task, labels: np.ndarray, image_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Extend the task's images and `labels` with generated samples of their known classes."""
    known_labels = np.intersect1d(task.active_labels, labels)
    if not len(known_labels):
        return task.images, labels
    replay_labels = known_labels.repeat(np.minimum(image_counts[known_labels], _MAX_REPLAY_COUNT))
    noise = task.rng.standard_normal((len(replay_labels), task.architecture.latent_size))
    latents = task.prior.transform_noise(noise, replay_labels, task.rng)
    samples = task.architecture.sample(task.weights, latents, replay_labels)
    return concatenate_images(task.images, samples), np.concatenate([labels, replay_labels])
