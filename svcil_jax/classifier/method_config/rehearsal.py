"""Rehearsal baselines that correct their head or expand their network, with their settings."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from svcil_jax.config.fields import NonNegativeFloat, PositiveFloat, config_field

METHOD_NAMES = ["wa", "bic", "der", "foster"]

_BelowOne = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class BicConfig:
    """Settings of the method `bic`."""

    validation: _BelowOne = config_field(
        0.1, "bic: the fraction of an old class's exemplars that each class holds out."
    )
    weight_decay: PositiveFloat = config_field(
        2e-4, "bic: the L2 penalty on the correction's distance from the identity."
    )


@dataclass(frozen=True)
class DerConfig:
    """Settings of the method `der`."""

    auxiliary: NonNegativeFloat = config_field(1.0, "der: the weight of the auxiliary head's loss.")


@dataclass(frozen=True)
class FosterConfig:
    """Settings of the method `foster`."""

    boosting_beta: _BelowOne = config_field(0.94, "foster: the class weights' beta in boosting.")
    compression_beta: _BelowOne = config_field(0.97, "foster: their beta in compression.")
    compression_length: PositiveFloat = config_field(
        0.765, "foster: the epochs of compression, as a multiple of those of boosting."
    )
