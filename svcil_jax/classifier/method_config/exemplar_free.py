"""Baselines that train their backbone without exemplars, with their settings."""

from dataclasses import dataclass

from svcil_jax.config.fields import NonNegativeFloat, PositiveFloat, PositiveInt, config_field

METHOD_NAMES = ["il2a", "ssre", "praka", "fser"]


@dataclass(frozen=True)
class Il2aConfig:
    """Settings of the method `il2a`."""

    weight: NonNegativeFloat = config_field(10.0, "il2a: the weight of semantic augmentation.")
    ratio: NonNegativeFloat = config_field(2.5, "il2a: the multiplier of the class covariances.")
    learning_rate: PositiveFloat = config_field(0.001, "il2a: Adam's learning rate.")
    temperature: PositiveFloat = config_field(0.1, "il2a: the divisor of the logits.")


@dataclass(frozen=True)
class SsreConfig:
    """Settings of the method `ssre`."""

    weight: NonNegativeFloat = config_field(10.0, "ssre: the weight of the prototype loss.")
    learning_rate: PositiveFloat = config_field(0.001, "ssre: Adam's rate in the first task.")
    later_learning_rate: PositiveFloat = config_field(0.001, "ssre: Adam's rate in later tasks.")
    temperature: PositiveFloat = config_field(0.1, "ssre: the divisor of the logits.")


@dataclass(frozen=True)
class PrakaConfig:
    """Settings of the method `praka`."""

    weight: NonNegativeFloat = config_field(15.0, "praka: the weight of the prototype loss.")
    learning_rate: PositiveFloat = config_field(0.001, "praka: Adam's learning rate.")
    temperature: PositiveFloat = config_field(0.1, "praka: the divisor of the logits.")


@dataclass(frozen=True)
class FserConfig:
    """Settings of the method `fser`."""

    trained_stages: PositiveInt = config_field(1, "fser: how many last stages later tasks train.")
    weight: NonNegativeFloat = config_field(1.0, "fser: the weight of the replay loss.")
    learning_rate: PositiveFloat = config_field(0.001, "fser: Adam's rate in later tasks.")
