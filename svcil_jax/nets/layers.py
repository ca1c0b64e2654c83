"""Convolution and batch normalization layers, and weight initialization."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from svcil_jax.nets.convolution import convolve

# With the batch axis after the spatial axes, a CPU convolves without a transpose.
FeatureMaps = Float[Array, "height width batch channels"]
SampleMask = Bool[Array, " batch"]

_HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def initialize_weights(module: nn.Module, seed: int, *inputs: np.ndarray) -> PyTree:
    """Return the variables of `module` on the host, initialized from `seed` and sample `inputs`."""
    return jax.device_get(_initialize_on_device(module, np.uint32(seed), *inputs))


@partial(jax.jit, static_argnums=0)
def _initialize_on_device(module: nn.Module, seed: Array, *inputs: Array) -> PyTree:
    # The default PRNG implementation takes seconds to compile.
    return module.init(jax.random.key(seed, impl="rbg"), *inputs)


def l2_normalize_clamped(features: Float[Array, "batch d"]) -> Float[Array, "batch d"]:
    """Divide each row of `features` by max(‖row‖, 1e-12). The gradient at 0 is NaN."""
    return features / jnp.maximum(jnp.linalg.norm(features, axis=1, keepdims=True), 1e-12)


class Conv(nn.Module):
    """A square convolution with symmetric padding and no bias, in the dtype of its input."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    kernel_init: nn.initializers.Initializer = _HE_NORMAL

    @nn.compact
    def __call__(self, x: FeatureMaps) -> Float[Array, "_ _ batch _"]:
        shape = self.kernel_size, self.kernel_size, x.shape[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape)
        return convolve(x, kernel.astype(x.dtype), self.stride)


class BatchNorm(nn.Module):
    """Batch normalization that excludes padding samples from its statistics."""

    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: FeatureMaps, sample_mask: SampleMask | None) -> FeatureMaps:
        """Normalize each channel.

        Args:
            x: The feature maps.
            sample_mask: In training, False for padding. None selects the running statistics.

        Returns:
            The normalized feature maps, in the dtype of `x`.
        """
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)

        dtype, x = x.dtype, x.astype(jnp.float32)
        if sample_mask is None:
            mean, var = running_mean.value, running_var.value
        else:
            weights = (sample_mask / sample_mask.sum())[:, None]
            mean = (weights * x.mean((0, 1))).sum(0)
            var = jnp.maximum((weights * jnp.square(x).mean((0, 1))).sum(0) - mean**2, 0)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_var.value += (1 - self.momentum) * (var - running_var.value)
        gain = scale * jax.lax.rsqrt(var + self.epsilon)
        return (x * gain + (bias - mean * gain)).astype(dtype)
