"""The interface that each supported architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import numpy as np
from jax import Array

from svcil_jax.data.resize import ResizeSpec
from svcil_jax.pretrained.checkpoint import Checkpoint, WeightMapping
from svcil_jax.storage.store import ArrayTree


@dataclass(frozen=True)
class BackboneFamily(ABC):
    """The architecture and preprocessing of a checkpoint, without its weights.

    Subclasses are frozen dataclasses, so that equal instances reuse one compiled program.

    Attributes:
        resize_spec: The publisher's input size and crop.
        mean: The per-channel mean of pixels scaled to [0, 1].
        std: The corresponding standard deviation.
        mapping: The names of the checkpoint's tensors.
        is_matmul_bound: Whether matmuls, and not convolutions, take most of the time.
    """

    resize_spec: ResizeSpec
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mapping: WeightMapping = field(compare=False, repr=False)
    is_matmul_bound: ClassVar[bool] = True

    @property
    def min_image_size(self) -> int:
        """The minimum height and width of an input."""
        return 1

    @abstractmethod
    def convert_weights(
        self, checkpoint: Checkpoint, resize_spec: ResizeSpec, dtype: str
    ) -> ArrayTree:
        """Convert a checkpoint to Flax variables.

        Args:
            checkpoint: The publisher's tensors.
            resize_spec: The input size that the network will receive.
            dtype: The dtype of matrix multiplications and convolutions.

        Returns:
            The `variables` argument of `compute_features`.
        """

    @abstractmethod
    def compute_features(self, variables: ArrayTree, images: Array, dtype: str) -> Array:
        """Return one feature vector for each of the standardized `images`, computed in `dtype`."""


def stack_blocks(blocks: list[ArrayTree]) -> ArrayTree:
    """Stack the parameters of `blocks` along a new first axis, as `scan_block` takes them."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)


def check_settings(config: Mapping[str, object], **supported_values: object) -> None:
    """Raise ValueError if `config` gives a key of `supported_values` another value."""
    for name, supported in supported_values.items():
        if (value := config.get(name, supported)) != supported:
            raise ValueError(f"{name} must be {supported!r}, got {value!r}.")
