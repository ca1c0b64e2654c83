"""Parameters that a user's method adds through `Phase.start`."""

from typing import ClassVar

import jax
import numpy as np
import pytest
from flax import struct
from helpers import TINY_CLASSIFIER_SETTINGS, load_model_arrays, select_classes
from numpy.testing import assert_allclose, assert_equal

from svcil_jax import Classifier
from svcil_jax.classifier import network
from svcil_jax.errors import InputError
from svcil_jax.methods import Phase, Replay

CLASS_COUNT = 3
WEIGHTS = {"params": {"backbone": {}, "head": np.ones((CLASS_COUNT, 4), np.float32)}}
TRAINED_PARAMETERS = {
    "scalar": 1.0,
    "vector": np.ones(CLASS_COUNT),
    "nested": {"kernel": np.ones((200, 2)), "inner": {"bias": np.ones(1)}},
}


def resize_classes(weights):
    """Return the parameters after padding, trimming, adding 2 classes and removing class 0."""
    weights = network.resize_class_rows(network.pad_class_rows(weights)[0], CLASS_COUNT)
    weights = network.add_class_rows(weights, CLASS_COUNT + 2, np.random.default_rng(0))
    return network.select_class_rows(weights, np.arange(CLASS_COUNT + 2) > 0)["params"]


@pytest.mark.parametrize(
    ("value", "class_indexed"),
    [
        (2.0, None),
        (np.arange(2), None),
        (np.arange(200), None),
        ({"inner": {"bias": np.arange(CLASS_COUNT)}}, None),
        (np.arange(CLASS_COUNT), ()),
    ],
)
def test_unindexed_parameter_is_unchanged_by_class_count(value, class_indexed):
    weights = network.set_parameters(WEIGHTS, {"extra": value}, class_indexed)
    assert_equal(resize_classes(weights)["extra"], value)


@pytest.mark.parametrize("class_indexed", [None, ("extra",)])
def test_class_indexed_parameter_follows_classes(class_indexed):
    weights = network.set_parameters(WEIGHTS, {"extra": np.arange(CLASS_COUNT)}, class_indexed)
    actual = resize_classes(weights)["extra"]
    assert len(actual) == CLASS_COUNT + 1
    assert_equal(actual[:2], [1, 2])


def test_unindexed_parameter_stays_unindexed_when_class_count_reaches_its_length():
    parameters = {"extra": np.arange(5)}
    weights = network.set_parameters(WEIGHTS, parameters, None)
    weights = network.add_class_rows(weights, 5, np.random.default_rng(0))
    weights = network.set_parameters(weights, parameters, None)
    assert not network.is_class_indexed(weights, "extra")


@pytest.mark.parametrize(
    ("parameters", "class_indexed"),
    [({"extra": np.ones(2)}, ("extra",)), ({}, ("extra",)), ({"head": np.ones((2, 4))}, None)],
)
def test_set_parameters_rejects_wrong_class_row_count(parameters, class_indexed):
    with pytest.raises(InputError, match="must have 3 rows"):
        network.set_parameters(WEIGHTS, parameters, class_indexed)


@struct.dataclass
class SumLoss:
    """Has a gradient of 1 for each added parameter, and none for the network."""

    def __call__(self, view):
        added = [view.params[name] for name in (*TRAINED_PARAMETERS, "constant", "centers")]
        return {"loss": sum(leaf.sum() for leaf in jax.tree.leaves(added))}


class ExtraParameters(Replay):
    defaults: ClassVar = {"train.weight_decay": 0, "train.max_steps": 1, "forget.steps": 2}

    def first_phases(self, task):
        start = TRAINED_PARAMETERS | {"constant": np.ones(5), "centers": np.arange(task.classes)}
        options = {"start": start, "class_indexed": ("centers",), "fixed": ("constant",)}
        return [Phase(task.examples, task.labels, SumLoss(), **options)]

    def phases(self, task):
        return [Phase(task.examples, task.labels, SumLoss(), fixed=("constant",))]


def test_added_parameters_survive_training_storage_and_forget(digits, tmp_path):
    settings = {"method": f"{__name__}:ExtraParameters", "train.milestones": [0.9]}
    Classifier.create(tmp_path, TINY_CLASSIFIER_SETTINGS | settings)
    for classes in range(CLASS_COUNT), [3, 4]:
        Classifier.open(tmp_path).learn(*select_classes(digits.train, classes, 4))
    Classifier.open(tmp_path).forget(1)
    actual = load_model_arrays(tmp_path)["weights"]["params"]

    total_update = 2 * TINY_CLASSIFIER_SETTINGS["train.learning_rate"]  # one step in each task
    jax.tree.map(
        lambda leaf, initial: assert_allclose(
            leaf, np.float32(initial - total_update), rtol=1e-5, strict=True
        ),
        {name: actual[name] for name in TRAINED_PARAMETERS},
        TRAINED_PARAMETERS,
    )
    assert_equal(actual["constant"], np.ones(5))
    assert len(actual["centers"]) == 4
    assert_allclose(actual["centers"][:2], np.array([0, 2]) - total_update, rtol=1e-5)
