"""The training loop of every model, with checkpoints and divergence checks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from svcil_jax.errors import DivergedError
from svcil_jax.runtime import cluster
from svcil_jax.runtime.compile_time import read_execution_clock
from svcil_jax.runtime.devices import constrain_replicated, is_cpu_backend, jit, replicate
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import Store
from svcil_jax.training.batch_loader import load_batches
from svcil_jax.training.samplers import Batch, Sampler
from svcil_jax.training.termination import DeferredTermination

# The training state and its metrics, which include "loss".
type StepOutput[State] = tuple[State, dict[str, Array]]
# A callable pytree of (state, batch, random key). Its arrays are arguments of the compiled program
# and only its static fields are constants, so a task with another teacher does not recompile.
type Step[State] = Callable[[State, Batch, Array], StepOutput[State]]


@dataclass(frozen=True)
class CheckpointPolicy:
    """Where and when the training loop saves checkpoints.

    Attributes:
        store: Holds the latest checkpoint.
        interval_seconds: The minimum time between checkpoints.
        at_end: Whether to save the final state, for reuse by runs with the same inputs.
    """

    store: Store
    interval_seconds: float
    at_end: bool

    def is_due(self, elapsed_seconds: float, is_last_step: bool) -> bool:
        """Return whether to save a checkpoint, `elapsed_seconds` after the previous one."""
        return self.at_end if is_last_step else elapsed_seconds >= self.interval_seconds


def run_training_loop[State](
    step: Step[State],
    state: State,
    sampler: Sampler,
    *,
    step_count: int,
    seed: int,
    label: str,
    monitor: Monitor,
    checkpoints: CheckpointPolicy | None = None,
    steps_per_dispatch: int | None = None,
    deterministic: bool = True,
) -> tuple[State, float]:
    """Train, resuming from a checkpoint if one exists. SIGTERM is deferred until one is saved.

    Args:
        step: Computes one update.
        state: The initial state, a pytree of arrays.
        sampler: Returns the batch of a step.
        step_count: The total number of steps, including those in the checkpoint.
        seed: Determines the random key of each step.
        label: The name of the stage in progress reports and errors.
        monitor: Receives the progress and the metrics.
        checkpoints: The checkpoint policy. None disables checkpoints.
        steps_per_dispatch: Steps per call of the compiled program. None selects by backend.
        deterministic: Whether the step is compiled with only deterministic GPU kernels.

    Returns:
        The final state on the host, and the training time in seconds of the restored steps.

    Raises:
        DivergedError: If a loss or the state is NaN or infinite.
    """
    state, completed, cached_seconds = _restore_checkpoint(checkpoints, state)
    if completed:
        monitor.notice(f"{label}: {completed} of {step_count} steps come from a checkpoint.")
    step, state = replicate((step, state))
    start_time = save_time = read_execution_clock()
    # Reading a loss blocks on the device, so accelerators synchronize less often. The CPU backend
    # maps its scratch memory for each call, which can take as long as a step.
    sync_interval, chunk_size = (10, 10) if is_cpu_backend() else (200, 50)
    chunks = load_batches(sampler, range(completed, step_count), steps_per_dispatch or chunk_size)
    run_steps = _run_steps if deterministic else _run_autotuned_steps

    monitor.progress(label, completed, step_count)
    pending_metrics = []
    with closing(chunks), DeferredTermination() as termination, ThreadPoolExecutor(1) as writer:
        pending_save = writer.submit(lambda: None)
        for chunk, batches in chunks:
            scalars = map(np.uint32, (seed, chunk.start, len(chunk)))
            state, metrics = run_steps(step, state, batches, *scalars)
            pending_metrics.append(metrics)
            if chunk.stop < min(completed + sync_interval, step_count):
                continue
            means = _average_metrics(pending_metrics, range(completed, chunk.stop), label)
            completed, pending_metrics = chunk.stop, []
            monitor.scalars(label, completed, means)
            monitor.progress(label, completed, step_count)

            # Clocks and signals differ between processes, which must all take the same branches.
            now = read_execution_clock()
            statuses = cluster.all_gather((now - save_time, termination.is_pending))
            elapsed, is_terminating = map(max, zip(*statuses, strict=True))
            is_last_step = completed == step_count
            if checkpoints and (is_terminating or checkpoints.is_due(elapsed, is_last_step)):
                pending_save.result()
                record = {"step": completed, "seconds": cached_seconds + now - start_time}
                arguments = checkpoints.store, record, _fetch_state(state, label, completed)
                # Collectives must run in one order, and termination must follow the write.
                if cluster.get_process_count() > 1 or is_terminating:
                    _save_checkpoint(*arguments)
                else:
                    pending_save = writer.submit(_save_checkpoint, *arguments)
                save_time = read_execution_clock()
            if is_terminating:
                termination.deliver_signal()
        pending_save.result()
    return _fetch_state(state, label, completed), cached_seconds


def _iterate_steps[State](
    step: Step[State], state: State, batches: Batch, seed: Array, start: Array, step_count: Array
) -> StepOutput[State]:
    """Run `step_count` steps from index `start`. The metrics have one entry for each batch."""

    @jax.jit  # Traces once for both `eval_shape` and the loop.
    def run_step(state: State, index: Array) -> StepOutput[State]:
        key = jax.random.fold_in(jax.random.key(seed), start + index)
        return step(state, jax.tree.map(lambda column: column[index], batches), key)

    def loop_body(index: Array, carry: StepOutput[State]) -> StepOutput[State]:
        state, metrics = run_step(carry[0], index)
        return state, jax.tree.map(lambda row, value: row.at[index].set(value), carry[1], metrics)

    chunk_size = len(jax.tree.leaves(batches)[0])
    _, shapes = jax.eval_shape(run_step, state, step_count)
    carry = state, jax.tree.map(lambda shape: jnp.zeros(chunk_size, shape.dtype), shapes)
    return constrain_replicated(jax.lax.fori_loop(np.uint32(0), step_count, loop_body, carry))


_run_steps = jit(_iterate_steps, donate_argnames="state")
_run_autotuned_steps = jax.jit(_iterate_steps, donate_argnames="state")


def _average_metrics(chunks: list[dict[str, Array]], steps: range, label: str) -> dict[str, float]:
    """Average the metrics of `steps` without their padding, and check that the loss is finite."""
    metrics = jax.tree.map(lambda *rows: np.hstack(rows)[: len(steps)], *jax.device_get(chunks))
    if not (is_finite := np.isfinite(metrics["loss"])).all():
        raise _build_divergence_error(label, steps[is_finite.argmin()] + 1)
    return {name: float(values.mean()) for name, values in metrics.items()}


def _fetch_state[State](state: State, label: str, step: int) -> State:
    host_state = jax.tree.map(np.array, state)
    # The last update can overflow although every loss before it was finite.
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(host_state)):
        raise _build_divergence_error(label, step)
    return host_state


def _build_divergence_error(label: str, step: int) -> DivergedError:
    return DivergedError(
        f"The loss became NaN or infinite in {label}, at step {step}. The stored model and the "
        "last checkpoint are unchanged. Try a lower train.learning_rate."
    )


@cluster.run_on_primary_process
def _save_checkpoint(store: Store, record: dict[str, float], state: object) -> None:
    arrays = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))}
    with store.acquire_write_lock(wait=True):  # Another part of a sweep may run the same stage.
        if not store.exists() or store.read().get("step", 0) < record["step"]:
            store.commit(record, arrays)


def _restore_checkpoint[State](
    policy: CheckpointPolicy | None, state: State
) -> tuple[State, int, float]:
    """Return the saved state, step count and training time, or `state` and zeros without one."""
    record, arrays = policy.store.load() if policy and policy.store.exists() else ({}, {})
    if not arrays:
        return state, 0, 0.0
    leaves = [arrays[str(index)] for index in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(state), leaves), record["step"], record["seconds"]
