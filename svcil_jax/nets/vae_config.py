"""Configuration of the generator's network."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from svcil_jax.config.fields import PositiveInt, config_field
from svcil_jax.nets.config import RESIZE_HELP, VALUE_RANGE_HELP, Bounds, ImageSize, Resize


@dataclass(frozen=True)
class VaeConfig:
    """The `vae.*` config keys: a generator's architecture and its preprocessing."""

    architecture: Literal["mlp", "conv"] = config_field(
        "mlp", "mlp, or conv, which is the default of aligned unless vae.hidden is set."
    )
    hidden: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = config_field(
        (512, 256), "mlp: widths of the encoder's hidden layers. The decoder reverses their order."
    )
    width: PositiveInt = config_field(48, "conv: channels of the hidden convolutions.")
    latents: PositiveInt = config_field(8, "The latent dimension; 128 for conv under aligned.")
    image_size: ImageSize | None = config_field(None, "The image height and width. null: inferred.")
    resize: Resize = config_field("stretch", RESIZE_HELP)
    value_range: Bounds | None = config_field(None, VALUE_RANGE_HELP)
