"""`learn`, `forget`, `rename`, `predict`, `evaluate` and `info`, on directories of images."""

import csv
import io
import json
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY_GENERATOR_SETTINGS,
    format_options,
    make_images,
    read_all_files,
    read_results,
    write_class_images,
)
from PIL import Image

from svcil_jax import Classifier, Generator
from svcil_jax.config.fields import flatten_tree
from svcil_jax.errors import InputError
from svcil_jax.experiment import runner
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.storage.store import Store

LABELS = ["cat", "dog", "hamster"]
TEST_IMAGES = np.concatenate([make_images(label, 4, start=50) for label in [*LABELS, "parrot"]])


@pytest.fixture(scope="module")
def reference_directory(backbone_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    model = Classifier.create(directory / "model", {"backbone.name": backbone_directory})
    model.learn(write_class_images(directory / "photos", LABELS))
    return directory


@pytest.fixture
def model_path(reference_directory, tmp_path):
    return shutil.copytree(reference_directory / "model", tmp_path / "model")


@pytest.fixture
def image_directory(reference_directory, tmp_path):
    return shutil.copytree(reference_directory / "photos", tmp_path / "photos")


@pytest.fixture
def train_model(backbone_directory, tmp_path):
    """Return a function that trains a new model on a directory, and returns the model's path."""

    def train(directory):
        Classifier.create(tmp_path / "expected", {"backbone.name": backbone_directory}).learn(
            directory
        )
        return tmp_path / "expected"

    return train


@pytest.fixture
def backbone_batch_sizes(monkeypatch):
    """Record the size of each batch whose features the backbone computes."""
    compute_features, batch_sizes = PretrainedBackbone.compute_features, []

    def record_batch(self, images):
        batch_sizes.append(len(images))
        return compute_features(self, images)

    monkeypatch.setattr(PretrainedBackbone, "compute_features", record_batch)
    return batch_sizes


def load_arrays(path):
    return flatten_tree(Store(path, "model").load()[1], "/")


def assert_same_model(actual_path, expected_path):
    actual, expected = load_arrays(actual_path), load_arrays(expected_path)
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        assert array.shape == expected[name].shape
        if array.dtype.kind != "f":
            np.testing.assert_array_equal(array, expected[name])
    np.testing.assert_allclose(
        Classifier.open(actual_path).predict_proba(TEST_IMAGES),
        Classifier.open(expected_path).predict_proba(TEST_IMAGES),
        atol=5e-3,
    )


def read_info(svcil, path):
    return json.loads(svcil("info", path, "--json")[1])


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def test_learn_incrementally_matches_joint_learning(
    svcil, backbone_directory, model_path, tmp_path
):
    path = tmp_path / "incremental"
    for label, count, start in ("cat", 2, 4), ("dog", 6, 0), ("hamster", 6, 0), ("cat", 4, 0):
        task_directory = write_class_images(tmp_path / "task", [label], count, start)
        status, stdout, _ = svcil(
            "learn", path, task_directory, "--backbone.name", backbone_directory
        )
        assert status == 0
        assert label in stdout
        shutil.rmtree(task_directory)
    assert stdout.startswith("Added 4 images to cat.")
    assert_same_model(path, model_path)


def test_forget_matches_model_trained_without_class(svcil, train_model, model_path, tmp_path):
    expected_path = train_model(write_class_images(tmp_path / "retained", ["cat", "hamster"]))
    status, stdout, _ = svcil("forget", model_path, "dog")
    assert status == 0
    assert stdout == f"Forgot dog. {model_path} knows 2 classes.\n"
    assert_same_model(model_path, expected_path)
    actual, expected = load_arrays(model_path), load_arrays(expected_path)
    for name in "kept/prototypes", "kept/sharpness":
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3)
    assert not any(b"dog" in content for content in read_all_files(model_path).values())
    assert len(list(model_path.glob("arrays-*"))) == 1


