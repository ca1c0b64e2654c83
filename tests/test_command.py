"""Argument parsing, and `svcil --config` from its arguments to its output directory."""

import json
import re
import shutil
from pathlib import Path

import helpers
import pytest
import yaml
from helpers import (
    NO_ATTENTION_SETTINGS,
    build_classification_arguments,
    format_options,
    read_all_files,
    read_checksum,
    read_results,
)

from svcil_jax import Classifier
from svcil_jax.cli.arguments import parse_arguments
from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files, run_directory, runner
from svcil_jax.main import main

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# The protocols of t10 and t20, their only difference from t5, have separate tests. So does the
# audit of `forget`, which needs more images, and the generator of `replace`.
CLASSIFIER_CONFIGS = [
    name
    for name in config_files.list_shipped_configs()
    if re.fullmatch(r"(cifar100|tiny).*(?<!t10|t20)(?<!b0_t5)(?<!forget)(?<!replace)", name)
]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference") / "run"
    assert main(build_classification_arguments(directory)) == 0
    return directory


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("predict m a --top 2 b", {"command": "predict", "paths": ["a", "b"], "top": 2}),
        ("sample m --out o.png a --count 3 b", {"classes": ["a", "b"], "count": 3}),
        ("sample m --out o.png", {"classes": []}),
        ("report a --format csv b", {"runs": [Path("a"), Path("b")], "out": Path("report.html")}),
        ("forget m -y -- -a b", {"classes": ["-a", "b"], "yes": True}),
        ("rename m -- -a -b", {"old": "-a", "new": "-b"}),
        ("audit m --json a i", {"label": "a", "images": Path("i"), "json": True}),
        ("export m o --method a:B", {"method": "a:B"}),
        ("learn --seed 1 m --replace i", {"images": Path("i"), "overrides": {"seed": "1"}}),
        ("learn m i --method icarl", {"method": None, "overrides": {"method": "icarl"}}),
        ("--config a --config=b", {"command": "experiment", "config": ["a", "b"]}),
        ("--own.x=-1 --config a", {"overrides": {"own.x": "-1"}}),
    ],
)
def test_parse_accepts_command_line(command, expected):
    actual = vars(parse_arguments(command.split()))
    assert {name: actual[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Name a command"),
        ("lern m i", "Did you mean learn, or --config lern"),
        ("experiment --config digits", "Unknown command experiment"),
        ("learn m i --sweep.seed [0]", "Unknown key sweep.seed"),
    ],
)
def test_parse_rejects_unknown_command_or_key(command, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(command.split())


@pytest.mark.parametrize("command", ["forget m a --images b c", "info m --js"])
def test_parse_rejects_extra_argument(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(command.split())
    assert f"unrecognized arguments: {command.split()[-1]}" in capsys.readouterr().err


def test_digits_config_reaches_90_percent(svcil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = svcil("--config", "digits")
    assert status == 0
    metrics = json.loads((tmp_path / "runs/digits-svcil/results.json").read_text())
    assert metrics["last_accuracy"] >= 90
    assert [task["classes"] for task in metrics["tasks"]] == [2, 4, 6, 8, 10]
    assert f"{metrics['average_accuracy']:.2f}" in stdout
    assert "task 5 of 5" in stderr


def run_docs_example(page, index):
    """Execute the Python block `index` of `page`, and return its variables."""
    blocks = re.findall("```python(.*?)```", (DOCS_DIRECTORY / page).read_text("utf-8"), re.DOTALL)
    exec(blocks[index], variables := {})
    return variables


def test_docs_training_example_is_accurate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_docs_example("python.md", 1)
    assert (variables["predicted"] == variables["test"].labels).mean() > 0.9


def test_docs_svm_example_is_accurate():
    variables = run_docs_example("svm.md", 0)
    assert (variables["predicted"] == variables["y"][1::2]).mean() > 0.9


def test_release_0_5_readme_example_runs_unchanged():
    x, y, _ = helpers.make_blobs([9, 9])
    exec(
        'from svcil_jax import SVC\nSVC(C=10, gamma="scale").fit(x, y).predict(x)', {"x": x, "y": y}
    )


def test_run_writes_results_model_config_report_and_events(reference_run):
    metrics = json.loads((reference_run / "results.json").read_text())
    assert {"average_accuracy", "last_accuracy", "forgetting", "memory_bytes"} <= set(metrics)
    assert all({"classes", "accuracy", "seconds"} <= set(task) for task in metrics["tasks"])
    assert metrics["seconds"] == sum(task["seconds"] for task in metrics["tasks"])
    assert metrics["memory_bytes"] == metrics["tasks"][-1]["memory_bytes"]
    model = Classifier.open(reference_run / "model")
    assert model.memory_bytes == metrics["memory_bytes"]
    assert len(model.classes) == 6
    assert yaml.safe_load((reference_run / "config.yaml").read_text())["svm"]["refit"] is True
    report = (reference_run / "report.html").read_text()
    assert f"<td>{metrics['last_accuracy']:.2f}</td>" in report
    assert report.count("<img") == 3
    (event_file,) = (reference_run / "tensorboard").iterdir()
    assert b"task_2/kd" in event_file.read_bytes()
    assert b"run/accuracy" in event_file.read_bytes()


def test_saved_config_reproduces_run(svcil, reference_run, tmp_path):
    assert svcil("--config", reference_run / "config.yaml", "--output", tmp_path)[0] == 0
    assert read_results(tmp_path) == read_results(reference_run)
    assert read_checksum(tmp_path / "model") == read_checksum(reference_run / "model")


def test_finished_run_only_prints_results(svcil, run_copy):
    original = read_all_files(run_copy)
    status, stdout, _ = svcil(*build_classification_arguments(run_copy))
    assert status == 0
    assert "AVG" in stdout
    assert read_all_files(run_copy) == original


def test_resume_rejects_changed_config(svcil, run_copy):
    original = read_all_files(run_copy)
    status, stdout, stderr = svcil(*build_classification_arguments(run_copy), "--seed", 4)
    assert status == 2
    assert stdout == ""
    assert "seed was 0, now 4" in stderr
    assert "--fresh" in stderr
    assert read_all_files(run_copy) == original
    assert svcil(*build_classification_arguments(run_copy), "--train.checkpoint_seconds", 5)[0] == 0


def test_resume_rejects_changed_data(svcil, run_copy, monkeypatch):
    def load_modified_dataset(config):
        dataset = runner.load_dataset(config)
        dataset.train.images[0, 0, 0] += 1
        return dataset

    monkeypatch.setattr(runner, "_load_cached_dataset", load_modified_dataset)
    assert "the data has changed" in svcil(*build_classification_arguments(run_copy))[2]


def test_resume_rejects_changed_code(svcil, run_copy, monkeypatch):
    digests = run_directory.compute_code_digests()
    assert {"classifier/methods/svcil.py", "generator/methods/aligned.py"} <= set(digests)
    modified = digests | {"classifier/methods/svcil.py": ""}
    monkeypatch.setattr(run_directory, "compute_code_digests", lambda: modified)
    assert (
        "code has changed (classifier/methods/svcil.py)"
        in svcil(*build_classification_arguments(run_copy))[2]
    )


def test_fresh_restarts_run_and_preserves_user_files(svcil, run_copy, reference_run):
    (run_copy / "notes.txt").write_text("user data")
    assert svcil(*build_classification_arguments(run_copy), "--fresh", "--protocol.base", 7)[0] == 2
    assert read_results(run_copy) == read_results(reference_run)
    assert svcil(*build_classification_arguments(run_copy), "--fresh", "--seed", 4)[0] == 0
    assert read_checksum(run_copy / "model") != read_checksum(reference_run / "model")
    assert (run_copy / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("options", [[], ["--fresh"], ["--sweep.seed", "[0, 1]", "--fresh"]])
def test_run_rejects_unrelated_directory(svcil, tmp_path, options):
    (tmp_path / "results.json").write_text("user data")
    status, _, stderr = svcil(*build_classification_arguments(tmp_path), *options)
    assert status == 2
    assert "neither empty nor" in stderr
    assert read_all_files(tmp_path) == {tmp_path / "results.json": b"user data"}


def test_run_resumes_between_training_and_evaluation(svcil, run_copy, reference_run):
    directory = run_directory.RunDirectory(run_copy, "run")
    directory.save_progress(directory.read()["tasks"][:2])
    assert svcil(*build_classification_arguments(run_copy))[0] == 0
    assert read_results(run_copy) == read_results(reference_run)
    directory.save_progress(directory.read()["tasks"][:2])
    shutil.rmtree(run_copy / "model")
    assert "not the one which the run left" in svcil(*build_classification_arguments(run_copy))[2]


def test_run_rejects_memory_too_small_for_later_task(svcil, tmp_path):
    status, _, stderr = svcil(*build_classification_arguments(tmp_path / "run"), "--memory.size", 5)
    assert status == 2
    assert "smallest cap that works is 6" in stderr
    assert not (tmp_path / "run").exists()


def test_run_reports_nan_without_traceback(svcil, tmp_path):
    arguments = build_classification_arguments(tmp_path)
    arguments[arguments.index("--train.learning_rate") + 1] = "1e30"
    status, _, stderr = svcil(*arguments)
    assert status == 1
    assert "task 1, at step" in stderr


def test_sweep_trains_base_task_once_with_same_results(svcil, reference_run, tmp_path):
    sweep = [*build_classification_arguments(tmp_path), "--sweep.method", "[finetune, svcil]"]
    status, stdout, stderr = svcil(*sweep)
    assert status == 0
    assert "method=finetune" in stdout
    assert stderr.count("come from a checkpoint") == 1
    assert len(list((tmp_path / "stages").iterdir())) == 1
    assert read_checksum(tmp_path / "method=svcil/model") == read_checksum(reference_run / "model")
    finetune_forgetting = read_results(tmp_path / "method=finetune")["forgetting"]
    assert finetune_forgetting > read_results(reference_run)["forgetting"]
    assert len(json.loads((tmp_path / "results.json").read_text())["runs"]) == 2
    assert "<td>finetune</td>" in (tmp_path / "report.html").read_text()
    assert svcil(*sweep, "--seed", 1)[0] == 2
    assert svcil(*sweep, "--seed", 1, "--fresh")[0] == 0


@pytest.mark.parametrize("name", CLASSIFIER_CONFIGS)
def test_bundled_classifier_config_runs_at_small_scale(svcil, tmp_path, backbone_directory, name):
    (helpers.write_cifar100 if "cifar" in name else helpers.write_tiny_imagenet)(tmp_path)
    settings = {"protocol.classes": 4, "protocol.base": 2, "protocol.increment": 2}
    if "pretrained" in name:
        settings |= {"backbone.name": str(backbone_directory), "backbone.image_size": 16}
    else:
        settings |= {"train.max_steps": 2, "train.batch_size": 4, "backbone.width": 4}
        settings |= {"backbone.name": "resnet10", "train.decay": "steps", **NO_ATTENTION_SETTINGS}
        # The CIFAR configs share their compiled steps, which have every augmentation.
        strength = 0.5 if "cifar" in name else 0
        kinds = "trivial", "cutmix", "rotate", "permute"
        settings |= {f"augment.{kind}": strength for kind in kinds}
        settings["augment.cutout"] = int(16 * strength)
    command = ["--config", name, "--data.root", tmp_path, "--output", tmp_path / "run"]
    assert svcil(*command, *format_options(settings))[0] == 0
    assert [task["classes"] for task in read_results(tmp_path / "run")["tasks"]] == [2, 4]
