"""Experiments on generators, their reports, and `svcil sample`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY_GENERATOR_SETTINGS,
    build_generation_arguments,
    format_options,
    read_all_files,
    read_checksum,
    read_results,
    write_idx,
)
from PIL import Image

from svcil_jax import Generator
from svcil_jax.experiment import config_files
from svcil_jax.experiment.generation.protocol import plan_operations
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.experiment.run_directory import RunDirectory
from svcil_jax.main import main
from svcil_jax.reporting.generation import tables

RED, BLUE = (214, 39, 40), (31, 119, 180)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generation") / "run"
    assert main(build_generation_arguments(directory)) == 0
    return directory


@pytest.fixture
def learn_calls(monkeypatch):
    """Record each call of `learn`: its distinct labels, and its model's `learn.steps`."""
    calls, learn = [], Generator.learn

    def record_call(model, images, labels, **options):
        calls.append(("".join(np.unique(labels)), model.config.learn.steps))
        learn(model, images, labels, **options)

    monkeypatch.setattr(Generator, "learn", record_call)
    return calls


def find_framed_rows(path, color, row_count):
    """Return the indices of the rows of a sample grid whose right edge has `color`."""
    edge = np.asarray(Image.open(path))[:, -1]
    return [index for index, row in enumerate(np.split(edge, row_count)) if (row == color).all()]


def test_demo_replaces_digit_and_preserves_diversity(svcil, tmp_path, learn_calls):
    status, output, _ = svcil(
        "--config", "digits_generative", "--protocol.joint", "true", "--output", tmp_path
    )
    actual = read_results(tmp_path)
    assert status == 0
    assert f"{actual['new']:.3f}" in output
    assert [labels for labels, _ in learn_calls] == ["023456789", "1", "0123456789"]
    assert min(actual["retained"], actual["new"], actual["judge_accuracy"]) > 0.9
    assert actual["forgotten"] <= actual["surrogate_score"] + 0.02
    for role in "retained", "new":
        assert actual["recall"][role] > max(0.4, 0.8 * actual["joint_recall"][role])
        assert actual["neighbor_distance"][role] > 0.5 * actual["real_neighbor_distance"][role]
        assert actual["copy_fraction"][role] < 0.01


def test_docs_example_generates_requested_classes(tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs/generator.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(text.split("```python")[1].split("```")[0], namespace)
    train, samples = namespace["train"], namespace["samples"].reshape(-1, 1, 64)
    nearest = np.square(samples - train.images.reshape(-1, 64).astype(float)).sum(2).argmin(1)
    assert (train.labels[nearest] == np.repeat([0, 2], 20)).mean() > 0.9


def test_run_writes_results_samples_and_report(finished_run):
    actual = json.loads((finished_run / "results.json").read_text())
    assert {"forgotten", "retained", "new", "judge_accuracy", "seconds"} <= set(actual)
    classes = actual["tasks"][-1]["per_class"]
    assert actual["retained"] == pytest.approx(np.mean([classes[c]["score"] for c in "02345678"]))
    assert (actual["forgotten"], actual["new"]) == (classes["9"]["score"], classes["1"]["score"])
    grid = finished_run / "figures/samples.png"
    assert (find_framed_rows(grid, RED, 10), find_framed_rows(grid, BLUE, 10)) == ([9], [1])
    page = (finished_run / "report.html").read_text()
    assert f"{actual['new']:.3f}" in page
    assert "data:image/png" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="([^"]*)', page))


def test_run_is_reproducible_resumable_and_idempotent(svcil, finished_run, tmp_path):
    assert svcil("--config", finished_run / "config.yaml", "--output", tmp_path)[0] == 0
    assert read_checksum(tmp_path / "model") == read_checksum(finished_run / "model")
    directory = RunDirectory(tmp_path, "run")
    directory.save_progress(directory.read()["tasks"][:2])
    (tmp_path / "results.json").unlink()
    assert svcil(*build_generation_arguments(tmp_path))[0] == 0
    assert read_results(tmp_path) == read_results(finished_run)
    before = read_all_files(tmp_path)
    assert svcil(*build_generation_arguments(tmp_path))[0] == 0
    _, _, error = svcil(*build_generation_arguments(tmp_path), "--protocol.forget", 8)
    assert "protocol.forget was 9, now 8" in error
    assert "kind was generator" in svcil("--config", "digits", "--output", tmp_path)[2]
    assert read_all_files(tmp_path) == before


