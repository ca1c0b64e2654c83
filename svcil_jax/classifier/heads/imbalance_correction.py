"""Class scores from pairwise decisions, corrected for unequal class sizes.

An SVM almost never predicts a class of few examples, and class weights do not help, because no
coefficient reaches C. So each decision is shifted toward the smaller class, and blended with that
of the prototypes, the more so the smaller and the more outnumbered that class is. Between large
classes the nearest example of each also contributes. The constants were chosen on images held out
of the training sets of CIFAR-100 and Tiny-ImageNet.
"""

import jax
import jax.numpy as jnp
from jax import Array

from svcil_jax.svm.predict import PairwiseDecisions

_SMALL_CLASS_SIZE = 30  # at which the prototypes have up to half of the weight
_PROTOTYPE_SCALE, _NEAREST_SCALE = 3, 2.4  # from a difference of cosines to an SVM decision
_LARGE_CLASS_GAIN = 2.5  # on the prototypes' decision, where it replaces an SVM's
_SHIFT_EXPONENT, _SVM_SHIFT, _PROTOTYPE_SHIFT = -0.15, 2, 0.22
_LOG_ODDS_SCALE, _LOG_ODDS_EXPONENT = 18, -0.22  # Margins grow with the class size.
_SINGLE_EXAMPLE_DISCOUNT = 0.4  # of the log odds, for a class of one example against a large one


def compute_balanced_logits(
    decisions: PairwiseDecisions,
    prototype_cosines: Array,
    nearest_cosines: Array,
    class_sizes: Array,
    solved_mask: Array | bool = True,
) -> Array:
    """Combine the pairwise decisions into logits, which calibration scales by a factor near 1.

    Args:
        decisions: The SVM decisions.
        prototype_cosines: Shape (classes, rows).
        nearest_cosines: Likewise, to each class's nearest example.
        class_sizes: The number of examples, broadcastable to that shape. It is 0 for padding.
        solved_mask: The entries of `decisions` that have an SVM. Prototypes decide the others.

    Returns:
        Logits of shape (rows, classes).
    """
    sizes = jnp.maximum(class_sizes, 1).astype(jnp.float32)
    smallness, blend = _compute_weights(sizes[:, None], sizes)
    by_svm = decisions + _SVM_SHIFT * _pairwise_difference(sizes**_SHIFT_EXPONENT)
    by_nearest = _NEAREST_SCALE * (1 - smallness) * _pairwise_difference(nearest_cosines)
    by_svm += by_nearest
    by_prototype = _pairwise_difference(compute_prototype_scores(prototype_cosines, sizes))
    log_odds = by_svm + blend * (by_prototype - by_svm)
    fallback = compute_fallback_gain(sizes[:, None], sizes) * by_prototype + by_nearest
    log_odds = jnp.where(solved_mask, log_odds, fallback)
    log_odds *= compute_log_odds_scale(sizes[:, None], sizes)
    # Price et al. (1995): p(i) = 1 / Σⱼ exp(−log_oddsᵢⱼ), which is exact if the pairs agree.
    logits = -jax.nn.logsumexp(jnp.where(class_sizes > 0, -log_odds, -jnp.inf), axis=1)
    return jnp.where(class_sizes > 0, logits, -jnp.inf).T


def compute_prototype_scores(cosines: Array, class_sizes: Array) -> Array:
    """Return scores whose differences are on the scale of an SVM's decision."""
    return _PROTOTYPE_SCALE * (cosines + _PROTOTYPE_SHIFT * class_sizes**_SHIFT_EXPONENT)


def compute_log_odds_scale(sizes: Array, other_sizes: Array) -> Array:
    """Return the factor from a decision to log odds, between classes of these sizes."""
    scale = jnp.minimum(sizes**_LOG_ODDS_EXPONENT, other_sizes**_LOG_ODDS_EXPONENT)
    _, blend = _compute_weights(sizes, other_sizes)
    discount = _SINGLE_EXAMPLE_DISCOUNT * blend / jnp.minimum(sizes, other_sizes)
    return _LOG_ODDS_SCALE * scale * (1 - discount)


def compute_fallback_gain(sizes: Array, other_sizes: Array) -> Array:
    """Return the factor on the prototypes' decision between classes that have no SVM."""
    smallness, _ = _compute_weights(sizes, other_sizes)
    return smallness + _LARGE_CLASS_GAIN * (1 - smallness)


def _compute_weights(sizes: Array, other_sizes: Array) -> tuple[Array, Array]:
    """Return the smallness of a pair's smaller class, and the weight of the prototypes."""
    smaller_sizes = jnp.minimum(sizes, other_sizes)
    smallness = _SMALL_CLASS_SIZE / (_SMALL_CLASS_SIZE + smaller_sizes)
    return smallness, (1 - smaller_sizes / jnp.maximum(sizes, other_sizes)) * smallness


def _pairwise_difference(values: Array) -> Array:
    return values[:, None] - values
