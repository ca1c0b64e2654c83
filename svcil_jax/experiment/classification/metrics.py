"""The standard metrics of class-incremental learning. Accuracies are in percent."""

import numpy as np

from svcil_jax.experiment.results import Results


def compute_accuracies(
    targets: np.ndarray, is_correct: np.ndarray, tasks: list[np.ndarray]
) -> Results:
    """Compute accuracies as means over classes.

    Args:
        targets: The class index of each image.
        is_correct: Whether each image was classified correctly.
        tasks: The class indices of each task.

    Returns:
        The accuracy overall and by task. With several tasks, also that of the base classes, that
        of the new classes, and their harmonic mean.
    """
    per_class = 100 * np.bincount(targets, is_correct) / np.maximum(np.bincount(targets), 1)
    by_task = [float(per_class[classes].mean()) for classes in tasks]
    accuracy = float(per_class[np.concatenate(tasks)].mean())
    results = {"accuracy": accuracy, "accuracy_by_task": by_task}
    if len(tasks) > 1:
        base, new = by_task[0], float(per_class[np.concatenate(tasks[1:])].mean())
        harmonic_mean = 2 * base * new / (base + new or 1)
        results |= {"base_accuracy": base, "new_accuracy": new, "harmonic_mean": harmonic_mean}
    return results


def compute_top_k_mask(probabilities: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
    """Return whether each row's target column is among its `k` highest `probabilities`.

    Ties go to the lower column, as with `argmax`.
    """
    target_probabilities = probabilities[np.arange(len(targets)), targets, None]
    is_lower_column = np.arange(probabilities.shape[1]) < targets[:, None]
    wins_tie = (probabilities == target_probabilities) & is_lower_column
    return ((probabilities > target_probabilities) | wins_tie).sum(1) < k


def count_confusions(targets: np.ndarray, predictions: np.ndarray) -> dict[str, list[int]]:
    """Return the nonzero entries of the confusion matrix of `targets` and `predictions`."""
    pairs, counts = np.unique(np.stack([targets, predictions]), axis=1, return_counts=True)
    return {"true": pairs[0].tolist(), "predicted": pairs[1].tolist(), "count": counts.tolist()}


def compute_calibration_metrics(probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Compute the log loss, and the expected calibration error over 15 bins (Guo et al., 2017).

    Args:
        probabilities: Shape (images, classes).
        targets: The column of each image's class.

    Returns:
        "log_loss" and "calibration_error".
    """
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == targets
    bin_gaps = np.bincount(np.minimum(confidence * 15, 14).astype(int), is_correct - confidence)
    likelihoods = probabilities[np.arange(len(targets)), targets]
    return {
        "log_loss": float(-np.log(np.maximum(likelihoods, 1e-30)).mean()),
        "calibration_error": float(abs(bin_gaps).sum() / len(targets)),
    }


def summarize_accuracies(tasks: list[Results]) -> Results:
    """Compute the metrics of a run.

    Args:
        tasks: The result of `compute_accuracies` after each task, and its "top5_accuracy".

    Returns:
        The mean (AVG) and final (LAST) top-1 and top-5 accuracy, the final harmonic mean,
        forgetting (Chaudhry et al., 2018) and backward transfer (Lopez-Paz and Ranzato, 2017).
    """
    *earlier, last = (task["accuracy_by_task"] for task in tasks)
    drops = [max(row[i] for row in earlier[i:]) - last[i] for i in range(len(earlier))]
    changes = [last[i] - row[i] for i, row in enumerate(earlier)]
    return {
        "average_accuracy": float(np.mean([task["accuracy"] for task in tasks])),
        "last_accuracy": tasks[-1]["accuracy"],
        "average_top5_accuracy": float(np.mean([task["top5_accuracy"] for task in tasks])),
        "last_top5_accuracy": tasks[-1]["top5_accuracy"],
        "harmonic_mean": tasks[-1].get("harmonic_mean"),
        "forgetting": float(np.mean(drops or [0])),
        "backward_transfer": float(np.mean(changes or [0])),
    }
