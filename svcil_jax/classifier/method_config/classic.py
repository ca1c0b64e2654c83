"""The papers' methods and the classic baselines, with their settings."""

from dataclasses import dataclass

from svcil_jax.config.fields import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    UnitInterval,
    config_field,
)

METHOD_NAMES = ["svcil", "svcil_paper", "finetune", "replay", "ewc", "lwf", "icarl", "podnet"]
METHOD_NAMES += ["joint", "pass", "simplecil", "teen", "fecam", "ranpac"]


@dataclass(frozen=True)
class SvcilConfig:
    """Settings of the method `svcil` on a backbone that trains."""

    # The field's default applies to models stored without the key. The method's is 4.
    vectors_per_image: PositiveInt = config_field(
        1, "svcil: the SVM's vectors for each image under memory.size; 4 in a new model."
    )


@dataclass(frozen=True)
class EwcConfig:
    """Settings of the method `ewc`."""

    weight: NonNegativeFloat = config_field(1000.0, "ewc: the weight of the penalty (lambda).")
    samples: PositiveInt = config_field(500, "ewc: the maximum image count of a task's Fisher.")


@dataclass(frozen=True)
class PodnetConfig:
    """Settings of the method `podnet`."""

    spatial: NonNegativeFloat = config_field(5.0, "podnet: the weight of spatial distillation.")
    flat: NonNegativeFloat = config_field(1.0, "podnet: the weight of feature distillation.")
    proxies: PositiveInt = config_field(10, "podnet: the number of proxies of each class.")
    margin: NonNegativeFloat = config_field(0.6, "podnet: the margin of its NCA loss.")


@dataclass(frozen=True)
class ProtoaugConfig:
    """Settings of the method `pass`."""

    weight: NonNegativeFloat = config_field(10.0, "pass: the weight of prototype augmentation.")
    learning_rate: PositiveFloat = config_field(0.001, "pass: Adam's learning rate.")
    temperature: PositiveFloat = config_field(0.1, "pass: the divisor of the logits.")


@dataclass(frozen=True)
class TeenConfig:
    """Settings of the method `teen`."""

    shift: UnitInterval = config_field(0.1, "teen: how far a mean moves toward the base classes.")
    sharpness: NonNegativeFloat = config_field(16.0, "teen: the scale of their similarities.")


@dataclass(frozen=True)
class FecamConfig:
    """Settings of the method `fecam`."""

    shrinkage: NonNegativeFloat = config_field(
        1.0, "fecam: the weight of shrinkage; 100 if protocol.shots is set."
    )
    shrinkage_passes: PositiveInt | None = config_field(
        None, "fecam: how many times shrinkage is applied. null is 2, or 1 on a frozen backbone."
    )
    off_diagonal: bool | None = config_field(
        None, "fecam: also add the mean covariance. null is true, or false on a frozen backbone."
    )
    power: PositiveFloat | None = config_field(
        None, "fecam: Tukey's power of the features. null is 0.5, or 1 on a frozen backbone."
    )


@dataclass(frozen=True)
class RanpacConfig:
    """Settings of the method `ranpac`."""

    width: PositiveInt = config_field(10_000, "ranpac: the projection size; 4 x width^2 bytes.")
