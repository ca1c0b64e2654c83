"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023)."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from svcil_jax.nets.vit import ACTIVATIONS, Linear, apply_layer_norm, extract_patches, scan_block
from svcil_jax.runtime.devices import is_cpu_backend

_KERNEL_SIZE, _EXPANSION = 7, 4
_RESPONSE_NORM_EPSILON = 1e-6

Maps = Float[Array, "batch height width channels"]


@dataclass(frozen=True)
class ConvNextLayout:
    """The architecture hyperparameters of a ConvNeXt."""

    block_counts: tuple[int, ...]  # one for each stage
    widths: tuple[int, ...]
    patch_size: int = 4
    epsilon: float = 1e-6  # of layer normalization
    output_epsilon: float = 1e-6  # of the layer normalization after pooling
    has_response_norm: bool = False  # V2's global response normalization


class ConvNextBlock(nn.Module):
    """A depthwise convolution and an MLP, with the call signature of an `nn.scan` body."""

    layout: ConvNextLayout
    dtype: str

    @nn.compact
    def __call__(self, x: Maps, _: None) -> tuple[Maps, None]:
        width, ones, zeros = x.shape[-1], nn.initializers.ones, nn.initializers.zeros
        shape = _KERNEL_SIZE, _KERNEL_SIZE, width
        y = convolve_depthwise(x, self.param("kernel", nn.initializers.normal(0.02), shape))
        y = apply_layer_norm(y + self.param("bias", zeros, (width,)), self.layout.epsilon, "norm")
        y = ACTIVATIONS["gelu"](Linear(_EXPANSION * width, self.dtype, name="expand")(y))
        if self.layout.has_response_norm:
            norms = jnp.sqrt(jnp.square(y).sum((1, 2), keepdims=True))
            responses = norms / (norms.mean(-1, keepdims=True) + _RESPONSE_NORM_EPSILON)
            y *= 1 + responses * self.param("response_scale", zeros, y.shape[-1:])
            y += self.param("response_bias", zeros, y.shape[-1:])
        y = Linear(width, self.dtype, name="contract")(y)
        return x + self.param("contract_scale", ones, (width,)) * y, None


class ConvNext(nn.Module):
    """A ConvNeXt whose matmuls take inputs of `dtype`."""

    layout: ConvNextLayout
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Maps) -> Float[Array, "batch _"]:
        """Return the normalized spatial mean of the last stage for each of the images `x`."""
        layout = self.layout
        for stage, width in enumerate(layout.widths):
            downsample = Linear(width, self.dtype, name=f"downsample{stage}")
            if stage:
                x = apply_layer_norm(x, layout.epsilon, f"norm{stage}")
                x = downsample(extract_patches(x, 2))
            else:
                x = downsample(extract_patches(x, layout.patch_size))
                x = apply_layer_norm(x, layout.epsilon, f"norm{stage}")
            blocks = scan_block(ConvNextBlock, layout.block_counts[stage])
            x, _ = blocks(layout, self.dtype, name=f"blocks{stage}")(x, None)
        return apply_layer_norm(x.mean((1, 2)), layout.output_epsilon, "norm")


def convolve_depthwise(x: Maps, kernel: Float[Array, "size size channels"]) -> Maps:
    """Convolve each channel of `x` with its own `kernel` of odd size, padding with zeros."""
    size, (batch_size, height, width, channels) = len(kernel), x.shape
    padding = [(size // 2, size // 2)] * 2
    # A symbolic batch size indicates an export, which may run on any backend.
    if not is_cpu_backend() or jax.export.is_symbolic_dim(batch_size):
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel[:, :, None], (1, 1), padding, None, None, layouts, channels
        )
    # On a CPU, XLA's grouped convolution is much slower than one fused sum of shifted copies.
    padded = jax.lax.optimization_barrier(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
    terms = [
        padded[:, row : row + height, column : column + width] * kernel[row, column]
        for row, column in np.ndindex(size, size)
    ]
    return jax.lax.optimization_barrier(sum(terms[1:], terms[0]))
