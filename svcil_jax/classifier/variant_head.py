"""The linear head of the rotated and permuted variants of each class, which only serves training.

The cross-entropy over all pairs of class and variant is the sum of that of the class given the
variant, and that of the variant. A method's loss supplies the first, so it needs no change.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from svcil_jax.classifier import network
from svcil_jax.classifier.network import Outputs
from svcil_jax.data.augmentation.variants import VARIANT_COUNT, get_variant_probabilities
from svcil_jax.data.config import AugmentConfig
from svcil_jax.losses.classification import cross_entropy
from svcil_jax.storage.store import ArrayTree

JointLogits = Float[Array, "batch variants rows"]


def add_variant_head(weights: ArrayTree) -> ArrayTree:
    """Return `weights` with a zero-initialized variant head, unless they have one."""
    if "variant_head" in weights["params"]:
        return weights
    class_count, feature_size = weights["params"]["head"].shape
    shape = class_count, VARIANT_COUNT - 1
    parameters = {"variant_head": np.zeros((*shape, feature_size)), "variant_bias": np.zeros(shape)}
    return network.set_parameters(weights, parameters, parameters.keys())


def compute_joint_logits(params: ArrayTree, outputs: Outputs) -> JointLogits:
    """Return the logits of every pair of variant and class. Variant 0 has the network's own."""
    logits = jnp.einsum("nd,cvd->nvc", outputs.features, params["variant_head"])
    return jnp.concatenate([outputs.logits[:, None], logits + params["variant_bias"].T], axis=1)


def select_variant_logits(
    params: ArrayTree, outputs: Outputs, variants: Int[Array, " batch"]
) -> Outputs:
    """Return `outputs` with the class logits of each image's own variant."""
    mask = variants[:, None, None] == jnp.arange(VARIANT_COUNT)[:, None]
    return outputs._replace(logits=compute_joint_logits(params, outputs).sum(1, where=mask))


def compute_variant_losses(
    joint_logits: JointLogits,
    variants: Int[Array, " batch"],
    class_mask: Bool[Array, " rows"],
    config: AugmentConfig,
) -> Float[Array, " batch"]:
    """Compute −log p(variant | image), where p is summed over the classes."""
    logits = jax.nn.logsumexp(jnp.where(class_mask, joint_logits, -jnp.inf), axis=2)
    log_prior = jnp.where(get_variant_probabilities(config) > 0, 0.0, -jnp.inf)
    return cross_entropy(logits, variants, log_prior)
