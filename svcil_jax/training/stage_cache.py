"""Results that are stored under a hash of their inputs, so that they resume and are reused."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from svcil_jax.runtime.cluster import run_on_primary_process
from svcil_jax.runtime.compile_time import read_execution_clock
from svcil_jax.runtime.devices import is_gpu_backend
from svcil_jax.runtime.digest import compute_code_digests, compute_digest
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import ArrayTree, Store
from svcil_jax.training.config import LoopConfig

if TYPE_CHECKING:
    from svcil_jax.training.samplers import Batch
    from svcil_jax.training.step import TrainStep


@dataclass
class StageCache:
    """The checkpoints and intermediate results of one operation.

    Attributes:
        directory: Holds one store for each stage.
        is_shared: Whether finished stages stay, for other operations with the same inputs.
        config: The training loop's settings.
        label: Names the operation in progress reports.
        monitor: Receives those reports.
        cached_seconds: The original cost of the results that were found in `directory`.
        is_long_running: Whether short stages are stored too, until the operation ends.
        used_paths: The stages that this operation has looked up.
    """

    directory: Path
    is_shared: bool
    config: LoopConfig
    label: str
    monitor: Monitor
    cached_seconds: float = 0.0
    is_long_running: bool = False
    used_paths: list[Path] = field(default_factory=list)

    @property
    def is_enabled(self) -> bool:
        """Whether `get_or_compute` stores its results."""
        return self.is_shared or self.is_long_running

    def train(
        self,
        step: "TrainStep",
        weights: ArrayTree,
        sampler: Callable[[int], "Batch"],
        *,
        step_count: int,
        seed: int,
        code_digests: tuple[str, ...] = (),
    ) -> ArrayTree:
        """Train a network, resuming from a checkpoint with the same inputs if there is one.

        Args:
            step: The training step.
            weights: The initial variables.
            sampler: A pytree that maps a step index to a batch.
            step_count: The number of steps.
            seed: Seeds the steps' random keys.
            code_digests: Identify any code outside this package that the step runs.

        Returns:
            The trained variables, on the host.

        Raises:
            DivergedError: If the loss or a weight is not finite.
        """
        # They import Flax, which a frozen `forget` avoids.
        from svcil_jax.training import loop, optimizers

        state = weights, optimizers.initialize_state(step.optimizer, weights["params"])
        # Other backends are deterministic anyway, so both settings share a program and a stage.
        deterministic = self.config.deterministic or not is_gpu_backend()
        inputs = step, weights, sampler, step_count, seed, code_digests, deterministic
        store = self._get_store(*inputs)
        policy = loop.CheckpointPolicy(store, self.config.checkpoint_seconds, self.is_shared)
        (weights, _), seconds = loop.run_training_loop(
            step,
            state,
            sampler,
            step_count=step_count,
            seed=seed,
            label=self.label,
            monitor=self.monitor,
            checkpoints=policy,
            steps_per_dispatch=self.config.steps_per_dispatch,
            deterministic=deterministic,
        )
        self.cached_seconds += seconds
        return weights

    def get_or_compute(self, function: Callable[..., ArrayTree], *arguments: object) -> ArrayTree:
        """Return `function(*arguments)`, for pytrees of arrays and JSON values as arguments."""
        if not self.is_enabled:
            return function(*arguments)
        store = self._get_store(function.__qualname__, *arguments)
        record, result = store.load() if store.exists() else ({}, {})
        if result:
            self.cached_seconds += record["seconds"]
            return result
        start_time = read_execution_clock()
        result = function(*arguments)
        with store.acquire_write_lock(wait=True):  # Another job may compute the same stage.
            store.commit({"seconds": read_execution_clock() - start_time}, result)
        return result

    @run_on_primary_process
    def discard(self) -> None:
        """Delete the stages that this operation used, unless they are shared."""
        if self.is_shared:
            return
        for path in self.used_paths:
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):  # It may hold the checkpoints of an interrupted operation.
            self.directory.rmdir()

    def _get_store(self, *inputs: object) -> Store:
        leaves, structure = jax.tree.flatten(inputs)
        layout = re.sub(r" at 0x\w+", "", str(structure))  # Addresses differ between processes.
        path = self.directory / compute_digest(layout, leaves, compute_code_digests())[:32]
        self.used_paths.append(path)
        return Store(path, "checkpoint")
