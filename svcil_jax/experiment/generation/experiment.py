"""The generative experiment: a generator learns and forgets, and the judge scores its samples."""

from pathlib import Path

import numpy as np

from svcil_jax.data.datasets import require_classes
from svcil_jax.data.formats import Dataset, Split
from svcil_jax.data.parallel_decode import build_resize_spec, infer_input_shape
from svcil_jax.errors import InputError
from svcil_jax.experiment.base import Experiment, select_classes
from svcil_jax.experiment.config import GenerationConfig
from svcil_jax.experiment.evaluation.classifier import EvaluationClassifier
from svcil_jax.experiment.evaluation.sample_evaluator import SampleEvaluator
from svcil_jax.experiment.generation.protocol import plan_operations
from svcil_jax.experiment.generation.roles import ROLES, compute_role_means
from svcil_jax.experiment.resolvers import get_effective_settings
from svcil_jax.experiment.results import Results
from svcil_jax.generator.learner import check_image_shape
from svcil_jax.generator.methods import METHODS
from svcil_jax.generator.model import Generator
from svcil_jax.generator.samplers import sample_noise_images
from svcil_jax.model.encoders import InputEncoder, encode_inputs
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor

_FORGET_STEP_COST = 2  # in learning steps: it has a surrogate batch and a replay batch
_NOISE_IMAGE_COUNT = 1000
_MEMORIZATION_METRICS = (
    "neighbor_distance",
    "real_neighbor_distance",
    "copy_fraction",
    "real_copy_fraction",
)


