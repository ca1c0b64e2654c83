"""Exports of the SVM heads, with the pixels of an 8×8 image as its features."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FEATURE_SIZE, InMemoryClassifier, make_features
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from svcil_jax.classifier import export
from svcil_jax.classifier.export_file import OUTPUT_NAMES
from svcil_jax.classifier.heads.svm_scoring import ReferenceExamples
from svcil_jax.classifier.memory import feature_bank
from svcil_jax.data.resize import ResizeSpec

CLASS_SIZES = {"shortlist": [6] * 48, "late_class": [120, 120, 9]}


def convert_to_features(images):
    return (images.reshape(-1, FEATURE_SIZE).astype(jnp.int32) - 128).astype(jnp.int8)


def run_jax_export(arguments, images):
    outputs = jax.export.deserialize(bytearray(export.export_jax(*arguments))).call(images)
    return json.loads(bytes(outputs["classes"])), *(outputs[name] for name in OUTPUT_NAMES)


def run_onnx_export(arguments, images):
    pytest.importorskip("jax2onnx")
    from onnxruntime import InferenceSession

    session = InferenceSession(export.export_onnx(*arguments))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return classes, *session.run(OUTPUT_NAMES, {"images": images})


@pytest.mark.parametrize(
    ("run_export", "case"),
    [(run_jax_export, "shortlist"), *((run_onnx_export, case) for case in CLASS_SIZES)],
)
def test_export_matches_head_and_applies_threshold(monkeypatch, run_export, case):
    monkeypatch.setattr(feature_bank, "ALL_PAIRS_LIMIT", feature_bank.NEIGHBOR_COUNT)
    class_count = len(CLASS_SIZES[case])
    model = InMemoryClassifier().learn(*make_features(CLASS_SIZES[case], seed=3))
    queries = make_features([2] * class_count, seed=4)[0]
    logits, expected_familiarity = model.predict(queries)
    threshold = float(np.median(expected_familiarity))
    chain = [convert_to_features, *model.method.predictor({"weights": {}, "kept": model.kept})]
    arguments = ResizeSpec(8, 8, channels=1), chain, list(range(class_count)), threshold
    images = (queries.astype(int) + 128).astype(np.uint8).reshape(-1, 8, 8, 1)

    classes, indices, probabilities, familiarity = run_export(arguments, images)
    expected_labels = np.where(expected_familiarity < threshold, None, logits.argmax(1))
    assert_array_equal([classes[index] for index in np.asarray(indices)], expected_labels)
    assert_allclose(probabilities, softmax(logits, 1), atol=1e-3)
    assert_allclose(familiarity, expected_familiarity, atol=1e-5)


def test_class_kernel_uses_no_index_out_of_range(monkeypatch):
    def take_strictly(values, indices, axis, mode):  # like ONNX, which has no `mode`
        return np.take_along_axis(values, np.asarray(indices), axis)

    counts = np.array(CLASS_SIZES["late_class"])
    examples = ReferenceExamples.create(np.ones((counts.sum(), 2), np.int8), counts)
    distances = np.zeros((len(examples.features), 1), np.float32)
    assert counts[:-1].sum() + len(examples.offsets) > len(distances)
    monkeypatch.setattr(jnp, "take_along_axis", take_strictly)
    assert examples.compute_class_kernel(distances, np.array([2]), 1).sum() == counts[2]
