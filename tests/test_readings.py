"""Tests of the interpretations of the paper that `svcil_paper` offers."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest
from helpers import make_outputs, make_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, rel_entr, softmax

from svcil_jax.classifier.memory.selection import select_exemplars
from svcil_jax.classifier.memory.support_features import SupportFeatureState
from svcil_jax.classifier.memory.support_vectors import store_support_vectors
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.task import ExemplarSet, SampleRemoval, Task
from svcil_jax.svm.fit import fit_svm

# The batch has four images of the new classes 2 and 3, and then two exemplars.
LABELS = np.int32([2, 3, 3, 2, 0, 1])
IMAGES = np.zeros((6, 1, 1, 1), np.uint8)


def build_paper_method(settings):
    settings = {"method": "svcil_paper", "backbone.name": "resnet10"} | settings
    return build_method(CLASSIFIER_RESOLVER.resolve(settings))


def build_task(**fields):
    old = {"params": {"head": np.zeros((2, 5), np.float32)}}
    examples = {"examples": IMAGES[:4], "labels": LABELS[:4], "hashes": np.arange(4)}
    return Task(**examples, classes=4, rng=np.random.default_rng(0), old=old, **fields)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("settings", "ce_rows", "first_ce_class", "svdl_rows"),
    [
        ({"loss.classes": "all"}, np.r_[:6], 0, np.r_[4:6]),
        ({"loss.classes": "new"}, np.r_[:4], 2, np.r_[4:6]),
        ({"memory.store": "features"}, np.r_[:4], 2, np.r_[:4]),
    ],
    ids=["all", "new", "features"],
)
def test_loss_matches_formula(settings, ce_rows, first_ce_class, svdl_rows, reduction):
    method = build_paper_method(settings | {"loss.feature_reduction": reduction})
    exemplars = ExemplarSet(IMAGES[4:], LABELS[4:]) if method.stores_images else None
    (phase,) = method.phases(build_task(exemplars=exemplars))
    sample_mask = np.arange(6) < len(phase.labels)
    exemplar_mask = np.resize(phase.columns["exemplar_mask"], 6)
    gradients, actual = compute_gradients(phase.loss, sample_mask, exemplar_mask)

    new, old = jax.device_get((make_outputs(0), make_outputs(1)))
    log_probabilities = log_softmax(new.logits[:, first_ce_class:4], 1)
    ce = -log_probabilities[ce_rows, LABELS[ce_rows] - first_ce_class].mean()
    p, q = (softmax(outputs.logits[sample_mask, :2] / 2, 1) for outputs in (old, new))
    kd = rel_entr(p, q).sum(1).mean()
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (new.features, old.features))
    boundary = ((a - b) ** 2).sum(1)[svdl_rows].mean()
    squares = (new.maps[2] - old.maps[2]) ** 2
    feature = getattr(np, reduction)(squares, axis=(1, 2, 3))[svdl_rows].mean()
    total = ce + 0.7 * kd + 0.4 * (0.7 * boundary + 0.3 * feature)
    expected = {"loss": total, "ce": ce, "kd": kd, "boundary": boundary, "feature": feature}
    for name, value in expected.items():
        assert_allclose(actual[name], value, rtol=1e-5, err_msg=name)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert compute_gradients._cache_size() == 1  # All interpretations share one program.


@jax.jit
def compute_gradients(loss, sample_mask, exemplar_mask):
    def compute_loss(outputs):
        view = make_view(label=LABELS, sample_mask=sample_mask, exemplar_mask=exemplar_mask)
        metrics = loss(view._replace(outputs=outputs))
        return metrics["loss"], metrics

    return jax.grad(compute_loss, has_aux=True)(make_outputs(0))


def test_refit_fits_svm_on_balanced_selection():
    labels = np.repeat(np.int32([0, 1, 2, 3]), [5, 5, 40, 40])
    features = np.random.default_rng(0).standard_normal((90, 4), np.float32)
    config = build_paper_method({"svm.refit": True, "svm.backend": "sklearn"}).config
    task = build_task(measure=Mock())

    def store(ranking):
        rows = select_exemplars(config.memory, features, labels, ranking, 5, task.rng)
        return rows, rows

    rows, actual = store_support_vectors(config, task, features, labels, store)
    assert np.bincount(labels[rows]).tolist() == [5, 5, 5, 5]
    jax.tree.map(assert_array_equal, actual, fit_svm(features[rows], labels[rows], config.svm)[0])
    assert task.measure.call_args.kwargs["excess_vectors"] == 0


def test_feature_memory_removes_samples_and_classes():
    memory = build_paper_method({"memory.store": "features"}).memory
    state = SupportFeatureState(features=np.eye(6), labels=LABELS, hashes=np.arange(6))
    remaining = memory.remove_samples(state, SampleRemoval(np.array([1]), classes=(2,)))
    assert remaining.hashes.tolist() == [2, 4, 5]
    remaining = memory.remove_classes(state, np.array([False, True, False, True]))
    assert (remaining.hashes.tolist(), remaining.labels.tolist()) == ([1, 2, 5], [1, 1, 0])
