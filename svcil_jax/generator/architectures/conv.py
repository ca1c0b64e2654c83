"""The convolutional VAE, whose output has a gain and an additive image for each label."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
from scipy.special import logit

from svcil_jax.generator.architectures.base import NOISE_MEAN, Architecture, set_label_rows
from svcil_jax.losses.fisher import apply_fisher_affine
from svcil_jax.nets.conv_vae import ConvVae, compute_patch_layout
from svcil_jax.nets.fisher_convolution import apply_fisher_convolution
from svcil_jax.storage.store import ArrayTree

_ENCODER_NAMES = ("stem", "encoder")
_MAX_BATCH_VALUE_COUNT = 2**24  # in the largest array of a batch
# With these, the linear path carries the signal from the first step, and the posterior is narrow.
_KERNEL_GAINS = {
    ("decoder", "kernel0"): 2.5,
    ("decoder", "kernel1"): 0.3,
    ("shortcut", "kernel0"): 2.5,
}
_MEAN_GAIN, _LOG_VARIANCE_GAIN, _INITIAL_LOG_VARIANCE = 1.7, 0.17, -4.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class ConvArchitecture(Architecture):
    """The architecture of `nets.conv_vae.ConvVae`, whose convolutions have `width` channels."""

    width: int = field(kw_only=True)
    resets_labels_exactly: ClassVar[bool] = True

    @property
    def max_batch_size(self) -> int:
        grid_size, patch_shape = compute_patch_layout(self.image_shape)
        # An example's largest array is a feature map, or the gradient of one tap of a kernel.
        value_count = self.width * max(math.prod(grid_size), math.prod(patch_shape), self.width)
        return max(_MAX_BATCH_VALUE_COUNT // value_count, 1)

    def build_module(self, *, for_fisher: bool = False) -> nn.Module:
        functions = (apply_fisher_affine, apply_fisher_convolution) if for_fisher else ()
        return ConvVae(
            self.image_shape, self.width, self.latent_size, self.label_capacity, *functions
        )

    def _adapt_initial_weights(self, params: ArrayTree, mean_pixels: np.ndarray) -> None:
        for (layer, name), gain in _KERNEL_GAINS.items():
            params[layer][name] = gain * params[layer][name]
        encoder, size = params["encoder"], self.latent_size
        encoder["kernel0"] = encoder["kernel0"] * _repeat_values(
            size, _MEAN_GAIN, _LOG_VARIANCE_GAIN
        )
        encoder["bias0"] = _repeat_values(size, 0, _INITIAL_LOG_VARIANCE)
        means = mean_pixels.reshape(-1, self.image_shape[2]).mean(0)
        params["project"]["bias"] = np.resize(logit(means), params["project"]["bias"].shape)

    def add_labels(
        self, weights: ArrayTree, labels: list[int], rng: np.random.Generator, fan_in: int | None
    ) -> ArrayTree:
        input_size, width = weights["params"]["decoder"]["kernel0"].shape
        bound = 1.0 if fan_in is None else (input_size + fan_in) ** -0.5
        rows = rng.uniform(-bound, bound, (len(labels), width))
        weights = set_label_rows(_zero_label_rows(weights, labels), "decoder", labels, rows)
        return set_label_rows(weights, "output", labels, 1.0, table="gains")

    def reset_labels(
        self, weights: ArrayTree, labels: np.ndarray, surrogate: np.ndarray | None
    ) -> ArrayTree:
        pixels = np.clip(NOISE_MEAN if surrogate is None else surrogate.ravel(), 0.25, 254.75)
        weights = _zero_label_rows(weights, labels)
        return set_label_rows(weights, "output", labels, logit(pixels / 255))

    def select_decoder(self, weights: ArrayTree) -> ArrayTree:
        params = weights["params"]
        return {"params": {name: params[name] for name in params if name not in _ENCODER_NAMES}}


def _repeat_values(count: int, *values: float) -> np.ndarray:
    return np.array(values, np.float32).repeat(count)


def _zero_label_rows(weights: ArrayTree, labels: list[int] | np.ndarray) -> ArrayTree:
    for layer in "encoder", "decoder", "shortcut", "output":
        weights = set_label_rows(weights, layer, labels, 0.0)
    return set_label_rows(weights, "output", labels, 0.0, table="gains")
