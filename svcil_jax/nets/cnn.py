"""A small convolutional classifier for images of any size."""

import flax.linen as nn
from jaxtyping import Array, Float, UInt8

from svcil_jax.nets.layers import Conv

_HE_NORMAL = nn.initializers.he_normal()
_MAX_FINAL_MAP_SIZE = 8  # The height and width at which downsampling stops.


class Cnn(nn.Module):
    """Strided convolutions followed by two dense layers."""

    class_count: int

    @nn.compact
    def __call__(
        self, images: UInt8[Array, "batch h w c"]
    ) -> tuple[Float[Array, "batch d"], Float[Array, "batch classes"]]:
        """Return the features and the logits of `images`."""
        x, kernel_size, width = images.transpose(1, 2, 0, 3) / 255, 5, 16
        while kernel_size == 5 or max(x.shape[:2]) > _MAX_FINAL_MAP_SIZE:
            x = Conv(width, kernel_size, stride=2, kernel_init=_HE_NORMAL)(x)
            x = nn.relu(x + self.param(f"bias{width}", nn.initializers.zeros, (width,)))
            kernel_size, width = 3, 2 * width
        x = x.transpose(2, 0, 1, 3).reshape(len(images), -1)
        features = nn.relu(nn.Dense(128, kernel_init=_HE_NORMAL)(x))
        return features, nn.Dense(self.class_count)(features)
