"""Predictions as JSON objects, which `svcil predict` prints and the server returns."""

from typing import Any

import numpy as np

from svcil_jax.classifier.assessment import Predictions


def build_prediction_rows(
    predictions: Predictions,
    *,
    top: int = 0,
    reject_below: float | None = None,
) -> list[dict[str, Any]]:
    """Build one object for each image of `predictions`.

    Args:
        predictions: The result of `Classifier.assess`.
        top: The number of most probable classes to list under "top".
        reject_below: The familiarity below which the label is null, or None for the model's.

    Returns:
        Objects with the keys "path", "label", "probability" and "familiarity", and
        "neighbors" if `predictions` has them.
    """
    rows, classes = [], predictions.classes
    for index, probabilities in enumerate(predictions.probabilities):
        ranked = (
            np.argsort(-probabilities, kind="stable")[:top] if top else [probabilities.argmax()]
        )
        ranking = [
            {"label": classes[i], "probability": float(f"{probabilities[i]:.7g}")} for i in ranked
        ]
        path, familiarity = predictions.paths[index], float(predictions.familiarity[index])
        row = {"path": path and str(path), **ranking[0], "familiarity": round(familiarity, 6)}
        is_rejected = predictions.labels[index] is None
        if is_rejected if reject_below is None else familiarity < reject_below:
            row["label"] = None
        if predictions.neighbors is not None:
            row["neighbors"] = predictions.neighbors[index]
        rows.append(row | {"top": ranking} if top else row)
    return rows
