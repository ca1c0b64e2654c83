"""The trainable network, and the handling of its class-indexed parameters."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from svcil_jax.errors import InputError
from svcil_jax.nets.attention import apply_class_attention
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.resnet import build_trainable_resnet
from svcil_jax.nets.resnet_initialization import draw_initial_weights
from svcil_jax.runtime import devices
from svcil_jax.storage.store import ArrayTree

# Class rows are padded to a multiple of this, so that a new task seldom compiles a new program.
_ROW_MULTIPLE = 128
_CLASS_INDEXED_NETWORK_PARAMETERS = frozenset({"head", "head_bias", "class_attention"})


class Outputs(NamedTuple):
    """A network's feature maps of each stage, pooled features, padded logits and other outputs."""

    maps: list[Array]
    features: Float[Array, "batch d"]
    logits: Float[Array, "batch rows"]
    extras: dict[str, Array] | None = None  # Each has one row for each image.


class Network(nn.Module):
    """A ResNet with one row for each class in its class attention and in its linear head.

    A subclass overrides `__call__` under `nn.compact`, and may use the other methods there.
    """

    config: BackboneConfig
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self,
        pixels: Real[Array, "batch h w c"],
        class_mask: Bool[Array, " rows"],
        sample_mask: Bool[Array, " batch"] | None = None,
    ) -> Outputs:
        """The masks mark what is not padding. A `sample_mask` selects batch statistics."""
        maps = self.apply_backbone(pixels, sample_mask)
        features = self.pool_features(maps, class_mask)
        return Outputs(maps, features, self.apply_head(features, class_mask))

    @nn.nowrap
    def normalize_pixels(self, pixels: Array) -> Array:
        """Return `pixels` standardized by `backbone.mean` and `backbone.std`, in `dtype`."""
        x = (pixels / 255 - jnp.array(self.config.mean)) / jnp.array(self.config.std)
        return x.astype(self.dtype)

    @nn.nowrap
    def apply_backbone(
        self, pixels: Array, sample_mask: Array | None, name: str = "backbone"
    ) -> list[Array]:
        """Return the feature maps of the ResNet whose variables are stored under `name`."""
        return build_trainable_resnet(self.config, name)(self.normalize_pixels(pixels), sample_mask)

    @nn.nowrap
    def pool_features(
        self, maps: list[Array], class_mask: Array, name: str = "class_attention"
    ) -> Array:
        """Return the mean of the last of `maps`, under the class attention `name` if enabled."""
        features = maps[-1].mean((1, 2), dtype=jnp.float32)
        if not self.config.class_attention:
            return features
        class_vectors = self.param(
            name, nn.initializers.zeros, (len(class_mask), features.shape[1])
        )
        return apply_class_attention(features, class_vectors, class_mask)

    @nn.nowrap
    def apply_head(self, features: Array, class_mask: Array, name: str = "head") -> Array:
        """Return the logits of the linear layer with the class rows `name` and `{name}_bias`."""
        rows = self.param(name, nn.initializers.zeros, (len(class_mask), features.shape[1]))
        return features @ rows.T + self.param(f"{name}_bias", nn.initializers.zeros, (len(rows),))


def initialize_network(config: BackboneConfig, channel_count: int, seed: int) -> ArrayTree:
    """Return random weights with no class row, for images of `channel_count` channels."""
    return resize_class_rows(draw_initial_weights(_infer_shapes(config, channel_count), seed), 0)


@cache
def _infer_shapes(config: BackboneConfig, channel_count: int) -> ArrayTree:
    inputs = np.zeros((1, 8, 8, channel_count), np.float32), np.ones(1, bool)
    return jax.eval_shape(lambda *args: Network(config).init(jax.random.key(0), *args), *inputs)


def get_class_count(weights: ArrayTree) -> int:
    """Return the number of class rows in `weights`."""
    return len(weights["params"]["head"])


def round_up_row_count(class_count: int) -> int:
    """Return the padded number of rows for `class_count` classes."""
    return devices.round_up(class_count, _ROW_MULTIPLE)


def add_class_rows(weights: ArrayTree, class_count: int, rng: np.random.Generator) -> ArrayTree:
    """Return `weights` extended to `class_count` classes with rows drawn from `rng`."""
    bound = weights["params"]["head"].shape[1] ** -0.5

    def extend_rows(rows: np.ndarray) -> np.ndarray:
        new_rows = rng.uniform(-bound, bound, (class_count - len(rows), *rows.shape[1:]))
        return np.concatenate([rows, new_rows], dtype=np.float32)

    return _map_class_rows(weights, extend_rows)


