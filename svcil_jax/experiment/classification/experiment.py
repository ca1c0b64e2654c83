"""The class-incremental experiment: a classifier learns tasks, and is evaluated after each."""

from pathlib import Path

import numpy as np

from svcil_jax.classifier.methods.registry import build_method
from svcil_jax.classifier.model import Classifier, check_learnable
from svcil_jax.data.datasets import take_first_per_class
from svcil_jax.data.formats import Dataset
from svcil_jax.errors import InputError
from svcil_jax.experiment.base import Experiment, select_classes
from svcil_jax.experiment.classification import metrics
from svcil_jax.experiment.classification.protocol import IncrementalProtocol
from svcil_jax.experiment.config import ClassificationConfig
from svcil_jax.experiment.results import Results
from svcil_jax.model.labels import find_label_indices
from svcil_jax.runtime.compile_time import get_compile_seconds
from svcil_jax.runtime.monitor import Monitor

_TIME_KEY = "training_seconds"


class ClassificationExperiment(Experiment[ClassificationConfig, Classifier]):
    """The learning tasks of a protocol, and then an audited `forget` if protocol.forget is set."""

    model_class = Classifier

    def __init__(self, config: ClassificationConfig, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self._protocol = IncrementalProtocol.from_config(dataset, config.protocol)
        self._classes = np.concatenate(self._protocol.tasks)
        self._class_order = self._get_labels(self._classes).tolist()
        self.task_count = self._learn_count = len(self._protocol.tasks)
        check_learnable(config, len(self._classes), dataset.train.images)
        method = build_method(config)
        self._is_trainable = method.trainer.is_trainable
        if config.protocol.forget is not None:
            self._check_forgetting(method.can_forget)
            self._forgotten_label = dataset.names[config.protocol.forget]
            self.task_count += 1

    def get_labels_after(self, task_count: int) -> set[str]:
        labels = {self.dataset.names[c] for task in self._protocol.tasks[:task_count] for c in task}
        if self._learn_count < min(task_count, self.task_count):
            labels.remove(self._forgotten_label)
        return labels

    def run_task(self, model: Classifier, task: int, monitor: Monitor, cache: Path | None) -> None:
        if task == 0:
            self._emit_data_notices(monitor)
        if task < self._learn_count:
            # Runs train their later tasks differently, but have the same frozen features.
            cache = None if task and self._is_trainable else cache
            self._learn(model, self._protocol.get_train_split(task), monitor, cache)
        elif image_count := self.config.protocol.forget_images:
            split = select_classes(self.dataset.train, self._classes)
            images, classes = take_first_per_class(split, image_count)
            labels = self._get_labels(classes)
            model.forget(self._forgotten_label, images=images, labels=labels, monitor=monitor)
        else:
            model.forget(self._forgotten_label, monitor=monitor)

    def evaluate(self, model: Classifier, task: int, monitor: Monitor, cache: Path) -> Results:
        if task == self._learn_count:
            return {"audit": self._audit_with_reference(model, monitor, cache)}
        # One call per task, so that a frozen backbone's features of earlier tasks are cache hits.
        splits = [self._protocol.get_test_split(index) for index in range(task + 1)]
        outputs = [model.assess(s.images, monitor=monitor, cache_directory=cache) for s in splits]
        probabilities = np.concatenate([output.probabilities for output in outputs])
        classes = np.concatenate([split.labels for split in splits])
        targets = np.array(find_label_indices(self._get_labels(classes), model.classes))
        predictions, tasks = probabilities.argmax(1), self._protocol.tasks[: task + 1]
        results = metrics.compute_accuracies(classes, predictions == targets, tasks)
        is_in_top5 = metrics.compute_top_k_mask(probabilities, targets, 5)
        results["top5_accuracy"] = metrics.compute_accuracies(classes, is_in_top5, tasks)[
            "accuracy"
        ]
        accuracy, title = results["accuracy"], f"task {task + 1} of {self._learn_count}"
        monitor.scalars("run", task + 1, {"accuracy": accuracy, "memory_bytes": model.memory_bytes})
        monitor.notice(f"{title}: {accuracy:.2f}% on {len(model.classes)} classes")
        if task == self._learn_count - 1:
            indices = np.array(find_label_indices(model.classes, self._class_order))
            results["confusion"] = metrics.count_confusions(indices[targets], indices[predictions])
            if self.config.protocol.forget is not None:
                results["audit"] = {"before": self._audit_model(model, monitor, cache)}
        return results | metrics.compute_calibration_metrics(probabilities, targets)

    def summarize_tasks(self, tasks: list[Results]) -> Results:
        learning_tasks = tasks[: self._learn_count]
        summary = self._describe_data() | metrics.summarize_accuracies(learning_tasks)
        summary |= {"class_order": self._class_order, "tasks": learning_tasks}
        if self.config.protocol.forget is not None:
            audit = tasks[-2]["audit"] | tasks[-1]["audit"]
            for name, costs in ("before", learning_tasks), ("after", tasks[-1:]):
                audit[name] = audit[name] | {_TIME_KEY: sum(task[_TIME_KEY] for task in costs)}
            summary["audit"] = {"class": self._forgotten_label, "seconds": tasks[-1]["seconds"]}
            summary["audit"] |= audit
        return summary

    def _check_forgetting(self, can_forget: bool) -> None:
        """Raise now the errors that `forget` would raise after all the learning tasks."""
        if len(self._classes) < (min_count := 3 if self._is_trainable else 2):
            raise InputError(
                f"protocol.forget would leave too few classes: it requires {min_count}, got "
                f"{len(self._classes)}. Increase protocol.classes."
            )
        if not can_forget:
            raise InputError(
                f"protocol.forget is set, but {self.config.method} cannot forget with a backbone "
                "that trains. Remove it, or choose another method."
            )
        is_in_first_task = self.config.protocol.forget in self._protocol.tasks[0]
        if self.config.backbone.has_adapter and is_in_first_task:
            raise InputError(
                "protocol.forget is a class of the first task, on which backbone.adapter trains, "
                "so it cannot be forgotten. Choose a class of a later task."
            )
        stores_images = self.model_settings.get("memory.store") == "images"
        if self._is_trainable and not (stores_images or self.config.protocol.forget_images):
            raise InputError(
                "protocol.forget needs images, but none is stored. Set protocol.forget_images."
            )

    def _audit_with_reference(self, model: Classifier, monitor: Monitor, cache: Path) -> Results:
        """Audit `model`, and a reference model that never learned the forgotten class."""
        monitor.notice(f"For comparison, the same tasks without {self._forgotten_label}.")
        with self._create_reference_model() as reference:
            earlier_compile_seconds = get_compile_seconds()
            for split in map(self._protocol.get_train_split, range(self._learn_count)):
                if (retained_mask := split.labels != self.config.protocol.forget).any():
                    self._learn(reference, split.take(retained_mask), monitor, cache)
            seconds = sum(entry["seconds"] for entry in reference.history)
            seconds -= get_compile_seconds() - earlier_compile_seconds
            after, never = (self._audit_model(m, monitor, cache) for m in (model, reference))
        return {"after": after, "never": never | {_TIME_KEY: max(seconds, 0.0)}}

    def _audit_model(self, model: Classifier, monitor: Monitor, cache: Path) -> Results:
        label, test = self._forgotten_label, select_classes(self.dataset.test, self._classes)
        images, classes = test.take(test.labels != self.config.protocol.forget)
        probabilities = model.assess(images, monitor=monitor, cache_directory=cache).probabilities
        # Removing a competing class raises the accuracy, which would hide the cost of forgetting.
        probabilities[:, np.array(model.classes) == label] = -1
        is_correct = np.array(model.classes)[probabilities.argmax(1)] == self._get_labels(classes)
        accuracy = metrics.compute_accuracies(classes, is_correct, [np.unique(classes)])["accuracy"]
        audit = model.audit(label, test.images, self._get_labels(test.labels), monitor=monitor)
        return audit | {"other_accuracy": accuracy}
