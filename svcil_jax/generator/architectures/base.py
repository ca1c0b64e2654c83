"""The interface of a conditional VAE, which hides its layers and parameter names."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from svcil_jax.losses.generative import Latents, Losses, Pixels, negative_elbo
from svcil_jax.nets import layers
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree

# The reconstruction's logits, and the posterior's mean and log variance.
type VaeOutputs = tuple[Pixels, Latents, Latents]

NOISE_MEAN = 128  # the mean uint8 pixel of uniform noise
_INFERENCE_BATCH_SIZE = 500
_LABEL_TABLE_NAMES = ("labels", "gains")  # the parameters that have one row for each label


@dataclass(frozen=True)
class Architecture(ABC):
    """The pure functions of a conditional VAE with Bernoulli pixels.

    Images are flattened to rows of values in 0..1, and labels are indices. Unless a method states
    otherwise, `weights` are Flax variables that have been resized to `label_capacity` labels.
    Losses hold an architecture, so a subclass must use `jax.tree_util.register_static`.

    Attributes:
        image_shape: The height, width and channel count.
        latent_size: The dimension of the latent space.
        label_capacity: The number of labels, including padding.
        resets_labels_exactly: Whether `reset_labels` alone makes a label generate the surrogate,
            whatever the shared weights are.
    """

    image_shape: tuple[int, ...]
    latent_size: int
    label_capacity: int
    resets_labels_exactly: ClassVar[bool] = False

    @property
    def pixel_count(self) -> int:
        """The size of a flattened image."""
        return math.prod(self.image_shape)

    @property
    def max_batch_size(self) -> int:
        """The limit that memory puts on a batch outside training."""
        return sys.maxsize

    @abstractmethod
    def build_module(self, *, for_fisher: bool = False) -> nn.Module:
        """Build the network, which has the methods of `nets.vae.Vae`.

        With `for_fisher`, a parameter's gradient is the sum of its squared per-example gradients.
        """

    def initialize_weights(self, seed: int, mean_pixels: np.ndarray | None = None) -> ArrayTree:
        """Create random weights on the host.

        Args:
            seed: Determines the weights.
            mean_pixels: The flattened mean of the training images. If given, the decoder's output
                starts near it and the layers are rescaled, for faster convergence.

        Returns:
            Weights in which no label has been added.
        """
        x, noise = np.zeros((1, self.pixel_count)), np.zeros((1, self.latent_size))
        labels = np.zeros(1, np.int32)
        weights = layers.initialize_weights(self.build_module(), seed, x, labels, noise)
        if mean_pixels is not None:
            self._adapt_initial_weights(weights["params"], np.clip(mean_pixels, 0.01, 0.99))
        return weights

    @abstractmethod
    def _adapt_initial_weights(self, params: ArrayTree, mean_pixels: np.ndarray) -> None:
        """Replace entries of `params` for the `mean_pixels` of `initialize_weights`."""

    def resize_labels(self, weights: ArrayTree, label_count: int) -> ArrayTree:
        """Pad or truncate `weights`, which have any number of labels, to `label_count` labels."""

        def resize_tables(layer: ArrayTree) -> ArrayTree:
            names = layer.keys() & _LABEL_TABLE_NAMES
            return layer | {n: pad_rows(layer[n][:label_count], label_count) for n in names}

        return {"params": {name: resize_tables(layer) for name, layer in weights["params"].items()}}

    @abstractmethod
    def add_labels(
        self, weights: ArrayTree, labels: list[int], rng: np.random.Generator, fan_in: int | None
    ) -> ArrayTree:
        """Initialize the parameters of new labels.

        Args:
            weights: They are not modified.
            labels: The labels to initialize.
            rng: The source of the initial values.
            fan_in: The length of a one-hot label, to initialize it like any other input. None
                selects much larger values, so that each label activates different hidden units.

        Returns:
            The updated weights.
        """

    @abstractmethod
    def reset_labels(
        self, weights: ArrayTree, labels: np.ndarray, surrogate: np.ndarray | None
    ) -> ArrayTree:
        """Erase the parameters of labels.

        Args:
            weights: They are not modified.
            labels: The labels to erase.
            surrogate: The uint8 image that they are to generate. None is uniform NOISE_MEAN.

        Returns:
            The updated weights.
        """

    @abstractmethod
    def select_decoder(self, weights: ArrayTree) -> ArrayTree:
        """Return the subset of `weights` that `decode` needs."""

    def encode(self, weights: ArrayTree, x: Pixels, labels: Array) -> PyTree:
        """Return the posterior's mean and log variance, given images `x` and their `labels`."""
        return self.build_module().apply(weights, x, labels, method="encode")

    def decode(self, weights: ArrayTree, latents: Latents, labels: Array) -> PyTree:
        """Return the logit of each pixel, given `latents` and their `labels`."""
        return self.build_module().apply(weights, latents, labels, method="decode")

    def autoencode(self, weights: ArrayTree, x: Pixels, labels: Array, key: Array) -> VaeOutputs:
        """Encode the images `x`, sample one latent for each from `key`, and decode it."""
        noise = jax.random.normal(key, (len(labels), self.latent_size))
        outputs: PyTree = self.build_module().apply(weights, x, labels, noise)
        return outputs

    def sum_squared_gradients(
        self, weights: ArrayTree, x: Pixels, labels: Array, noise: Latents, sample_mask: Array
    ) -> ArrayTree:
        """Compute one batch's contribution to the diagonal Fisher information.

        Args:
            weights: θ.
            x: The images.
            labels: The label of each image.
            noise: Standard normal samples for the reparameterization.
            sample_mask: 1 for an example and 0 for padding.

        Returns:
            Σ (∂ELBO/∂θ)² over the examples, with the structure of `weights["params"]`.
        """
        module = self.build_module(for_fisher=True)

        def compute_loss(params: ArrayTree) -> Array:
            outputs: PyTree = module.apply({"params": params}, x, labels, noise)
            return (sample_mask * negative_elbo(x, *outputs)).sum()

        return jax.grad(compute_loss)(weights["params"])

    def compute_losses(self, weights: ArrayTree, x: Pixels, labels: Array, key: Array) -> Losses:
        """Compute the negative ELBO of each image in `x`, with one latent sampled from `key`."""
        return negative_elbo(x, *self.autoencode(weights, x, labels, key))

    def generate(self, weights: ArrayTree, latents: Latents, labels: Array) -> Pixels:
        """Return the mean of each pixel, given `latents` and their `labels`."""
        return jax.nn.sigmoid(self.decode(weights, latents, labels))

    def sample(self, weights: ArrayTree, latents: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Generate images in batches.

        Args:
            weights: They may be unpadded.
            latents: One row for each image.
            labels: The label of each row.

        Returns:
            uint8 images of shape (rows, *image_shape), on the host.
        """
        decoder = self.select_decoder(self.resize_labels(weights, self.label_capacity))
        generate = BatchedFunction(_generate_uint8, (self,), (decoder,), self._batch_size)
        pixels = generate(latents.astype(np.float32), labels.astype(np.int32))
        return pixels.reshape(-1, *self.image_shape)

    def compute_posteriors(
        self, weights: ArrayTree, images: np.ndarray, label: int, center: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode the images of one class in batches.

        Args:
            weights: The padded weights.
            images: uint8 images.
            label: Their label.
            center: A flattened image in 0..1, which is subtracted from each.

        Returns:
            The posterior mean and log variance of each image, on the host.
        """
        arrays = weights, np.int32(label), center
        return BatchedFunction(_encode_uint8, (self,), arrays, self._batch_size)(images)

    @property
    def _batch_size(self) -> int:
        return min(_INFERENCE_BATCH_SIZE, self.max_batch_size)


def set_label_rows(
    weights: ArrayTree,
    layer: str,
    labels: list[int] | np.ndarray,
    rows: np.ndarray | float,
    table: str = "labels",
) -> ArrayTree:
    """Return `weights` with `rows` at the indices `labels` of the parameter `table` of `layer`."""
    params = weights["params"]
    updated = params[layer][table].copy()
    updated[labels] = rows
    return {"params": params | {layer: params[layer] | {table: updated}}}


def flatten_images(images: Array) -> Pixels:
    """Convert uint8 `images` to rows of values in 0..1."""
    return images.reshape(len(images), -1) / 255


def _encode_uint8(
    architecture: Architecture, weights: ArrayTree, label: Array, center: Array, images: Array
) -> tuple[Latents, Latents]:
    labels = jnp.full(len(images), label)
    return architecture.encode(weights, flatten_images(images) - center, labels)


def _generate_uint8(architecture: Architecture, weights: ArrayTree, *batch: Array) -> Array:
    return jnp.round(255 * architecture.generate(weights, *batch)).astype(jnp.uint8)
