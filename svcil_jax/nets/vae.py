"""The conditional VAE: two MLPs, each with a one-hot label concatenated to its input."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

AffineFunction = Callable[[Array, Array, Array], Array]
Latent = Float[Array, "batch latents"]
Pixels = Float[Array, "batch pixels"]
Labels = Int[Array, " batch"]


def apply_affine(x: Array, kernel: Array, bias: Array) -> Array:
    """Compute `x @ kernel + bias`."""
    return x @ kernel + bias


class ConditionalMlp(nn.Module):
    """An MLP whose first-layer label weights are a separate table, so that labels can be added."""

    widths: tuple[int, ...]
    label_capacity: int
    affine: AffineFunction

    @nn.compact
    def __call__(self, x: Float[Array, "batch _"], labels: Labels) -> Float[Array, "batch _"]:
        for i, width in enumerate(self.widths):
            bound = x.shape[1] ** -0.5
            initializer = partial(jax.random.uniform, minval=-bound, maxval=bound)
            kernel = self.param(f"kernel{i}", initializer, (x.shape[1], width))
            bias = self.param(f"bias{i}", initializer, (width,))
            x = self.affine(nn.relu(x) if i else x, kernel, bias)
            if i == 0:
                table = self.param("labels", nn.initializers.zeros, (self.label_capacity, width))
                x += self.affine(jax.nn.one_hot(labels, len(table)), table, jnp.zeros(width))
        return x


@jax.tree_util.register_static
class Vae(nn.Module):
    """A conditional VAE that applies every weight through `affine`, once for each example."""

    hidden: tuple[int, ...]  # the widths of the encoder's hidden layers
    latents: int  # the dimension of the latent space
    pixel_count: int  # the size of a flattened image
    label_capacity: int  # the row count of the label tables
    # None selects `apply_affine`. A function as the default would be hashed by its address.
    affine: AffineFunction | None = None

    def setup(self) -> None:
        """Create the encoder and the decoder."""
        affine = self.affine or apply_affine
        self.encoder = ConditionalMlp((*self.hidden, 2 * self.latents), self.label_capacity, affine)
        self.decoder = ConditionalMlp(
            (*self.hidden[::-1], self.pixel_count), self.label_capacity, affine
        )

    def __call__(self, x: Pixels, labels: Labels, noise: Latent) -> tuple[Pixels, Latent, Latent]:
        """Encode and reconstruct images.

        Args:
            x: Flattened images.
            labels: The label index of each image.
            noise: Standard normal samples for the reparameterization.

        Returns:
            The reconstruction's logits, and the posterior's mean and log variance.
        """
        mean, log_variance = self.encode(x, labels)
        return self.decode(mean + jnp.exp(log_variance / 2) * noise, labels), mean, log_variance

    def encode(self, x: Pixels, labels: Labels) -> tuple[Latent, Latent]:
        """Return the posterior's mean and log variance, given images `x` and their `labels`."""
        mean, log_variance = jnp.split(self.encoder(x, labels), 2, axis=1)
        return mean, log_variance

    def decode(self, latents: Latent, labels: Labels) -> Pixels:
        """Return the logit of each pixel, given `latents` and their `labels`."""
        return self.decoder(latents, labels)
