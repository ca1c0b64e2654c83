"""Execution of several runs in one directory, with a common cache of training stages."""

from dataclasses import dataclass
from pathlib import Path

from svcil_jax.experiment import results, run_directory
from svcil_jax.experiment.planning import Runs
from svcil_jax.experiment.results import RESULTS_FILE_NAME, STALE_RUNS_KEY, ReportWriter, Results
from svcil_jax.experiment.runner import build_experiment, run_experiment
from svcil_jax.model.run_caches import STAGES_DIRECTORY
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.directory import ManagedDirectory, write_json


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The runs of a sweep. The constructor raises InputError if one of them would fail later.

    Attributes:
        runs: The config of each run, by the name of its subdirectory.
        path: The output directory.
        monitor: Receives notices and progress.
        write_report: Called for each run, and for the sweep once all runs have finished.
    """

    runs: Runs
    path: Path
    monitor: Monitor
    write_report: ReportWriter

    def __post_init__(self) -> None:
        for config in self.runs.values():
            build_experiment(config)

    def run_all(self, *, fresh: bool = False) -> dict[str, Results]:
        """Resume all runs, or restart them if `fresh`, and return their results by name."""
        directory = ManagedDirectory(self.path, "sweep")
        with directory.acquire_write_lock():
            if fresh:
                self._clear_runs(directory)
            self._register_runs(directory)
            results_by_name = self._execute_runs(list(self.runs))
            self._write_summary()
        return results_by_name

    def run_part(self, part_index: int, part_count: int) -> dict[str, Results]:
        """Execute every `part_count`th run from `part_index`, and return their results by name.

        Concurrent jobs execute the other parts. The last job to finish writes the summary.
        """
        directory = ManagedDirectory(self.path, "sweep")
        with directory.acquire_write_lock(wait=True):
            self._register_runs(directory)
        results_by_name = self._execute_runs(list(self.runs)[part_index::part_count])
        with directory.acquire_write_lock(wait=True):
            self._write_summary()
        return results_by_name

    def _clear_runs(self, directory: ManagedDirectory) -> None:
        """Clear all runs at the start, so that the same command without --fresh resumes."""
        children = [run_directory.RunDirectory(self.path / name, "run") for name in self.runs]
        user_changes = run_directory.list_user_files_in_outputs(self.path)
        for child, config in zip(children, self.runs.values(), strict=True):
            child.check_ownership()
            if child.exists():
                with child.acquire_write_lock():
                    user_changes += child.list_user_changes(build_experiment(config))
        run_directory.check_no_user_changes(user_changes)
        # Runs that this command does not name remain on disk, but are no longer part of the sweep.
        directory.write({STALE_RUNS_KEY: [p.name for p in results.list_run_directories(self.path)]})
        run_directory.clear_outputs(self.path)
        for child in children:
            with child.acquire_write_lock():
                child.clear()

    def _register_runs(self, directory: ManagedDirectory) -> None:
        record = directory.read() if directory.exists() else {}
        stale_names = [name for name in record.get(STALE_RUNS_KEY, []) if name not in self.runs]
        planned_names = [*dict.fromkeys([*record.get(results.PLANNED_RUNS_KEY, []), *self.runs])]
        directory.write({STALE_RUNS_KEY: stale_names, results.PLANNED_RUNS_KEY: planned_names})

    def _execute_runs(self, names: list[str]) -> dict[str, Results]:
        results_by_name, cache = {}, self.path / STAGES_DIRECTORY
        for number, name in enumerate(names, start=1):
            self.monitor.notice(f"Run {number} of {len(names)}: {name}")
            config, path = self.runs[name], self.path / name
            results_by_name[name] = run_experiment(
                config, path, self.monitor, self.write_report, cache_directory=cache
            )
        return results_by_name

    @cluster.run_on_primary_process
    def _write_summary(self) -> None:
        if all((self.path / name / RESULTS_FILE_NAME).exists() for name in self.runs):
            runs = [results.read_run(self.path / name, name) for name in self.runs]
            self.write_report(self.path, runs)
            write_json(self.path / RESULTS_FILE_NAME, {"runs": {r.name: r.results for r in runs}})
