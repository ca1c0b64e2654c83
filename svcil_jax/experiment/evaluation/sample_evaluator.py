"""Evaluation of generators, cached for the runs of a sweep that have identical models."""

from dataclasses import replace
from pathlib import Path

from svcil_jax.data.formats import Dataset
from svcil_jax.experiment.base import select_classes
from svcil_jax.experiment.config import GenerationConfig
from svcil_jax.experiment.evaluation.classifier import EvaluationClassifier
from svcil_jax.experiment.evaluation.memorization import (
    MAX_QUERY_COUNT,
    compute_memorization_metrics,
)
from svcil_jax.generator.model import Generator
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.training.stage_cache import StageCache


class SampleEvaluator:
    """A judge, and a cache of its metrics by model and class."""

    _latest: SampleEvaluator | None = None

    def __init__(self, config: GenerationConfig, dataset: Dataset, cache: StageCache) -> None:
        self.config = config.judge
        self.judge = EvaluationClassifier(dataset, config.judge.steps, cache)
        self._metrics: dict[tuple, dict[str, float]] = {}
        self._real_memorization: dict[int, dict[str, float]] = {}

    @classmethod
    def get_or_create(
        cls, config: GenerationConfig, dataset: Dataset, cache_directory: Path, monitor: Monitor
    ) -> SampleEvaluator:
        """Return the latest evaluator if it fits `config` and `dataset`, or else train a judge."""
        latest = cls._latest
        if not (latest and latest.judge.dataset is dataset and latest.config == config.judge):
            # Scores are only comparable if every run trains the same classifier.
            loop_config = replace(config.train, deterministic=True)
            cache = StageCache(cache_directory, True, loop_config, "judge", monitor)
            latest = cls._latest = cls(config, dataset, cache)
        return latest

    def evaluate_class(self, model: Generator, class_index: int) -> dict[str, float]:
        """Return the score, recall and Fréchet distance of `model`'s samples of `class_index`."""
        key = model.checksum, model.config.sample, class_index
        if key not in self._metrics:
            samples = model.sample(self.judge.dataset.names[class_index], self.config.samples)
            self._metrics[key] = self.judge.evaluate_samples(samples, class_index)
        return self._metrics[key]

    def measure_memorization(self, model: Generator, class_index: int) -> dict[str, float]:
        """Compare samples of `class_index` with its training images, and test images as "real_"."""
        dataset = self.judge.dataset
        train_images = select_classes(dataset.train, [class_index]).images
        if class_index not in self._real_memorization:
            test_images = select_classes(dataset.test, [class_index]).images
            metrics = compute_memorization_metrics(test_images, train_images)
            self._real_memorization[class_index] = {f"real_{k}": v for k, v in metrics.items()}
        count = min(self.config.samples, MAX_QUERY_COUNT)
        samples = model.sample(dataset.names[class_index], count)
        metrics = compute_memorization_metrics(samples, train_images)
        return metrics | self._real_memorization[class_index]
