"""The generator's architectures. Code outside this package uses only `Architecture`."""

from svcil_jax.generator.architectures.base import Architecture
from svcil_jax.generator.architectures.conv import ConvArchitecture
from svcil_jax.generator.architectures.mlp import MlpArchitecture
from svcil_jax.nets.vae_config import VaeConfig
from svcil_jax.runtime.devices import round_up

# The label capacity is a multiple of this, so that adding a class seldom causes a compilation.
_LABEL_BLOCK_SIZE = 16


def build_architecture(config: VaeConfig, shape: tuple[int, ...], label_count: int) -> Architecture:
    """Build the architecture in `config` for images of `shape` and `label_count` labels."""
    capacity = round_up(label_count, _LABEL_BLOCK_SIZE)
    if config.architecture == "conv":
        return ConvArchitecture(shape, config.latents, capacity, width=config.width)
    return MlpArchitecture(shape, config.latents, capacity, hidden_sizes=config.hidden)
