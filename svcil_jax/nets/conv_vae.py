"""A conditional VAE whose convolutions run on a grid of image patches.

No layer runs at the image's resolution, so a step costs about as much as the MLP's. The encoder is
linear, and the decoder has a linear shortcut, which lets over a hundred latents train quickly.
"""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from svcil_jax.nets.convolution import convolve
from svcil_jax.nets.layers import FeatureMaps
from svcil_jax.nets.vae import AffineFunction, ConditionalMlp, Labels, Latent, Pixels, apply_affine

_PATCH_SIZE, _MAX_GRID_CHANNELS, _HIDDEN_SIZE = 4, 16, 256
# On a CPU, XLA is several times slower if it fuses a transpose with an adjacent op.
_barrier = jax.lax.optimization_barrier

ConvolutionFunction = Callable[[Array, Array, Array], Array]


def apply_convolution(x: Array, kernel: Array, bias: Array) -> Array:
    """Convolve the feature maps `x` with `kernel` at stride 1, and add `bias`."""
    return convolve(x, kernel, 1) + bias


def compute_patch_layout(image_shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the (rows, columns) of the patch grid, and the shape of one patch."""
    patch_size = [min(_PATCH_SIZE, size) for size in image_shape[:2]]
    grid_size = (-(-size // step) for size, step in zip(image_shape, patch_size, strict=False))
    return tuple(grid_size), (*patch_size, image_shape[2])


def split_patches(x: Pixels, image_shape: tuple[int, ...]) -> FeatureMaps:
    """Convert flattened images to grids of flattened patches, padding the edges with zeros."""
    (rows, columns), (height, width, _) = compute_patch_layout(image_shape)
    padding = (0, 0), (0, -image_shape[0] % height), (0, -image_shape[1] % width), (0, 0)
    x = jnp.pad(x.reshape(-1, *image_shape), padding).reshape(len(x), rows, height, columns, -1)
    return _barrier(_barrier(x).transpose(1, 3, 0, 2, 4)).reshape(rows, columns, len(x), -1)


def merge_patches(x: FeatureMaps, image_shape: tuple[int, ...]) -> Pixels:
    """Invert `split_patches`."""
    rows, columns, batch_size, _ = x.shape
    height, _, channels = compute_patch_layout(image_shape)[1]
    x = _barrier(x).reshape(rows, columns, batch_size, height, -1).transpose(2, 0, 3, 1, 4)
    x = _barrier(x).reshape(batch_size, rows * height, -1, channels)
    return x[:, : image_shape[0], : image_shape[1]].reshape(batch_size, -1)


class Convolution(nn.Module):
    """A convolution with stride 1 and a bias, applied through `function`."""

    output_channels: int
    kernel_size: int
    initial_variance: float  # of the weights, times the fan-in
    function: ConvolutionFunction

    @nn.compact
    def __call__(self, x: FeatureMaps) -> Float[Array, "_ _ batch _"]:
        shape = self.kernel_size, self.kernel_size, x.shape[3], self.output_channels
        initializer = nn.initializers.variance_scaling(self.initial_variance, "fan_in", "uniform")
        bias = self.param("bias", nn.initializers.zeros, shape[3:])
        return self.function(x, self.param("kernel", initializer, shape), bias)


class LabelledOutput(nn.Module):
    """Scales logits and adds an image, both by label. A gain of 0 disconnects a label."""

    label_capacity: int
    affine: AffineFunction

    @nn.compact
    def __call__(self, logits: Pixels, labels: Labels) -> Pixels:
        def select_rows(name: str, width: int) -> Array:
            table = self.param(name, nn.initializers.zeros, (self.label_capacity, width))
            return self.affine(jax.nn.one_hot(labels, len(table)), table, jnp.zeros(width))

        return select_rows("gains", 1) * logits + select_rows("labels", logits.shape[1])


@jax.tree_util.register_static
class ConvVae(nn.Module):
    """A conditional VAE that applies every weight once, through `affine` or `convolution`."""

    image_shape: tuple[int, ...]
    width: int  # the channel count of the hidden convolutions
    latents: int  # the dimension of the latent space
    label_capacity: int  # the row count of the label tables
    # None selects the plain function. A function as the default would be hashed by its address.
    affine: AffineFunction | None = None
    convolution: ConvolutionFunction | None = None

    def setup(self) -> None:
        """Create the layers."""
        affine, convolution = self.affine or apply_affine, self.convolution or apply_convolution
        grid_size, patch_shape = compute_patch_layout(self.image_shape)
        channels, capacity = min(_MAX_GRID_CHANNELS, math.prod(patch_shape)), self.label_capacity
        feature_count = math.prod(grid_size) * channels
        self.stem = Convolution(channels, 1, 4.0, convolution)
        self.encoder = ConditionalMlp((2 * self.latents,), capacity, affine)
        self.decoder = ConditionalMlp((_HIDDEN_SIZE, feature_count), capacity, affine)
        self.shortcut = ConditionalMlp((feature_count,), capacity, affine)
        self.expand = Convolution(self.width, 3, 2.0, convolution)
        self.refine = Convolution(self.width, 3, 1 / 3, convolution)
        self.project = Convolution(math.prod(patch_shape), 3, 1 / 3, convolution)
        self.output = LabelledOutput(capacity, affine)

    def __call__(self, x: Pixels, labels: Labels, noise: Latent) -> tuple[Pixels, Latent, Latent]:
        """Encode and reconstruct images, with the arguments and results of `Vae`."""
        mean, log_variance = self.encode(x, labels)
        return self.decode(mean + jnp.exp(log_variance / 2) * noise, labels), mean, log_variance

    def encode(self, x: Pixels, labels: Labels) -> tuple[Latent, Latent]:
        """Return the posterior's mean and log variance, given images `x` and their `labels`."""
        features = _barrier(self.stem(split_patches(x, self.image_shape))).transpose(2, 0, 1, 3)
        outputs = self.encoder(_barrier(features).reshape(len(x), -1), labels)
        return outputs[:, : self.latents], outputs[:, self.latents :]

    def decode(self, latents: Latent, labels: Labels) -> Pixels:
        """Return the logit of each pixel, given `latents` and their `labels`."""
        features = _barrier(self.decoder(latents, labels) + self.shortcut(latents, labels))
        features = features.reshape(len(latents), *compute_patch_layout(self.image_shape)[0], -1)
        x = self.expand(_barrier(features.transpose(1, 2, 0, 3)))
        x += self.refine(nn.relu(x))
        patches = self.project(nn.relu(x))
        return self.output(merge_patches(patches, self.image_shape), labels)