def test_model_stores_no_image_or_path(svcil, reference_directory):
    path = reference_directory / "model"
    content = b"".join(read_all_files(path).values())
    assert b".png" not in content
    assert bytes(reference_directory) not in content
    arrays = load_arrays(path)
    assert arrays["kept/features"].nbytes == 18 * 32
    info = read_info(svcil, path)
    assert info["kind"] == "classifier"
    assert info["classes"] == LABELS
    assert info["images"] == [6, 6, 6]
    assert info["memory_bytes"] == sum(array.nbytes for array in arrays.values())


def test_forget_all_classes_allows_relearning(
    svcil, model_path, image_directory, reference_directory
):
    status, _, stderr = svcil("forget", model_path, "cat", "hamstre")
    assert status == 2
    assert "Did you mean 'hamster'" in stderr
    assert svcil("forget", model_path, "cat", "dog")[0] == 0
    assert set(Classifier.open(model_path).predict(TEST_IMAGES)) == {"hamster"}
    assert svcil("forget", model_path, "hamster")[0] == 0
    assert read_info(svcil, model_path)["memory_bytes"] == 0
    assert load_arrays(model_path) == {}
    assert "knows no class" in svcil("predict", model_path, image_directory)[2]
    assert svcil("learn", model_path, image_directory)[0] == 0
    assert_same_model(model_path, reference_directory / "model")


@pytest.mark.parametrize(
    ("answer", "options", "class_count"), [("\n", [], 3), ("y\n", [], 2), ("", ["--yes"], 2)]
)
def test_forget_prompts_at_terminal(svcil, model_path, monkeypatch, answer, options, class_count):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(answer))
    has_prompted = "cannot be undone" in svcil("forget", model_path, "cat", *options)[2]
    assert has_prompted == (not options)
    assert len(read_info(svcil, model_path)["classes"]) == class_count


def test_learn_skips_learned_images(svcil, model_path, image_directory, backbone_batch_sizes):
    with Image.open(image_directory / "cat/0.png") as image:
        image.save(image_directory / "cat/copy.bmp")
    original = read_all_files(model_path)
    status, stdout, _ = svcil("learn", model_path, image_directory)
    assert status == 0
    assert "Skipped 19 images already learned" in stdout
    assert "Nothing has changed" in stdout
    assert read_all_files(model_path) == original
    assert sum(backbone_batch_sizes) == 0


def test_learn_relabels_and_excludes_ambiguous(svcil, train_model, model_path, image_directory):
    (image_directory / "cat/0.png").rename(image_directory / "dog/moved.png")
    for label in "cat", "dog":
        Image.fromarray(TEST_IMAGES[0]).save(image_directory / label / "twice.png")
    status, stdout, stderr = svcil("learn", model_path, image_directory)
    assert status == 0
    assert "Relabelled 1 image." in stdout
    assert "Excluded 2 images" in stdout
    for filename in "dog/moved.png", "cat/twice.png", "dog/twice.png":
        assert filename in stderr
    assert read_info(svcil, model_path)["images"] == [5, 7, 6]
    assert_same_model(model_path, train_model(image_directory))


def test_learn_removes_class_emptied_by_relabelling(svcil, model_path, image_directory):
    (image_directory / "cat").rename(image_directory / "lion")
    assert "Removed the class cat" in svcil("learn", model_path, image_directory, "--yes")[1]
    assert read_info(svcil, model_path)["classes"] == ["dog", "hamster", "lion"]
    predicted = Classifier.open(model_path).predict(TEST_IMAGES[:12:4])
    assert list(predicted) == ["lion", "dog", "hamster"]


def test_learn_replace_discards_examples(svcil, train_model, model_path, image_directory, tmp_path):
    shutil.rmtree(image_directory / "dog")
    for directory in image_directory, tmp_path / "new":
        write_class_images(directory, ["dog"], 3, start=5)
    _, stdout, _ = svcil("learn", model_path, tmp_path / "new", "--replace")
    assert "Replaced the examples of dog with 3" in stdout
    assert_same_model(model_path, train_model(image_directory))


