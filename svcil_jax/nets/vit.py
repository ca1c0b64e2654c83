"""A vision transformer (Dosovitskiy et al., 2021), with the variations of DINO, CLIP and SigLIP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # nn.gelu uses erfc, which is slower.
    "gelu": lambda x: x * ((1 + jax.lax.erf(x * 0.5**0.5)) / 2),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class VitLayout:
    """The architecture hyperparameters of a vision transformer."""

    width: int
    depth: int
    head_count: int
    mlp_width: int
    patch_size: int  # the height and width of a patch, in pixels
    epsilon: float  # of layer normalization
    activation: str = "gelu"  # a key of ACTIVATIONS
    is_gated: bool = False  # The MLP multiplies its activations by a second projection.
    has_class_token: bool = True  # Without one, attention pools the patches, as in SigLIP.
    register_count: int = 0  # learned tokens after the class token (Darcet et al., 2024)
    has_pre_norm: bool = False  # CLIP normalizes the tokens before the first block.
    rotary_base: float | None = None  # of DINOv3's rotary position embeddings

    @property
    def prefix_count(self) -> int:
        """The number of tokens before the patches."""
        return int(self.has_class_token) + self.register_count


class Linear(nn.Module):
    """A dense layer with an (outputs, inputs) kernel: products in `dtype`, sums in float32."""

    features: int
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "*rows _"]) -> Float[Array, "*rows _"]:
        kernel = self.param("kernel", nn.initializers.normal(0.02), (self.features, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = _einsum("mi,oi->mo", x.reshape(-1, x.shape[-1]), kernel, self.dtype)
        return (y + bias).reshape(*x.shape[:-1], self.features)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block with the call signature of an `nn.scan` body."""

    layout: VitLayout
    dtype: str
    grid: tuple[int, int]  # the number of rows and columns of patches

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], query_count: int | None
    ) -> tuple[Float[Array, "batch _ width"], None]:
        """Return the outputs for the first `query_count` tokens of `x`, or for all if None."""
        layout, dtype = self.layout, self.dtype
        mix_scale = self.param("mix_scale", nn.initializers.ones, (layout.width,))
        contract_scale = self.param("contract_scale", nn.initializers.ones, (layout.width,))
        angles = _compute_rotary_angles(layout, self.grid) if layout.rotary_base else None
        y, x = apply_layer_norm(x, layout.epsilon, "norm1"), x[:, :query_count]
        x += mix_scale * _apply_attention(y[:, :query_count], y, layout, dtype, angles)
        return x + contract_scale * _apply_mlp(x, layout, dtype), None


class AttentionPool(nn.Module):
    """Multi-head attention pooling (Zhai et al., 2022), with one learned query."""

    layout: VitLayout
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch width"]:
        probe = self.param("probe", nn.initializers.normal(0.02), x.shape[-1:])
        queries = jnp.broadcast_to(probe, (x.shape[0], 1, x.shape[-1]))
        x = _apply_attention(queries, x, self.layout, self.dtype, None)
        return (x + _apply_mlp(x, self.layout, self.dtype))[:, 0]


class Vit(nn.Module):
    """A vision transformer whose matmuls take inputs of `dtype`."""

    layout: VitLayout
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch width"]:
        """Return the normalized class token of the images `x`, or else their pooled patches."""
        layout, x = self.layout, extract_patches(x, self.layout.patch_size)
        batch_size, rows, columns, patch_width = x.shape
        x = x.reshape(batch_size, rows * columns, patch_width)
        x = Linear(layout.width, self.dtype, name="patches")(x)
        # The first position embeddings include the class token and the registers.
        x = jnp.pad(x, ((0, 0), (layout.prefix_count, 0), (0, 0)))
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        if layout.has_pre_norm:
            x = apply_layer_norm(x, layout.epsilon, "pre_norm")

        options = layout, self.dtype, (rows, columns)
        if layout.depth > 1:
            x, _ = scan_block(TransformerBlock, layout.depth - 1)(*options, name="blocks")(x, None)
        last_block = TransformerBlock(*options, name="last")
        if layout.has_class_token:
            return apply_layer_norm(last_block(x, 1)[0][:, 0], layout.epsilon, "norm")
        x = apply_layer_norm(last_block(x, None)[0], layout.epsilon, "norm")
        return AttentionPool(layout, self.dtype, name="pool")(x)


def scan_block(block_class: type[nn.Module], count: int) -> type[nn.Module]:
    """Return a sequence of `count` blocks with stacked parameters, which compiles one block."""
    return nn.scan(
        block_class,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=count,
        check_constancy_invariants=False,
    )


def extract_patches(x: Float[Array, "batch h w c"], size: int) -> Float[Array, "batch _ _ _"]:
    """Flatten each square of `size` pixels of `x`, ignoring pixels beyond the last full square."""
    batch_size, height, width, channels = x.shape
    rows, columns = height // size, width // size
    x = x[:, : rows * size, : columns * size]
    x = x.reshape(batch_size, rows, size, columns, size, channels).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(batch_size, rows, columns, size * size * channels)


def apply_layer_norm(x: Array, epsilon: float, name: str) -> Array:
    """Normalize the last axis of `x` with the new submodule `name` of the calling module."""
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(x)


def _apply_attention(
    queries: Array, tokens: Array, layout: VitLayout, dtype: str, angles: np.ndarray | None
) -> Array:
    def project_heads(name: str, y: Array) -> Array:
        y = Linear(layout.width, dtype, name=name)(y)
        return y.reshape(*y.shape[:2], layout.head_count, -1).swapaxes(1, 2)

    query, key = project_heads("query", queries), project_heads("key", tokens)
    if angles is not None:
        query, key = _rotate(query, angles[: queries.shape[1]]), _rotate(key, angles)
    scores = _einsum("bhqd,bhkd->bhqk", query * query.shape[-1] ** -0.5, key, dtype)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    y = _einsum("bhqk,bhkd->bhqd", weights, project_heads("value", tokens), dtype)
    y /= weights.sum(-1, keepdims=True)
    return Linear(layout.width, dtype, name="mix")(y.swapaxes(1, 2).reshape(queries.shape))


def _apply_mlp(x: Array, layout: VitLayout, dtype: str) -> Array:
    width, activate = layout.mlp_width, ACTIVATIONS[layout.activation]
    x = apply_layer_norm(x, layout.epsilon, "norm2")
    y = Linear(2 * width if layout.is_gated else width, dtype, name="expand")(x)
    y = activate(y[..., :width]) * y[..., width:] if layout.is_gated else activate(y)
    return Linear(layout.width, dtype, name="contract")(y)


def _compute_rotary_angles(layout: VitLayout, grid: tuple[int, int]) -> np.ndarray:
    """Return each token's angles: those of its row, then of its column. The prefix has zeros."""
    frequency_count = layout.width // layout.head_count // 4
    frequencies = layout.rotary_base ** (-np.arange(frequency_count) / frequency_count)
    centers = (2 * np.indices(grid).reshape(2, -1).T + 1) / grid - 1  # in [-1, 1]
    angles = 2 * np.pi * (centers[..., None] * frequencies).reshape(len(centers), -1)
    return np.pad(angles, ((layout.prefix_count, 0), (0, 0))).astype(np.float32)


def _rotate(x: Array, angles: np.ndarray) -> Array:
    """Rotate each pair of a channel in the first half of `x` and that channel of the second."""
    first, second = x[..., : angles.shape[1]], x[..., angles.shape[1] :]
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _einsum(spec: str, a: Array, b: Array, dtype: str) -> Array:
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)
