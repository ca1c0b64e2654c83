"""SSRE (Zhu et al., 2022): self-sustaining representation expansion. It stores no image.

A later task trains only the head and a 1×1 adapter beside each 3×3 convolution of the blocks. The
adapters are then merged into the kernels, so the network does not grow.
"""

from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier.method_config.exemplar_free import SsreConfig
from svcil_jax.classifier.methods.prototype_replay import (
    OldClasses,
    PrototypeReplay,
    apply_head,
)
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.objectives import compute_cross_entropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.losses.classification import l2_distance, l2_normalize_smooth
from svcil_jax.nets.layers import BatchNorm
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics

_NORM_NAMES = {"conv1": "norm1", "conv2": "norm2"}  # by convolution of a residual block


def build_adapter_parameters(weights: ArrayTree) -> ArrayTree:
    """Return "adapters" of zeros, and a "backbone" that computes the same as that of `weights`.

    The gain of each batch norm after an adapted convolution is folded into the kernel, so that an
    adapter's output is added unscaled. The running statistics do not change.
    """
    backbone = jax.tree.map(np.asarray, weights["params"]["backbone"])
    adapters: ArrayTree = {}
    for block_name in (name for name in backbone if "_block" in name):
        block, adapters[block_name] = backbone[block_name], {}
        for conv_name, norm_name in _NORM_NAMES.items():
            statistics = weights["batch_stats"]["backbone"][block_name][norm_name]
            deviation = np.sqrt(statistics["var"] + BatchNorm.epsilon)
            gain = block[norm_name]["scale"] / deviation
            bias = block[norm_name]["bias"] + (1 - gain) * statistics["mean"]
            block[norm_name] = {"scale": deviation, "bias": bias}
            block[conv_name]["kernel"] = block[conv_name]["kernel"] * gain
            adapters[block_name][conv_name] = np.zeros_like(block[conv_name]["kernel"][1, 1])
    return {"backbone": backbone, "adapters": adapters}


def merge_adapters(weights: ArrayTree) -> ArrayTree:
    """Return `weights` with each adapter, if there are any, added to its kernel's center tap."""
    params = jax.tree.map(lambda leaf: leaf, weights["params"])  # copies the nested dicts
    center_mask = np.pad(np.ones((1, 1, 1, 1), np.float32), [(1, 1), (1, 1), (0, 0), (0, 0)])
    for block_name, adapters in params.pop("adapters", {}).items():
        for conv_name, adapter in adapters.items():
            conv = params["backbone"][block_name][conv_name]
            conv["kernel"] = conv["kernel"] + center_mask * adapter
    return weights | {"params": params}


class AdaptedNetwork(Network):
    """The network with merged adapters, which cost less than parallel convolutions."""

    @nn.compact
    def __call__(
        self, pixels: Array, class_mask: Array, sample_mask: Array | None = None
    ) -> Outputs:
        """Apply it with the running statistics, whatever `sample_mask` is."""
        if self.is_initializing():
            return super().__call__(pixels, class_mask)
        network = Network(self.config, self.dtype, parent=None)
        weights = merge_adapters(dict(self.variables))
        return cast(Outputs, network.apply(weights, pixels, class_mask))


def is_outside_backbone(path: str) -> bool:
    """Return whether the parameter at `path` is an adapter or has one row for each class."""
    return not path.startswith("backbone/")


@struct.dataclass
class SsreLoss:
    """Cross-entropy and, with `old`, prototype selection.

    With s as an image's highest cosine to an old class's mean, its distillation has the weight s,
    and its cross-entropy 1 − s.
    """

    temperature: float
    old: OldClasses | None = None

    def __call__(self, view: View) -> Metrics:
        def cross_entropy(logits: Array, labels: Array) -> Array:
            return compute_cross_entropy(logits / self.temperature, labels, view.live)

        features = view.outputs.features
        values = view.mix(lambda labels: cross_entropy(view.outputs.logits, labels))
        if (old := self.old) is None:
            return {"loss": view.mean(values)}
        cosines = l2_normalize_smooth(features) @ l2_normalize_smooth(jnp.asarray(old.means)).T
        similarities = jnp.where(old.teacher.class_mask, cosines, -1).max(1)
        distances = l2_distance(features, view.run(old.teacher).features)
        kd = (similarities * distances).sum(where=view.batch["sample_mask"])
        means, labels = old.sample_means(view.key, len(features))
        prototypes = view.mean(cross_entropy(apply_head(view.params, means), labels))
        return old.combine_losses(view.mean((1 - similarities) * values), prototypes, kd)


class Ssre(PrototypeReplay):
    """Stores each class's mean feature."""

    reads = ["loss.kd", "ssre"]
    defaults = {"loss.kd": 1}

    @property
    def settings(self) -> SsreConfig:
        return self.config.ssre

    def first_phases(self, task: Task) -> list[Phase]:
        return [self.build_phase(task, SsreLoss(self.settings.temperature))]

    def phases(self, task: Task) -> list[Phase]:
        phase = self.build_phase(
            task,
            SsreLoss(self.settings.temperature, self.build_old_classes(task)),
            start=build_adapter_parameters(task.old),
            class_indexed=(),
            network=AdaptedNetwork(self.config.backbone),
            learning_rate=self.settings.later_learning_rate,
            is_trainable=is_outside_backbone,
            use_running_statistics=True,
            finalize=merge_adapters,
            temporary=("adapters",),
        )
        return [phase]
