"""Tests of a `Phase`'s replaceable parts and of the learning-rate schedules."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import struct
from numpy.testing import assert_allclose

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.network import Outputs
from svcil_jax.classifier.phase_runner import train_phase
from svcil_jax.data.config import AugmentConfig
from svcil_jax.methods import NO_AUGMENTATION, Phase, Sgd
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.training.config import TrainConfig
from svcil_jax.training.optimizers import CosineSchedule, PiecewiseSchedule
from svcil_jax.training.stage_cache import StageCache

STEPS = np.arange(40)
PROGRESS = (STEPS + 0.5) / len(STEPS)
COSINE = np.cos(np.pi * PROGRESS / 2) ** 2


class LinearNetwork(nn.Module):
    """Scales the flattened pixels, and applies a linear head."""

    @nn.compact
    def __call__(self, pixels, class_mask, sample_mask=None):
        params = self.variables["params"]
        features = params["backbone"]["scale"] * pixels.reshape(len(pixels), -1) / 255
        return Outputs([], features, features @ params["head"].T)


@struct.dataclass
class RepeatingSampler:
    """Fills the batch of step i with copies of row i."""

    columns: dict
    batch_size: int
    seed: int
    steps_per_epoch = 3

    def __call__(self, step):
        rows = np.full(self.batch_size, step)
        batch = {name: column[rows] for name, column in self.columns.items()}
        return batch | {"sample_mask": np.ones(self.batch_size, bool)}


@struct.dataclass
class LogitSumLoss:
    """Its gradient for each row of the head is the mean feature."""

    def __call__(self, view):
        return {"loss": view.mean(view.outputs.logits.sum(1))}


def test_phase_uses_its_network_optimizer_sampler_and_parameter_filter(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(5, 2, 2, 1), dtype=np.uint8)
    scale, head = rng.standard_normal(4, np.float32), rng.standard_normal((2, 4), np.float32)
    phase = Phase(
        images,
        np.zeros(5, np.int32),
        LogitSumLoss(),
        network=LinearNetwork(),
        optimizer=partial(Sgd, momentum=0.5, weight_decay=0.25),
        sampler=RepeatingSampler,
        is_trainable=lambda path: path != "backbone/scale",
    )
    train = TrainConfig(epochs=1, batch_size=8, learning_rate=0.1, decay="steps", milestones=())
    config = ClassifierConfig(augment=AugmentConfig(0, False, 0), train=train)
    weights = {"params": {"backbone": {"scale": scale}, "head": head}}
    cache = StageCache(tmp_path, False, train, "phase", NULL_MONITOR)
    with jax.default_matmul_precision("highest"):
        actual = train_phase(phase, weights, 0, config, 0, cache)["params"]

    expected, velocity = head, 0
    for image in images[:3]:
        velocity = 0.5 * velocity + scale * image.ravel() / 255 + 0.25 * expected
        expected = expected - 0.1 * velocity
    assert_allclose(actual["head"], expected, atol=1e-6)
    assert actual["backbone"]["scale"].tobytes() == scale.tobytes()


@pytest.mark.parametrize(
    "optimizer", [optax.adagrad, optax.adagrad(0.1)], ids=["builder", "instance"]
)
def test_phase_runs_optax_transformation_from_its_initial_state(tmp_path, optimizer):
    images, labels = np.full((8, 2, 2, 1), 255, np.uint8), np.zeros(8, np.int32)
    fields = {"network": LinearNetwork(), "optimizer": optimizer, "augment": NO_AUGMENTATION}
    train = TrainConfig(epochs=1, batch_size=8, learning_rate=0.1, milestones=())
    params = {"backbone": {"scale": np.ones(4, "f4")}, "head": np.zeros((2, 4), "f4")}
    cache = StageCache(tmp_path, False, train, "phase", NULL_MONITOR)
    phase, config = Phase(images, labels, LogitSumLoss(), **fields), ClassifierConfig(train=train)
    actual = train_phase(phase, {"params": params}, 0, config, 0, cache)["params"]["head"]
    # The gradient is 1, and Adagrad's sum of squares starts at 0.1.
    assert_allclose(actual, -0.1 / np.sqrt(0.1 + 1), rtol=1e-5)


def test_closure_over_setting_does_not_share_checkpoint(tmp_path):
    def train_head(gain):
        train = TrainConfig(epochs=1, batch_size=8)
        config = ClassifierConfig(augment=AugmentConfig(0, False, 0), train=train, own={"g": gain})
        phase = Phase(
            np.full((8, 2, 2, 1), 255, np.uint8),
            np.zeros(8, np.int32),
            LogitSumLoss(),
            transform=lambda batch: batch | {"image": config.own["g"] * batch["image"]},
            network=LinearNetwork(),
        )
        params = {"backbone": {"scale": np.ones(4, "f4")}, "head": np.zeros((2, 4), "f4")}
        cache = StageCache(tmp_path, True, train, "phase", NULL_MONITOR)
        return train_phase(phase, {"params": params}, 0, config, 0, cache)["params"]["head"]

    single, double = train_head(1), train_head(2)
    assert single.all()
    assert_allclose(double, 2 * single, rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        (PiecewiseSchedule(0.3, np.zeros(0, np.int32)), np.ones(40)),
        (PiecewiseSchedule(0.3, np.array([10, 25])), np.repeat([1, 0.1, 0.01], [10, 15, 15])),
        (CosineSchedule(0.3, 40, 0.25), np.minimum(4 * PROGRESS, 1) * COSINE),
        (CosineSchedule(0.3, 40, 0.25, clips=True), np.minimum(4 * PROGRESS, COSINE)),
    ],
    ids=["constant", "piecewise", "cosine", "clipped_cosine"],
)
def test_schedule_matches_formula_with_traced_fields(schedule, expected_factors):
    actual = jax.jit(lambda schedule: jax.vmap(schedule)(STEPS))(schedule)
    assert_allclose(actual, 0.3 * expected_factors, rtol=1e-5, atol=1e-7)