def test_commands_list_unreadable_images(
    svcil, backbone_directory, model_path, image_directory, tmp_path
):
    write_class_images(image_directory, ["parrot"])
    (image_directory / "cat/empty.jpg").touch()
    truncated_content = (image_directory / "cat/0.png").read_bytes()[:200]
    (image_directory / "parrot/truncated.png").write_bytes(truncated_content)
    original = read_all_files(model_path)
    for target in [model_path], [tmp_path / "new", "--backbone.name", backbone_directory]:
        status, stdout, stderr = svcil("learn", *target, image_directory)
        assert status == 2
        assert stdout == ""
        assert "empty.jpg: it is empty" in stderr
        assert "truncated.png" in stderr
    assert read_all_files(model_path) == original
    assert not (tmp_path / "new").exists()

    paths = image_directory, "missing.jpg"
    status, stdout, stderr = svcil("predict", model_path, *paths, "--format", "jsonl")
    assert status == 2
    assert len(parse_jsonl(stdout)) == 24
    assert "truncated.png" in stderr
    assert "missing.jpg" in stderr

    status, stdout, _ = svcil("learn", model_path, image_directory, "--skip-unreadable")
    assert status == 0
    assert "Skipped 2 images that could not be read" in stdout
    assert "parrot, with 6" in stdout


def test_predict_command_ranks_rejects_and_matches_python(svcil, model_path, tmp_path):
    directory = write_class_images(tmp_path / "new", ["dog", "parrot"], 1, start=50)
    rows = parse_jsonl(svcil("predict", model_path, directory, "--format", "jsonl", "--top", 9)[1])
    paths = [str(directory / "dog/50.png"), str(directory / "parrot/50.png")]
    assert [row["path"] for row in rows] == paths
    for row, expected in zip(rows, Classifier.open(model_path).predict_proba(paths), strict=True):
        actual = [entry["probability"] for entry in row["top"]]
        assert actual == pytest.approx(np.sort(expected)[::-1])
        assert row["label"] == LABELS[expected.argmax()]
        assert row["top"][0]["label"] == row["label"]
    threshold = (rows[0]["familiarity"] + rows[1]["familiarity"]) / 2
    command = "predict", model_path, "--reject-below", threshold, directory
    rows = parse_jsonl(svcil(*command, "--format", "jsonl")[1])
    assert [row["label"] for row in rows] == ["dog", None]
    assert list(rows[0]) == ["path", "label", "probability", "familiarity"]

    (row, _) = csv.DictReader(io.StringIO(svcil(*command, "--format", "csv", "--top", 2)[1]))
    assert list(row)[4:] == ["label_1", "probability_1", "label_2", "probability_2"]
    assert row["label_1"] == "dog"
    assert "(unfamiliar)" in svcil(*command)[1]


def test_predict_accepts_arrays_pil_images_and_paths(model_path, image_directory):
    model, path, array = (
        Classifier.open(model_path),
        image_directory / "dog/0.png",
        make_images("dog", 1),
    )
    expected = model.predict_proba(array)
    iterator = iter([Image.fromarray(array[0])])
    for images in path, str(path), [path], Image.open(path), list(array), iterator:
        np.testing.assert_array_equal(model.predict_proba(images), expected)
    for images in array[0], path.read_bytes(), io.BytesIO(path.read_bytes()):
        np.testing.assert_array_equal(model.predict_proba(images), expected)
    assert list(model.predict([array[0], array[0, 1:], path])) == ["dog"] * 3
    assert model.predict_proba([]).shape == (0, 3)
    channels_first = array.transpose(0, 3, 1, 2)
    for images, message in (channels_first, "first axis"), (array / 255, "uint8"), (3, "paths"):
        with pytest.raises(InputError, match=message):
            model.predict(images)


