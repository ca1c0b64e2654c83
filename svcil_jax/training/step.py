"""The training step that every model uses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import Adam, CosineSchedule, Optimizer, PiecewiseSchedule
from svcil_jax.training.samplers import Batch

# Scalars to log. The entry "loss" is minimized.
type Metrics = dict[str, Array]
# Callable pytrees of (weights, batch, random key). An objective also returns the variable
# collections that it updates, such as batch statistics.
type Loss = Callable[[ArrayTree, Batch, Array], Metrics]
type Objective = Callable[[ArrayTree, Batch, Array], tuple[Metrics, ArrayTree]]
# Receives a parameter's path, such as "backbone/stem/kernel".
type ParameterFilter = Callable[[str], bool]
type TrainState = tuple[ArrayTree, optax.OptState]

_ADAM_WARMUP_FRACTION = 0.04


@struct.dataclass
class TrainStep:
    """One optimizer update. Its arrays are arguments of the compiled program.

    Attributes:
        objective: Computes the loss.
        optimizer: Updates `weights["params"]`.
        update_masks: By top-level parameter name, the elements that may change.
        is_trainable: Selects the parameters that train. None selects all.
    """

    objective: Objective
    optimizer: Optimizer
    update_masks: ArrayTree = struct.field(default_factory=dict)
    is_trainable: ParameterFilter | None = struct.field(pytree_node=False, default=None)

    def __call__(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Metrics]:
        weights, optimizer_state = state
        params = weights["params"]

        def compute_loss(params: ArrayTree) -> tuple[Array, tuple[Metrics, ArrayTree]]:
            params = stop_frozen_gradients(params, self.is_trainable)
            metrics, collections = self.objective(weights | {"params": params}, batch, key)
            return metrics["loss"], (metrics, collections)

        gradients, (metrics, collections) = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = self.optimizer.build().update(gradients, optimizer_state, params)
        # Masking the gradients would not suffice, because decay and momentum also move a weight.
        updated = _select_trainable(self.is_trainable, optax.apply_updates(params, updates), params)
        for name, mask in self.update_masks.items():
            updated[name] = jax.tree.map(jnp.where, mask, updated[name], params[name])
        return (weights | collections | {"params": updated}, optimizer_state), metrics


@struct.dataclass
class _StatelessObjective:
    loss: Loss

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> tuple[Metrics, ArrayTree]:
        return self.loss(weights, batch, key), {}


def build_adam_step(loss: Loss, learning_rate: float, step_count: int, anneal: bool) -> TrainStep:
    """Build an Adam step for a network that has no variables besides its parameters.

    Args:
        loss: The loss to minimize.
        learning_rate: The peak learning rate.
        step_count: The length of the training.
        anneal: Whether to warm up and then decay along a cosine. Otherwise the rate is constant.

    Returns:
        The step.
    """
    cosine = CosineSchedule(learning_rate, step_count, _ADAM_WARMUP_FRACTION, clips=True)
    constant = PiecewiseSchedule(learning_rate, np.zeros(0, np.int32))
    return TrainStep(_StatelessObjective(loss), Adam(cosine if anneal else constant))


def stop_frozen_gradients(params: ArrayTree, is_trainable: ParameterFilter | None) -> ArrayTree:
    """Return `params` with no gradient through those that `is_trainable` rejects."""
    return _select_trainable(is_trainable, params, jax.lax.stop_gradient(params))


def _select_trainable(
    is_trainable: ParameterFilter | None, trainable: optax.Params, frozen: ArrayTree
) -> ArrayTree:
    def select(path: jax.tree_util.KeyPath, trainable_leaf: Array, frozen_leaf: Array) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return trainable_leaf if is_trainable is None or is_trainable(name) else frozen_leaf

    return jax.tree.map_with_path(select, trainable, frozen)
