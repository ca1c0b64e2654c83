"""Label errors, neighbors, the rejection threshold, and the metrics and report of `evaluate`."""

import csv
import io
import json

import jax
import numpy as np
import pytest
from helpers import make_blobs, make_images, write_class_images
from PIL import Image
from scipy.special import logsumexp
from sklearn import metrics as reference
from sklearn.linear_model import Ridge

from svcil_jax import Classifier
from svcil_jax.classifier import label_errors
from svcil_jax.classifier.assessment import TopPredictions
from svcil_jax.classifier.evaluation import compute_metrics
from svcil_jax.classifier.features import quantize_features
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.rejection import Calibration
from svcil_jax.errors import InputError
from svcil_jax.runtime.monitor import Monitor

POINTS, INDICES, _ = make_blobs([240] * 4, features=64, spread=0.7)
POINTS, INDICES = POINTS[np.argsort(INDICES, kind="stable")], np.sort(INDICES)
NAMES = np.array(list("abcd"))[INDICES]
TRAIN_MASK = np.arange(len(POINTS)) % 240 < 40
TRAIN, TRAIN_LABELS = POINTS[TRAIN_MASK], NAMES[TRAIN_MASK]
TEST, TEST_LABELS = POINTS[~TRAIN_MASK], NAMES[~TRAIN_MASK]
UNKNOWN = np.random.default_rng(1).normal(size=(20, 64))


@pytest.fixture
def create_model(tmp_path):
    def create(name="model", points=TRAIN, labels=TRAIN_LABELS, **settings):
        model = Classifier.create(tmp_path / name, {"backbone.name": "none"} | settings)
        model.learn(points, labels, ids=range(len(labels)))
        return model

    return create


@pytest.fixture
def photo_model(svcil, tmp_path, backbone_directory):
    """The path of a model whose class "cat" has one picture of a dog, and the directory learned."""
    photos = write_class_images(tmp_path / "photos", ["cat", "dog"])
    Image.fromarray(make_images("dog", 1, start=7)[0]).save(photos / "cat/<b>stray.png")
    svcil("learn", tmp_path / "model", photos, "--backbone.name", backbone_directory)
    return tmp_path / "model", photos


def test_leave_one_out_logits_match_formula():
    hashes = np.arange(len(TRAIN), dtype=np.uint64)
    bank = FeatureBank.create_empty(64)
    bank = bank.append_samples(quantize_features(TRAIN), hashes, INDICES[TRAIN_MASK])
    prototypes, rows = WhitenedPrototypes.fit(bank), np.array([0, 57, 159])
    expected = np.zeros((3, 4))
    for (index, label), _ in np.ndenumerate(expected):
        point = bank.points[rows[index]]
        others = bank.points[(bank.labels == label) & (hashes != rows[index])].astype(float)
        mean, precision = others.mean(0), prototypes.precision
        cosine = point @ precision @ mean / np.sqrt(mean @ precision @ mean)
        cosine += logsumexp(20 * others @ point, b=1 / len(others)) / 20
        inputs, mask = np.column_stack([bank.points, np.ones(160)]), hashes != rows[index]
        ridge = Ridge(1, fit_intercept=False).fit(inputs[mask], 1.0 * (bank.labels[mask] == label))
        expected[index, label] = 7.5 * cosine + 10 * ridge.predict(inputs[~mask])[0]
    actual = label_errors.LeaveOneOutScorer(bank).compute_logits(rows)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_flipped_labels_rank_first(create_model):
    labels = TRAIN_LABELS.copy()
    labels[[3, 50, 159]] = "b", "d", "a"
    suspects = create_model(labels=labels).find_label_errors()
    actual = {row["id"]: (row["label"], row["suggested_label"]) for row in suspects[:3]}
    assert actual == {"3": ("b", "a"), "50": ("d", "b"), "159": ("a", "d")}
    scores = [row["score"] for row in suspects]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("rows", [[0], [0, 40], [0, 1, 2]])
def test_single_samples_and_single_class_have_no_label_errors(create_model, rows):
    assert create_model(points=TRAIN[rows], labels=TRAIN_LABELS[rows]).find_label_errors() == []


def test_label_errors_map_to_paths(svcil, photo_model):
    model, photos = photo_model
    _, text, _ = svcil("find-label-errors", model, "--images", photos, "--format", "csv")
    row = next(csv.DictReader(io.StringIO(text)))
    assert [*row] == ["id", "label", "suggested_label", "path", "score"]
    assert (row["path"], row["suggested_label"]) == (str(photos / "cat/<b>stray.png"), "dog")


def test_neighbors_match_exhaustive_search(create_model):
    neighbors = create_model().assess(TEST[:5], neighbors=3).neighbors
    cosines = reference.pairwise.cosine_similarity(TEST[:5], TRAIN)
    for entries, row in zip(neighbors, cosines, strict=True):
        ids = [int(entry["id"]) for entry in entries]
        assert [entry["label"] for entry in entries] == TRAIN_LABELS[ids].tolist()
        for expected in row[ids], np.sort(row)[:-4:-1]:  # Quantization may swap close neighbors.
            np.testing.assert_allclose([e["similarity"] for e in entries], expected, atol=0.005)


def test_neighbor_count_is_capped_at_sample_count(svcil, photo_model):
    model, photos = photo_model
    path = photos / "cat/<b>stray.png"
    row = json.loads(svcil("predict", model, path, "--neighbors", 999, "--format", "jsonl")[1])
    assert len(row["neighbors"]) == len([*photos.glob("*/*")])
    assert row["neighbors"][0]["similarity"] == pytest.approx(1)
    assert "neighbor_similarity_1" in svcil("predict", model, path, "--neighbors", 1)[1]


