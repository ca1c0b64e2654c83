"""Low-rank adaptation (LoRA; Hu et al., 2022) of every `Linear` layer of a network.

An adapter is a tree with the paths of the network's parameters. For each kernel of shape
(..., outputs, inputs) it has "down", of shape (..., rank, inputs), and "up", of shape
(..., outputs, rank). The adapted kernel is kernel + up @ down.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.linen.module import InterceptorContext
from jax import Array

from svcil_jax.config.fields import flatten_tree, unflatten_tree
from svcil_jax.nets.vit import Linear, TransformerBlock
from svcil_jax.storage.store import ArrayTree


def initialize_adapter(params: ArrayTree, rank: int, rng: np.random.Generator) -> ArrayTree:
    """Return an adapter of `rank` for the kernels in `params`, which changes no output yet."""
    adapter = {}
    for path, kernel in sorted(flatten_tree(params, "/").items()):
        if (layer := path.removesuffix("/kernel")) != path:
            *stack_shape, output_count, input_count = kernel.shape
            down = rng.uniform(-1, 1, (*stack_shape, rank, input_count)) / input_count**0.5
            adapter[f"{layer}/down"] = down.astype(np.float32)
            adapter[f"{layer}/up"] = np.zeros((*stack_shape, output_count, rank), np.float32)
    return unflatten_tree(adapter, "/")


def scale_adapter(adapter: ArrayTree, scale: float) -> ArrayTree:
    """Return the adapter whose update of each kernel is `scale` times that of `adapter`."""
    if "down" in adapter:
        return adapter | {"up": scale * adapter["up"]}
    return {name: scale_adapter(tree, scale) for name, tree in adapter.items()}


def merge_adapter(params: ArrayTree, adapter: ArrayTree) -> ArrayTree:
    """Return `params` with `adapter` added to its kernels on the host, in their own dtype."""
    if "down" in adapter:
        kernel, update = np.asarray(params["kernel"]), adapter["up"] @ adapter["down"]
        return params | {"kernel": np.add(update, kernel, out=update).astype(kernel.dtype)}
    return params | {name: merge_adapter(params[name], tree) for name, tree in adapter.items()}


def attach_adapter(params: ArrayTree, adapter: ArrayTree) -> ArrayTree:
    """Merge `adapter` without a gradient, and put its factors beside the kernels for the scan."""
    if "down" in adapter:
        update = jax.lax.stop_gradient(adapter["up"] @ adapter["down"])
        return params | adapter | {"kernel": params["kernel"] + update}
    return params | {name: attach_adapter(params[name], tree) for name, tree in adapter.items()}


def differentiate_attached_adapters() -> AbstractContextManager[None]:
    """Within the block, each `Linear` is differentiable in the factors of `attach_adapter`.

    The forward pass then costs no more than without an adapter, and the backward pass computes no
    gradient of the size of a kernel.
    """
    return nn.intercept_methods(_intercept_call)


def _intercept_call(
    call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: InterceptorContext
) -> Any:
    module = context.module
    if context.method_name == "__call__":
        if isinstance(module, TransformerBlock) and module.name:
            return _rematerialize_block(module, *args)
        if isinstance(module, Linear) and module.has_variable("params", "down"):
            outputs, params = call(*args, **kwargs), module.variables["params"]
            return _add_factor_tangents(outputs, args[0], params["down"], params["up"])
    return call(*args, **kwargs)


@jax.custom_jvp
def _add_factor_tangents(outputs: Array, inputs: Array, down: Array, up: Array) -> Array:
    """Return the `outputs` of a merged kernel, whose tangent so far omits the factors."""
    return outputs


@_add_factor_tangents.defjvp
def _compute_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (outputs, inputs, down, up), (outputs_dot, _, down_dot, up_dot) = primals, tangents
    rows = inputs.reshape(-1, inputs.shape[-1])
    factors_dot = (rows @ down_dot.T) @ up.T + (rows @ down.T) @ up_dot.T
    return outputs, outputs_dot + factors_dot.reshape(outputs.shape)


def _rematerialize_block(block: TransformerBlock, x: Array, query_count: int | None) -> Any:
    """Apply `block`, and save only the results of its matmuls for the backward pass."""
    unnamed = block.clone(parent=None, name=None)  # The interceptor skips it.
    policy = jax.checkpoint_policies.dots_saveable
    apply = jax.checkpoint(unnamed.apply, prevent_cse=False, policy=policy, static_argnums=(2,))
    return apply(block.variables, x, query_count)
