"""Backward compatibility with the files of earlier releases. Never regenerate tests/stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import load_model_arrays, make_images, select_classes
from safetensors.numpy import load_file, save_file

from svcil_jax import Classifier, Generator
from svcil_jax.classifier.task import ExemplarSet
from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.experiment.run_directory import RunDirectory
from svcil_jax.model import record

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"


def read_run_config(directory):
    return plan_runs([config_files.read_config(str(directory / "config.yaml"))], {})[""]


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / "run")


def test_format_1_classifier_keeps_accuracy(run_directory, digits):
    model = Classifier.open(run_directory / "model")
    results = json.loads((run_directory / "results.json").read_text())
    assert sorted(model.classes) == sorted(results["class_order"])
    assert model.memory_bytes == results["memory_bytes"]
    recalls = [
        np.mean(model.predict(digits.test.images[digits.test.labels == int(label)]) == label)
        for label in model.classes
    ]
    assert 100 * np.mean(recalls) == pytest.approx(results["last_accuracy"])


def test_format_1_classifier_learns_new_class(run_directory, digits):
    model = Classifier.open(run_directory / "model")
    images, _ = select_classes(digits.train, [1])
    model.learn(images, ["one"] * len(images))
    assert len(Classifier.open(run_directory / "model").classes) == 5
    # Migration maps format 1's svcil to svcil_paper with these settings.
    config = Classifier.open(run_directory / "model").config
    assert config.method == "svcil_paper"
    assert config.loss.balance is True
    assert config.svm.refit is True
    assert np.mean(model.predict(images) == "one") > 0.5


def test_format_1_run_keeps_tasks_and_config(run_directory):
    tasks = RunDirectory(run_directory, "run").read()["tasks"]
    assert [task["classes"] for task in tasks] == [2, 4]
    assert read_run_config(run_directory).memory.size == 40


def test_format_1_generator_keeps_samples_and_learns_new_class(tmp_path, digits):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "format-1-generator", tmp_path / "run")
    model = Generator.open(run_directory / "model")
    expected = np.load(run_directory / "samples.npy").astype(int)
    assert model.classes == ["0", "2"]
    assert model.forgotten == ["1"]
    assert np.abs(model.sample(["0", "1", "2"], 4) - expected).max() <= 1
    model.learn(select_classes(digits.train, [3]).images, ["three"] * 40)
    assert np.abs(model.sample(["0", "1", "2"], 4) - expected).mean() < 5
    assert RunDirectory(run_directory, "run").read()["tasks"][1]["move"] == "forget 1"
    assert read_run_config(run_directory).vae.hidden == (32, 32)


@pytest.fixture
def format_2_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "format-2", tmp_path / "format-2")


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_format_2_classifier_keeps_predictions_and_hashes(format_2_directory, name):
    model = Classifier.open(format_2_directory / name)
    answers = np.load(format_2_directory / "answers.npz")
    assert model.classes == ["cat", "dog", "猫"]
    np.testing.assert_allclose(model.predict_proba(answers["test"]), answers[name], atol=2e-3)
    assert not model.learn(answers["images"], answers["labels"], deduplicate=True)


def test_format_2_frozen_classifier_forgets_and_learns(format_2_directory):
    model = Classifier.open(format_2_directory / "frozen")
    model.forget("dog")
    model.learn(make_images("parrot", 4), ["parrot"] * 4)
    assert [model.predict(make_images(label, 1, 50))[0] for label in model.classes] == model.classes


def test_format_2_generator_keeps_samples_and_hashes(format_2_directory):
    model = Generator.open(format_2_directory / "generator")
    answers = np.load(format_2_directory / "answers.npz")
    assert model.classes == ["cat", "猫"]
    assert model.forgotten == ["dog"]
    assert abs(model.sample(count=2).astype(int) - answers["samples"]).max() <= 1
    assert not model.learn(answers["images"][:2], answers["labels"][:2], deduplicate=True)


def test_format_1_classifier_supports_info_and_rename(run_directory):
    before = Classifier.open(run_directory / "model")
    assert record.read_model_info(run_directory / "model")["memory_bytes"] == before.memory_bytes
    record.rename_class(run_directory / "model", before.classes[0], "first")
    after = Classifier.open(run_directory / "model")
    assert after.classes[0] == "first"
    assert after.checksum == before.checksum
    assert after.config == before.config


@pytest.mark.parametrize("method", ["icarl", "podnet", "pass", "ewc", "teen", "fecam", "ranpac"])
def test_format_3_baseline_keeps_predictions(tmp_path, digits, method):
    fixture_path = FIXTURE_DIRECTORY / "format-3"
    model = Classifier.open(shutil.copytree(fixture_path / method, tmp_path / "model"))
    expected = np.load(fixture_path / "answers.npz")[method]
    np.testing.assert_allclose(model.predict_proba(digits.test.images[:20]), expected, atol=5e-3)
    if method in ("teen", "fecam", "ranpac"):  # Every other method would compile a step.
        images, _ = select_classes(digits.train, [4])
        model.learn(images, ["4"] * len(images))
        assert len(model.classes) == 5
        assert "4" in model.predict(images)


def test_format_3_quantized_svcil_keeps_predictions_and_learns(tmp_path, digits):
    fixture_path = FIXTURE_DIRECTORY / "format-3"
    model = Classifier.open(shutil.copytree(fixture_path / "svcil", tmp_path / "model"))
    expected = np.load(fixture_path / "svcil-answers.npy")
    np.testing.assert_allclose(model.predict_proba(digits.test.images[:20]), expected, atol=5e-3)
    model.learn(select_classes(digits.train, [4]).images, ["4"] * 40)
    images, labels = select_classes(digits.test, range(5))
    assert np.mean(model.predict(images) == labels.astype(str)) > 0.8


@pytest.fixture
def format_3_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "format-3", tmp_path / "format-3")


def load_image_answers(directory):
    """Return the files that the format-3 models learned, and the models' recorded outputs."""
    answers = np.load(directory / "image-answers.npz")
    return [directory / "images" / name for name in answers["files"]], answers


