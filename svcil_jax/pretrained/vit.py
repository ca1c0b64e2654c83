"""Pretrained vision transformers: ViT, DINOv2, DINOv3, and the image towers of CLIP and SigLIP."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.data.resize import ResizeSpec
from svcil_jax.nets.vit import Vit, VitLayout
from svcil_jax.pretrained.checkpoint import Checkpoint
from svcil_jax.pretrained.family import BackboneFamily, stack_blocks
from svcil_jax.pretrained.positions import resample_positions
from svcil_jax.storage.store import ArrayTree

# The projections that each layer of a checkpoint may hold, concatenated along its outputs.
_PROJECTIONS = {
    "query_key_value": ("query", "key", "value"),
    "key_value": ("key", "value"),
    "query": ("query",),
    "key": ("key",),
    "value": ("value",),
}


@dataclass(frozen=True)
class VitFamily(BackboneFamily):
    """A vision transformer. Its features are the normalized class token, or the pooled patches.

    Attributes:
        layout: The architecture.
        has_class_position: Whether the first position embedding is the class token's.
        antialias: Whether the publisher resamples position embeddings with antialiasing.
    """

    layout: VitLayout
    has_class_position: bool = True
    antialias: bool = False

    @property
    def min_image_size(self) -> int:
        """The patch size."""
        return self.layout.patch_size

    def convert_weights(
        self, checkpoint: Checkpoint, resize_spec: ResizeSpec, dtype: str
    ) -> ArrayTree:
        """Convert `checkpoint` to Flax variables, with position embeddings for `resize_spec`."""
        layout = self.layout
        *blocks, last_block = (self._read_block(checkpoint, i, dtype) for i in range(layout.depth))
        params: ArrayTree = {
            "patches": checkpoint.read_linear("patches", "float32"),
            "positions": self._read_positions(checkpoint, resize_spec),
            "last": last_block,
            "norm": checkpoint.read_norm("norm"),
        }
        if blocks:
            params["blocks"] = stack_blocks(blocks)
        if layout.has_pre_norm:
            params["pre_norm"] = checkpoint.read_norm("pre_norm")
        if not layout.has_class_token:
            pool = checkpoint.find_name("pool")
            probe = checkpoint.read_rows("probe", layout.width, pool)[0]
            params["pool"] = _read_attention_and_mlp(checkpoint, pool, dtype) | {"probe": probe}
        return {"params": params}

    def compute_features(self, variables: ArrayTree, images: Array, dtype: str) -> Array:
        """Return the output of the transformer for each of `images`."""
        return jnp.asarray(Vit(self.layout, dtype).apply(variables, images))

    def _read_block(self, checkpoint: Checkpoint, index: int, dtype: str) -> ArrayTree:
        block = checkpoint.find_name("block", "", index)
        params = _read_attention_and_mlp(checkpoint, block, dtype)
        params["norm1"] = checkpoint.read_norm("norm1", block)
        for layer in "mix_scale", "contract_scale":
            params[layer] = checkpoint.read_layer_scale(layer, self.layout.width, block)
        return params

    def _read_positions(self, checkpoint: Checkpoint, resize_spec: ResizeSpec) -> np.ndarray:
        """Return what is added to each token, which includes the class token and the registers."""
        layout, width, size = self.layout, self.layout.width, self.layout.patch_size
        native_grid, grid = (
            (spec.height // size, spec.width // size) for spec in (self.resize_spec, resize_spec)
        )
        prefix = [checkpoint.read_rows("class_token", width)] if layout.has_class_token else []
        if layout.register_count or checkpoint.has_layer("registers"):  # which may be empty
            prefix.append(checkpoint.read_rows("registers", width))
        if layout.rotary_base:
            return np.concatenate([*prefix, np.zeros((grid[0] * grid[1], width), np.float32)])
        positions = checkpoint.read_rows("positions", width)
        if self.has_class_position:
            prefix[0], positions = prefix[0] + positions[:1], positions[1:]
        positions = resample_positions(positions, native_grid, grid, antialias=self.antialias)
        return np.concatenate([*prefix, positions])


def _read_attention_and_mlp(checkpoint: Checkpoint, parent: str, dtype: str) -> ArrayTree:
    params: ArrayTree = {"norm2": checkpoint.read_norm("norm2", parent)}
    for layer in "mix", "expand", "contract":
        params[layer] = checkpoint.read_linear(layer, dtype, parent)
    if checkpoint.has_layer("gate", parent):
        gate = checkpoint.read_linear("gate", dtype, parent)
        params["expand"] = {k: np.concatenate([gate[k], params["expand"][k]]) for k in gate}
    for layer, projections in _PROJECTIONS.items():
        is_required = len(projections) == 1 and layer not in params
        if is_required or checkpoint.has_layer(layer, parent):
            arrays = checkpoint.read_linear(layer, dtype, parent)
            for index, name in enumerate(projections):
                params[name] = {k: np.split(v, len(projections))[index] for k, v in arrays.items()}
    return params
