"""The division of a data set's classes and images into tasks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from svcil_jax.data.datasets import require_classes, take_first_per_class
from svcil_jax.data.formats import Dataset, Split
from svcil_jax.errors import InputError, format_list
from svcil_jax.experiment.base import select_classes
from svcil_jax.experiment.config import ProtocolConfig


@dataclass(frozen=True, kw_only=True)
class IncrementalProtocol:
    """A data set, divided into tasks.

    Attributes:
        dataset: All images.
        tasks: The class indices of each task.
        shots: The maximum number of training images per class after the first task.
    """

    dataset: Dataset
    tasks: list[np.ndarray]
    shots: int | None

    @classmethod
    def from_config(cls, dataset: Dataset, config: ProtocolConfig) -> Self:
        """Divide `dataset` as `config` specifies. Raise InputError if its classes do not fit."""
        order = _build_class_order(config, len(dataset.names))
        require_classes(dataset, order.tolist())
        if config.forget is not None and config.forget not in order:
            raise InputError(
                f"protocol.forget is {config.forget}, which is not among the classes of the "
                f"protocol: {format_list(order.tolist())}."
            )
        task_ends = np.cumsum(_compute_task_sizes(config, len(order)))
        tasks = np.split(order, task_ends[:-1])
        _check_base_classes(order, tasks[0], dataset.provenance.base_classes)
        return cls(dataset=dataset, tasks=tasks, shots=config.shots)

    def get_train_split(self, task: int) -> Split:
        """Return the training images of the classes of `task`, limited by `shots`."""
        split = select_classes(self.dataset.train, self.tasks[task])
        return take_first_per_class(split, self.shots if task else None)

    def get_test_split(self, task: int) -> Split:
        """Return all test images of the classes of `task`."""
        return select_classes(self.dataset.test, self.tasks[task])


def _build_class_order(config: ProtocolConfig, class_count: int) -> np.ndarray:
    if config.order == "natural":
        order = np.arange(class_count)
    elif isinstance(config.order, tuple):
        order = np.array(config.order)
        if len(set(order)) < len(order) or max(order, default=0) >= class_count:
            raise InputError(
                f"protocol.order must list distinct class indices from 0 to {class_count - 1}, "
                f"got {list(config.order)}."
            )
    else:
        order = np.random.RandomState(config.order).permutation(class_count)
    if (config.classes or 0) > len(order):
        raise InputError(f"protocol.classes is {config.classes}, but there are only {len(order)}.")
    return order[: config.classes]


def _check_base_classes(
    order: np.ndarray, first_task: np.ndarray, base_classes: tuple[int, ...] | None
) -> None:
    """Reject a protocol whose first task differs from the first session of data.train_index."""
    if base_classes is None:
        return
    if len(misplaced := np.setxor1d(first_task, np.intersect1d(order, base_classes))):
        raise InputError(
            "The first task must have the classes of session_1.txt in data.train_index, but they "
            f"differ in the classes {format_list(misplaced.tolist())}. Set protocol.order to "
            f"natural and protocol.base to {len(base_classes)}."
        )


def _compute_task_sizes(config: ProtocolConfig, class_count: int) -> list[int]:
    base, increment = config.base, config.increment
    if base > class_count:
        raise InputError(f"protocol.base is {base}, but only {class_count} classes are used.")
    if isinstance(increment, tuple):
        if base + sum(increment) != class_count:
            raise InputError(
                f"protocol.base {base} and protocol.increment {list(increment)} add up to "
                f"{base + sum(increment)} classes, but {class_count} are used (protocol.classes)."
            )
        return [base, *increment]
    task_count, remainder = divmod(class_count - base, increment)
    if remainder:
        raise InputError(
            f"The {class_count - base} classes after protocol.base {base} (of {class_count}) do "
            f"not divide into tasks of {increment}: {remainder} would be left. Change "
            f"protocol.increment, for example to {[increment] * task_count + [remainder]}."
        )
    return [base] + [increment] * task_count