def test_output_escapes_labels(svcil, model_path, image_directory):
    labels = ["=1+1", "<b>[red]", "\x1b[2Jcafé"]
    for old_label, new_label in zip(LABELS, labels, strict=True):
        assert svcil("rename", model_path, old_label, new_label)[0] == 0
    assert read_info(svcil, model_path)["classes"] == labels
    paths = [image_directory / label / "0.png" for label in LABELS]
    rows = csv.DictReader(io.StringIO(svcil("predict", model_path, *paths, "--format", "csv")[1]))
    assert [row["label"] for row in rows] == ["'=1+1", "<b>[red]", "\\x1b[2Jcafé"]
    for stdout in svcil("predict", model_path, *paths)[1], svcil("info", model_path)[1]:
        assert "<b>[red]" in stdout
        assert "\x1b" not in stdout
    assert "has that label already" in svcil("rename", model_path, "=1+1", "<b>[red]")[2]
    assert svcil("forget", model_path, unicodedata.normalize("NFD", labels[2]))[0] == 0


def test_learn_parses_directory_names_as_integer_labels(svcil, backbone_directory, tmp_path):
    path = tmp_path / "model"
    Classifier.create(path, {"backbone.name": backbone_directory}).learn(
        make_images("2", 3), np.full(3, 2)
    )
    assert svcil("learn", path, write_class_images(tmp_path / "a", ["10", "2"]))[0] == 0
    info = read_info(svcil, path)
    assert info["classes"] == [2, 10]
    assert info["images"] == [6, 6]
    assert (
        "'007' is not one" in svcil("learn", path, write_class_images(tmp_path / "b", ["007"]))[2]
    )


def test_evaluate_averages_over_known_classes(svcil, model_path, tmp_path):
    directory = write_class_images(tmp_path / "test", ["cat", "parrot"], 3, start=4)
    write_class_images(directory, ["dog"], 1, start=50)
    Image.fromarray(TEST_IMAGES[0]).save(directory / "dog/mislabelled-cat.png")
    metrics = json.loads(svcil("evaluate", model_path, directory, "--json")[1])
    assert metrics["accuracy"] == 75
    assert metrics["per_class"] == {"cat": 100, "dog": 50}
    assert metrics["images"] == 5
    assert metrics["unknown_images"] == 3
    assert metrics["learned_images"] == 2
    assert "75.00%" in svcil("evaluate", model_path, directory)[1]


def test_memory_bytes_limit_holds_and_retains_evicted_hashes(
    backbone_directory, image_directory, tmp_path
):
    model = Classifier.create(
        tmp_path / "model", {"backbone.name": backbone_directory, "memory.bytes": 1200}
    )
    model.learn(image_directory)
    assert 1000 < model.memory_bytes <= 1200
    assert model.history[0]["memory_items"] == 15
    assert not model.learn(image_directory)
    with pytest.raises(InputError, match="smallest cap that works"):
        model.learn(write_class_images(tmp_path / "new", list("abc")))


def test_learn_rejects_changed_settings(svcil, model_path, image_directory, tmp_path):
    (tmp_path / "c.yaml").write_text("svm: {C: 10}\ndata: {name: mnist}\n")
    command = "learn", model_path, image_directory
    assert svcil(*command, "--config", tmp_path / "c.yaml")[0] == 0
    assert "svm.C is 10.0" in svcil(*command, "--svm.C", 3)[2]
    assert "holds a classifier" in svcil(*command, "--kind", "generator")[2]
    assert "Did you mean replace" in svcil(*command, "--replce")[2]


@pytest.mark.parametrize(
    "command", ["learn {0} {0}", "forget {0} cat", "rename {0} a b", "predict {0} {0}", "info {0}"]
)
def test_command_rejects_directory_without_model(svcil, image_directory, command):
    original = read_all_files(image_directory)
    status, _, stderr = svcil(*command.format(image_directory).split())
    assert status == 2
    assert ("neither empty nor" if command.startswith("learn") else "holds no model") in stderr
    assert read_all_files(image_directory) == original


@pytest.mark.parametrize("arguments", [["info"], ["rename", "cat", "hamster-like"]])
def test_record_command_does_not_import_jax(model_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "svcil_jax.main", arguments[0], model_path]
    process = subprocess.run(command + arguments[1:], capture_output=True, text=True, check=True)
    assert "hamster" in process.stdout
    assert " jax\n" not in process.stderr