@pytest.mark.parametrize("name", ["frozen", "frozen-vit", "frozen-resnet"])
def test_format_3_frozen_classifier_keeps_predictions_and_hashes(format_3_directory, name):
    paths, answers = load_image_answers(format_3_directory)
    model = Classifier.open(format_3_directory / name)
    np.testing.assert_allclose(model.predict_proba(paths), answers[name], atol=5e-3)
    assert model.learn(paths, answers["labels"]).repeated == len(paths)


@pytest.mark.parametrize(
    ("name", "file_name", "settings"),
    [
        ("frozen-vit", "preprocessor_config.json", {"rescale_factor": 0.5}),
        ("frozen-resnet", "config.json", {"global_pool": "max", "model_args": {"unknown": 1}}),
    ],
)
def test_stored_classifier_ignores_backbone_content_that_new_model_rejects(
    format_3_directory, tmp_path, name, file_name, settings
):
    backbone_path = format_3_directory / name / "svcil-backbone"
    settings_path, weights_path = backbone_path / file_name, backbone_path / "model.safetensors"
    original = json.loads(settings_path.read_text()) if settings_path.exists() else {}
    settings_path.write_text(json.dumps(original | settings))
    extra_tensors = {f"{prefix}extra.weight": np.ones(1, "f4") for prefix in ("", "vit.")}
    save_file(load_file(weights_path) | extra_tensors, tmp_path / "weights")
    shutil.move(tmp_path / "weights", weights_path)
    paths, answers = load_image_answers(format_3_directory)
    actual = Classifier.open(format_3_directory / name).predict_proba(paths)
    np.testing.assert_allclose(actual, answers[name], atol=5e-3)
    with pytest.raises(InputError, match="cannot be used"):
        Classifier.create(tmp_path / "new", {"backbone.name": str(backbone_path)})