def pad_class_rows(weights: ArrayTree, capacity: int = 0) -> tuple[ArrayTree, np.ndarray]:
    """Return `weights` padded to hold `capacity` classes, or their own, and the class mask."""
    class_count = get_class_count(weights)
    row_count = round_up_row_count(capacity or class_count)
    return resize_class_rows(weights, row_count), np.arange(row_count) < class_count


def resize_class_rows(weights: ArrayTree, row_count: int) -> ArrayTree:
    """Return `weights` with the class rows truncated or zero-padded to `row_count`."""
    return _map_class_rows(weights, lambda rows: devices.pad_rows(rows[:row_count], row_count))


def resize_parameter_tree(tree: ArrayTree, row_count: int, weights: ArrayTree) -> ArrayTree:
    """Apply `resize_class_rows` to a `tree` that has the structure of `weights["params"]`."""
    return resize_class_rows(weights | {"params": tree}, row_count)["params"]


def select_class_rows(weights: ArrayTree, selection: np.ndarray) -> ArrayTree:
    """Return `weights` with the class rows indexed by `selection`, a mask or indices."""
    return _map_class_rows(weights, lambda rows: rows[selection])


def set_parameters(
    weights: ArrayTree, parameters: ArrayTree, class_indexed: Collection[str] | None
) -> ArrayTree:
    """Add or overwrite parameters, and record which of them are not indexed by class.

    The record is `weights["unindexed"]`. It is stored with the model, because a shape cannot
    identify class rows once the class count has changed.

    Args:
        weights: Unpadded weights.
        parameters: Arrays, scalars or nested dicts of them, by name.
        class_indexed: The names in `parameters` that have one row for each class. None selects
            the arrays whose first dimension is the class count, unless recorded as unindexed.

    Returns:
        The updated weights.

    Raises:
        InputError: A class-indexed parameter is missing, or lacks one row for each class.
    """
    class_count, unindexed = get_class_count(weights), dict(weights.get("unindexed", {}))
    parameters = jax.tree.map(
        lambda value: np.asarray(value, np.float32),
        parameters,
        is_leaf=lambda value: not isinstance(value, dict),
    )
    if class_indexed is None:
        class_indexed = [
            name
            for name, value in parameters.items()
            if name not in unindexed and np.shape(value)[:1] == (class_count,)
        ]
    class_indexed = {*class_indexed, *(parameters.keys() & _CLASS_INDEXED_NETWORK_PARAMETERS)}
    for name in class_indexed:
        shapes = [leaf.shape for leaf in jax.tree.leaves(parameters.get(name))]
        if {shape[:1] for shape in shapes} != {(class_count,)}:
            raise InputError(
                f"Phase.start[{name!r}] is class-indexed and must have {class_count} rows, one for "
                f"each class, got {shapes=}. Correct it, or remove it from Phase.class_indexed."
            )
        unindexed.pop(name, None)
    unindexed |= dict.fromkeys(parameters.keys() - {"backbone", *class_indexed}, np.array(True))
    updated = weights | {"params": weights["params"] | parameters, "unindexed": unindexed}
    return {name: collection for name, collection in updated.items() if collection}


def set_statistics(weights: ArrayTree, statistics: ArrayTree) -> ArrayTree:
    """Return `weights` with the batch `statistics` added or overwritten, by top-level name."""
    merged = weights.get("batch_stats", {}) | statistics
    return weights | {"batch_stats": merged} if merged else weights


def remove_variables(weights: ArrayTree, names: Collection[str]) -> ArrayTree:
    """Return `weights` without the top-level parameters and batch statistics in `names`."""
    remaining = {
        collection: {name: value for name, value in variables.items() if name not in names}
        for collection, variables in weights.items()
    }
    return {collection: variables for collection, variables in remaining.items() if variables}


def is_class_indexed(weights: ArrayTree, name: str) -> bool:
    """Return whether the parameter `name` of `weights` has one row for each class."""
    return name != "backbone" and name not in weights.get("unindexed", {})


def _map_class_rows(weights: ArrayTree, function: Callable[[np.ndarray], np.ndarray]) -> ArrayTree:
    params = {
        name: jax.tree.map(function, value) if is_class_indexed(weights, name) else value
        for name, value in sorted(weights["params"].items())
    }
    return weights | {"params": params}
