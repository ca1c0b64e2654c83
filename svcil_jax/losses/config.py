"""Configuration of the classifier's loss."""

from dataclasses import dataclass
from typing import Literal

from svcil_jax.config.fields import NonNegativeFloat, PositiveFloat, UnitInterval, config_field


@dataclass(frozen=True)
class LossConfig:
    """The `loss.*` config keys, for the loss CE + kd·KD + svdl·SVDL."""

    kd: NonNegativeFloat = config_field(0.7, "The weight of distillation (the paper's lambda 1).")
    temperature: PositiveFloat = config_field(2.0, "The temperature of distillation.")
    svdl: NonNegativeFloat = config_field(0.4, "The weight of SVDL (the paper's lambda 2).")
    alpha: UnitInterval = config_field(0.7, "SVDL = alpha x boundary + (1 - alpha) x feature loss.")
    balance: bool = config_field(False, "Correct cross-entropy for class imbalance.")
    classes: Literal["all", "new"] = config_field(
        "all", "svcil_paper: cross-entropy on all classes, or on the new task's classes and images."
    )
    feature_reduction: Literal["mean", "sum"] = config_field(
        "mean", "svcil_paper: the feature loss's mean or sum over a map. sum needs train.clip_norm."
    )