def test_fresh_preserves_user_files_in_figures_and_stages(svcil, finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    user_paths = [directory / "figures/custom.png", directory / "stages/notes.txt"]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user content")
    assert svcil(*build_generation_arguments(directory), "--fresh", "--protocol.forget", 8)[0] == 0
    assert [path.read_text() for path in user_paths] == ["user content", "user content"]
    assert find_framed_rows(directory / "figures/samples.png", RED, 10) == [8]


def test_sweep_runs_paper_protocol_and_equal_compute_control(svcil, tmp_path, learn_calls):
    sweep = {"sweep.forget.surrogate": ["none", "noise"], "sweep.protocol.forget": [1, 8, 9]}
    sweep |= {"sweep.protocol.equal_compute": [False, True], "method": "ewc"}
    status, _, error = svcil(*build_generation_arguments(tmp_path), *format_options(sweep))
    assert status == 0
    assert error.count("task 1: 300 of 300 steps come from a checkpoint") == 5
    assert learn_calls[1::2] == [
        *[(labels, steps) for labels in ("012345679", "012345678") for steps in (200, 1000)],
        *[(labels, 200) for labels in ("012345679", "012345678")],
    ]
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    baseline = runs["forget.surrogate=none,protocol.forget=9,protocol.equal_compute=False"]
    noise = runs["forget.surrogate=noise,protocol.forget=9"]
    assert noise["tasks"][1]["forgotten"] < noise["tasks"][0]["per_class"]["9"]["score"] / 2
    _, gains = tables.compute_gains(runs)["digits", "ewc"]
    assert gains[9, 1] == noise["new"] - baseline["new"]
    assert np.isfinite(gains).sum() == 2
    assert Image.open(tmp_path / "figures/gains-digits-ewc.png").format == "PNG"
    assert (tmp_path / "report.html").read_text().count("<img") == 1 + 6


def test_sweep_evaluates_identical_weights_at_each_temperature(svcil, tmp_path):
    sweep = {"protocol.sequence": ["learn 0 1"], "sweep.sample.temperature": [0.01, 1]}
    assert svcil(*build_generation_arguments(tmp_path), *format_options(sweep))[0] == 0
    low, high = (tmp_path / f"sample.temperature={value}" for value in (0.01, 1.0))
    assert read_checksum(low / "model") == read_checksum(high / "model")
    assert read_results(low)["recall"]["retained"] == 0
    assert read_results(high)["recall"]["retained"] > 0


def test_protocol_sequence_assigns_roles(svcil, tmp_path, learn_calls):
    sequence = "[learn 0 1, forget 0, learn 7, learn 0 4, forget 1]"
    assert svcil(*build_generation_arguments(tmp_path), "--protocol.sequence", sequence)[0] == 0
    assert [labels for labels, _ in learn_calls] == ["01", "7", "04"]
    per_class = read_results(tmp_path)["tasks"][-1]["per_class"]
    roles = {label: entry["role"] for label, entry in per_class.items()}
    assert roles == {"0": "new", "1": "forgotten", "4": "new", "7": "retained"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"protocol.forget": 1}, "are both 1"),
        ({"protocol.learn": 10}, "protocol.learn has class 10, but the last is 9"),
        ({"protocol.sequence": ["learn 0", "forget 1"]}, "forget class 1, which is not known"),
        ({"protocol.sequence": ["learn 0", "learn 0"]}, "known already"),
        ({"protocol.sequence": ["learn 0", "1"]}, "Write each entry like"),
        ({"protocol.sequence": []}, "Write each entry like"),
        (
            {"protocol.sequence": ["learn 0", "forget 0"], "forget.surrogate": "new_class"},
            "no class",
        ),
    ],
)
def test_run_refuses_invalid_protocol_before_writing(svcil, tmp_path, settings, message):
    status, _, error = svcil(
        *build_generation_arguments(tmp_path / "run"), *format_options(settings)
    )
    assert status == 2
    assert message in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name", [name for name in config_files.list_shipped_configs() if "mnist" in name]
)
def test_shipped_generator_config_runs_at_small_scale(svcil, tmp_path, name):
    write_idx(tmp_path / name.split("/")[0].replace("_", "-"))
    # The shapes of the other tests, so that no program is compiled.
    settings = TINY_GENERATOR_SETTINGS | {"vae.image_size": 8, "judge.samples": 5}
    settings |= {f"{section}.steps": 2 for section in ("pretrain", "learn", "forget", "judge")}
    if name.endswith(("paper", "pairs")):
        settings |= {
            "protocol.forget": 9,
            "protocol.learn": 1,
            "method": "ewc",
            "fisher.samples": 5,
        }
    if name.endswith("audit"):  # It needs more images, and is tested separately.
        settings["protocol.audit"] = False
    directory = tmp_path / "run"
    status, output, _ = svcil(
        "--config", name, "--data.root", tmp_path, "--output", directory, *format_options(settings)
    )
    assert status == 0
    assert "retained" in output
    assert (directory / "figures/table.png").exists() != name.endswith("sequence")


