"""Execution of one run: apply each task to the model, evaluate it, and record the progress."""

from functools import lru_cache
from pathlib import Path

from svcil_jax.data.datasets import load_dataset
from svcil_jax.errors import InputError
from svcil_jax.experiment.base import Experiment
from svcil_jax.experiment.config import ExperimentConfig, GenerationConfig
from svcil_jax.experiment.costs import measure_task_costs, summarize_costs
from svcil_jax.experiment.results import RESULTS_FILE_NAME, ReportWriter, Results, read_run
from svcil_jax.experiment.run_directory import RunDirectory, check_no_user_changes
from svcil_jax.experiment.tensorboard import log_to_tensorboard
from svcil_jax.model.base import Model
from svcil_jax.model.run_caches import STAGES_DIRECTORY, preserve_run_caches
from svcil_jax.runtime import cluster
from svcil_jax.runtime.compile_time import get_compile_seconds
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.directory import ManagedDirectory, write_json

_load_cached_dataset = lru_cache(maxsize=1)(load_dataset)


def build_experiment(config: ExperimentConfig) -> Experiment:
    """Load the data of `config` and build its experiment. Raise InputError if a task would fail."""
    # The imports are lazy, so that neither kind pays for the other's.
    if isinstance(config, GenerationConfig):
        from svcil_jax.experiment.generation.experiment import GenerationExperiment

        return GenerationExperiment(config, _load_cached_dataset(config.data))
    from svcil_jax.experiment.classification.experiment import ClassificationExperiment

    return ClassificationExperiment(config, _load_cached_dataset(config.data))


def run_experiment(
    config: ExperimentConfig,
    output_directory: Path,
    monitor: Monitor,
    write_report: ReportWriter,
    *,
    fresh: bool = False,
    cache_directory: Path | None = None,
) -> Results:
    """Run an experiment, or resume it after its last completed task.

    Args:
        config: The config of the run.
        output_directory: Receives the model, the logs and the results.
        monitor: Receives notices and progress.
        write_report: Called before results.json is first written.
        fresh: Whether to delete the previous run in `output_directory` first.
        cache_directory: Holds the stages that the runs of a sweep have in common.

    Returns:
        The content of results.json.

    Raises:
        InputError: If the config or the data is invalid, or `output_directory` holds a different
            run or a user's changes.
    """
    experiment, directory = build_experiment(config), RunDirectory(output_directory, "run")
    evaluation_cache = cache_directory or output_directory / STAGES_DIRECTORY
    with directory.acquire_write_lock(), preserve_run_caches():
        if fresh:
            check_no_user_changes(directory.list_user_changes(experiment))
            directory.clear()
        tasks = directory.start_run(experiment)
        if len(tasks) < experiment.task_count:
            model = _open_model(experiment, model_path := output_directory / "model", len(tasks))
            with log_to_tensorboard(output_directory / "tensorboard", monitor) as monitor:
                for task in range(len(tasks), experiment.task_count):
                    if len(model.history) == task:
                        directory.start_task(experiment.get_labels_after(task + 1))
                        earlier_compile_seconds = get_compile_seconds()
                        experiment.run_task(model, task, monitor, cache_directory)
                        directory.save_compile_time(get_compile_seconds() - earlier_compile_seconds)
                    metrics = experiment.evaluate(model, task, monitor, evaluation_cache)
                    costs = measure_task_costs(model, model_path, directory.read_compile_time())
                    entry = model.history[task]
                    entry.pop("date", None)  # Results must be reproducible.
                    tasks.append(entry | metrics | costs)
                    directory.save_progress(tasks, model.classes)
        results = {"kind": config.kind, "method": config.method} | experiment.summarize_tasks(tasks)
        results |= summarize_costs(tasks)
        results["tasks"] = results.pop("tasks")  # The longest entry goes last.
        _write_outputs(output_directory, results, write_report)
    return results


@cluster.run_on_primary_process
def _write_outputs(directory: Path, results: Results, write_report: ReportWriter) -> None:
    # results.json is written last, so it marks a run as complete.
    if not (directory / RESULTS_FILE_NAME).exists():
        write_report(directory, [read_run(directory, "", results)])
    write_json(directory / RESULTS_FILE_NAME, results)


def _open_model(experiment: Experiment, path: Path, completed_count: int) -> Model:
    if ManagedDirectory(path, "model").exists():
        model = experiment.model_class.open(path)
    else:
        model = experiment.model_class.create(path, experiment.model_settings)
    # The model is one task ahead if the run was killed between a task and its evaluation.
    is_in_sync = (operation_count := len(model.history)) in (completed_count, completed_count + 1)
    if not is_in_sync or set(model.classes) != experiment.get_labels_after(operation_count):
        raise InputError(
            f"{path.parent} has a model that is not the one which the run left. Choose another "
            f"--output, or move {path} elsewhere and pass --fresh."
        )
    return model
