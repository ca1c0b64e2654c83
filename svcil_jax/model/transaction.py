"""Reading and changing a stored model, one writer at a time."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from svcil_jax.errors import InputError
from svcil_jax.model.record import create_history_entry, get_checkpoint_directory
from svcil_jax.model.samples import SampleTable
from svcil_jax.model.state import HistoryEntry, ModelState
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import Store
from svcil_jax.training.config import LoopConfig
from svcil_jax.training.stage_cache import StageCache


class ModelConfig(Protocol):
    """The settings that both kinds of model have."""

    @property
    def kind(self) -> str: ...

    @property
    def train(self) -> LoopConfig: ...


@dataclass(frozen=True)
class ModelUpdate[Config]:
    """The result of an operation: the next state, and metrics for the model's history."""

    state: ModelState[Config]
    metrics: HistoryEntry


class ModelRepository[Config: ModelConfig]:
    """A model directory, with its latest generation cached in memory."""

    def __init__(self, store: Store, config_class: type[Config]) -> None:
        self.store, self._config_class = store, config_class
        self.state = self.load()
        self._parsed_record: tuple[bytes, dict[str, Any]] = b"", {}

    def load(self) -> ModelState[Config]:
        """Read the stored generation.

        Raises:
            InputError: If the directory holds no model of this kind, or a corrupt one.
        """
        kind, expected_kind = self.store.read()["kind"], self._config_class().kind
        if kind != expected_kind:
            raise InputError(f"{self.store.path} holds a {kind}, not a {expected_kind}.")
        return ModelState.from_arrays(self._config_class, *self.store.load())

    def refresh(self) -> ModelState[Config]:
        """Return the current state, reloaded if another handle or process has changed it."""
        # Parsing the record of 10,000 classes would take milliseconds of every prediction.
        content, (parsed_content, record) = self.store.read_content(), self._parsed_record
        if content != parsed_content or not record:
            record = self.store.parse_record(content)
            self._parsed_record = content, record
        if (state := self.state).record != record:
            state = self.state = self.load()
        return state

    def create_stage_cache(self, monitor: Monitor, directory: Path | None) -> StageCache:
        """Return the cache of the next operation, in a shared `directory` or beside the model."""
        return StageCache(
            directory=directory or get_checkpoint_directory(self.store.path),
            is_shared=directory is not None,
            config=self.state.config.train,
            label=f"task {len(self.state.history) + 1}",
            monitor=monitor,
        )

    @contextmanager
    def begin_transaction(
        self, monitor: Monitor, cache_directory: Path | None = None
    ) -> Iterator[ModelTransaction[Config]]:
        """Lock the model, reload it, and yield a transaction on its current state.

        Raises:
            InputError: If the model is missing, or another writer holds the lock.
        """
        self.store.read()  # Taking the lock would recreate a deleted model's directory.
        with self.store.acquire_write_lock():
            state = self.refresh()
            self.store.remove_stale_generations()
            cache = self.create_stage_cache(monitor, cache_directory)
            # Only an interrupted operation resumes, so a refused one keeps none of its features.
            try:
                yield ModelTransaction(self, state, cache, time.monotonic())
            except InputError:
                cache.discard()
                raise
            cache.discard()


@dataclass(frozen=True)
class ModelTransaction[Config: ModelConfig]:
    """One operation under the write lock. The model is unchanged unless `commit` is called."""

    repository: ModelRepository[Config]
    state: ModelState[Config]
    cache: StageCache
    start_time: float
    finalize: Callable[[ModelState[Config]], ModelState[Config]] = lambda state: state

    def commit(self, operation: str, update: ModelUpdate[Config], learned: SampleTable) -> None:
        """Store `update` as the next generation, record `operation`, and delete the checkpoints."""
        repository, store = self.repository, self.repository.store
        state = self.finalize(update.state.with_learned(learned))
        seconds = time.monotonic() - self.start_time + self.cache.cached_seconds
        entry = create_history_entry(operation, len(state.classes), seconds) | update.metrics
        store.commit(state.to_record(entry), state.to_arrays())
        if cluster.get_process_count() > 1:  # Hosts may round differently; process 0's model wins.
            repository.state = repository.load()
        else:
            repository.state = replace(state, record=store.read())
        _remove_directory(get_checkpoint_directory(store.path))


@cluster.run_on_primary_process
def _remove_directory(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
