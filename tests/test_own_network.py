"""Tests of a method's own network, and of phases that depend on each other."""

from unittest.mock import Mock

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svcil_jax.classifier import network
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.initialization import adapt_to_module
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers.network import NetworkTrainer
from svcil_jax.classifier.training import Phase
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.training import loop
from svcil_jax.training.config import TrainConfig
from svcil_jax.training.stage_cache import StageCache

BACKBONE = BackboneConfig("resnet10", width=4, channel_attention=False, spatial_attention=False)
CONFIG = ClassifierConfig(backbone=BACKBONE, train=TrainConfig(epochs=4, batch_size=2))
IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)
LABELS = np.arange(6, dtype=np.int32) % 3


class PixelNetwork(Network):
    """Has no ResNet. The width of its layer equals the padded number of class rows."""

    @nn.compact
    def __call__(self, pixels, class_mask, sample_mask=None):
        features = nn.Dense(128, name="layer")(pixels.reshape(len(pixels), -1) / 255)
        features = nn.BatchNorm(sample_mask is None, name="norm")(features)
        features *= self.param("gain", nn.initializers.constant(2), ())
        logits = self.apply_head(features, class_mask)
        logits *= self.param("class_scale", nn.initializers.ones, (len(class_mask),))
        return Outputs([], features, logits, {"sum": features.sum(1)})


@pytest.fixture(scope="module")
def weights():
    initial = network.initialize_network(BACKBONE, 1, seed=0)
    return adapt_to_module(initial, PixelNetwork(BACKBONE), IMAGES.shape[1:], seed=0)


@pytest.fixture
def loop_mock(monkeypatch):
    """Replaces the training loop with one that adds 1 to every variable."""

    def increment_state(step, state, sampler, **options):
        return jax.tree.map(lambda leaf: leaf + 1, state), 0.0

    mock = Mock(side_effect=increment_state)
    monkeypatch.setattr(loop, "run_training_loop", mock)
    return mock


def train_phases(build_phases, weights, directory):
    rng = np.random.default_rng(0)
    task = Task(examples=IMAGES, labels=LABELS, hashes=LABELS, classes=3, rng=rng, old=weights)
    trainer = NetworkTrainer(CONFIG, build_phases, None, PixelNetwork(BACKBONE))
    return trainer.train(task, StageCache(directory, False, CONFIG.train, "", NULL_MONITOR))


def build_phase(**fields):
    return Phase(IMAGES, LABELS, CrossEntropy.over(LABELS, 3), **fields)


def test_own_network_gets_its_variables_and_class_rows(weights):
    expanded = network.add_class_rows(weights, 3, np.random.default_rng(0))
    assert jax.tree.map(np.shape, expanded["params"]) == {
        "layer": {"kernel": (64, 128), "bias": (128,)},
        "norm": {"scale": (128,), "bias": (128,)},
        "gain": (),
        "head": (3, 128),
        "head_bias": (3,),
        "class_scale": (3,),
    }
    assert expanded["batch_stats"].keys() == {"norm"}


def test_generator_receives_trained_weights_and_returns_final_ones(weights, loop_mock, tmp_path):
    def generate_phases(task):
        first = yield build_phase()
        second = yield build_phase(start={"gain": 10 * first["params"]["gain"]})
        return network.set_parameters(second, {"gain": -second["params"]["gain"]}, ())

    assert train_phases(generate_phases, weights, tmp_path)["params"]["gain"] == -31


def test_temporary_variables_are_removed_after_finalize(weights, loop_mock, tmp_path):
    def merge_offset(trained):
        offset = trained["params"]["offset"] + trained["batch_stats"]["offset"]["mean"]
        return network.set_parameters(trained, {"gain": offset}, ())

    variables = {"start": {"offset": 5.0}, "statistics": {"offset": {"mean": np.float32(20)}}}
    phase = build_phase(**variables, finalize=merge_offset, temporary=("offset",))
    trained = train_phases(lambda task: [phase], weights, tmp_path)
    assert trained["params"]["gain"] == 27
    assert jax.tree.structure(trained) == jax.tree.structure(weights)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, 12), ({"epochs": 2}, 6), ({"epochs": 0.01}, 1), ({"epochs": 2, "step_count": 7}, 7)],
)
def test_phase_sets_its_step_count(weights, loop_mock, tmp_path, fields, expected):
    train_phases(lambda task: [build_phase(**fields)], weights, tmp_path)
    assert loop_mock.call_args.kwargs["step_count"] == expected


def test_features_come_from_own_network(weights):
    trainer = NetworkTrainer(CONFIG, list, None, PixelNetwork(BACKBONE))
    expanded = network.add_class_rows(weights, 3, np.random.default_rng(0))
    expected = IMAGES.reshape(6, -1) / 255 @ weights["params"]["layer"]["kernel"]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_allclose(trainer.extract_features(expanded, IMAGES), expected, atol=1e-5)


def test_own_network_keeps_default_variables_that_it_shares():
    class ScaledNetwork(Network):
        @nn.compact
        def __call__(self, *inputs):
            outputs = super().__call__(*inputs)
            scale = self.param("scale", nn.initializers.ones, ())
            return outputs._replace(logits=scale * outputs.logits)

    initial = network.initialize_network(BACKBONE, 1, seed=0)
    adapted = adapt_to_module(initial, ScaledNetwork(BACKBONE), IMAGES.shape[1:], seed=1)
    assert adapted["params"]["scale"] == 1
    jax.tree.map(assert_array_equal, network.remove_variables(adapted, ["scale"]), initial)
