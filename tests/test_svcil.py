from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_CLASSIFIER_SETTINGS, load_model_arrays

from svcil_jax import Classifier
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.task import ExemplarSet, Task


def build_phases(old_count, new_count, exemplar_count):
    settings = {"memory.store": "images" if exemplar_count else "features", "loss.kd": 3}
    method = build_method(CLASSIFIER_RESOLVER.resolve(TINY_CLASSIFIER_SETTINGS | settings))
    images = np.zeros((new_count + exemplar_count, 8, 8, 1), np.uint8)
    exemplars = ExemplarSet(images[new_count:], np.zeros(exemplar_count, np.int32))
    task = Task(
        examples=images[:new_count],
        labels=np.ones(new_count, np.int32),
        hashes=np.arange(new_count, dtype=np.uint64),
        classes=2,
        rng=np.random.default_rng(0),
        old={"params": {"head": np.zeros((1, 32))}},
        memory=SimpleNamespace(example_count=old_count, bank=FeatureBank.create_empty(1)),
        exemplars=exemplars if exemplar_count else None,
    )
    return method.phases(task)


@pytest.mark.parametrize(
    ("counts", "expected_scale"), [((420, 80, 20), 2), ((900, 100, 0), 3), ((50, 80, 50), 0)]
)
def test_distillation_grows_with_missing_images(counts, expected_scale):
    (phase,) = build_phases(*counts)
    assert phase.loss.distilled.kd == 3 * expected_scale
    assert phase.loss.weight == 2 * expected_scale


@pytest.mark.parametrize(
    ("new_count", "exemplar_count", "phase_count"),
    [(9, 20, 0), (10, 20, 1), (49, 0, 0), (50, 0, 1)],
)
def test_small_task_does_not_train_backbone(new_count, exemplar_count, phase_count):
    assert len(build_phases(1000, new_count, exemplar_count)) == phase_count


def test_memory_size_holds_four_vectors_for_each_image(tmp_path, digits):
    images, labels = (column[digits.train.labels < 2] for column in digits.train[:2])
    settings = TINY_CLASSIFIER_SETTINGS | {"memory.size": 10, "train.max_steps": 1}
    Classifier.create(tmp_path, settings).learn(images, labels)
    kept = load_model_arrays(tmp_path)["kept"]
    assert (len(kept["images"]), len(kept["bank"]["features"])) == (10, 40)
