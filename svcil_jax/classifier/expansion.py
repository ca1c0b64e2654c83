"""A network that gains a backbone for a task, and keeps the earlier ones frozen."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier import network
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import View
from svcil_jax.storage.store import ArrayTree

AUXILIARY_HEAD_NAMES = "auxiliary_head", "auxiliary_head_bias"


class ExpandedNetwork(Network):
    """One linear head on the features of all frozen backbones, followed by the newest one's.

    The weights decide how many backbones there are. With none frozen, it equals `Network`.
    """

    @nn.compact
    def __call__(
        self, pixels: Array, class_mask: Array, sample_mask: Array | None = None
    ) -> Outputs:
        parts = []
        for index in range(_count_frozen_backbones(dict(self.variables))):
            maps = self.apply_backbone(pixels, None, f"frozen_backbone_{index}")
            # Attention to the classes of later tasks would change a frozen backbone's features.
            class_count: Array = self.get_variable("batch_stats", f"frozen_class_count_{index}")
            frozen_mask = jnp.arange(len(class_mask)) < class_count
            parts.append(self.pool_features(maps, frozen_mask, f"frozen_attention_{index}"))
        maps = self.apply_backbone(pixels, sample_mask)
        features = jnp.hstack([*parts, self.pool_features(maps, class_mask)])
        return Outputs(maps, features, self.apply_head(features, class_mask))


def expand_weights(task: Task, feature_size: int) -> ArrayTree:
    """Freeze a copy of the newest backbone in `task.old`, and widen the head.

    Args:
        task: Supplies the weights, the class count and the random generator.
        feature_size: The length of one backbone's features.

    Returns:
        Weights of an ExpandedNetwork, with rows for the new classes and a random auxiliary head.
    """
    weights = network.add_class_rows(task.old, task.classes, task.rng)
    params, index = weights["params"], _count_frozen_backbones(weights)

    def draw_rows(input_size: int, *shape: int) -> np.ndarray:
        return task.rng.uniform(-1, 1, (*shape, feature_size)) * input_size**-0.5

    class_rows = {
        "auxiliary_head": draw_rows(feature_size, task.classes),
        "auxiliary_head_bias": np.zeros(task.classes),
    }
    for name in sorted(params.keys() & {"head", "variant_head"}):
        *shape, width = params[name].shape
        class_rows[name] = np.concat([params[name], draw_rows(width + feature_size, *shape)], -1)
    if "class_attention" in params:
        class_rows[f"frozen_attention_{index}"] = params["class_attention"]
    added = class_rows | {f"frozen_backbone_{index}": params["backbone"]}
    statistics = {
        f"frozen_backbone_{index}": weights["batch_stats"]["backbone"],
        f"frozen_class_count_{index}": np.array(network.get_class_count(task.old), np.float32),
    }
    return network.set_statistics(network.set_parameters(weights, added, class_rows), statistics)


def is_unfrozen(path: str) -> bool:
    """Return whether the parameter at `path` is outside the frozen backbones."""
    return not path.startswith("frozen_")


def compute_auxiliary_logits(view: View) -> Array:
    """Return the logits of the auxiliary head, which reads only the newest backbone."""
    rows, biases = (view.params[name] for name in AUXILIARY_HEAD_NAMES)
    return view.outputs.features[:, -rows.shape[1] :] @ rows.T + biases


def _count_frozen_backbones(variables: ArrayTree) -> int:
    return sum(name.startswith("frozen_backbone_") for name in variables.get("params", {}))
