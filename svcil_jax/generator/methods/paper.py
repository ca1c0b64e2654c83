"""The methods of Togo et al.: forget by Selective Amnesia, and learn by fine-tuning or EWC."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.generator.architectures.base import Architecture, flatten_images
from svcil_jax.generator.fisher import compute_fisher
from svcil_jax.generator.methods.base import Method, Phase, Task
from svcil_jax.generator.samplers import SurrogateSampler
from svcil_jax.losses.generative import ewc_penalty, selective_amnesia_loss
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, CombinedSampler, EpochSampler
from svcil_jax.training.step import Metrics


class EwcPenalty(struct.PyTreeNode):
    """The Fisher-weighted squared distance from frozen weights. The caller applies `weight`."""

    frozen_weights: ArrayTree
    fisher: ArrayTree
    weight: float

    def __call__(self, weights: ArrayTree) -> Array:
        return ewc_penalty(weights["params"], self.frozen_weights["params"], self.fisher)


class ElboLoss(struct.PyTreeNode):
    """The negative ELBO, summed over the batch, plus an optional EWC penalty."""

    architecture: Architecture
    ewc: EwcPenalty | None

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        targets = flatten_images(batch["image"])
        losses = self.architecture.compute_losses(weights, targets, batch["label"], key)
        loss = (batch["sample_mask"] * losses).sum()
        if self.ewc is None:
            return {"loss": loss}
        penalty = self.ewc(weights)
        return {"loss": loss + self.ewc.weight * penalty, "penalty": penalty}


class SelectiveAmnesiaLoss(struct.PyTreeNode):
    """Selective Amnesia (Heng and Soh, 2023), which replays samples of the frozen weights."""

    architecture: Architecture
    ewc: EwcPenalty
    replay_weight: float

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        surrogate, replay, teacher = batch["surrogate"], batch["replay"], self.ewc.frozen_weights
        samples = self.architecture.generate(teacher, replay["latent"], replay["label"])
        # One pass serves both. Interleaving makes a row's noise independent of the padding.
        targets = _interleave(flatten_images(surrogate["image"]), samples)
        labels = _interleave(surrogate["label"], replay["label"])
        losses = self.architecture.compute_losses(weights, targets, labels, key)
        losses = losses.reshape(-1, 2) * replay["sample_mask"][:, None]
        penalty = self.ewc(weights)
        factors = jnp.asarray(self.replay_weight), jnp.asarray(self.ewc.weight)
        loss = selective_amnesia_loss(losses[:, 0], losses[:, 1], penalty, *factors)
        return {"loss": loss, "penalty": penalty}


def _interleave(even_rows: Array, odd_rows: Array) -> Array:
    return jnp.stack([even_rows, odd_rows], 1).reshape(-1, *even_rows.shape[1:])


class PaperMethod(Method):
    """`finetune` and `ewc`, which differ only in whether learning has an EWC penalty."""

    needs_old_images = True
    uses_large_label_weights = False

    def initialize_weights(self, architecture: Architecture, images: np.ndarray) -> ArrayTree:
        return architecture.initialize_weights(self.config.seed)

    def build_learning_phase(self, task: Task, labels: np.ndarray) -> Phase:
        config, columns, ewc = self.config, {"image": task.images, "label": labels}, None
        if config.method == "ewc" and len(task.active_labels):
            ewc = self._build_ewc_penalty(task, config.learn.ewc)
        sampler = EpochSampler(columns, config.train.batch_size, task.draw_seed())
        return Phase(loss=ElboLoss(task.architecture, ewc), sampler=sampler)

    def build_forgetting_phase(self, task: Task, labels: np.ndarray) -> Phase:
        config, retained = self.config, np.setdiff1d(task.active_labels, labels)
        surrogate = SurrogateSampler(task.draw_seed(), labels, config.train.batch_size, task.images)
        replay = self._build_prior_sampler(task, retained if len(retained) else labels)
        ewc = self._build_ewc_penalty(task, config.forget.ewc)
        replay_weight = config.forget.replay if len(retained) else 0.0
        loss = SelectiveAmnesiaLoss(task.architecture, ewc, replay_weight)
        return Phase(loss=loss, sampler=CombinedSampler({"surrogate": surrogate, "replay": replay}))

    def compute_surrogate_targets(self, images: np.ndarray) -> np.ndarray:
        return images

    def _build_ewc_penalty(self, task: Task, weight: float) -> EwcPenalty:
        arguments = task.weights, task.active_labels, self.config.fisher.samples, self.config.seed
        fisher = task.cache.get_or_compute(compute_fisher, task.architecture, *arguments)
        return EwcPenalty(task.weights, fisher, weight)