def test_info_detects_truncated_model(svcil, model_path):
    array_files = read_all_files(next(model_path.glob("arrays-*")))
    max(array_files, key=lambda path: path.stat().st_size).write_bytes(b"")
    assert "truncated" in svcil("info", model_path)[2].replace(str(model_path), "")


def test_generator_learns_forgets_and_renames(svcil, image_directory, tmp_path):
    path, options = (
        tmp_path / "generator",
        format_options(TINY_GENERATOR_SETTINGS | {"vae.image_size": 8}),
    )

    def compute_error(label, reference_label):
        mean_sample = Generator.open(path).sample(label, 8).mean(0)
        reference = Image.fromarray(make_images(reference_label, 1)[0]).resize((8, 8))
        return abs(mean_sample - np.asarray(reference)).mean()

    assert svcil("learn", path, image_directory, "--kind", "generator", *options)[0] == 0
    assert compute_error("dog", "dog") < 15
    assert compute_error("dog", "cat") > 15
    assert "Nothing has changed" in svcil("learn", path, image_directory)[1]
    assert svcil("rename", path, "dog", "hound")[0] == 0
    assert svcil("forget", path, "cat")[0] == 0
    info = read_info(svcil, path)
    assert info["classes"] == ["hound", "hamster"]
    assert info["forgotten"] == ["cat"]
    assert len(load_arrays(path)["learned/hashes"]) == 12

    new_directory = write_class_images(tmp_path / "new", ["parrot"])
    (new_directory / "parrot").rename(new_directory / "hound")
    assert svcil("learn", path, new_directory, "--replace")[0] == 0
    assert compute_error("hound", "parrot") < 15
    assert compute_error("hound", "dog") > 15
    assert "holds a generator" in svcil("predict", path, image_directory)[2]


def test_directory_sweep_computes_features_once(
    svcil, backbone_directory, backbone_batch_sizes, tmp_path
):
    dataset_directory, run_directory = tmp_path / "data", tmp_path / "sweep/svm.C=10.0"
    train_directory = write_class_images(dataset_directory / "train", LABELS)
    write_class_images(dataset_directory / "val", LABELS, 2, start=50)
    command = [
        "--config",
        "folder",
        "--data.name",
        dataset_directory,
        "--backbone.name",
        backbone_directory,
    ]
    command += ["--output", tmp_path / "sweep", "--sweep.svm.C", "[1, 10]"]
    assert svcil(*command)[0] == 0
    assert sum(backbone_batch_sizes) == 3 * (6 + 2)
    tasks = read_results(run_directory)["tasks"]
    assert [(task["classes"], task["accuracy"]) for task in tasks] == [(2, 100), (3, 100)]
    assert "Nothing has changed" in svcil("learn", run_directory / "model", train_directory)[1]
    write_class_images(dataset_directory / "val", ["cat"], 1, start=60)
    runner._load_cached_dataset.cache_clear()
    assert "the data has changed" in svcil(*command)[2]
    assert "Did you mean cifar100" in svcil("--config", "folder", "--data.name", "cifar1000")[2]


def test_generator_experiment_runs_without_test_split(svcil, image_directory, tmp_path):
    settings = TINY_GENERATOR_SETTINGS | {
        "judge.steps": 3,
        "judge.samples": 20,
        "vae.image_size": 8,
    }
    settings |= {"data.name": str(image_directory), "protocol.forget": 0, "protocol.learn": 1}
    command = ["--config", "digits_generative", "--output", tmp_path / "run"]
    status, stdout, _ = svcil(*command, *format_options(settings))
    assert status == 0
    assert "hamster" in stdout
    assert Generator.open(tmp_path / "run/model").sample().shape == (20, 8, 8, 3)


def test_docs_directory_example_predicts_retained_classes(
    hub, backbone_directory, image_directory, monkeypatch
):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text("utf-8")
    hub.publish("facebook/dinov2-small", backbone_directory)
    monkeypatch.chdir(image_directory.parent)
    exec(page.split("```python")[1].split("```")[0], variables := {})
    assert list(variables["predicted"]) == ["cat", "dog"]
    assert variables["model"].classes == ["cat", "dog"]
