"""CEC (Zhang et al., 2021): self-attention adapts the class means and a query to each other.

It is trained on episodes in which rotated copies of the base classes act as new classes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from svcil_jax.classifier import inference
from svcil_jax.classifier.heads.base import scorer
from svcil_jax.classifier.methods.episodic import (
    EpisodeLayout,
    EpisodeSampler,
    Episodic,
    scale_to_unit_rms,
)
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, View
from svcil_jax.losses.classification import l2_normalize_smooth
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, RowSelection
from svcil_jax.training.step import Metrics

_LOGIT_SCALE = 16
_KEEP_PROBABILITY = 0.5  # of dropout


def compute_attention_logits(
    params: ArrayTree,
    queries: Array,
    means: Array,
    class_mask: Array | bool = True,
    dropout_key: Array | None = None,
) -> Array:
    """Apply one self-attention layer to the class means and each query, and compare its outputs.

    The attention among the means is computed once for all queries, so the cost of a query is
    linear in the class count, and not quadratic.

    Args:
        params: The layer's parameters.
        queries: Features, of shape (batch, d).
        means: Class means, of shape (classes, d).
        class_mask: The rows of `means` that are not padding.
        dropout_key: Enables dropout on the attention's output.

    Returns:
        16 × the cosine between the query's output and each class's, of shape (batch, classes).
    """

    def project(x: Array) -> tuple[Array, Array, Array]:
        values = x @ params["value"] @ params["output"] + params["output_bias"]
        return x @ params["query"] / x.shape[1] ** 0.5, x @ params["key"], values

    def attend_to_means(q: Array) -> tuple[Array, Array]:
        scores = jnp.where(class_mask, q @ mean_k.T, -1e30)
        return jax.nn.softmax(scores) @ mean_v, jax.nn.logsumexp(scores, 1)

    (mean_q, mean_k, mean_v), (query_q, query_k, query_v) = project(means), project(queries)
    mean_context, mean_log_sum = attend_to_means(mean_q)
    query_context, query_log_sum = attend_to_means(query_q)
    # The weight that each token's softmax gives to the query.
    mean_weights = jax.nn.sigmoid(query_k @ mean_q.T - mean_log_sum)[..., None]
    query_weights = jax.nn.sigmoid((query_q * query_k).sum(1) - query_log_sum)[:, None]
    updates = [
        mean_context + mean_weights * (query_v[:, None] - mean_context),
        query_context + query_weights * (query_v - query_context),
    ]
    if dropout_key is not None:
        updates = [
            update * jax.random.bernoulli(key, _KEEP_PROBABILITY, update.shape) / _KEEP_PROBABILITY
            for update, key in zip(updates, jax.random.split(dropout_key), strict=True)
        ]

    def normalize(x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
        return l2_normalize_smooth(x * params["norm_scale"] + params["norm_bias"])

    products = normalize(means + updates[0]) * normalize(queries + updates[1])[:, None]
    return _LOGIT_SCALE * products.sum(-1)


class RotatedEpisodeSampler(EpisodeSampler):
    """An episode's second half repeats its first, with 1 to 3 quarter "turns" for each class."""

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        way_count = self.layout.way_count // 2
        rows = np.tile(self.draw_rows(rng, way_count), 2)
        turns = np.append(np.zeros(way_count, int), rng.integers(1, 4, way_count))
        return {
            "image": RowSelection(self.images, rows),
            "label": self.labels[rows],
            "turns": turns.repeat(len(rows) // len(turns)),
        }


def rotate_images(batch: Batch) -> Batch:
    """Apply the column "turns". An image that is not square can only be turned by 180°."""
    images, turns = batch["image"], batch["turns"][:, None, None, None]
    counts = (1, 2, 3) if images.shape[1] == images.shape[2] else (2, 2, 2)
    rotations = [jnp.rot90(images, count, (1, 2)) for count in counts]
    return batch | {"image": jnp.select([turns == k for k in (1, 2, 3)], rotations, images)}


@struct.dataclass
class CecLoss:
    """Cross-entropy of an episode's queries, under the attention over its support means."""

    layout: EpisodeLayout

    def __call__(self, view: View) -> Metrics:
        means, queries, targets = self.layout.split_features(view)
        logits = compute_attention_logits(
            view.params["graph"], queries, means, dropout_key=view.key
        )
        return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()}


class Cec(Episodic):
    """Stores each class's mean feature. Nothing trains after the base task."""

    reads = ["cec"]
    sampler_class = RotatedEpisodeSampler

    def build_episode_phase(self, task: Task) -> Phase:
        config, size = self.config.cec, inference.get_feature_size(self.config.backbone)
        layout = EpisodeLayout(2 * min(config.ways, task.classes), config.shots, config.queries)
        matrices = task.rng.normal(0, size**-0.5, (3, size, size))
        # With a zero output the layer starts as the nearest mean, which few episodes cannot harm.
        graph = dict(zip(("query", "key", "value"), matrices, strict=True)) | {
            "output": np.zeros((size, size)),
            "output_bias": np.zeros(size),
            "norm_scale": np.ones(size),
            "norm_bias": np.zeros(size),
        }
        return self._build_phase(
            task,
            CecLoss(layout),
            config.length,
            start={"graph": graph},
            transform=rotate_images,
            learning_rate=config.learning_rate,
            use_running_statistics=True,
        )

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        means = self.compute_means(kept)
        return scorer(_compute_logits, means, kept["counts"], shared=(kept["graph"],))


def _compute_logits(features: Array, means: Array, counts: Array, params: ArrayTree) -> Array:
    return compute_attention_logits(params, scale_to_unit_rms(features), means, counts > 0)