def test_format_3_generator_keeps_samples_and_hashes(format_3_directory):
    paths, answers = load_image_answers(format_3_directory)
    model = Generator.open(format_3_directory / "generator")
    assert model.classes == ["cat", "猫"]
    assert model.forgotten == ["dog"]
    assert abs(model.sample(count=2).astype(int) - answers["samples"]).max() <= 1
    retained_mask = answers["labels"] != "dog"
    changes = model.learn(np.array(paths)[retained_mask], answers["labels"][retained_mask])
    assert changes.repeated == retained_mask.sum()


@pytest.fixture(params=["format-4", "format-5", "format-6", "format-7"])
def stored_directory(request, tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / request.param, tmp_path / request.param)


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_stored_classifier_keeps_predictions_and_hashes(stored_directory, name):
    paths, answers = load_image_answers(FIXTURE_DIRECTORY / "format-3")
    model = Classifier.open(stored_directory / name)
    expected = np.load(stored_directory / "answers.npz")[name]
    np.testing.assert_allclose(model.predict_proba(paths), expected, atol=5e-3)
    assert model.learn(paths, answers["labels"]).repeated == len(paths)


def test_stored_generator_keeps_samples(stored_directory):
    samples = Generator.open(stored_directory / "generator").sample(count=2)
    expected = np.load(stored_directory / "answers.npz")["samples"]
    assert abs(samples.astype(int) - expected).max() <= 1


def test_stored_run_is_reported(svcil, stored_directory, tmp_path):
    results = json.loads((stored_directory / "run/results.json").read_text())
    table = svcil("report", stored_directory / "run", "--out", tmp_path / "report.html")[1]
    assert f"{results['average_accuracy']:.1f}" in table


def test_format_5_tiles_keep_images_labels_and_hashes(tmp_path):
    path = shutil.copytree(FIXTURE_DIRECTORY / "format-5/replay", tmp_path / "model")
    answers = np.load(FIXTURE_DIRECTORY / "format-5/answers.npz")
    exemplars = ExemplarSet.from_arrays(load_model_arrays(path)["kept"])
    assert Classifier.open(path).config.memory.codec == "avif"
    assert abs(np.asarray(exemplars.images, int) - answers["exemplar_images"]).max() <= 1
    np.testing.assert_array_equal(exemplars.labels, answers["exemplar_labels"])
    np.testing.assert_array_equal(exemplars.compute_hashes(), answers["exemplar_hashes"])


def test_format_6_many_class_model_keeps_predictions_ids_and_threshold(tmp_path):
    fixture_path = FIXTURE_DIRECTORY / "format-6"
    model = Classifier.open(shutil.copytree(fixture_path / "embeddings", tmp_path / "model"))
    answers = np.load(fixture_path / "answers.npz")
    predictions = model.assess(answers["queries"])
    np.testing.assert_allclose(predictions.probabilities, answers["embeddings"], atol=5e-3)
    np.testing.assert_array_equal(np.equal(predictions.labels, None), answers["rejected_mask"])
    assert sorted(row["id"] for row in model.list_samples()) == sorted(answers["ids"])
    assert [entry["operation"] for entry in model.history] == ["learn", "calibrate"]


@pytest.mark.parametrize("method", ["der", "il2a", "praka", "fser", "cec", "cfscil"])
def test_format_6_baseline_keeps_predictions(tmp_path, digits, method):
    fixture_path = FIXTURE_DIRECTORY / "format-6"
    model = Classifier.open(shutil.copytree(fixture_path / method, tmp_path / "model"))
    expected = np.load(fixture_path / "answers.npz")[method]
    np.testing.assert_allclose(model.predict_proba(digits.test.images[:20]), expected, atol=5e-3)


def test_format_7_adapter_keeps_features_and_training_samples(tmp_path):
    fixture_path = FIXTURE_DIRECTORY / "format-7"
    paths, _ = load_image_answers(FIXTURE_DIRECTORY / "format-3")
    model = Classifier.open(shutil.copytree(fixture_path / "adapter", tmp_path / "model"))
    answers = np.load(fixture_path / "answers.npz")
    np.testing.assert_allclose(model.embed(paths), answers["adapter_features"], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(paths), answers["adapter"], atol=5e-3)
    with pytest.raises(InputError, match="adapter trained on those images"):
        model.forget("dog")
