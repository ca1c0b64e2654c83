"""The training loop, its checkpoints, and batching."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st

from svcil_jax.errors import DivergedError
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor
from svcil_jax.storage.store import Store
from svcil_jax.training import batch_loader, loop
from svcil_jax.training.samplers import EpochSampler

NEVER = 10**6  # a step that no test reaches


@struct.dataclass
class RandomWalkStep:
    """Its state depends on every batch and key so far. Its loss is NaN from `nan_step` on."""

    nan_step: int

    def __call__(self, state, batch, key):
        position, step_count = state
        position = 0.9 * position + batch["x"].sum() + jax.random.normal(key)
        loss = jnp.where(step_count + 1 >= self.nan_step, jnp.nan, position)
        return (position, step_count + 1), {"loss": loss}


def run_random_walk(checkpoints=None, nan_step=NEVER, **overrides):
    sampler = EpochSampler({"x": np.arange(10, dtype=np.float32)}, 4, seed=0)
    initial_state = np.float32(0), np.int32(0)
    options = {"step_count": 450, "seed": 0, "label": "task 7", "monitor": NULL_MONITOR} | overrides
    return loop.run_training_loop(
        RandomWalkStep(nan_step), initial_state, sampler, checkpoints=checkpoints, **options
    )


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, "checkpoint")


def test_loop_reports_nan_step_and_resumes_exactly_from_last_checkpoint(store):
    with pytest.raises(DivergedError, match="task 7, at step 205"):
        run_random_walk(loop.CheckpointPolicy(store, 0, at_end=False), nan_step=205)
    assert store.load()[0]["step"] == 200
    actual, cached_seconds = run_random_walk(loop.CheckpointPolicy(store, 1000, at_end=False))
    assert cached_seconds > 0
    assert actual == run_random_walk()[0]


def test_loop_result_is_independent_of_chunk_size_and_device_tables(store, monkeypatch):
    expected, _ = run_random_walk(steps_per_dispatch=1, deterministic=False)
    monkeypatch.setattr(batch_loader, "is_cpu_backend", lambda: False)
    checkpoints = loop.CheckpointPolicy(store, 0, at_end=False)
    with pytest.raises(DivergedError, match="at step 205"):
        run_random_walk(checkpoints, nan_step=205, steps_per_dispatch=64)
    assert store.load()[0]["step"] == 192
    actual, _ = run_random_walk(checkpoints, steps_per_dispatch=7)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_loop_saves_checkpoint_before_delivering_sigterm(store):
    class TerminatingMonitor(Monitor):
        def scalars(self, label, step, values):
            if step == 200:
                signal.raise_signal(signal.SIGTERM)

    checkpoints, saved_steps = loop.CheckpointPolicy(store, 1000, at_end=False), []
    handler = signal.signal(signal.SIGTERM, lambda *_: saved_steps.append(store.read()["step"]))
    try:
        actual, _ = run_random_walk(checkpoints, monitor=TerminatingMonitor())
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert saved_steps == [200]
    assert actual == run_random_walk()[0]


@given(row_count=st.integers(1, 40), batch_size=st.integers(1, 16), epoch=st.integers(0, 30))
def test_epoch_sampler_yields_each_row_once_in_even_batches(row_count, batch_size, epoch):
    sampler = EpochSampler({"x": np.arange(row_count)}, batch_size, seed=0)
    first_step = epoch * sampler.steps_per_epoch
    batches = map(sampler, range(first_step, first_step + sampler.steps_per_epoch))
    indices = [batch["x"].indices[batch["sample_mask"]] for batch in batches]
    assert sorted(np.concatenate(indices)) == list(range(row_count))
    sizes = list(map(len, indices))
    assert max(sizes) <= batch_size
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize(("row_count", "expected_size"), [(1, 4), (127, 4), (128, 16), (131, 16)])
def test_batched_function_uses_large_batch_only_for_many_rows(row_count, expected_size):
    function = BatchedFunction(
        lambda x: (2 * x, jnp.full(len(x), len(x))), (), (), 4, large_batch_size=16
    )
    doubled, batch_sizes = function(np.arange(row_count))
    assert list(doubled) == list(range(0, 2 * row_count, 2))
    assert set(batch_sizes) == {expected_size}
