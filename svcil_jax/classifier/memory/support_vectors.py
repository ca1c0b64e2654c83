"""The step of Zhang et al. that follows training: fit the SVM, and select its support vectors."""

from collections.abc import Callable

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.memory import selection
from svcil_jax.classifier.task import Task
from svcil_jax.svm.fit import fit_svm
from svcil_jax.svm.parameters import SvmParameters, count_vector_bytes


def store_support_vectors[Stored](
    config: ClassifierConfig,
    task: Task,
    features: np.ndarray,
    labels: np.ndarray,
    store: Callable[[selection.Ranking | None], tuple[Stored, np.ndarray]],
) -> tuple[Stored, SvmParameters]:
    """Fit the SVM, and pass its ranking of the rows to `store`.

    Args:
        config: Supplies `memory.*` and `svm.*`.
        task: Receives the metrics.
        features: Those of the task's examples and of the memory.
        labels: Their class indices.
        store: Selects the rows that stay in memory. It returns their stored form and indices.

    Returns:
        The stored form and the SVM, which under `svm.refit` is fitted on those rows only.
    """
    memory, svm_config, ranking = config.memory, config.svm, None
    if selection.needs_svm(memory) or not svm_config.refit:
        svm, support = fit_svm(features, labels, svm_config)
        ranking = selection.rank_by_boundary(memory, svm, support, len(labels), svm_config.tol)
    stored, rows = store(ranking)
    if svm_config.refit:
        svm, support = fit_svm(features[rows], labels[rows], svm_config)
        support = rows[support]
    excess_count = len(np.setdiff1d(support, rows))
    task.measure(
        memory_items=len(rows),
        support_vectors=len(support),
        excess_vectors=excess_count,
        excess_bytes=excess_count * count_vector_bytes(task.classes, features.shape[1]),
    )
    return stored, svm
