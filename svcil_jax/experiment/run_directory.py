"""The output directory of a run, whose record holds its inputs and its progress."""

import shutil
from pathlib import Path
from typing import get_args

import yaml

from svcil_jax.classifier.methods.registry import get_user_method_class
from svcil_jax.config.fields import get_fields, unflatten_tree
from svcil_jax.data.datasets import compute_dataset_digest
from svcil_jax.errors import InputError, format_list
from svcil_jax.experiment.base import Experiment
from svcil_jax.experiment.resolvers import get_effective_settings
from svcil_jax.experiment.results import RESULTS_FILE_NAME, Results
from svcil_jax.experiment.user_changes import describe_model_change, find_user_files
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.model.labels import Label
from svcil_jax.model.record import get_checkpoint_directory
from svcil_jax.model.run_caches import FIGURES_DIRECTORY, SAMPLES_FIGURE, STAGE_PATTERN
from svcil_jax.runtime import cluster
from svcil_jax.runtime.digest import compute_code_digests, compute_source_digest
from svcil_jax.storage.directory import ManagedDirectory, Record, write_text
from svcil_jax.training.config import LoopConfig

_GENERATOR_METHODS = get_args(get_fields(GeneratorConfig)["method"].type)
# Figures are matched by name, because users add their own to the same directory.
_OUTPUT_PATTERNS = [RESULTS_FILE_NAME, "report.html", STAGE_PATTERN, SAMPLES_FIGURE]
_OUTPUT_PATTERNS += [f"{FIGURES_DIRECTORY}/gains-*-{method}.png" for method in _GENERATOR_METHODS]
_OUTPUT_PATTERNS += [f"{FIGURES_DIRECTORY}/table.png"]
_COMPILE_KEY = "pending_compile_seconds"
# These change no result, so a run may resume with other values.
_UNRECORDED_KEYS = {"data.root", *(f"train.{name}" for name in get_fields(LoopConfig))}
_UNRECORDED_KEYS |= {"data.train_index"}  # The digest of the data covers its content.
_UNRECORDED_KEYS -= {"train.deterministic"}  # It decides whether the results are reproducible.


class RunDirectory(ManagedDirectory):
    """The output directory of a run. The caller of every method holds the write lock."""

    def start_run(self, experiment: Experiment) -> list[Results]:
        """Record the inputs of `experiment`, or verify them if the run resumes.

        Returns:
            The results of the completed tasks.

        Raises:
            InputError: If the directory holds a run with other inputs, or a user's changes.
        """
        settings = get_effective_settings(experiment.config)
        inputs = {
            "config": {k: v for k, v in settings.items() if k not in _UNRECORDED_KEYS},
            "data": compute_dataset_digest(experiment.dataset),
            "code": compute_code_digests() | _compute_user_code_digests(experiment.config.method),
        }
        if not self.exists() or "inputs" not in self.read():
            check_no_user_changes(self.list_user_changes(experiment))
            self.clear()
            self.write({"inputs": inputs, "tasks": []})
        record = self.read()
        if differences := _list_differences(record["inputs"], inputs):
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences)}. Choose another "
                "--output, or pass --fresh to restart."
            )
        config_text = yaml.safe_dump(unflatten_tree(settings), sort_keys=False)
        write_text(self.path / "config.yaml", config_text)
        return record["tasks"]

    def start_task(self, expected_labels: set[str]) -> None:
        """Record the labels after the next task, to distinguish it from a user's operation."""
        self.write(self.read() | {"pending_classes": sorted(expected_labels), _COMPILE_KEY: 0.0})

    def save_compile_time(self, seconds: float) -> None:
        """Record how long the current task compiled, for a run that resumes at its evaluation."""
        self.write(self.read() | {_COMPILE_KEY: seconds})

    def read_compile_time(self) -> float:
        """Return the seconds that `save_compile_time` recorded for the current task."""
        return self.read().get(_COMPILE_KEY, 0.0)

    def save_progress(self, tasks: list[Results], model_labels: list[Label] | None = None) -> None:
        """Record the results of the completed `tasks`, and the `model_labels` after them."""
        progress = {"tasks": tasks, "model_classes": model_labels, "pending_classes": None}
        self.write(self.read() | progress)

    @cluster.run_on_primary_process
    def list_user_changes(self, experiment: Experiment) -> list[str]:
        """Describe the user's files and model changes that `clear` would delete."""
        if not self.exists():
            return []
        changes, record = [*map(str, find_user_files(self.path, self._list_entries()))], self.read()
        change = not record.get("clearing") and describe_model_change(self.path, record, experiment)
        if change:
            changes.insert(0, f"the model {self.path / 'model'}, which has {change}")
        return changes

    @cluster.run_on_primary_process
    def clear(self) -> None:
        """Delete what a run writes. The caller has checked `list_user_changes`."""
        self.write({"clearing": True})  # First, so that a run that is killed here also restarts.
        _delete_paths(self._list_entries())
        self.write({})

    def _list_entries(self) -> list[Path]:
        paths = [self.path / name for name in ("model", "tensorboard", "config.yaml")]
        return [*paths, get_checkpoint_directory(self.path / "model"), *_list_outputs(self.path)]


@cluster.run_on_primary_process
def clear_outputs(directory: Path) -> None:
    """Delete the results, report, figures and stages in the `directory` of a run or a sweep."""
    _delete_paths(_list_outputs(directory))


@cluster.run_on_primary_process
def list_user_files_in_outputs(directory: Path) -> list[str]:
    """List the user's files that `clear_outputs` would delete from `directory`."""
    return [*map(str, find_user_files(directory, _list_outputs(directory)))]


def check_no_user_changes(user_changes: list[str]) -> None:
    """Raise InputError that names `user_changes`, if there are any."""
    if user_changes:
        raise InputError(
            f"Restarting would delete what no run wrote: {format_list(user_changes, 10)}. "
            "Nothing was deleted. Move or delete these yourself, or choose another --output."
        )


def _list_outputs(directory: Path) -> list[Path]:
    return [path for pattern in _OUTPUT_PATTERNS for path in sorted(directory.glob(pattern))]


def _compute_user_code_digests(method: str) -> dict[str, str]:
    """Hash the modules of a user-defined method and of its user-defined base classes."""
    return {
        cls.__module__: compute_source_digest(cls)
        for cls in (get_user_method_class(method).__mro__ if ":" in method else ())
        if cls.__module__.partition(".")[0] not in ("svcil_jax", "abc", "builtins")
    }


def _delete_paths(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def _list_differences(recorded: Record, current: Record) -> list[str]:
    old, new = recorded["config"], current["config"]
    # A key that is in only one config follows from a key that differs, or from changed code.
    changes = [f"{k} was {old[k]}, now {new[k]}" for k in new if k in old and old[k] != new[k]]
    if recorded["data"] != current["data"] and not any(c.startswith("data.") for c in changes):
        changes.append("the data has changed")
    if files := sorted({file for file, _ in recorded["code"].items() ^ current["code"].items()}):
        changes.append(f"the code has changed ({', '.join(files)})")
    return changes
