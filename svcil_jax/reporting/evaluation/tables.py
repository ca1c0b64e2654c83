"""The text and tables that `svcil evaluate` prints and its report shows."""

from typing import Any

from svcil_jax.errors import format_list
from svcil_jax.reporting.markup import Table, format_count

REJECTED = "(rejected)"

type Metrics = dict[str, Any]  # the result of `Classifier.evaluate`


def format_label(label: object) -> str:
    """Return the text of a predicted label, which is None for a rejected image."""
    return REJECTED if label is None else str(label)


def build_class_table(metrics: Metrics) -> Table:
    """Tabulate the recall and precision of each class that has an image."""
    precisions = metrics["precision"]
    rows = [
        [str(label), f"{recall:.2f}", f"{precisions[label]:.2f}" if label in precisions else "-"]
        for label, recall in metrics["per_class"].items()
    ]
    return [["class", "recall", "precision"], *rows]


def build_confusion_table(metrics: Metrics, max_row_count: int) -> Table:
    """Tabulate the most frequent errors. The table is empty if there is none."""
    cells = [cell for cell in metrics["confusion"] if cell["label"] != cell["predicted_label"]]
    rows = [
        [str(cell["label"]), format_label(cell["predicted_label"]), f"{cell['count']:,}"]
        for cell in sorted(cells, key=lambda cell: -cell["count"])[:max_row_count]
    ]
    return [["class", "predicted as", "images"], *rows] if rows else []


def describe_metrics(metrics: Metrics) -> list[str]:
    """Return sentences on the accuracy, the rejection rates and the images that were excluded."""
    images = format_count(metrics["images"])
    lines = [f"Accuracy {metrics['accuracy']:.2f}%, the mean over classes, on {images}."]
    if learned_count := metrics["learned_images"]:
        lines.append(
            f"The model learned from {learned_count:,} of them, so this is an overestimate."
        )
    if threshold := metrics["threshold"]:
        lines.append(
            f"The threshold {threshold:.4f} rejected {metrics['known_rejection_rate']:.2f}% of "
            "them, which count as errors."
        )
    if unknown_count := metrics["unknown_images"]:
        images, labels = format_count(unknown_count), format_list(metrics["unknown_classes"])
        lines.append(f"Excluded {images} of unknown classes: {labels}.")
    if (rate := metrics["unknown_rejection_rate"]) is not None:
        lines.append(f"The threshold rejected {rate:.2f}% of those.")
    return lines
