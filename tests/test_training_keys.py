"""Tests of the optimizers, `train.later_epochs`, `train.deterministic` and `backbone.mirror`."""

from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from svcil_jax.classifier import inference, network
from svcil_jax.classifier.config import ClassifierConfig, ForgetConfig
from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.phase_runner import train_phase
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers import unlearning
from svcil_jax.classifier.training import Phase
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.training import loop, optimizers, stage_cache
from svcil_jax.training.config import TrainConfig

BACKBONE = BackboneConfig("resnet10", width=4, channel_attention=False, spatial_attention=False)
IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)
LABELS = np.arange(6, dtype=np.int32) % 3


@pytest.fixture(scope="module")
def weights():
    initial = network.initialize_network(BACKBONE, 1, seed=0)
    return network.add_class_rows(initial, 3, np.random.default_rng(0))


@pytest.fixture
def loop_mock(monkeypatch):
    """Replaces the training loop, so that no step is compiled."""
    mock = Mock(side_effect=lambda step, state, sampler, **options: (state, 0.0))
    monkeypatch.setattr(loop, "run_training_loop", mock)
    return mock


def train_and_get_stage(weights, directory, old_class_count=0, backbone=BACKBONE, **settings):
    config = ClassifierConfig(backbone=backbone, train=TrainConfig(**settings))
    cache = stage_cache.StageCache(directory, True, config.train, "phase", NULL_MONITOR)
    phase = Phase(IMAGES, LABELS, CrossEntropy.over(LABELS, 3))
    train_phase(phase, weights, old_class_count, config, 0, cache)
    return cache.used_paths


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_clipped_optimizer_matches_formula_with_traced_fields(name):
    rate, decay, max_norm = 0.1, 0.25, 2.0
    config = TrainConfig(optimizer=name, momentum=0.5, weight_decay=decay)
    schedule = optimizers.PiecewiseSchedule(rate, np.zeros(0, np.int32))
    optimizer = optimizers.ClippedOptimizer(optimizers.build_optimizer(config, schedule), max_norm)
    initial, gradients = np.float32([1, -2]), np.float32([[3, 4], [0.5, -1]])

    @jax.jit
    def apply_gradients(optimizer, params):
        state = optimizer.build().init(params)
        for gradient in gradients:
            updates, state = optimizer.build().update(list(gradient), state, params)
            params = optax.apply_updates(params, updates)
        return params

    expected, velocity, mean, variance = initial, 0, 0, 0
    for step, gradient in enumerate(gradients, start=1):
        gradient = gradient * min(max_norm / np.linalg.norm(gradient), 1)
        if name != "adamw":
            gradient = gradient + decay * expected
        velocity = 0.5 * velocity + gradient
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.999 * variance + 0.001 * gradient**2
        adam = mean / (1 - 0.9**step) / np.sqrt(variance / (1 - 0.999**step))
        update = {"sgd": velocity, "adam": adam, "adamw": adam + decay * expected}[name]
        expected = expected - rate * update
    assert_allclose(apply_gradients(optimizer, list(initial)), expected, atol=1e-5)


@pytest.mark.parametrize(("old_class_count", "expected"), [(0, 10), (2, 6)])
def test_later_epochs_apply_after_first_task(
    weights, tmp_path, loop_mock, old_class_count, expected
):
    train_and_get_stage(weights, tmp_path, old_class_count, epochs=5, later_epochs=3, batch_size=4)
    assert loop_mock.call_args.kwargs["step_count"] == expected


def test_phase_uses_configured_optimizer_and_clip_norm(weights, tmp_path, loop_mock):
    train_and_get_stage(weights, tmp_path, optimizer="adamw", clip_norm=3.0)
    clipped = loop_mock.call_args.args[0].optimizer
    assert (type(clipped.optimizer), clipped.max_norm) == (optimizers.AdamW, 3)


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [({"epochs": 150}, None, 300), ({"epochs": 150, "max_steps": 9}, None, 200), ({}, 7, 7)],
)
def test_unlearning_step_count(weights, tmp_path, loop_mock, settings, steps, expected):
    train, rng = TrainConfig(batch_size=3, **settings), np.random.default_rng(0)
    config = ClassifierConfig(backbone=BACKBONE, train=train, forget=ForgetConfig(steps=steps))
    task = Task(examples=IMAGES, labels=LABELS, hashes=LABELS, classes=3, rng=rng, old=weights)
    cache = stage_cache.StageCache(tmp_path, True, train, "forget", NULL_MONITOR)
    initial = network.resize_class_rows(weights, 0)
    unlearning.unlearn_classes(config, task, np.array([True, False, True]), initial, cache)
    assert loop_mock.call_args.kwargs["step_count"] == expected


@pytest.mark.parametrize("is_gpu", [False, True])
def test_deterministic_affects_only_gpu_stage(weights, tmp_path, loop_mock, monkeypatch, is_gpu):
    monkeypatch.setattr(stage_cache, "is_gpu_backend", lambda: is_gpu)
    stages = [train_and_get_stage(weights, tmp_path, deterministic=flag) for flag in (True, False)]
    assert (stages[0] != stages[1]) == is_gpu
    assert loop_mock.call_args.kwargs["deterministic"] != is_gpu


def test_mirror_does_not_affect_training_stage(weights, tmp_path, loop_mock):
    actual = train_and_get_stage(weights, tmp_path, backbone=replace(BACKBONE, mirror=True))
    assert actual == train_and_get_stage(weights, tmp_path)


def test_mirror_averages_outputs_before_normalization(weights):
    def compute_outputs(config, images):
        function = inference.build_feature_extractor(config, weights)
        return replace(function, select_outputs=dict)(images)

    actual = compute_outputs(replace(BACKBONE, mirror=True), IMAGES)
    original, mirrored = (compute_outputs(BACKBONE, x) for x in (IMAGES, IMAGES[:, :, ::-1]))
    for name in "features", "logits":
        assert_allclose(actual[name], (original[name] + mirrored[name]) / 2, atol=1e-5)
    assert_allclose(actual["unit_features"], normalize_rows(actual["features"]), atol=1e-5)
    invariant = compute_outputs(replace(BACKBONE, mirror=True), IMAGES[:, :, ::-1])
    assert_allclose(actual["embeddings"], invariant["embeddings"], atol=1e-5)
