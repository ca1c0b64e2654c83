"""The losses and the local similarity classifier of PODNet (Douillard et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from svcil_jax.losses.classification import Logits, Losses, Scalar, l2_distance, l2_normalize_smooth

# The authors' code uses −‖3a − 3b‖² of unit vectors, which is 18·cosine plus a constant.
_COSINE_SCALE = 18


def spatial_loss(new: Float[Array, "batch h w c"], old: Float[Array, "batch h w c"]) -> Losses:
    """Compute the POD-spatial distillation loss.

    Args:
        new: The student's feature maps.
        old: The teacher's feature maps.

    Returns:
        For each example, the distance between the L2-normalized row sums and column sums of the
        squared feature maps.
    """

    def pool_maps(maps: Array) -> Array:
        squares = jnp.square(maps.astype(jnp.float32))
        return l2_normalize_smooth(
            jnp.hstack([squares.sum(1), squares.sum(2)]).reshape(len(maps), -1)
        )

    return l2_distance(pool_maps(new), pool_maps(old))


def local_similarity(x: Float[Array, "batch d"], proxies: Float[Array, "classes k d"]) -> Logits:
    """Compute the logits of the local similarity classifier.

    Args:
        x: Pooled features.
        proxies: k vectors for each class.

    Returns:
        Σₖ softmax(s)ₖ·sₖ, where sₖ is the scaled cosine similarity to a class's kth proxy.
    """
    scores = _COSINE_SCALE * jnp.einsum(
        "nd,ckd->nck", l2_normalize_smooth(x), l2_normalize_smooth(proxies)
    )
    return (jax.nn.softmax(scores) * scores).sum(-1)


def nca_loss(
    logits: Logits,
    labels: Int[Array, " batch"],
    class_mask: Bool[Array, " classes"],
    margin: Scalar | float,
) -> Losses:
    """Compute the neighborhood component analysis loss of the authors' code.

    It has no hinge, because the term exp(max s) makes it positive. The authors' learned factor on
    s is omitted, because it can become negative.

    Args:
        logits: s, the result of `local_similarity`.
        labels: y, the class index of each example.
        class_mask: The classes to include.
        margin: Subtracted from s[y] first.

    Returns:
        −log(exp(s[y]) / (exp(max s) + Σ exp(s[i]))) for each example, with the sum over i ≠ y.
    """
    target_mask = jnp.arange(len(class_mask)) == labels[:, None]
    scores = jnp.where(class_mask, logits - margin * target_mask, -1e30)
    denominator_scores = jnp.where(target_mask, scores.max(1, keepdims=True), scores)
    return jax.nn.logsumexp(denominator_scores, axis=1) - scores.sum(1, where=target_mask)
