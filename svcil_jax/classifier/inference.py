"""Inference with the trainable network. One program computes every kind of output."""

from dataclasses import replace
from operator import itemgetter
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.network import Network, Outputs, pad_class_rows
from svcil_jax.errors import DivergedError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.layers import l2_normalize_clamped
from svcil_jax.runtime import devices
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree


def get_feature_size(config: BackboneConfig) -> int:
    """Return the length of a pooled feature."""
    return config.feature_size


def get_embedding_size(config: BackboneConfig) -> int:
    """Return the length of an output of `build_embedding_extractor`."""
    return 2 * 7 * config.width + get_feature_size(config)


def build_feature_extractor(
    config: BackboneConfig,
    weights: ArrayTree,
    normalize: bool = True,
    network: nn.Module | None = None,
) -> BatchedFunction:
    """Return a function from images to pooled features, of unit length if `normalize`."""
    return build_output_function(
        config, weights, network, "unit_features" if normalize else "features"
    )


def build_embedding_extractor(config: BackboneConfig, weights: ArrayTree) -> BatchedFunction:
    """Return a function from images to embeddings of all four stages.

    An embedding joins the means of the upper and lower halves of the first three stages' maps with
    the pooled features. Each stage's part has unit length.
    """
    return build_output_function(config, weights, None, "embeddings")


def build_logit_function(
    config: BackboneConfig, weights: ArrayTree, network: nn.Module | None = None
) -> BatchedFunction:
    """Return a function from images to the linear head's logits and highest probability."""
    return build_output_function(config, weights, network, "logits", "familiarity")


def require_finite(features: np.ndarray) -> np.ndarray:
    """Return `features`. Batch statistics can hide weights that overflow in inference.

    Raises:
        DivergedError: If a value is not finite.
    """
    if not np.isfinite(features).all():
        raise DivergedError("The network's features overflow. Try a lower train.learning_rate.")
    return features


def build_output_function(
    config: BackboneConfig, weights: ArrayTree, network: nn.Module | None, *names: str
) -> BatchedFunction:
    """Build a function from images to some of a network's outputs.

    Args:
        config: The backbone's settings.
        weights: Unpadded weights.
        network: The module that they belong to. None is the default network.
        *names: "features", "unit_features", "embeddings", "logits", "familiarity", or keys of
            `Outputs.extras`.

    Returns:
        A function that returns one array for one name, and otherwise a tuple.
    """
    # On a CPU a narrow network is fastest when a batch's maps stay in the cache. A wide one gains
    # more from Winograd's method on a large batch, which would slow down a single image.
    view_count = 2 if config.mirror else 1
    cpu_batch_size = min(max(512 // (view_count * config.width), 1), 64)
    batch_size = cpu_batch_size if devices.is_cpu_backend() else 512
    large_batch_size = 64 if batch_size < 32 else 0
    if isinstance(network, AdapterNetwork):
        batch_size, large_batch_size = network.loader.load().feature_function.batch_size, 0
        network, weights = network.prepare_inference(weights)
    static_arguments = network or Network(config), config.mirror
    function = BatchedFunction(
        _compute_outputs, static_arguments, pad_class_rows(weights), batch_size
    )
    return replace(function, select_outputs=itemgetter(*names), large_batch_size=large_batch_size)


def _apply_network(
    network: nn.Module, mirror: bool, weights: ArrayTree, class_mask: Array, images: Array
) -> Outputs:
    """Return the outputs, averaged over each image and its mirror if `mirror`."""
    if mirror:
        # Adjacent rows stay on one device. The maps are only used as means over their width.
        images = jnp.stack([images, images[:, :, ::-1]], 1).reshape(-1, *images.shape[1:])
    outputs = cast(Outputs, network.apply(weights, images, class_mask))
    if mirror:
        outputs = jax.tree.map(lambda rows: rows.reshape(-1, 2, *rows.shape[1:]).mean(1), outputs)
    return outputs


def _compute_outputs(
    network: nn.Module, mirror: bool, weights: ArrayTree, class_mask: Array, images: Array
) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        outputs = _apply_network(network, mirror, weights, class_mask, images)

    def pool_halves(maps: Array) -> Array:
        upper, lower = maps[:, : (maps.shape[1] + 1) // 2], maps[:, maps.shape[1] // 2 :]
        return jnp.hstack([upper.mean((1, 2)), lower.mean((1, 2))])

    parts = [*map(l2_normalize_clamped, [*map(pool_halves, outputs.maps[:3]), outputs.features])]
    logits = jnp.where(class_mask, outputs.logits, -jnp.inf)
    return {
        "features": outputs.features,
        "unit_features": parts[-1],
        "embeddings": jnp.hstack(parts),
        "logits": logits,
        "familiarity": jax.nn.softmax(logits).max(1),
        **(outputs.extras or {}),
    }
