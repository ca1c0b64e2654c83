"""What `--fresh`, `forget` and `svcil report` delete, replace and disclose in a run."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import read_all_files

from svcil_jax.errors import InputError
from svcil_jax.experiment.results import find_finished_runs
from svcil_jax.experiment.run_directory import RunDirectory
from svcil_jax.experiment.sweep import Sweep
from svcil_jax.model import record
from svcil_jax.model.run_caches import clear_run_caches, preserve_run_caches
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.storage.directory import ManagedDirectory

STORED_DIRECTORY = Path(__file__).parent / "stored"
STAGE = f"stages/{'a' * 32}"
EXPERIMENT = SimpleNamespace(
    dataset=SimpleNamespace(names=list("0123456789")), get_labels_after=lambda task_count: set()
)
FRESH_ARGUMENTS = ["--config", "digits", "--fresh", "--output"]


@pytest.fixture(params=["format-1", "format-1-generator"])
def stored_run(request, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / request.param, tmp_path / "run")


@pytest.fixture
def stored_sweep(tmp_path):
    for name in ("seed=0", "seed=1"):
        shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "sweep" / name)
    ManagedDirectory(tmp_path / "sweep", "sweep").write({})
    return tmp_path / "sweep"


def write_file(path, text="user content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def list_changes(run_directory):
    return RunDirectory(run_directory, "run").list_user_changes(EXPERIMENT)


def get_classes(run_directory):
    return record.get_model_store(run_directory / "model").read()["classes"]


def append_operation(run_directory):
    """Record a `learn` of more images of the same classes."""
    path = run_directory / "model/svcil-model.json"
    model_record = json.loads(path.read_text())
    model_record["history"].append(model_record["history"][-1])
    path.write_text(json.dumps(model_record))


def snapshot_without_locks(directory):
    return {
        path: data for path, data in read_all_files(directory).items() if path.name != ".svcil-lock"
    }


@pytest.mark.parametrize("is_finished", [True, False])
def test_user_changes_are_empty_for_unchanged_stored_run(stored_run, is_finished):
    if not is_finished:
        (stored_run / "results.json").unlink()
    assert list_changes(stored_run) == []


@pytest.mark.parametrize("is_finished", [True, False])
def test_user_changes_name_renamed_class(stored_run, is_finished):
    if not is_finished:
        (stored_run / "results.json").unlink()
    record.rename_class(stored_run / "model", get_classes(stored_run)[0], "hound")
    assert "renamed classes (hound)" in list_changes(stored_run)[0]


def test_user_changes_include_swapped_labels(stored_run):
    directory, labels = RunDirectory(stored_run, "run"), get_classes(stored_run)
    directory.save_progress(directory.read()["tasks"], labels)
    for old, new in (labels[0], "x"), (labels[1], labels[0]), ("x", labels[1]):
        record.rename_class(stored_run / "model", old, new)
    assert "renamed classes" in list_changes(stored_run)[0]


@pytest.mark.parametrize("is_finished", [True, False])
def test_user_changes_include_extra_operation(stored_run, is_finished):
    if not is_finished:
        (stored_run / "results.json").unlink()
    append_operation(stored_run)
    assert "a learn or forget" in list_changes(stored_run)[0]


def test_user_changes_exclude_unmeasured_task(stored_run):
    (stored_run / "results.json").unlink()
    RunDirectory(stored_run, "run").start_task(set(get_classes(stored_run)))
    append_operation(stored_run)
    assert list_changes(stored_run) == []


@pytest.mark.parametrize(
    "name",
    [
        "model/notes.txt",
        "model/arrays-9/notes.txt",
        "model/svcil-backbone/LICENSE",
        "model.svcil-checkpoints/notes.txt",
        "tensorboard/plots/loss.png",
        f"{STAGE}/notes.txt",
    ],
)
def test_user_changes_name_user_file(stored_run, name):
    path = write_file(stored_run / name)
    assert list_changes(stored_run) == [str(path)]


def test_clear_keeps_user_figure_with_similar_name(stored_run):
    path = write_file(stored_run / "figures/gains-custom.png")
    RunDirectory(stored_run, "run").clear()
    assert path.exists()


def test_fresh_refuses_changed_model_and_deletes_nothing(svcil, stored_run):
    append_operation(stored_run)
    before = snapshot_without_locks(stored_run)
    status, _, error = svcil(*FRESH_ARGUMENTS, stored_run)
    assert status == 2
    assert str(stored_run / "model") in error
    assert snapshot_without_locks(stored_run) == before


def test_fresh_sweep_checks_all_runs_first(svcil, stored_sweep):
    path = write_file(stored_sweep / "seed=1/model/notes.txt")
    before = snapshot_without_locks(stored_sweep)
    assert str(path) in svcil(*FRESH_ARGUMENTS, stored_sweep, "--sweep.seed", "[0, 1]")[2]
    assert snapshot_without_locks(stored_sweep) == before


def test_fresh_sweep_excludes_stale_run_until_named_again(svcil, stored_sweep, monkeypatch):
    monkeypatch.setattr(Sweep, "_execute_runs", lambda *arguments: {})
    monkeypatch.setattr(Sweep, "_write_summary", lambda *arguments: None)
    svcil(*FRESH_ARGUMENTS, stored_sweep, "--sweep.seed", "[0]")
    with pytest.raises(InputError, match="no finished run"):
        find_finished_runs([stored_sweep], NULL_MONITOR)
    svcil("--config", "digits", "--output", stored_sweep, "--sweep.seed", "[0, 1]")
    runs = find_finished_runs([stored_sweep], NULL_MONITOR)
    assert [run.directory.name for run in runs] == ["seed=1"]


def write_caches(directory):
    return [
        write_file(directory / STAGE / "svcil-checkpoint.json"),
        write_file(directory / "figures/samples.png"),
        write_file(directory / "report.html", "<h2>Images in memory</h2>"),
    ]


def test_clear_run_caches_deletes_only_caches_of_run_and_sweep(stored_sweep):
    write_file(stored_sweep / "stages/notes.txt")
    write_caches(stored_sweep / "seed=1")
    expected = read_all_files(stored_sweep)
    write_caches(stored_sweep)
    write_caches(stored_sweep / "seed=0")
    clear_run_caches(stored_sweep / "seed=0/model")
    assert read_all_files(stored_sweep) == expected


def test_clear_run_caches_keeps_report_without_images(stored_run):
    path = write_file(stored_run / "report.html", "<h2>Results</h2>")
    clear_run_caches(stored_run / "model")
    assert path.exists()


def test_clear_run_caches_ignores_model_outside_run(tmp_path):
    paths = write_caches(tmp_path)
    clear_run_caches(tmp_path / "model")
    assert all(path.exists() for path in paths)


def test_clear_run_caches_ignores_task_of_running_experiment(stored_run):
    paths = write_caches(stored_run)
    with preserve_run_caches():
        clear_run_caches(stored_run / "model")
    assert all(path.exists() for path in paths)


def test_report_embeds_training_images_only_on_request(svcil, stored_sweep):
    run_directory = stored_sweep / "seed=0"
    page = run_directory / "report.html"
    svcil("report", run_directory, "--out", page)
    assert "Images in memory" not in page.read_text()
    svcil("report", run_directory, "--out", page, "--include-images")
    assert "Images in memory" in page.read_text()
    clear_run_caches(run_directory / "model")
    assert not page.exists()


def test_report_refuses_to_replace_other_page(svcil, stored_run, tmp_path):
    page = write_file(tmp_path / "index.html")
    assert "not a svcil report" in svcil("report", stored_run, "--out", page)[2]
    assert page.read_text() == "user content"