def test_method_without_sample_features_refuses(create_model):
    model = create_model(method="simplecil")
    for call in model.find_label_errors, lambda: model.assess(TEST[:1], neighbors=1):
        with pytest.raises(InputError, match="stored features of each sample"):
            call()
    with pytest.raises(InputError, match="--images"):
        model.calibrate(0.9)


@pytest.mark.parametrize(("count", "recall", "rank"), [(9, 0.9, 1), (19, 0.95, 1), (99, 0.8, 20)])
def test_threshold_is_conformal_quantile(count, recall, rank):
    scores = np.random.default_rng(0).permutation(count) + 1
    calibration = Calibration.fit(scores, recall, "images")
    calibration.check_sample_count()
    assert calibration.threshold == rank


def test_calibrated_model_accepts_requested_fraction(create_model, tmp_path):
    create_model().calibrate(0.8)
    model = Classifier.open(tmp_path / "model")
    accepted_mask = np.not_equal(model.predict(TEST), None)
    assert accepted_mask.mean() == pytest.approx(0.8, abs=0.07)  # 2 standard errors of 160 samples
    assert model.assess(UNKNOWN).labels.tolist() == [None] * len(UNKNOWN)
    metrics = model.evaluate(np.vstack([TEST, UNKNOWN]), [*TEST_LABELS, *"z" * len(UNKNOWN)])
    assert metrics["known_rejection_rate"] == pytest.approx(100 * (~accepted_mask).mean())
    assert metrics["unknown_rejection_rate"] == 100
    assert model.calibrate(1) == 0
    assert None not in model.predict(UNKNOWN).tolist()


def test_threshold_after_forget_is_that_of_model_without_class(create_model):
    model, expected = create_model(), create_model("expected", TRAIN[:120], TRAIN_LABELS[:120])
    previous_threshold = model.calibrate(0.5)
    model.forget("d")
    assert model.threshold != previous_threshold
    assert model.threshold == expected.calibrate(0.5)


def test_held_out_calibration_excludes_learned_images_and_persists(create_model):
    model, notices = create_model(**{"memory.size": 40}), []
    monitor = type("Recorder", (Monitor,), {"notice": staticmethod(notices.append)})()
    threshold = model.calibrate(0.9, POINTS, NAMES)
    assert threshold == np.sort(model.assess(TEST).familiarity)[79]
    model.forget("d", monitor=monitor)
    assert model.threshold == threshold
    assert "Calibrate it again" in notices[-1]


@pytest.mark.parametrize(("recall", "message"), [(0, "above 0"), (0.999, "at least 999 samples")])
def test_invalid_recall_changes_nothing(create_model, recall, message):
    model = create_model()
    with pytest.raises(InputError, match=message):
        model.calibrate(recall)
    assert len(model.history) == 1


def test_commands_and_export_apply_threshold(svcil, photo_model, tmp_path):
    model, _ = photo_model
    pixels = make_images("owl", 1)
    Image.fromarray(pixels[0]).save(path := tmp_path / "owl.png")
    assert svcil("calibrate", model, "--known-recall", 0.5)[0] == 0
    assert "known recall of 50%" in svcil("info", model)[1]
    arguments = "predict", model, path, "--format", "jsonl"
    assert json.loads(svcil(*arguments)[1])["label"] is None
    assert json.loads(svcil(*arguments, "--reject-below", 0)[1])["label"] in ("cat", "dog")
    svcil("export", model, tmp_path / "model.jax")
    outputs = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())).call(pixels)
    assert json.loads(bytes(outputs["classes"]))[outputs["label"][0]] is None


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    expected, predicted = rng.integers(-1, 4, 200), rng.integers(0, 4, 200)
    top = TopPredictions(predicted, rng.random(200), rng.random(200))
    actual = compute_metrics(top, expected, range(200), [0, 1, 2, 3], 0.2)
    known_mask, rejected_mask = expected >= 0, top.familiarity < 0.2
    pair = expected[known_mask], np.where(rejected_mask, 4, predicted)[known_mask]
    precision, recall, *_ = reference.precision_recall_fscore_support(
        *pair, labels=range(4), average=None
    )
    np.testing.assert_allclose([*actual["precision"].values()], 100 * precision)
    np.testing.assert_allclose([*actual["per_class"].values()], 100 * recall)
    counts = np.zeros((5, 5), int)
    for cell in actual["confusion"]:
        column = 4 if cell["predicted_label"] is None else cell["predicted_label"]
        counts[cell["label"], column] = cell["count"]
    np.testing.assert_array_equal(counts, reference.confusion_matrix(*pair))
    error_indices = np.flatnonzero(known_mask)[pair[0] != pair[1]]
    assert sorted(error["index"] for error in actual["errors"]) == error_indices.tolist()
    assert actual["unknown_rejection_rate"] == 100 * rejected_mask[~known_mask].mean()


def test_report_shows_errors_as_text_and_overwrites_only_reports(svcil, photo_model, tmp_path):
    model, photos = photo_model
    (photos / "cat/<b>stray.png").rename(photos / "dog/<b>stray.png")
    next((photos / "cat").iterdir()).rename(photos / "dog/<b>cat.png")
    (report := tmp_path / "report.html").write_text("notes")
    assert svcil("evaluate", model, photos, "--report", report)[0] == 2
    assert report.read_text() == "notes"
    report.unlink()
    metrics = json.loads(svcil("evaluate", model, photos, "--report", report, "--json")[1])
    assert str(photos / "dog/<b>cat.png") in [error["path"] for error in metrics["errors"]]
    page = report.read_text("utf-8")
    assert page.count("data:image/jpeg") == len(metrics["errors"])
    assert "&lt;b&gt;cat.png" in page
    assert "<b>" not in page
