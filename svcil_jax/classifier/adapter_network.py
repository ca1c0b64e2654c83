"""A pretrained vision transformer with a trainable adapter and a linear head."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.network import Outputs
from svcil_jax.nets import lora
from svcil_jax.pretrained.adapted import get_pretrained_params
from svcil_jax.pretrained.family import BackboneFamily
from svcil_jax.pretrained.loader import BackboneLoader
from svcil_jax.storage.store import ArrayTree

ADAPTER_NAME = "backbone"  # the one top-level parameter that is never class-indexed
_PRETRAINED = "pretrained"  # the collection of the frozen weights


class AdapterNetwork(nn.Module):
    """A network whose only variables are an adapter and a head. `loader` supplies the rest.

    It has the signature of `Network`. Its outputs have no maps, and its features have a root mean
    square of 1. Called directly, it embeds the pretrained weights in the compiled program, which
    the two `prepare` methods avoid.
    """

    loader: BackboneLoader

    def __call__(
        self, pixels: Array, class_mask: Array, sample_mask: Array | None = None
    ) -> Outputs:
        with jax.ensure_compile_time_eval():  # The loader must not cache tracers.
            module, constants = self.prepare_training("float32")
        variables = {**self.variables, **jax.tree.map(jnp.asarray, constants)}
        return cast(Outputs, module.apply(variables, pixels, class_mask))

    @nn.nowrap
    def initialize_weights(self, seed: int) -> ArrayTree:
        """Return an adapter that changes no feature, and a head with no class row."""
        backbone, rank = self.loader.load(), self.loader.config.adapter_rank
        params = get_pretrained_params(backbone.feature_function)
        adapter = lora.initialize_adapter(params, rank, np.random.default_rng(seed))
        head = np.zeros((0, backbone.feature_size), np.float32)
        return {"params": {ADAPTER_NAME: adapter, "head": head, "head_bias": head[:, 0]}}

    @nn.nowrap
    def prepare_training(self, dtype: str) -> tuple[nn.Module, ArrayTree]:
        """Return an equivalent module in `dtype`, and the frozen variables that it also needs."""
        params = get_pretrained_params(self.loader.load().feature_function)
        # The stage cache hashes them, and bfloat16 has no buffer protocol.
        params = jax.tree.map(partial(np.asarray, dtype=np.float32), params)
        return self._build_module(dtype), {_PRETRAINED: params}

    @nn.nowrap
    def prepare_inference(self, weights: ArrayTree) -> tuple[nn.Module, ArrayTree]:
        """Return an equivalent module and its variables, with the adapter of `weights` merged."""
        backbone, params = self.loader.load(), weights["params"]
        pretrained = get_pretrained_params(backbone.feature_function)
        merged = lora.merge_adapter(pretrained, params[ADAPTER_NAME])
        variables = weights | {"params": params | {ADAPTER_NAME: {}}, _PRETRAINED: merged}
        return self._build_module(backbone.dtype), variables

    @nn.nowrap
    def _build_module(self, dtype: str) -> nn.Module:
        backbone = self.loader.load()
        return _Transformer(backbone.feature_function.function, backbone.family, dtype, parent=None)


class _Transformer(nn.Module):
    """An AdapterNetwork that holds no array, so that equal instances share a compiled program."""

    embed_images: Callable[..., Any]
    family: BackboneFamily
    dtype: str

    @nn.compact
    def __call__(
        self, pixels: Array, class_mask: Array, sample_mask: Array | None = None
    ) -> Outputs:
        params = self.variables["params"]
        attached = lora.attach_adapter(dict(self.variables[_PRETRAINED]), params[ADAPTER_NAME])
        with lora.differentiate_attached_adapters():
            features = self.embed_images(self.family, self.dtype, {"params": attached}, pixels)
        features *= features.shape[1] ** 0.5
        return Outputs([], features, jnp.dot(features, params["head"].T) + params["head_bias"])
