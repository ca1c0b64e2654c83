"""The VAE of two MLPs, each of which has a table with one row for each label."""

from dataclasses import dataclass, field

import flax.linen as nn
import jax
import numpy as np

from svcil_jax.generator.architectures.base import Architecture, set_label_rows
from svcil_jax.losses.fisher import apply_fisher_affine
from svcil_jax.nets.vae import Vae
from svcil_jax.storage.store import ArrayTree

_HE_GAIN = np.float32(6**0.5)  # converts the MLP's uniform bound to that of He et al. (2015)
_LARGE_LABEL_BOUNDS = {"decoder": 4.0, "encoder": 1.0}
_MASKING_BIAS = -100.0  # deactivates every ReLU of the first layer, for any probable latent


@jax.tree_util.register_static
@dataclass(frozen=True)
class MlpArchitecture(Architecture):
    """The architecture of `nets.vae.Vae`, whose encoder has layers of `hidden_sizes` units."""

    hidden_sizes: tuple[int, ...] = field(kw_only=True)

    def build_module(self, *, for_fisher: bool = False) -> nn.Module:
        sizes = self.hidden_sizes, self.latent_size, self.pixel_count, self.label_capacity
        return Vae(*sizes, apply_fisher_affine if for_fisher else None)

    def _adapt_initial_weights(self, params: ArrayTree, mean_pixels: np.ndarray) -> None:
        depth = len(self.hidden_sizes)
        for mlp in params.values():
            mlp |= {f"kernel{i}": _HE_GAIN * mlp[f"kernel{i}"] for i in range(depth)}
        params["decoder"][f"bias{depth}"] = np.log(mean_pixels / (1 - mean_pixels))

    def add_labels(
        self, weights: ArrayTree, labels: list[int], rng: np.random.Generator, fan_in: int | None
    ) -> ArrayTree:
        for name, large_bound in _LARGE_LABEL_BOUNDS.items():
            input_size, width = weights["params"][name]["kernel0"].shape
            bound = large_bound if fan_in is None else (input_size + fan_in) ** -0.5
            rows = rng.uniform(-bound, bound, (len(labels), width))
            weights = set_label_rows(weights, name, labels, rows)
        return weights

    def reset_labels(
        self, weights: ArrayTree, labels: np.ndarray, surrogate: np.ndarray | None
    ) -> ArrayTree:
        # Training alone leaves traces of the class at rare latents, and masking removes them.
        # All masked labels generate the same image, so masking suits only the noise surrogate.
        bias = _MASKING_BIAS if surrogate is None else 0.0
        weights = set_label_rows(weights, "encoder", labels, 0.0)
        return set_label_rows(weights, "decoder", labels, bias)

    def select_decoder(self, weights: ArrayTree) -> ArrayTree:
        return {"params": {"decoder": weights["params"]["decoder"]}}
