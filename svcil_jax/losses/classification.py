"""The classification and distillation losses of Zhang, Wang and Cheng, and their utilities."""

import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

Logits = Float[Array, "batch classes"]
Losses = Float[Array, " batch"]
Features = Float[Array, "batch d"]
Scalar = Float[Array, ""]
Labels = Int[Array, " batch"]
ClassMask = Bool[Array, " classes"]


def masked_mean(losses: Losses, sample_mask: Bool[Array, " batch"]) -> Scalar:
    """Average `losses` over the rows in `sample_mask`. The result is 0 for an empty mask."""
    return jnp.where(sample_mask, losses, 0).sum() / jnp.maximum(sample_mask.sum(), 1)


def l2_normalize_smooth(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Compute x / √(‖x‖² + 1e-12) along the last axis. The gradient at 0 is finite."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def l2_distance(new: Features, old: Features) -> Losses:
    """Compute ‖new − old‖ for each row. The gradient at 0 is finite."""
    return jnp.sqrt(jnp.square(new - old).sum(-1) + 1e-12)


def frobenius_distance(new: Features, old: Features, sample_mask: Bool[Array, " batch"]) -> Scalar:
    """Compute ‖new − old‖ over all rows in `sample_mask`. It grows as √(batch size)."""
    return jnp.sqrt(jnp.square(new - old).sum(where=sample_mask[:, None]) + 1e-12)


def cross_entropy(logits: Logits, labels: Labels, log_prior: Float[Array, " classes"]) -> Losses:
    """Compute the cross-entropy loss with a class prior, equation 9.

    With π as the class sizes, this is the balanced softmax of Ren et al. (2020), under which z
    learns no bias toward large classes.

    Args:
        logits: z.
        labels: y, the class index of each example.
        log_prior: log π. A value of −∞ excludes a class.

    Returns:
        −log softmax(z + log π)[y] for each example.
    """
    return optax.softmax_cross_entropy_with_integer_labels(logits + log_prior, labels)


def distillation_loss(
    new: Logits, old: Logits, mask: ClassMask, temperature: Scalar | float
) -> Losses:
    """Compute the knowledge distillation loss, equation 10.

    Args:
        new: The student's logits.
        old: The teacher's logits.
        mask: The classes to include in both softmaxes.
        temperature: T.

    Returns:
        KL(softmax(old / T) ‖ softmax(new / T)) for each example.
    """
    # The fill value is finite, because −∞ would make the gradient NaN.
    log_new, log_old = (
        jax.nn.log_softmax(jnp.where(mask, logits / temperature, -1e30)) for logits in (new, old)
    )
    return (jnp.exp(log_old) * (log_old - log_new)).sum(-1)


def boundary_alignment_loss(new: Features, old: Features) -> Losses:
    """Compute ‖new / ‖new‖ − old / ‖old‖‖² for each row of pooled features, equation 6."""
    return jnp.square(l2_normalize_smooth(new) - l2_normalize_smooth(old)).sum(-1)


def feature_alignment_loss(
    new: Float[Array, "batch h w c"],
    old: Float[Array, "batch h w c"],
    is_summed: Bool[Array, ""] | bool = False,
) -> Losses:
    """Compute the mean of (new − old)² over each example's stage-3 feature maps.

    With `is_summed` it is the sum, as in equation 7, which dominates the other loss terms. The flag
    may be traced, so that both reductions share one compiled step.
    """
    means = jnp.square(new.astype(jnp.float32) - old.astype(jnp.float32)).mean((1, 2, 3))
    return means * jnp.where(is_summed, math.prod(new.shape[1:]), 1)
