"""Learning-rate schedules and optimizers as pytrees.

Their values are arguments of the compiled step, so a task with another step count does not
compile again. Optax's own cosine schedule rejects a traced step count.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from svcil_jax.training.config import TrainConfig


class Schedule(Protocol):
    """A pytree that maps a step index to a learning rate."""

    def __call__(self, step: ArrayLike, /) -> Array:
        """Return the learning rate at a step."""


class Optimizer(Protocol):
    """A pytree of hyperparameters, so that changing one compiles no new program."""

    def build(self) -> optax.GradientTransformation:
        """Return the Optax transformation."""


type OptimizerSource = (
    Callable[[Schedule], Optimizer | optax.GradientTransformation] | optax.GradientTransformation
)


@struct.dataclass
class PiecewiseSchedule:
    """Divides the learning rate by ten at each milestone step. With none, it is constant."""

    learning_rate: float
    milestones: np.ndarray

    def __call__(self, step: ArrayLike) -> Array:
        return self.learning_rate * 0.1 ** (jnp.asarray(step) >= self.milestones).sum()


@struct.dataclass
class CosineSchedule:
    """Cosine decay to zero, with a linear warmup that scales it or, if `clips`, bounds it."""

    learning_rate: float
    step_count: int
    warmup_fraction: float = struct.field(pytree_node=False)
    clips: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, step: ArrayLike) -> Array:
        progress = (jnp.asarray(step) + 0.5) / self.step_count
        warmup, cosine = progress / self.warmup_fraction, 1 + jnp.cos(jnp.pi * progress)
        if self.clips:
            return self.learning_rate * jnp.minimum(warmup, cosine / 2)
        return self.learning_rate * (jnp.minimum(warmup, 1) * cosine / 2)


@struct.dataclass
class Sgd:
    """SGD with momentum and an L2 penalty."""

    schedule: Schedule
    momentum: float
    weight_decay: float

    def build(self) -> optax.GradientTransformation:
        return _add_l2_penalty(optax.sgd(self.schedule, self.momentum), self.weight_decay)


@struct.dataclass
class Adam:
    """Adam with an optional L2 penalty."""

    schedule: Schedule
    weight_decay: float | None = None

    def build(self) -> optax.GradientTransformation:
        return _add_l2_penalty(optax.adam(self.schedule), self.weight_decay)


@struct.dataclass
class AdamW:
    """Adam with decoupled weight decay on every weight."""

    schedule: Schedule
    weight_decay: float

    def build(self) -> optax.GradientTransformation:
        return optax.adamw(self.schedule, weight_decay=_wrap_constant(self.weight_decay))


@struct.dataclass
class ClippedOptimizer:
    """Scales the gradient down to a global L2 norm of `max_norm`, and then applies `optimizer`."""

    optimizer: Optimizer
    max_norm: float

    def build(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.max_norm), self.optimizer.build())


@struct.dataclass
class OptaxOptimizer:
    """An Optax transformation, or a function that builds one from `schedule`."""

    source: Any = struct.field(pytree_node=False)
    schedule: Schedule

    def build(self) -> optax.GradientTransformation:
        return self.source(self.schedule) if callable(self.source) else self.source


def resolve_optimizer(source: OptimizerSource, schedule: Schedule) -> Optimizer:
    """Return the optimizer that `source` is, or that it builds from `schedule`."""
    optimizer = source(schedule) if callable(source) else source
    if isinstance(optimizer, optax.GradientTransformation):
        return OptaxOptimizer(source, schedule)
    return optimizer


def initialize_state(optimizer: Optimizer, params: optax.Params) -> optax.OptState:
    """Return the initial state of `optimizer`, on the host."""
    initialize = optimizer.build().init
    inner = optimizer.optimizer if isinstance(optimizer, ClippedOptimizer) else optimizer
    if not isinstance(inner, Sgd | Adam | AdamW):
        return jax.device_get(jax.jit(initialize)(params))
    # These start from zeros, which need no compiled program.
    shapes = jax.eval_shape(initialize, params)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def build_optimizer(config: TrainConfig, schedule: Schedule) -> Optimizer:
    """Return the optimizer that `config.optimizer` names, without clipping."""
    if config.optimizer == "sgd":
        return Sgd(schedule, config.momentum, config.weight_decay)
    return (Adam if config.optimizer == "adam" else AdamW)(schedule, config.weight_decay)


def _add_l2_penalty(
    optimizer: optax.GradientTransformation, weight: float | None
) -> optax.GradientTransformation:
    if weight is None:
        return optimizer
    return optax.chain(optax.add_decayed_weights(_wrap_constant(weight)), optimizer)


def _wrap_constant(value: float) -> optax.Schedule:
    # Optax compares a constant weight decay with zero, which fails for a traced value.
    return lambda _: value
