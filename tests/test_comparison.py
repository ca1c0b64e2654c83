"""Tests of one sweep over every built-in method and a user-defined method."""

import csv
import json
import re
import shutil
import sys
from html import unescape
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    TINY_CLASSIFIER_SETTINGS,
    format_options,
    load_model_arrays,
    read_results,
    select_classes,
    write_class_images,
)
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import recall_score

from svcil_jax import Classifier
from svcil_jax.classifier import inference
from svcil_jax.classifier.fisher import compute_fisher
from svcil_jax.classifier.method_config import METHOD_NAMES
from svcil_jax.main import main

ROOT = Path(__file__).parents[1]
METHODS = [*METHOD_NAMES, "mine:Steady"]
SETTINGS = TINY_CLASSIFIER_SETTINGS | {
    "train.epochs": 8,
    "protocol.classes": 4,
    "protocol.order": "natural",
}
SETTINGS |= {"data.per_class": 100, "memory.size": 40}
SETTINGS |= {"augment.shift": 0}  # With shifted 8×8 images, so narrow a network confuses classes.
METHOD_SETTINGS = {"ranpac.width": 300, "ewc.samples": 20, "loss.kd": 0.5}
METHOD_SETTINGS |= {"protoaug.weight": 1, "protoaug.learning_rate": 0.01}
METHOD_SETTINGS |= {"il2a.learning_rate": 0.002, "praka.learning_rate": 0.003, "ssre.weight": 1}
METHOD_SETTINGS |= {"ssre.learning_rate": 0.01, "ssre.later_learning_rate": 0.01}
METHOD_SETTINGS |= {"fser.learning_rate": 0.01}
ARGUMENTS = ["--config", "digits", *format_options(SETTINGS)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The sweep's output directory. The user-defined method is the example in the docs."""
    root = tmp_path_factory.mktemp("comparison")
    page = (ROOT / "docs/own-method.md").read_text("utf-8")
    (root / "mine.py").write_text(page.split("```python")[1].split("```")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr("svcil_jax.cli.experiment.write_report", lambda *_: None)  # It is slow.
        sweep_options = format_options(
            METHOD_SETTINGS | {"sweep.method": METHODS, "own.weight": 0.5}
        )
        assert main([*ARGUMENTS, *sweep_options, "--output", "sweep"]) == 0
    return root / "sweep"


def get_run_directory(sweep, method):
    return sweep / f"method={method.replace(':', '%3A')}"


def load_method_arrays(sweep, method):
    return load_model_arrays(get_run_directory(sweep, method) / "model")


def read_class_recalls(sweep, method):
    """Return each class's recall after the last task, from the run's confusion matrix."""
    entries = read_results(get_run_directory(sweep, method))["tasks"][-1]["confusion"]
    counts = np.zeros((4, 4))
    counts[entries["true"], entries["predicted"]] = entries["count"]
    return np.diag(counts) / counts.sum(1)


@pytest.mark.parametrize("method", METHODS)
def test_method_learns_base_task_and_reports_harmonic_mean(sweep, method):
    actual = read_results(get_run_directory(sweep, method))
    base, new = actual["tasks"][-1]["accuracy_by_task"]
    assert actual["tasks"][0]["accuracy"] > 85
    assert actual["harmonic_mean"] == pytest.approx(2 * base * new / (base + new))


@pytest.mark.parametrize("method", [m for m in METHODS if m not in ("finetune", "ewc", "lwf")])
def test_method_recalls_every_class(sweep, method):
    recalls = read_class_recalls(sweep, method)
    assert recalls[:2].min() > 0.75
    # These have features that were trained on the base classes only or, for il2a, a head that
    # favors them in so short a task.
    is_biased = method in ("simplecil", "teen", "fecam", "cec", "cfscil", "il2a")
    assert recalls[2:].min() > (0.4 if is_biased else 0.6)


@pytest.mark.parametrize("method", ["ewc", "lwf"])
def test_regularized_method_recalls_every_class_within_its_task(sweep, digits, method):
    # No term of their losses compares logits across tasks, so only this per-class bound holds.
    images, labels = select_classes(digits.test, range(4))
    probabilities = Classifier.open(get_run_directory(sweep, method) / "model").predict_proba(
        images
    )
    same_task_mask = np.arange(4) // 2 == labels[:, None] // 2
    predictions = np.where(same_task_mask, probabilities, -1).argmax(1)
    assert recall_score(labels, predictions, average=None).min() > 0.6
    assert min(read_results(get_run_directory(sweep, method))["tasks"][-1]["accuracy_by_task"]) > 15


def test_finetune_recalls_only_the_last_task(sweep):
    recalls = read_class_recalls(sweep, "finetune")
    assert recalls[:2].max() < 0.1
    assert recalls[2:].min() > 0.8


def test_sweep_trains_base_task_once_for_each_loss(sweep):
    custom_base_methods = "podnet", "pass", "il2a", "ssre", "praka", "cec", "cfscil"
    assert len(list((sweep / "stages").iterdir())) == 1 + len(custom_base_methods)
    first, *others = (
        load_method_arrays(sweep, method)["weights"] for method in ("simplecil", "teen", "fecam")
    )
    np.testing.assert_equal(others, [first] * 2)


def test_methods_store_expected_exemplar_counts(sweep):
    kept = {method: load_method_arrays(sweep, method).get("kept", {}) for method in METHODS}
    images = {method: len(tree["images"]) for method, tree in kept.items() if "images" in tree}
    capped_methods = "svcil", "svcil_paper", "replay", "icarl", "podnet", "mine:Steady"
    capped_methods += "wa", "bic", "der", "foster", "topic"
    assert images == dict.fromkeys(capped_methods, 40) | {"joint": 400}
    assert not kept["lwf"]
    assert not kept["finetune"]


def test_icarl_selects_by_herding_and_predicts_by_nearest_mean(sweep, digits):
    model = Classifier.open(get_run_directory(sweep, "icarl") / "model")
    tree = load_method_arrays(sweep, "icarl")
    extract_features = inference.build_feature_extractor(model.config.backbone, tree["weights"])
    exemplars = extract_features(tree["kept"]["images"]).reshape(4, 10, -1)
    nearest = cdist(extract_features(digits.test.images), exemplars.mean(1), "cosine").argmin(1)
    assert list(model.predict(digits.test.images)) == [*map(str, nearest)]
    x, selected = extract_features(select_classes(digits.train, [3], 100).images), []
    for count in range(1, 11):
        distances = np.linalg.norm((x[selected].sum(0) + x) / count - x.mean(0), axis=1)
        distances[selected] = np.inf
        selected.append(distances.argmin())
    np.testing.assert_allclose(exemplars[3], x[selected], atol=1e-5)


def test_podnet_freezes_old_proxies_and_truncates_exemplars(sweep, digits, tmp_path):
    path = shutil.copytree(get_run_directory(sweep, "podnet") / "model", tmp_path / "model")
    Classifier.open(path).learn(select_classes(digits.train, [4], 3).images, ["4"] * 3)
    before, after = load_method_arrays(sweep, "podnet"), load_model_arrays(path)
    old, new = (tree["weights"]["params"]["proxies"] for tree in (before, after))
    assert len(new) == 5
    assert new[:4].tobytes() == old.tobytes()
    old, new = (tree["kept"]["images"].reshape(-1, 64) for tree in (before, after))
    np.testing.assert_array_equal(new[:32], old.reshape(4, 10, 64)[:, :8].reshape(32, 64))
    assert len(new) == 35


def test_pass_preserves_prototype_of_extended_class(sweep, digits, tmp_path):
    path = shutil.copytree(get_run_directory(sweep, "pass") / "model", tmp_path / "model")
    Classifier.open(path).learn(select_classes(digits.test, [0, 4], 2).images, list("0044"))
    before, after = load_method_arrays(sweep, "pass")["kept"], load_model_arrays(path)["kept"]
    np.testing.assert_equal(after | {"means": after["means"][:4]}, before)
    assert after["means"][4].any()


def test_fisher_of_head_matches_closed_form(sweep, digits):
    config = Classifier.open(get_run_directory(sweep, "ewc") / "model").config.backbone
    weights, images = load_method_arrays(sweep, "ewc")["weights"], digits.test.images[:6]
    weights["params"]["head"] = weights["params"]["head"] / 10  # to avoid saturation
    x = inference.build_feature_extractor(config, weights, normalize=False)(images)
    p = np.asarray(jax.nn.softmax(x @ weights["params"]["head"].T + weights["params"]["head_bias"]))
    actual = compute_fisher(config, weights, images.repeat(100, 0), np.random.default_rng(0))
    expected = (p * (1 - p)).T @ x**2 / len(x)
    assert abs(actual["head"] - expected).sum() < 0.15 * expected.sum()
    assert actual["backbone"]["stem"]["kernel"].min() >= 0
    assert actual["backbone"]["stem"]["kernel"].max() > 0


def test_icarl_byte_cap_includes_class_means(digits, tmp_path):
    model = Classifier.create(
        tmp_path, TINY_CLASSIFIER_SETTINGS | {"method": "icarl", "memory.bytes": 1000}
    )
    model.learn(*select_classes(digits.train, [0, 1]))
    assert 1000 - 2 * 68 < model.memory_bytes <= 1000


@pytest.mark.parametrize("method", ["icarl", "fecam", "ranpac"])
def test_baseline_export_matches_predict_proba(sweep, digits, tmp_path, method):
    model = Classifier.open(get_run_directory(sweep, method) / "model")
    images = digits.test.images[:9]
    model.export(tmp_path / "out")
    actual = jax.export.deserialize(bytearray((tmp_path / "out").read_bytes())).call(images)
    np.testing.assert_allclose(actual["probabilities"], model.predict_proba(images), atol=0.01)


def test_frozen_baseline_learns_replaces_and_forgets(svcil, backbone_directory, tmp_path):
    model, images = tmp_path / "model", write_class_images(tmp_path / "a", ["cat", "dog", "fox"])
    assert (
        svcil("learn", model, images, "--backbone.name", backbone_directory, "--method", "fecam")[0]
        == 0
    )
    assert (
        svcil("learn", model, write_class_images(tmp_path / "b", ["fox"], 2, 9), "--replace")[0]
        == 0
    )
    assert svcil("forget", model, "dog")[0] == 0
    assert list(load_model_arrays(model)["kept"]["counts"]) == [6, 2]
    assert json.loads(svcil("evaluate", model, images, "--json")[1])["accuracy"] == 100


def test_user_method_is_imported_only_when_named(svcil, sweep, tmp_path, monkeypatch):
    model = get_run_directory(sweep, "mine:Steady") / "model"
    assert Classifier.open(model).config.own == {"weight": 0.5}
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.chdir(sweep.parent)
    monkeypatch.delitem(sys.modules, "mine")
    for command in (
        ("predict", model, tmp_path),
        ("learn", model, write_class_images(tmp_path / "b", "x")),
    ):
        status, _, stderr = svcil(*command)
        assert status == 2
        assert "runs no code" in stderr
        assert "mine" not in sys.modules
    assert svcil("report", model.parent, "--out", tmp_path / "a.html")[0] == 0
    assert svcil("info", model)[0] == 0
    assert "mine" not in sys.modules
    assert svcil("predict", model, tmp_path / "a.png", "--method", "mine:Steady")[0] == 0


def test_run_does_not_resume_after_user_method_changes(svcil, sweep, tmp_path, monkeypatch):
    run = shutil.copytree(get_run_directory(sweep, "mine:Steady"), tmp_path / "run")
    command = *ARGUMENTS, "--method", "mine:Steady", "--own.weight", 0.5, "--output", run
    assert svcil(*command)[0] == 0
    (tmp_path / "mine.py").write_text(
        (sweep.parent / "mine.py").read_text().replace("** 2", "** 4")
    )
    monkeypatch.setattr(sys.modules["mine"], "__file__", str(tmp_path / "mine.py"))
    assert "the code has changed (mine)" in svcil(*command)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method mine:Steady --own.wieght 1", "nearest key that has one is own.weight"),
        ("--method mine:Steady --own.weight heavy", "valid number"),
        ("--own.weight 1", "no effect, because method is svcil"),
        ("--method mine:SteadyLoss", "no subclass"),
        ("--method svcil_jax.methods:Trained", "must define phases"),
        ("--method mine.py:Steady", "cannot be imported"),
        ("--method ./mine:Steady", "must be like mine:Name"),
    ],
)
def test_invalid_user_method_error_names_cause(svcil, sweep, arguments, message):
    status, _, stderr = svcil("--config", "digits", *arguments.split())
    assert status == 2
    assert message in stderr


def test_sweep_report_includes_every_method(svcil, sweep, tmp_path):
    status, stdout, _ = svcil(
        "report", sweep, sweep, "--out", tmp_path / "a/b.html", "--format", "csv"
    )
    rows = {row["method"]: row for row in csv.DictReader(stdout.splitlines())}
    assert status == 0
    assert set(rows) == set(METHODS)
    assert rows["icarl"]["runs"] == "1"
    for method, row in rows.items():
        expected = read_results(get_run_directory(sweep, method))["average_accuracy"]
        assert float(row["average_accuracy"]) == pytest.approx(expected, abs=0.006)
    page = (tmp_path / "a/b.html").read_text()
    assert page.count("<img") == 2 + len(METHODS)  # curves, costs and confusion matrices
    assert stdout in unescape(page)
    assert r"\begin{tabular}" in page
    assert not re.search("https?:", page)


def test_confusion_matrix_diagonal_matches_task_accuracy(sweep):
    expected = read_results(get_run_directory(sweep, "finetune"))["tasks"][-1]["accuracy_by_task"]
    recalls = 100 * read_class_recalls(sweep, "finetune")
    assert recalls.reshape(2, 2).mean(1) == pytest.approx(expected)