class GenerationExperiment(Experiment[GenerationConfig, Generator]):
    """A task for each `learn` and `forget` of a protocol."""

    model_class = Generator

    def __init__(self, config: GenerationConfig, dataset: Dataset) -> None:
        super().__init__(config, _resize_dataset(dataset, config))
        self._method = METHODS[config.method](config)
        self._operations = plan_operations(config.protocol, len(dataset.names))
        if config.forget.surrogate == "none":
            self._operations = [op for op in self._operations if op.action == "learn"]
        settings, last = get_effective_settings(config), self._operations[-1]
        self._is_audited = settings.get("protocol.audit", False)
        self._has_equal_compute = settings.get("protocol.equal_compute", False)
        if self._has_equal_compute:
            self.model_settings["learn.steps"] += _FORGET_STEP_COST * config.forget.steps
        if config.forget.surrogate == "new_class" and last.action == "forget":
            raise InputError("forget.surrogate is new_class, but no class is learned afterwards.")
        self.task_count, self._classes = len(self._operations), sorted(last.known + last.forgotten)
        require_classes(self.dataset, self._classes)
        check_image_shape(self.dataset.train.images.shape[1:])

    def get_labels_after(self, task_count: int) -> set[str]:
        classes: set[int] = set()
        for operation in self._operations[:task_count]:
            update = classes.update if operation.action == "learn" else classes.difference_update
            update(operation.classes)
        return {self.dataset.names[index] for index in classes}

    def run_task(self, model: Generator, task: int, monitor: Monitor, cache: Path | None) -> None:
        if task == 0:
            self._emit_data_notices(monitor)
        operation = self._operations[task]
        cache = cache if task < self.task_count - 1 else None  # No run reuses the last task.
        if operation.action == "forget":
            labels, images = self._get_labels(operation.classes), self._get_surrogate_images(task)
            model.forget(*labels.tolist(), images=images, monitor=monitor, cache_directory=cache)
        else:
            classes = operation.known if self._method.needs_old_images else operation.classes
            self._learn(model, select_classes(self.dataset.train, classes), monitor, cache)

    def evaluate(self, model: Generator, task: int, monitor: Monitor, cache: Path) -> Results:
        operation, names = self._operations[task], self.dataset.names
        evaluator = SampleEvaluator.get_or_create(self.config, self.dataset, cache, monitor)
        judge, per_class = evaluator.judge, {}
        for index, role in sorted(self._assign_roles(task).items()):
            metrics = evaluator.evaluate_class(model, index)
            real_score = judge.score_test_images(index)
            per_class[names[index]] = {"role": role, **metrics, "real_score": real_score}
        if task == self.task_count - 1:
            for index in operation.known:
                per_class[names[index]] |= evaluator.measure_memorization(model, index)
            for index in operation.forgotten:
                per_class[names[index]] |= self._score_surrogates(judge, index)
            if self.config.protocol.joint:
                monitor.notice("For comparison, the same VAE learns all the classes at once.")
                with self._create_reference_model() as joint:
                    split = select_classes(self.dataset.train, self._classes)
                    self._learn(joint, split, monitor, cache)
                    for index in operation.known:
                        recall = evaluator.evaluate_class(joint, index)["recall"]
                        per_class[names[index]]["joint_recall"] = recall

        title = f"{operation.action} {', '.join(self._get_labels(operation.classes))}"
        scores = compute_role_means(per_class, "score")
        scalars = {role: score for role, score in scores.items() if score is not None}
        monitor.scalars("run", task + 1, scalars)
        text = ", ".join(f"{role} {score:.3f}" for role, score in scalars.items())
        monitor.notice(f"task {task + 1} of {self.task_count} ({title}): {text}")
        results: Results = {"move": title, **scores, "judge_accuracy": judge.accuracy}
        results["per_class"] = per_class
        if self._is_audited and task <= 1:
            results["audit"] = self._audit_model(model, task, monitor, cache)
        return results

    def summarize_tasks(self, tasks: list[Results]) -> Results:
        protocol, per_class = self.config.protocol, tasks[-1]["per_class"]
        summary = self._describe_data() | {k: tasks[-1][k] for k in (*ROLES, "judge_accuracy")}
        for metric in "surrogate_score", "noise_score":
            summary[metric] = compute_role_means(per_class, metric)["forgotten"]
        for metric in "real_score", "recall", "joint_recall", "frechet", *_MEMORIZATION_METRICS:
            summary[metric] = compute_role_means(per_class, metric)
        summary |= {"data": Path(self.config.data.name).name, "class_names": self.dataset.names}
        summary["pair"] = [protocol.forget, protocol.learn] if protocol.sequence is None else None
        summary["surrogate"] = self.config.forget.surrogate
        summary["equal_compute"] = self._has_equal_compute
        if self._is_audited:
            summary["audit"] = tasks[0]["audit"] | tasks[1]["audit"]
        return summary | {"tasks": tasks}

    def _assign_roles(self, task: int) -> dict[int, str]:
        """Return each class's role. "new" marks those of the latest `learn` after the first."""
        operation = self._operations[task]
        learned = [op.classes for op in self._operations[1 : task + 1] if op.action == "learn"]
        new_classes = learned[-1] if learned else []
        roles = {index: "new" if index in new_classes else "retained" for index in operation.known}
        return roles | dict.fromkeys(operation.forgotten, "forgotten")

    def _get_surrogate_images(self, task: int) -> np.ndarray | None:
        """Return the images of a `forget`: under `new_class`, those of the next `learn`."""
        if self.config.forget.surrogate != "new_class":
            return None
        classes = next(op.classes for op in self._operations[task:] if op.action == "learn")
        return select_classes(self.dataset.train, classes).images

    def _score_surrogates(self, judge: EvaluationClassifier, class_index: int) -> dict[str, float]:
        """Score noise, and the images that replaced a forgotten class, as that class."""
        shape = self.dataset.train.images.shape[1:]
        noise = sample_noise_images(np.random.default_rng(0), _NOISE_IMAGE_COUNT, shape)
        scores = {"noise_score": judge.score_images(noise, class_index)}
        for task, operation in reversed([*enumerate(self._operations)]):
            if operation.action == "forget" and class_index in operation.classes:
                images = self._get_surrogate_images(task)
                images = noise[:0] if images is None else images
                target = self._method.compute_surrogate_targets(images)
                score = judge.score_images(target if len(target) else noise, class_index)
                return scores | {"surrogate_score": score}
        return scores

    def _audit_model(self, model: Generator, task: int, monitor: Monitor, cache: Path) -> Results:
        """Audit before the `forget` (task 0), or after it together with a reference (task 1)."""
        operation = self._operations[1]
        (label,) = self._get_labels(operation.classes).tolist()
        images = select_classes(self.dataset.test, operation.classes).images

        def audit(generator: Generator) -> Results:
            return generator.audit(label, images, [label] * len(images), monitor=monitor)

        if task == 0:
            return {"class": label, "before": audit(model)}
        monitor.notice(f"For comparison, the same VAE learns without {label}.")
        with self._create_reference_model() as reference:
            split = select_classes(self.dataset.train, operation.known)
            self._learn(reference, split, monitor, cache)
            return {"after": audit(model), "never": audit(reference)}


def _resize_dataset(dataset: Dataset, config: GenerationConfig) -> Dataset:
    """Return `dataset` with its images at the generator's size, which the judge requires."""
    if dataset.train.images.dtype != object and not config.vae.image_size:
        return dataset
    resize_spec = build_resize_spec(infer_input_shape(dataset.train.images, config.vae.image_size))
    resize_spec = resize_spec.configure(config.vae.resize, config.vae.value_range, legacy=False)
    encoder = InputEncoder(resize_spec, cache_bytes=config.train.cache_bytes)
    train, test = (
        Split(encode_inputs(images, encoder, NULL_MONITOR, skip_unreadable=False).examples, labels)
        for images, labels in (dataset.train, dataset.test)
    )
    return dataset._replace(train=train, test=test)
