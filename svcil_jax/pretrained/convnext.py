"""Pretrained ConvNeXts."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from svcil_jax.data.resize import ResizeSpec
from svcil_jax.nets.convnext import ConvNext, ConvNextLayout
from svcil_jax.pretrained.checkpoint import Checkpoint
from svcil_jax.pretrained.family import BackboneFamily, stack_blocks
from svcil_jax.storage.store import ArrayTree


@dataclass(frozen=True)
class ConvNextFamily(BackboneFamily):
    """A ConvNeXt. Its features are the last stage's spatial mean, normalized."""

    layout: ConvNextLayout

    @property
    def min_image_size(self) -> int:
        """The size of the patch that becomes one position of the last stage."""
        return self.layout.patch_size * 2 ** (len(self.layout.widths) - 1)

    def convert_weights(
        self, checkpoint: Checkpoint, resize_spec: ResizeSpec, dtype: str
    ) -> ArrayTree:
        """Convert `checkpoint` to the variables of a ConvNext."""
        params: ArrayTree = {"norm": checkpoint.read_norm("norm")}
        for stage, block_count in enumerate(self.layout.block_counts):
            layer = "downsample" if stage else "stem"
            params[f"downsample{stage}"] = checkpoint.read_linear(layer, dtype, "", stage)
            params[f"norm{stage}"] = checkpoint.read_norm(f"{layer}_norm", "", stage)
            names = (checkpoint.find_name("block", "", stage, i) for i in range(block_count))
            blocks = [self._read_block(checkpoint, name, dtype) for name in names]
            params[f"blocks{stage}"] = stack_blocks(blocks)
        return {"params": params}

    def compute_features(self, variables: ArrayTree, images: Array, dtype: str) -> Array:
        """Return the output of the network for each of `images`."""
        return jnp.asarray(ConvNext(self.layout, dtype).apply(variables, images))

    def _read_block(self, checkpoint: Checkpoint, block: str, dtype: str) -> ArrayTree:
        depthwise = checkpoint.find_name("depthwise", block)
        bias = checkpoint.read_tensor(f"{depthwise}.bias")
        params: ArrayTree = {
            "kernel": checkpoint.read_tensor(f"{depthwise}.weight").squeeze(1).transpose(1, 2, 0),
            "bias": bias,
            "norm": checkpoint.read_norm("block_norm", block),
            "expand": checkpoint.read_linear("expand", dtype, block),
            "contract": checkpoint.read_linear("contract", dtype, block),
            "contract_scale": checkpoint.read_layer_scale("contract_scale", len(bias), block),
        }
        if self.layout.has_response_norm:
            arrays = checkpoint.read_norm("response_norm", block)
            params |= {f"response_{name}": array.ravel() for name, array in arrays.items()}
        return params
