"""The config section `train`."""

from dataclasses import dataclass
from typing import Literal

from svcil_jax.config.fields import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Settings,
    UnitInterval,
    config_field,
)

KIND_HELP = "classifier or generator. The other keys depend on it."
# These replace the fields' defaults, which suit SGD.
OPTIMIZER_DEFAULTS: dict[str, Settings] = {
    "sgd": {},
    "adam": {"train.learning_rate": 1e-3},
    "adamw": {"train.learning_rate": 1e-3, "train.weight_decay": 0.05},
}


@dataclass(frozen=True)
class LoopConfig:
    """Execution settings of the training loop, which affect results only through rounding."""

    checkpoint_seconds: NonNegativeFloat = config_field(60.0, "Interval between checkpoints.")
    steps_per_dispatch: PositiveInt | None = config_field(
        None, "Steps per call of the compiled program. null is 10 on a CPU and 50 elsewhere."
    )
    cache_bytes: NonNegativeInt = config_field(
        32_000_000, "Image files whose decoded size exceeds this are streamed from disk."
    )
    deterministic: bool = config_field(
        True, "Reproducible training on a GPU. false allows autotuned, nondeterministic kernels."
    )


@dataclass(frozen=True)
class TrainConfig(LoopConfig):
    """Hyperparameters of a classifier's training."""

    epochs: PositiveInt = config_field(100, "Epochs per task.")
    later_epochs: PositiveInt | None = config_field(
        None, "Replaces train.epochs after the first task."
    )
    max_steps: PositiveInt | None = config_field(None, "Maximum steps per task, for smoke tests.")
    batch_size: PositiveInt = config_field(128, "Maximum images per step, over all devices.")
    optimizer: Literal["sgd", "adam", "adamw"] = config_field(
        "sgd", "sgd (with momentum), adam, or adamw (with decoupled weight decay)."
    )
    learning_rate: PositiveFloat = config_field(
        0.1, "The initial learning rate in each task; 0.001 for adam and adamw."
    )
    later_learning_rate: PositiveFloat | None = config_field(
        None, "Replaces train.learning_rate after the first task."
    )
    decay: Literal["steps", "cosine"] = config_field(
        "steps", "steps, at train.milestones; or cosine, after a warmup for a tenth of the task."
    )
    milestones: tuple[UnitInterval, ...] = config_field(
        (0.3, 0.6, 0.8), "Fractions of a task's steps at which the learning rate is divided by 10."
    )
    momentum: UnitInterval = config_field(0.9, "SGD's momentum.")
    weight_decay: NonNegativeFloat = config_field(
        5e-4, "The L2 penalty on every weight. For adamw it is the decoupled decay, and 0.05."
    )
    clip_norm: PositiveFloat | None = config_field(
        None, "The maximum global L2 norm of a step's gradient, before weight decay."
    )
    precision: Literal["auto", "float32", "bfloat16"] = config_field(
        "auto", "Activation dtype in training: float32, bfloat16, or auto (float32 only on a CPU)."
    )

    @property
    def effective_later_epochs(self) -> int:
        """The epoch count of each task after the first."""
        return self.later_epochs or self.epochs

    @property
    def effective_later_learning_rate(self) -> float:
        """The initial learning rate of each task after the first."""
        return self.later_learning_rate or self.learning_rate
