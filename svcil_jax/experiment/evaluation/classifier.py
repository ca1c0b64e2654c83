"""The judge: a CNN that is trained on real images, and scores generated ones."""

import jax
import numpy as np
import optax
from flax import struct
from jax import Array

from svcil_jax.data.formats import Dataset
from svcil_jax.experiment.evaluation import diversity
from svcil_jax.losses.classification import masked_mean
from svcil_jax.nets.cnn import Cnn
from svcil_jax.nets.layers import initialize_weights
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.samplers import Batch, EpochSampler
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Metrics, build_adam_step

_SEED = 0  # Independent of the run's seed, so that all runs on a data set have the same judge.
_BATCH_SIZE, _LEARNING_RATE = 128, 4e-3


@struct.dataclass
class _CrossEntropyLoss:
    cnn: Cnn = struct.field(pytree_node=False)

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> Metrics:
        logits = self.cnn.apply(weights, batch["image"])[1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {"loss": masked_mean(losses, batch["sample_mask"])}


class EvaluationClassifier:
    """The judge. The constructor trains it for `step_count` steps, or loads it from `cache`.

    Attributes:
        dataset: The real images.
        accuracy: Its accuracy on the test split, from 0 to 1.
    """

    def __init__(self, dataset: Dataset, step_count: int, cache: StageCache) -> None:
        cnn, (images, labels) = Cnn(len(dataset.names)), dataset.train
        step = build_adam_step(_CrossEntropyLoss(cnn), _LEARNING_RATE, step_count, anneal=True)
        columns = {"image": images, "label": labels.astype(np.int32)}
        sampler = EpochSampler(columns, _BATCH_SIZE, _SEED)
        weights = initialize_weights(cnn, _SEED, np.asarray(images[:1]))
        weights = cache.train(step, weights, sampler, step_count=step_count, seed=_SEED)
        self.dataset, self._predict = dataset, BatchedFunction(_predict, (cnn,), (weights,), 250)
        self._test_features, self._test_probabilities = self._predict(dataset.test.images)
        self.accuracy = float(np.mean(self._test_probabilities.argmax(1) == dataset.test.labels))

    def score_test_images(self, class_index: int) -> float:
        """Return the mean probability of `class_index` over the test images of that class."""
        class_mask = self.dataset.test.labels == class_index
        return float(self._test_probabilities[class_mask, class_index].mean())

    def score_images(self, images: np.ndarray, class_index: int) -> float:
        """Return the mean probability of `class_index` over `images`."""
        return float(self._predict(images)[1][:, class_index].mean())

    def evaluate_samples(self, samples: np.ndarray, class_index: int) -> dict[str, float]:
        """Return the score, recall and Fréchet distance of `samples` of the class `class_index`."""
        features, probabilities = self._predict(samples)
        reference = self._test_features[self.dataset.test.labels == class_index]
        return {
            "score": float(probabilities[:, class_index].mean()),
            "recall": diversity.compute_recall(reference, features),
            "frechet": diversity.frechet_distance(reference, features),
        }


def _predict(cnn: Cnn, weights: ArrayTree, images: Array) -> tuple[Array, Array]:
    features, logits = cnn.apply(weights, images)
    return features, jax.nn.softmax(logits)
