"""The losses of the conditional VAE: the ELBO, selective forgetting and latent alignment."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

Latents = Float[Array, "batch latents"]
Pixels = Float[Array, "batch pixels"]
Losses = Float[Array, " batch"]
Scalar = Float[Array, ""]
Images = Float[Array, "batch height width channels"]

_TEXTURE_BLOCK_SIZE, _TEXTURE_WEIGHT, _ENERGY_FLOOR = 4, 1.5, 1e-3


def reconstruction_loss(logits: Pixels, targets: Pixels) -> Losses:
    """Compute the binary cross-entropy of `logits` and `targets`, summed over each row's pixels."""
    return (jax.nn.softplus(logits) - targets * logits).sum(1)


def detail_loss(outputs: Images, targets: Images) -> Losses:
    """Compare the edges and the amount of texture of images with values in 0..1.

    A per-pixel loss is minimized by blurring the detail whose position is uncertain. The texture
    term ignores positions within a block, so it penalizes that blur.

    Args:
        outputs: The reconstructions.
        targets: The images.

    Returns:
        For each image, ‖d − d′‖² + 1.5·‖e − e′‖², summed over both axes. d holds the differences of
        adjacent pixels, and e their Euclidean norm in each block of 4 × 4 pixels.
    """
    losses = jnp.zeros(len(targets))
    for axis in 1, 2:
        actual, expected = (jnp.diff(images, axis=axis) for images in (outputs, targets))
        texture_errors = _compute_block_norms(actual) - _compute_block_norms(expected)
        losses += jnp.square(actual - expected).sum((1, 2, 3))
        losses += _TEXTURE_WEIGHT * jnp.square(texture_errors).sum((1, 2))
    return losses


def _compute_block_norms(images: Array) -> Array:
    (count, height, width, channels), size = images.shape, _TEXTURE_BLOCK_SIZE
    squares = jnp.pad(jnp.square(images), [(0, 0), (0, -height % size), (0, -width % size), (0, 0)])
    blocks = squares.reshape(count, -(-height // size), size, -(-width // size), size * channels)
    return jnp.sqrt(blocks.sum((2, 4)) + _ENERGY_FLOOR)  # The floor keeps the gradient finite.


def kl_to_prior(mean: Latents, log_variance: Latents) -> Losses:
    """Compute KL(N(mean, exp(log_variance)) ‖ N(0, I)) for each example."""
    return (jnp.square(mean) + jnp.exp(log_variance) - log_variance - 1).sum(1) / 2


def negative_elbo(targets: Pixels, logits: Pixels, mean: Latents, log_variance: Latents) -> Losses:
    """Compute the negative evidence lower bound (Kingma and Welling, 2014).

    Args:
        targets: Pixel values in 0..1.
        logits: The decoder's outputs.
        mean: The posterior's mean.
        log_variance: The posterior's log variance.

    Returns:
        The reconstruction loss plus the KL divergence to the prior, for each example.
    """
    return reconstruction_loss(logits, targets) + kl_to_prior(mean, log_variance)


def ewc_penalty(params: PyTree, anchor: PyTree, fisher: PyTree) -> Scalar:
    """Compute the elastic weight consolidation penalty (Kirkpatrick et al., 2017).

    Args:
        params: θ, the current parameters.
        anchor: θ*, the frozen parameters.
        fisher: F, the diagonal Fisher information at θ*.

    Returns:
        Σ F·(θ − θ*)², without the factor ½, as in Heng and Soh (2023).
    """
    terms = jax.tree.map(lambda p, a, f: (f * jnp.square(p - a)).sum(), params, anchor, fisher)
    return jnp.stack(jax.tree.leaves(terms)).sum()


def selective_amnesia_loss(
    surrogate: Losses, replay: Losses, penalty: Scalar, replay_weight: Scalar, ewc_weight: Scalar
) -> Scalar:
    """Compute the Selective Amnesia objective (Heng and Soh, 2023).

    Args:
        surrogate: The losses of the surrogate targets of the classes to forget.
        replay: The losses of generated samples of the retained classes.
        penalty: The result of `ewc_penalty`.
        replay_weight: γ.
        ewc_weight: λ. The losses are summed, so λ must scale with the batch size.

    Returns:
        Σ surrogate + γ·Σ replay + λ·penalty.
    """
    return surrogate.sum() + replay_weight * replay.sum() + ewc_weight * penalty


def alignment_loss(
    mean: Latents, log_variance: Latents, mask: Bool[Array, "batch batch"]
) -> Losses:
    """Estimate KL(a class's aggregate posterior ‖ N(0, I)) to second order.

    The estimate uses products between distinct examples, so it is unbiased. The KL of a batch's
    empirical moments is biased: its sampling noise is minimal when the latents are uninformative,
    which causes posterior collapse.

    Args:
        mean: The posterior's mean.
        log_variance: The posterior's log variance.
        mask: Whether two examples belong to the same class.

    Returns:
        For each example, an estimate of ‖m‖²/2 + ‖M − I‖²/4, where m and M are the first two
        moments of the latents of its class.
    """
    batch_size, latent_size = mean.shape
    outer_products = mean[:, :, None] * mean[:, None]
    second_moments = outer_products + jnp.expm1(log_variance)[:, None] * jnp.eye(latent_size)
    terms = jnp.concatenate([mean / 2**0.5, second_moments.reshape(batch_size, -1) / 2], 1)
    pair_mask = mask & ~jnp.eye(batch_size, dtype=bool)
    return (pair_mask * (terms @ terms.T)).sum(1) / jnp.maximum(pair_mask.sum(1), 1)
