"""IL2A (Zhu et al., 2021): class augmentation and semantic augmentation. It stores no image.

A mixture of two of the task's classes is a temporary class. Each old class is a Gaussian, whose
expected cross-entropy has a closed-form upper bound (Wang et al., 2019).
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier import inference, network
from svcil_jax.classifier.method_config.exemplar_free import Il2aConfig
from svcil_jax.classifier.methods.prototype_replay import (
    OldClasses,
    PrototypeReplay,
    apply_head,
    update_class_rows,
)
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.errors import InputError
from svcil_jax.losses.classification import masked_mean
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, EpochSampler
from svcil_jax.training.step import Metrics

_MIXTURE_COUNT = 4  # for each image
_BETA_CONCENTRATION, _MAX_FRACTION_OFFSET = 20, 0.1
_MAX_TASK_CLASS_COUNT = 1000  # The pair head has 1 GB of weights at this size and 512 features.


@struct.dataclass
class MixtureSampler(EpochSampler):
    """Adds the columns "partners", four permutations of the batch, and their "fractions"."""

    def __call__(self, step: int) -> Batch:
        batch, rng = super().__call__(step), np.random.default_rng([self.seed, step, 1])
        count = int(batch["sample_mask"].sum())
        partners = np.stack([rng.permutation(count) for _ in range(_MIXTURE_COUNT)], axis=1)
        fractions = rng.beta(_BETA_CONCENTRATION, _BETA_CONCENTRATION, partners.shape)
        fractions[abs(fractions - 0.5) > _MAX_FRACTION_OFFSET] = 0.5
        columns = {"partners": partners.astype(np.int32), "fractions": fractions.astype(np.float32)}
        return batch | {k: pad_rows(v, len(batch["sample_mask"])) for k, v in columns.items()}


def add_mixtures(batch: Batch) -> Batch:
    """Follow each row of `batch` with its mixtures. A mixture within one class is padding.

    Args:
        batch: Has the columns of `MixtureSampler`, and "task_label", the index of each image's
            class among the task's classes.

    Returns:
        The enlarged batch. Its column "pair" is the index of a mixture's pair of classes, or −1.
    """
    images, partners, labels = batch["image"][:, None], batch["partners"], batch["task_label"]
    fractions = batch["fractions"][..., None, None, None]
    mixtures = fractions * images + (1 - fractions) * batch["image"][partners]
    high, low = (pick(labels[:, None], labels[partners]) for pick in (jnp.maximum, jnp.minimum))
    sample_mask = batch["sample_mask"][:, None]
    columns = {
        "image": (images, mixtures),
        "label": (batch["label"][:, None],) * (1 + _MIXTURE_COUNT),
        "pair": (jnp.full_like(labels[:, None], -1), high * (high - 1) // 2 + low),
        "sample_mask": (sample_mask, sample_mask & (high != low)),
    }
    return {
        name: jnp.concatenate(parts, axis=1).reshape(-1, *parts[0].shape[2:])
        for name, parts in columns.items()
    }


@struct.dataclass
class Il2aLoss:
    """Cross-entropy over classes and pairs and, with `old`, the semantic and distillation terms.

    Attributes:
        temperature: The divisor of the logits.
        pair_mask: The rows of the pair head that are not padding.
        old: The old classes.
        covariances: Their covariance matrices times `il2a.ratio`, padded like their means.
    """

    temperature: float
    pair_mask: np.ndarray
    old: OldClasses | None = None
    covariances: np.ndarray | None = None

    def __call__(self, view: View) -> Metrics:
        params, pairs, sample_mask = view.params, view.batch["pair"], view.batch["sample_mask"]
        pair_logits = apply_head(params["pairs"], view.outputs.features)
        logits = jnp.hstack([view.outputs.logits, pair_logits]) / self.temperature
        # The pair index of a padding row may be out of range.
        labels = jnp.where(sample_mask & (pairs >= 0), len(view.live) + pairs, view.labels)
        output_mask = jnp.hstack([view.live, self.pair_mask])
        ce = view.mean(compute_cross_entropy(logits, labels, output_mask))
        if self.old is None:
            return {"loss": ce}
        image_mask = sample_mask[:: 1 + _MIXTURE_COUNT]
        means, labels = self.old.sample_means(view.key, len(image_mask))
        covariances = jnp.asarray(self.covariances)[labels]
        logits = compute_semantic_logits(params, means, covariances, labels)
        values = compute_cross_entropy(logits / self.temperature, labels, view.live)
        kd = self.old.compute_batch_distance(view)
        return self.old.combine_losses(ce, masked_mean(values, image_mask), kd)


def compute_semantic_logits(
    params: ArrayTree, means: Array, covariances: Array, labels: Array
) -> Array:
    """Compute w_c·μ + b_c + ½·(w_c − w_y)ᵀ Σ (w_c − w_y), for each row's μ, Σ and label y."""
    offsets = params["head"] - params["head"][labels][:, None]
    return apply_head(params, means) + (offsets @ covariances * offsets).sum(-1) / 2


class Il2a(PrototypeReplay):
    """Stores the mean and the covariance matrix of each class's features."""

    reads = ["loss.kd", "il2a"]
    defaults = {"loss.kd": 10, "train.batch_size": 64, "train.weight_decay": 2e-4}
    ignored_augmentations = ["augment.cutmix", "augment.rotate", "augment.permute"]

    @property
    def settings(self) -> Il2aConfig:
        return self.config.il2a

    def first_phases(self, task: Task) -> list[Phase]:
        return [self._build_mixture_phase(task)]

    def phases(self, task: Task) -> list[Phase]:
        old = self.build_old_classes(task)
        covariances = pad_rows(self.settings.ratio * task.kept["covariances"], len(old.means))
        return [self._build_mixture_phase(task, old, covariances)]

    def compute_statistics(self, task: Task, features: np.ndarray) -> ArrayTree:
        def compute_covariance(mask: np.ndarray) -> np.ndarray:
            return np.cov(features[mask].T, ddof=int(mask.sum() > 1)).astype(np.float32)

        covariances = update_class_rows(task, "covariances", compute_covariance)
        return super().compute_statistics(task, features) | {"covariances": covariances}

    def _build_mixture_phase(
        self, task: Task, old: OldClasses | None = None, covariances: np.ndarray | None = None
    ) -> Phase:
        classes, task_labels = np.unique(task.labels, return_inverse=True)
        if len(classes) > _MAX_TASK_CLASS_COUNT:
            raise InputError(
                f"method il2a has one output for each pair of a task's classes, so a task may have "
                f"at most {_MAX_TASK_CLASS_COUNT} classes, got {len(classes)}. Split the task."
            )
        pair_count = math.comb(len(classes), 2)
        pair_mask = np.arange(network.round_up_row_count(max(pair_count, 1))) < pair_count
        shape = len(pair_mask), inference.get_feature_size(self.config.backbone)
        bound = shape[1] ** -0.5
        pair_head = {
            "head": task.rng.uniform(-bound, bound, shape),
            "head_bias": task.rng.uniform(-bound, bound, shape[0]),
        }
        return self.build_phase(
            task,
            Il2aLoss(self.settings.temperature, pair_mask, old, covariances),
            columns={"task_label": task_labels.astype(np.int32)},
            sampler=MixtureSampler,
            transform=add_mixtures,
            start={"pairs": pair_head},
            class_indexed=(),
            temporary=("pairs",),
        )
