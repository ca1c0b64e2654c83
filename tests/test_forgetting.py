"""Tests of `svcil` without exemplars, of `forget` with a backbone that trains, and of `audit`."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    TINY_CLASSIFIER_SETTINGS,
    build_generation_arguments,
    format_options,
    load_model_arrays,
    make_outputs,
    make_view,
    read_all_files,
    read_results,
    select_classes,
    write_class_images,
)
from PIL import Image
from scipy.special import rel_entr, softmax
from scipy.stats import norm
from sklearn.metrics import recall_score
from sklearn.preprocessing import normalize

from svcil_jax import Classifier, Generator
from svcil_jax.classifier.audit import compute_probe_accuracy
from svcil_jax.classifier.memory.drift_regression import find_aligned_columns
from svcil_jax.classifier.methods.registry import build_method
from svcil_jax.classifier.task import ExemplarSet
from svcil_jax.classifier.trainers import unlearning
from svcil_jax.classifier.training import Teacher
from svcil_jax.config.fields import flatten_tree
from svcil_jax.errors import InputError
from svcil_jax.reporting.audits import build_sweep_table
from svcil_jax.runtime.monitor import Monitor

TRAINING_SETTINGS = TINY_CLASSIFIER_SETTINGS | {"train.epochs": 12, "augment.shift": 0}
SETTINGS = TRAINING_SETTINGS | {"memory.size": 80}


def compute_min_recall(model, digits, classes):
    """Return the lowest recall among `classes`; a pooled accuracy would hide a lost class."""
    images, labels = select_classes(digits.test, classes)
    return recall_score(labels, model.predict(images), labels=classes, average=None).min()


@pytest.fixture(scope="module")
def models_directory(digits, tmp_path_factory):
    """A directory with a model of five classes for each value of `memory.store`."""
    root = tmp_path_factory.mktemp("models")
    for store in "images", "features":
        model = Classifier.create(root / store, SETTINGS | {"memory.store": store})
        for classes in [0, 1, 2], [3, 4]:
            model.learn(*select_classes(digits.train, classes, 60), deduplicate=True)
    return root


@pytest.fixture
def copy_model(models_directory, tmp_path):
    return lambda store: Classifier.open(
        shutil.copytree(models_directory / store, tmp_path / "model")
    )


def write_digits(directory, images, labels):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / str(label) / f"{row}.png")
    return directory


def test_feature_memory_stores_no_image_and_recalls_old_classes(models_directory, digits):
    path = models_directory / "features"
    model, tree = Classifier.open(path), load_model_arrays(path)
    assert set(tree["kept"]) == {"bank", "space", "seen"}
    assert all(array.ndim < 3 for array in flatten_tree(tree["kept"]).values())
    assert list(tree["kept"]["bank"]["counts"]) == [16] * 5
    assert compute_min_recall(model, digits, range(5)) > 0.8


def test_forget_removes_class_from_weights_and_memory(copy_model, digits, tmp_path):
    model = copy_model("images")
    before = load_model_arrays(tmp_path / "model")
    min_recall = compute_min_recall(model, digits, [0, 2, 3, 4])
    model.forget(1)
    after = load_model_arrays(tmp_path / "model")
    assert Classifier.open(tmp_path / "model").classes == [0, 2, 3, 4]
    assert compute_min_recall(model, digits, [0, 2, 3, 4]) > min_recall - 0.05

    old, new = (tree["weights"]["params"]["backbone"] for tree in (before, after))
    np.testing.assert_equal(new["stage2_block1"], old["stage2_block1"])
    assert model.history[-1]["retraining_images"] == 64
    assert after["kept"]["seen"] == 240
    retained_images = before["kept"]["images"][before["kept"]["labels"] != 1]
    np.testing.assert_array_equal(after["kept"]["images"], retained_images)
    assert len(after["weights"]["params"]["head"]) == 4
    assert len(after["kept"]["bank"]["counts"]) == 4
    assert len(after["learned"]["hashes"]) == 240

    model.learn(*select_classes(digits.train, [1], 60))
    assert compute_min_recall(model, digits, [1]) > 0.6


def test_retraining_gets_nothing_of_forgotten_class(copy_model, digits, tmp_path, monkeypatch):
    model, train_phase = copy_model("images"), Mock(side_effect=KeyboardInterrupt)
    before = load_model_arrays(tmp_path / "model")
    monkeypatch.setattr(unlearning, "train_phase", train_phase)
    images, labels = select_classes(digits.train, range(5), 60)
    with pytest.raises(KeyboardInterrupt):
        model.forget(1, images=images, labels=labels)
    phase, weights = train_phase.call_args.args[:2]
    assert {*map(bytes, phase.images)} == {*map(bytes, images[labels != 1])}
    assert phase.loss.teacher is None
    assert not phase.columns["teacher_logits"][:, 4:].any()
    untrained = build_method(model.config).trainer.build_network(phase.images.shape[1:])
    for collection in "params", "batch_stats":
        for name, actual in weights[collection]["backbone"].items():
            source = untrained if name.startswith(("stage3", "stage4")) else before["weights"]
            np.testing.assert_equal(actual, source[collection]["backbone"][name])
    assert not np.isin(weights["params"]["head"], before["weights"]["params"]["head"]).any()


@pytest.mark.parametrize(
    ("frozen_stage_count", "expected_old"), [(0, []), (1, ["stem", "stage1_a"])]
)
def test_reinitialization_replaces_own_layers_and_keeps_added_parameters(
    frozen_stage_count, expected_old
):
    def build_weights(value, *names):
        backbone = dict.fromkeys(["stem", "stage1_a", "stage2_a"], value)
        return {"params": {"backbone": backbone} | dict.fromkeys(["head", "mlp", *names], value)}

    old, initial = build_weights("old", "proxies", "variant_head"), build_weights("new")
    weights, is_retrained = unlearning.reinitialize_weights(old, initial, frozen_stage_count)
    expected = build_weights("new")["params"] | {"proxies": "old"}
    expected["backbone"] |= dict.fromkeys(expected_old, "old")
    assert weights == {"params": expected}
    for path, value in flatten_tree(expected, "/").items():
        assert is_retrained(path) == (value == "new")


def test_forget_rejects_underfitted_network(copy_model, tmp_path, monkeypatch):
    model, before = copy_model("images"), read_all_files(tmp_path / "model")
    monkeypatch.setattr(unlearning, "train_phase", lambda phase, weights, *_: weights)
    with pytest.raises(InputError, match=r"After 200 steps .* Nothing has changed"):
        model.forget(1)
    assert read_all_files(tmp_path / "model") == before


def test_forget_with_all_images_preserves_classes_without_old_features(copy_model, digits):
    model, monitor, classes = copy_model("features"), Mock(Monitor), [0, 1, 2, 4]
    min_recall = compute_min_recall(model, digits, classes)
    images, labels = select_classes(digits.train, classes, 60)
    model.forget(3, images=images, labels=labels, monitor=monitor)
    monitor.notice.assert_not_called()
    assert model.history[-1]["feature_weight"] == 0
    assert compute_min_recall(model, digits, classes) > min_recall - 0.05


def test_forget_with_few_images_preserves_classes_and_reports_traces(copy_model, digits):
    model, monitor, classes = copy_model("features"), Mock(Monitor), [0, 1, 2, 4]
    min_recall = compute_min_recall(model, digits, classes)
    images, labels = select_classes(digits.train, classes, 10)
    model.forget(3, images=images, labels=labels, monitor=monitor)
    assert "Traces of the class will remain" in monitor.notice.call_args.args[0]
    assert model.history[-1]["feature_weight"] == 10
    assert compute_min_recall(model, digits, classes) > min_recall - 0.05


@pytest.mark.parametrize("name", ["format-3/svcil", "format-5/replay", "format-6/trained"])
def test_stored_model_gets_default_forget_settings(name):
    path = Path(__file__).with_name("stored") / name
    assert "forget.blend" in (path / "svcil-model.json").read_text()
    config = Classifier.open(path).config.forget
    assert config == type(config)()


def test_aligned_columns_exclude_unrelated_parts():
    before, noise = np.random.default_rng(0).normal(size=(2, 50, 9))
    expected = np.repeat([True, False, True], [2, 3, 4])
    after = 5 + np.where(expected, before + 0.5 * noise, noise)
    np.testing.assert_array_equal(find_aligned_columns(before + 5, after, [2, 5]), expected)


def test_forget_removes_every_byte_of_compressed_class(digits, tmp_path):
    def read_tiles():
        exemplars = ExemplarSet.from_arrays(load_model_arrays(tmp_path)["kept"])
        return [tile.data for tile in exemplars.images.tiles]

    def is_stored(sequence):
        arrays = flatten_tree(load_model_arrays(tmp_path)).values()
        contents = [*read_all_files(tmp_path).values(), *(array.tobytes() for array in arrays)]
        return any(sequence in content for content in contents)

    model = Classifier.create(tmp_path, SETTINGS | {"memory.codec": "avif", "train.epochs": 2})
    model.learn(*select_classes(digits.train, [0, 1, 2], 60), deduplicate=True)
    first, forgotten, last = read_tiles()
    payload = forgotten.partition(b"mdat")[2][32:]  # The headers are the same in every tile.
    sequences = [payload[start : start + 16] for start in range(0, len(payload) - 16, 64)]
    assert len(sequences) > 3
    assert all(map(is_stored, sequences))
    model.forget(1)
    assert read_tiles() == [first, last]
    assert not any(map(is_stored, sequences))


def test_forget_without_exemplars_requires_images(copy_model, digits, tmp_path, svcil):
    model, path = copy_model("features"), tmp_path / "model"
    before, min_recall = read_all_files(path), compute_min_recall(model, digits, [0, 1, 2, 4])
    status, _, message = svcil("forget", path, "3")
    assert status == 2
    assert "needs images of 0, 1, 2 and 1 more" in message
    for classes, count, expected in ([0, 1, 3], 20, "of 2, 4"), ([0, 1, 2, 4], 9, "40 .* got 36"):
        images, labels = select_classes(digits.train, classes, count)
        with pytest.raises(InputError, match=f"forget needs .*{expected}"):
            model.forget(3, images=[*images, *images], labels=[*labels, *labels])
    assert read_all_files(path) == before

    directory = write_digits(
        tmp_path / "images", *select_classes(digits.train, [0, 1, 2, 3, 4, 9], 20)
    )
    assert svcil("forget", path, "3", "--images", directory)[0] == 0
    assert compute_min_recall(Classifier.open(path), digits, [0, 1, 2, 4]) > min_recall - 0.05
    kept = load_model_arrays(path)["kept"]
    assert "images" not in kept
    assert kept["bank"]["weights"].sum() == 240


def test_forget_rejects_retaining_single_class(copy_model):
    with pytest.raises(InputError, match="all classes but one"):
        copy_model("features").forget(0, 1, 2, 3)


def test_forget_of_all_classes_removes_all_arrays(copy_model, digits, tmp_path):
    model = copy_model("features")
    model.forget(0, 1, 2, 3, 4)
    assert load_model_arrays(tmp_path / "model") == {}
    model.learn(*select_classes(digits.train, [7, 8]))
    assert compute_min_recall(model, digits, [7, 8]) > 0.8


@pytest.mark.parametrize("method", ["icarl", "svcil_paper", "podnet"])
def test_exemplar_method_forgets_class(digits, tmp_path, method):
    model = Classifier.create(tmp_path, TRAINING_SETTINGS | {"method": method})
    model.learn(*select_classes(digits.train, [0, 1, 2], 60))
    model.forget(0)
    assert model.classes == [1, 2]
    # The proxies of podnet are valid only in the old feature space.
    assert model.history[-1]["feature_weight"] == (10 if method == "podnet" else 0)
    assert compute_min_recall(model, digits, [1, 2]) > 0.7


def test_settled_method_with_trained_backbone_rejects_forget(digits, tmp_path):
    model = Classifier.create(tmp_path, TRAINING_SETTINGS | {"method": "fecam"})
    model.learn(*select_classes(digits.train, [0, 1, 2], 60))
    with pytest.raises(InputError, match="cannot forget"):
        model.forget(0)


@pytest.mark.parametrize("has_teacher", [False, True])
def test_retraining_loss_matches_formula(has_teacher):
    new, old, variants = make_outputs(0), make_outputs(1), np.array([0, 0, 2, 0, 0, 0])
    view = make_view({}, teacher_logits=old.logits, variant=variants)
    actual = unlearning.RetrainingLoss(Teacher({}, None) if has_teacher else None, 7, 2)(view)

    def compute_distance(*layers):
        a, b = (normalize(np.reshape(layer[:5], (5, -1))) for layer in layers)
        return np.square(a - b).sum(1).mean()

    new_logits, old_logits = np.array(new.logits[:5, :4]), np.array(old.logits[:5, :4])
    ce = -np.log(softmax(new_logits, 1)[range(5), view.labels[:5]]).mean()
    divergences = rel_entr(softmax(old_logits / 2, 1), softmax(new_logits / 2, 1)).sum(1)
    expected = 0.3 * ce + 4 * divergences[[0, 1, 3, 4]].mean()
    if has_teacher:
        feature = compute_distance(new.features, old.features)
        feature += sum(map(compute_distance, new.maps[2:], old.maps[2:], strict=True))
        expected = 0.3 * ce + 4 * divergences.mean() + 7 * feature
    assert actual["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("distance", [0, 2])
def test_probe_approaches_bayes_accuracy_for_rare_class(distance):
    target_mask = np.arange(2000) < 300
    features = np.random.default_rng(0).normal(size=(2000, 8))
    features[target_mask, 0] += distance
    expected = 100 * norm.cdf(distance / 2)
    assert compute_probe_accuracy(features, target_mask) == pytest.approx(expected, abs=3)


def test_audit_relearns_on_copy_and_changes_nothing(backbone_directory, tmp_path, svcil):
    directory = write_class_images(tmp_path / "photos", ["cat", "dog", "[b]"], 16)
    path = tmp_path / "model"
    model = Classifier.create(path, {"backbone.name": backbone_directory})
    model.learn(directory)
    known = model.audit("[b]", directory)
    assert (known["known"], known["learned_images"], known["relearning"]) == (True, 48, {})
    model.forget("[b]")
    before = read_all_files(tmp_path)
    shutil.copytree(directory / "[b]", directory / "[b]" / "copies")
    actual = json.loads(svcil("audit", path, "[b]", directory, "--json")[1])
    shutil.rmtree(directory / "[b]" / "copies")
    assert (actual["known"], actual["images"], actual["learned_images"]) == (False, 48, 32)
    assert actual["probe"] == known["probe"]  # A frozen backbone reference changes.
    assert actual["probe"] > 90
    assert list(actual["relearning"]) == ["2", "8"]
    assert actual["relearning"]["8"] > 90
    assert "[b] is not one" in svcil("audit", path, "[b]", directory)[1]
    assert read_all_files(tmp_path) == before

    assert "Did you mean 'cat'" in svcil("audit", path, "cot", directory)[2]
    small_directory = write_class_images(tmp_path / "few", ["cat", "dog"], 9)
    _, _, stderr = svcil("audit", path, "cat", small_directory)
    assert "needs 10 distinct images of 'cat', not 9" in stderr
    assert "takes no images" in svcil("forget", path, "cat", "--images", small_directory)[2]


def test_classification_experiment_audits_against_retrained_reference(tmp_path, svcil):
    protocol = {"protocol.order": "natural", "protocol.classes": 5, "protocol.base": 3}
    command = ["--config", "digits", "--output", tmp_path, *format_options(SETTINGS | protocol)]
    command += ["--data.per_class", 60, "--protocol.forget"]
    assert "not among the classes" in svcil(*command, 7)[2]
    assert "protocol.forget_images" in svcil(*command, 1, "--memory.store", "features")[2]
    status, table, _ = svcil(*command, 1)
    assert status == 0
    assert "never saw it" in table
    assert svcil(*command, 1)[1] == table
    actual = read_results(tmp_path)
    assert [task["classes"] for task in actual["tasks"]] == [3, 5]
    before, after, reference = (actual["audit"][name] for name in ("before", "after", "never"))
    assert [audit["known"] for audit in (before, after, reference)] == [True, False, False]
    assert after["other_accuracy"] > before["other_accuracy"] - 5
    assert before["other_accuracy"] > 75
    assert min(after["relearning"]["8"], reference["relearning"]["8"]) > 60
    assert min(audit["training_seconds"] for audit in (before, after, reference)) > 0
    seconds = [f"{audit['training_seconds']:.2f}" for audit in (before, after, reference)]
    assert build_sweep_table({"a": actual, "b": {}})[-1] == ["a", "training seconds", *seconds]
    assert "1" not in Classifier.open(tmp_path / "model").classes
    assert "What is left of 1" in (tmp_path / "report.html").read_text()


def test_generation_experiment_audits_against_retrained_reference(tmp_path, svcil):
    assert svcil(*build_generation_arguments(tmp_path), "--protocol.audit", "true")[0] == 0
    before, after, reference = (
        read_results(tmp_path)["audit"][k] for k in ("before", "after", "never")
    )
    assert before["own_label"] > before["other_labels"]
    assert before["other_labels"] > after["own_label"]
    assert reference["own_label"] is None
    assert abs(after["other_labels"] - reference["other_labels"]) < 1.5
    assert after["relearning"]["8"] > after["own_label"]
    # Positive control: the audit attributes a label's samples to that label.
    model = Generator.open(tmp_path / "model")
    control = model.audit("3", model.sample("3", 20), ["3"] * 20)
    assert control["own_label"] > 30
    assert control["other_labels"] < 30
