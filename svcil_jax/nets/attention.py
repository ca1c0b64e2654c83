"""The three attention mechanisms of Zhang, Wang and Cheng, section 3.2.1."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from svcil_jax.nets.layers import Conv, FeatureMaps

Features = Float[Array, "batch channels"]


class ChannelAttention(nn.Module):
    """Squeeze and excitation (Hu et al., 2018): x · σ(W₂ relu(W₁ mean(x)))."""

    reduction: int = 16

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        channel_count, pooled = x.shape[-1], x.mean((0, 1), dtype=jnp.float32)
        hidden = nn.relu(nn.Dense(max(channel_count // self.reduction, 4), name="squeeze")(pooled))
        gate = nn.sigmoid(nn.Dense(channel_count, name="excite")(hidden))
        return x * gate.astype(x.dtype)


class SpatialAttention(nn.Module):
    """CBAM's spatial attention (Woo et al., 2018): x · σ(conv₇ₓ₇([mean, max] over channels))."""

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        conv = Conv(1, kernel_size=7, kernel_init=nn.initializers.lecun_normal(), name="conv")
        return x * nn.sigmoid(conv(jnp.stack([x.mean(-1), x.max(-1)], axis=-1)))


def apply_class_attention(
    pooled: Features, weights: Float[Array, "classes channels"], class_mask: Bool[Array, " classes"]
) -> Features:
    """Apply class-sensitive attention, which requires no label.

    Args:
        pooled: x, the spatial mean of the feature maps.
        weights: W, with one row for each class.
        class_mask: The classes to include in the softmax.

    Returns:
        x · 2σ(softmax(W x)ᵀ W). The factor 2 makes the gate 1 where W is 0.
    """
    probabilities = nn.softmax(jnp.where(class_mask, pooled @ weights.T, -jnp.inf))
    return pooled * 2 * nn.sigmoid(probabilities @ weights)
