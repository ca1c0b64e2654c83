"""A ResNet (He et al., 2016), with a stem for small images or the original stem for large ones."""

from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from svcil_jax.nets.attention import ChannelAttention, SpatialAttention
from svcil_jax.nets.config import TRAINABLE_RESNETS, BackboneConfig
from svcil_jax.nets.layers import BatchNorm, Conv, FeatureMaps, SampleMask


class ResidualBlock(nn.Module):
    """A basic block, or a bottleneck block with 4 × `width` output channels."""

    width: int
    stride: int
    bottleneck: bool
    padded_shortcut: bool = False  # subsample and append zero channels, instead of a convolution

    @nn.compact
    def __call__(self, x: FeatureMaps, mask: SampleMask | None) -> Float[Array, "_ _ batch _"]:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [(self.width, 1, 1), layers[0], (4 * self.width, 1, 1)]
        y = x
        for i, (features, kernel_size, stride) in enumerate(layers, start=1):
            y = Conv(features, kernel_size, stride, name=f"conv{i}")(nn.relu(y) if i > 1 else y)
            y = BatchNorm(name=f"norm{i}")(y, mask)
        if x.shape != y.shape and self.padded_shortcut:
            padding = [(0, 0)] * 3 + [(0, y.shape[-1] - x.shape[-1])]
            x = jnp.pad(x[:: self.stride, :: self.stride], padding)
        elif x.shape != y.shape:
            x = Conv(y.shape[-1], kernel_size=1, stride=self.stride, name="shortcut")(x)
            x = BatchNorm(name="shortcut_norm")(x, mask)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A ResNet backbone with optional channel and spatial attention."""

    block_counts: tuple[int, ...]  # one for each stage
    width: int  # the channel count of the first stage
    channel_attention: bool = False
    spatial_attention: bool = False
    bottleneck: bool = False
    large_stem: bool = False  # a strided 7×7 convolution and max pooling, instead of a 3×3
    padded_shortcut: bool = False  # option A of He et al., which their CIFAR networks use

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch h w c"], sample_mask: SampleMask | None = None
    ) -> list[Float[Array, "batch _ _ _"]]:
        """Run the backbone.

        Args:
            images: Normalized images.
            sample_mask: In training, False for padding. None selects inference mode.

        Returns:
            The feature maps of each stage, in NHWC layout.
        """
        kernel_size, stride = (7, 2) if self.large_stem else (3, 1)
        x = Conv(self.width, kernel_size, stride, name="stem")(images.transpose(1, 2, 0, 3))
        x = nn.relu(BatchNorm(name="stem_norm")(x, sample_mask))
        if self.large_stem:
            x = apply_max_pool(x)
        feature_maps = []
        for stage, block_count in enumerate(self.block_counts, start=1):
            for block in range(1, block_count + 1):
                stride = 2 if stage > 1 and block == 1 else 1
                width, name = self.width * 2 ** (stage - 1), f"stage{stage}_block{block}"
                options = self.bottleneck, self.padded_shortcut
                x = ResidualBlock(width, stride, *options, name=name)(x, sample_mask)
            if self.channel_attention:
                x = ChannelAttention(name=f"stage{stage}_channel")(x)
            if self.spatial_attention and stage >= 3:
                x = SpatialAttention(name=f"stage{stage}_spatial")(x)
            feature_maps.append(x.transpose(2, 0, 1, 3))
        return feature_maps


def apply_max_pool(x: FeatureMaps) -> Float[Array, "_ _ batch channels"]:
    """Return the maxima of 3×3 windows of the non-negative `x`, with a stride of 2."""
    if not jax.export.is_symbolic_dim(x.shape[2]):
        return nn.max_pool(x, (3, 3, 1), (2, 2, 1), ((1, 1), (1, 1), (0, 0)))
    # This is an export, and the ONNX converter pools only with the batch axis first.
    (height, width), padded = x.shape[:2], jnp.pad(x, ((1, 1), (1, 1), (0, 0), (0, 0)))
    shifted = (padded[i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return reduce(jnp.maximum, shifted)


def build_trainable_resnet(config: BackboneConfig, name: str) -> ResNet:
    """Return the backbone that `config` describes, as the submodule `name`."""
    return ResNet(
        block_counts=TRAINABLE_RESNETS[config.name],
        width=config.width,
        channel_attention=config.channel_attention,
        spatial_attention=config.spatial_attention,
        large_stem=config.stem == "large",
        padded_shortcut=config.is_cifar_resnet,
        name=name,
    )
