"""Pretrained ResNets."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from svcil_jax.config.fields import unflatten_tree
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.nets.resnet import ResNet
from svcil_jax.pretrained.checkpoint import Checkpoint
from svcil_jax.pretrained.family import BackboneFamily
from svcil_jax.storage.store import ArrayTree

# From PyTorch's names to Flax's.
_BATCH_NORM_PATHS = {
    "weight": "params/{}/scale",
    "bias": "params/{}/bias",
    "running_mean": "batch_stats/{}/mean",
    "running_var": "batch_stats/{}/var",
}


@dataclass(frozen=True)
class ResNetFamily(BackboneFamily):
    """A ResNet. Its features are the last stage's spatial mean.

    Attributes:
        block_counts: One for each stage.
        bottleneck: Whether the blocks are bottlenecks.
    """

    block_counts: tuple[int, ...]
    bottleneck: bool
    is_matmul_bound: ClassVar[bool] = False

    def convert_weights(
        self, checkpoint: Checkpoint, resize_spec: ResizeSpec, dtype: str
    ) -> ArrayTree:
        """Convert `checkpoint` to the variables of a ResNet."""
        arrays_by_path = {}

        def add_layers(conv: str, norm: str, module: str = "", parent: str = "") -> None:
            weight = checkpoint.read_tensor(f"{checkpoint.find_name(conv, parent)}.weight")
            kernel = weight.transpose(2, 3, 1, 0)  # from OIHW to HWIO
            arrays_by_path[f"params/{module}{conv}/kernel"] = kernel.astype(dtype)
            name = checkpoint.find_name(norm, parent)
            for key, path in _BATCH_NORM_PATHS.items():
                arrays_by_path[path.format(module + norm)] = checkpoint.read_tensor(f"{name}.{key}")

        add_layers("stem", "stem_norm")
        for stage, block_count in enumerate(self.block_counts):
            for block in range(block_count):
                # A publisher numbers its stages from either 0 or 1.
                parent = checkpoint.find_name("block", "", stage, stage + 1, block)
                module = f"stage{stage + 1}_block{block + 1}/"
                for number in (1, 2, 3) if self.bottleneck else (1, 2):
                    add_layers(f"conv{number}", f"norm{number}", module, parent)
                if checkpoint.has_layer("shortcut", parent):
                    add_layers("shortcut", "shortcut_norm", module, parent)
        return unflatten_tree(arrays_by_path, "/")

    def compute_features(self, variables: ArrayTree, images: Array, dtype: str) -> Array:
        """Return the spatial mean of the last stage's output for each of `images`."""
        width = variables["params"]["stem"]["kernel"].shape[-1]
        network = ResNet(self.block_counts, width, bottleneck=self.bottleneck, large_stem=True)
        last_stage = network.apply(variables, images.astype(dtype))[-1]
        return jnp.mean(jnp.asarray(last_stage), (1, 2), dtype=jnp.float32)