def test_cifar100_config_replaces_one_of_ten_classes_with_conv():
    config = plan_runs([config_files.read_config("cifar100/replace")], {})[""]
    first, _, last = plan_operations(config.protocol, 100)
    assert config.vae.architecture == "conv"
    assert (len(first.known), len(last.known), len(last.forgotten)) == (10, 10, 1)


def test_sample_writes_array_in_requested_order(svcil, finished_run, tmp_path):
    file = tmp_path / "new/a.NPY"
    status, output, _ = svcil("sample", finished_run / "model", 7, "--count", 3, 9, "--out", file)
    samples = np.load(file)
    assert (status, output, samples.shape, samples.dtype) == (0, "", (6, 8, 8, 1), np.uint8)
    np.testing.assert_array_equal(
        samples[:3], Generator.open(finished_run / "model").sample("7", 3)
    )
    assert np.abs(samples[3:] - 128.0).max() <= 6


def test_sample_grid_includes_forgotten_class_only_on_request(svcil, finished_run, tmp_path):
    grid = tmp_path / "a.png"
    assert svcil("sample", finished_run / "model", "--out", grid)[0] == 0
    assert Image.open(grid).height == 9 * 56
    assert not find_framed_rows(grid, RED, 9)
    assert svcil("sample", finished_run / "model", 9, 1, "--out", grid)[0] == 0
    assert find_framed_rows(grid, RED, 2) == [0]


def test_sample_writes_single_images_and_overwrites_nothing(svcil, finished_run, tmp_path):
    model_path, directory = (
        shutil.copytree(finished_run / "model", tmp_path / "m"),
        tmp_path / "a/b",
    )
    assert svcil("rename", model_path, 7, "../7")[0] == 0
    assert svcil("sample", model_path, "../7", 2, 2, "--count", 2, "--out", directory)[0] == 0
    names = [f"b/{name}/000{index}.png" for name in ("%2E.%2F7", "2") for index in (0, 1)]
    paths = sorted((tmp_path / "a").rglob("*.png"))
    assert paths == [tmp_path / "a" / name for name in names]
    expected = Generator.open(model_path).sample(["../7", "2"], 2)[..., 0]
    np.testing.assert_array_equal([np.asarray(Image.open(path)) for path in paths], expected)
    before = read_all_files(directory)
    assert "2 exists" in svcil("sample", model_path, 3, 2, "--out", directory)[2]
    assert read_all_files(directory) == before
    assert svcil("sample", model_path, 3, "--out", directory)[0] == 0
    assert len(list((directory / "3").iterdir())) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sample model 10 --out a.png", "no class '10'"),
        ("sample model --out a.jpg", "must end in .png or .npy"),
        ("sample model --out notes", "notes is a file"),
        ("sample model --count 0 --out a.png", "count must be"),
        ("sample model --count 9000 --out a.png", "too many for one picture"),
        ("sample . --out a.png", "holds no model"),
        ("sample classifier --out a.png", "holds a classifier, not a generator"),
        ("smaple model", "Did you mean sample"),
    ],
)
def test_sample_refuses_invalid_arguments(
    svcil, finished_run, tmp_path, monkeypatch, arguments, message
):
    shutil.copytree(finished_run / "model", tmp_path / "model")
    shutil.copytree(Path(__file__).parent / "stored/format-1/model", tmp_path / "classifier")
    (tmp_path / "a.png").write_text("user content")
    (tmp_path / "notes").touch()
    monkeypatch.chdir(tmp_path)
    status, _, error = svcil(*arguments.split())
    assert status == 2
    assert message in error
    assert (tmp_path / "a.png").read_text() == "user content"
