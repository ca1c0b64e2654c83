"""The interface between the runner and the experiments on classifiers and generators."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from svcil_jax.data.formats import Dataset, Split
from svcil_jax.experiment.config import ExperimentConfig
from svcil_jax.experiment.resolvers import get_model_settings
from svcil_jax.experiment.results import Results
from svcil_jax.model.base import Model
from svcil_jax.runtime.monitor import Monitor


def select_classes(split: Split, classes: Sequence[int] | np.ndarray) -> Split:
    """Return the images of `split` whose class index is in `classes`."""
    return split.take(np.isin(split.labels, classes))


class Experiment[Config: ExperimentConfig, ModelType: Model](ABC):
    """A sequence of tasks on a data set. The constructor rejects any that would fail later."""

    model_class: type[ModelType]
    task_count: int

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        self.model_settings = dict(get_model_settings(config))

    @abstractmethod
    def get_labels_after(self, task_count: int) -> set[str]:
        """Return the labels of the model's classes after the first `task_count` tasks."""

    @abstractmethod
    def run_task(self, model: ModelType, task: int, monitor: Monitor, cache: Path | None) -> None:
        """Call `learn` or `forget` for one task.

        Args:
            model: The model after the preceding tasks.
            task: The zero-based index of the task.
            monitor: Receives notices and progress.
            cache: The cache directory of the enclosing sweep, if any.
        """

    @abstractmethod
    def evaluate(self, model: ModelType, task: int, monitor: Monitor, cache: Path) -> Results:
        """Return the metrics of `model` after `task`, caching auxiliary training in `cache`."""

    @abstractmethod
    def summarize_tasks(self, tasks: list[Results]) -> Results:
        """Return the run's metrics from those of its `tasks`, with the "tasks" to report."""

    def _emit_data_notices(self, monitor: Monitor) -> None:
        for notice in self.dataset.provenance.notices:
            monitor.notice(notice)

    def _describe_data(self) -> Results:
        """Return the results that identify the evaluated split and count the excluded images."""
        provenance = self.dataset.provenance
        results: Results = {"split": "validation" if provenance.is_validation else "test"}
        if provenance.excluded_counts is not None:
            results["split_directory"] = provenance.test_directory
            results["excluded_images"] = provenance.excluded_counts
        return results

    def _get_labels(self, classes: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.array(self.dataset.names)[classes]

    def _learn(self, model: ModelType, split: Split, monitor: Monitor, cache: Path | None) -> None:
        # The protocol fixes the classes, so labels such as "a" and "A" only get a notice.
        def confirm(risk: str) -> bool:
            monitor.notice(risk)
            return True

        model.learn(
            split.images,
            self._get_labels(split.labels),
            deduplicate=not self.config.data.is_published,
            yes=confirm,
            monitor=monitor,
            cache_directory=cache,
        )

    @contextmanager
    def _create_reference_model(self) -> Iterator[ModelType]:
        """Yield a temporary, untrained model with the settings of the experiment's model."""
        with tempfile.TemporaryDirectory() as directory:
            yield self.model_class.create(Path(directory, "model"), self.model_settings)
