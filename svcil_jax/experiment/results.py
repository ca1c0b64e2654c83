"""Reading the results of finished runs and sweeps."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from svcil_jax.config.fields import Settings
from svcil_jax.errors import InputError, format_list
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.directory import ManagedDirectory, Record
from svcil_jax.storage.migrations import migrate_results

type Results = Record  # the content of results.json, or a part of it (docs/outputs.md)
# Writes the report of the runs into the directory of a run or a sweep.
type ReportWriter = Callable[[Path, Sequence[FinishedRun]], None]

RESULTS_FILE_NAME = "results.json"
STALE_RUNS_KEY = "stale_runs"  # in a sweep's record: the runs from before its latest --fresh
PLANNED_RUNS_KEY = "planned_runs"  # likewise: the runs that any command has named since then
_MAX_LISTED_RUN_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
    """The inputs and results of a run.

    Attributes:
        name: Its name in reports.
        directory: Its output directory.
        settings: The keys that had an effect on its results, with their values.
        data_digest: A hash of its images and labels.
        results: The content of its results.json.
    """

    name: str
    directory: Path
    settings: Settings
    data_digest: str
    results: Results


def read_run(directory: Path, name: str, results: Results | None = None) -> FinishedRun:
    """Read a finished run.

    Args:
        directory: Its output directory.
        name: Its name in reports.
        results: Its results, if results.json is not written yet.

    Returns:
        The run, with its results in the current format.

    Raises:
        InputError: If its record or its results are corrupt.
    """
    run_directory = ManagedDirectory(directory, "run")
    record = run_directory.read()
    try:
        results = results or json.loads((directory / RESULTS_FILE_NAME).read_bytes())
        results = migrate_results(results) | {"tasks": results["tasks"]}  # "tasks" is required.
        settings, digest = record["inputs"]["config"], record["inputs"]["data"]
    except ValueError, KeyError, TypeError:
        raise run_directory.build_corruption_error(f"{RESULTS_FILE_NAME} is invalid") from None
    return FinishedRun(
        name=name, directory=directory, settings=settings, data_digest=digest, results=results
    )


@cluster.run_on_primary_process
def list_run_directories(sweep_path: Path) -> list[Path]:
    """List the runs inside the sweep at `sweep_path`, including stale and unfinished ones."""
    return [path for path in sorted(sweep_path.iterdir()) if ManagedDirectory(path, "run").exists()]


def describe_missing_runs(paths: Iterable[Path]) -> list[str]:
    """Return a sentence for each incomplete sweep and each unfinished run among `paths`."""
    descriptions = []
    for path in {path.resolve(): path for path in paths}.values():
        if (sweep := ManagedDirectory(path, "sweep")).exists():
            record = sweep.read()
            planned_names = record.get(PLANNED_RUNS_KEY, [])
            names = dict.fromkeys([*planned_names, *(p.name for p in list_run_directories(path))])
            current = [name for name in names if name not in record.get(STALE_RUNS_KEY, [])]
            missing = [name for name in current if not (path / name / RESULTS_FILE_NAME).exists()]
            if missing:
                descriptions.append(
                    f"The sweep {path} is incomplete. Of its {len(current)} runs, these have not "
                    f"finished and are missing: {format_list(missing, _MAX_LISTED_RUN_COUNT)}."
                )
            elif not (planned_names or (path / RESULTS_FILE_NAME).exists()):
                # Formats 1 to 5 do not record the runs that have not started.
                descriptions.append(f"The sweep {path} is incomplete: some runs have not started.")
        elif ManagedDirectory(path, "run").exists() and not (path / RESULTS_FILE_NAME).exists():
            descriptions.append(f"The run {path} has not finished, and is missing.")
    return descriptions


def find_finished_runs(paths: Iterable[Path], monitor: Monitor) -> list[FinishedRun]:
    """Read the finished runs among runs and sweeps.

    Args:
        paths: Output directories of experiments.
        monitor: Receives a notice for each stale run.

    Returns:
        The runs, without duplicates.

    Raises:
        InputError: If a path is neither a run nor a sweep, no run has finished, or the runs are
            of both classifiers and generators.
    """
    directories: dict[Path, Path] = {}
    for path in paths:
        if (sweep := ManagedDirectory(path, "sweep")).exists():
            stale_names = sweep.read().get(STALE_RUNS_KEY, [])
            for directory in list_run_directories(path):
                if directory.name in stale_names:
                    monitor.notice(f"{directory} predates the sweep's --fresh, and is skipped.")
                else:
                    directories[directory.resolve()] = directory
        elif ManagedDirectory(path, "run").exists():
            directories[path.resolve()] = path
        else:
            raise InputError(f"{path} is neither a run nor a sweep. Pass an experiment's --output.")
    finished = [path for path in directories.values() if (path / RESULTS_FILE_NAME).exists()]
    runs = [read_run(directory, str(directory)) for directory in finished]
    if not runs:
        raise InputError("There is no finished run to report on.")
    if len({run.results["kind"] for run in runs}) > 1:
        raise InputError("The runs mix classifiers and generators. Report each kind separately.")
    return runs
