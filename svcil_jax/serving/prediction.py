"""Prediction for a batch of requests, with the model's current generation."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from PIL import Image

from svcil_jax.classifier.model import Classifier, Predictions
from svcil_jax.classifier.prediction_rows import build_prediction_rows
from svcil_jax.data.inputs import EncodedImage
from svcil_jax.runtime.batched_function import use_small_batches


@dataclass(frozen=True)
class PredictionRequest:
    """The images of one request, and the options of `build_prediction_rows`."""

    images: list[EncodedImage]
    top: int = 0
    reject_below: float | None = None

    def __len__(self) -> int:
        return len(self.images)


class PredictionResult(NamedTuple):
    """A row for each readable image, and the name and cause of each other one by its index."""

    rows: list[dict[str, Any]]
    unreadable: dict[int, str]


def predict_batch(model: Classifier, requests: list[PredictionRequest]) -> list[PredictionResult]:
    """Predict the images of all `requests` together.

    Raises:
        InputError: If the model is missing or corrupt, or has no class.
    """
    images = [image for request in requests for image in request.images]
    predictions = _assess_with_current_classes(model, images)

    @cache
    def build_rows(top: int, reject_below: float | None) -> dict[int, dict[str, Any]]:
        rows = build_prediction_rows(predictions, top=top, reject_below=reject_below)
        return dict(zip(predictions.rows.tolist(), rows, strict=True))

    results, start, messages = [], 0, iter(predictions.unreadable)
    for request in requests:
        rows, result = build_rows(request.top, request.reject_below), PredictionResult([], {})
        for index, image in enumerate(request.images):
            if row := rows.get(start + index):
                result.rows.append(row | {"path": image.name})
            else:
                result.unreadable[index] = next(messages)
        results.append(result)
        start += len(request)
    return results


def warm_up(model: Classifier) -> None:
    """Load the backbone, and compile the programs for one image and for several."""
    Image.new("RGB", (32, 32)).save(buffer := io.BytesIO(), "PNG")
    for image_count in 1, 2:
        predict_batch(
            model, [PredictionRequest([EncodedImage(buffer.getvalue(), "")] * image_count)]
        )


def _assess_with_current_classes(model: Classifier, images: list[EncodedImage]) -> Predictions:
    """Return predictions all of whose classes the model still has."""
    while True:
        with use_small_batches():
            predictions = model.assess(images, skip_unreadable=True)
        # If a `learn` also repeated the batch, frequent ones would starve it.
        if set(predictions.classes) <= set(model.classes):
            return predictions
