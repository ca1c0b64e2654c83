"""Embeddings as the input of a model without a backbone, and as the output of `embed`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, make_images, write_class_images
from PIL import Image

from svcil_jax import Classifier
from svcil_jax.errors import InputError
from svcil_jax.model import encoders

NO_BACKBONE = {"backbone.name": "none"}
EMBEDDINGS, LABELS, _ = make_blobs([8, 8, 8], features=64, spread=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    classifier = Classifier.create(tmp_path_factory.mktemp("embeddings") / "model", NO_BACKBONE)
    classifier.learn(EMBEDDINGS, LABELS)
    return classifier


def test_predict_separates_embeddings(model):
    np.testing.assert_array_equal(model.predict(EMBEDDINGS + 0.1), LABELS)


def test_predict_accepts_one_embedding(model):
    assert model.predict(EMBEDDINGS[0].tolist()).tolist() == [LABELS[0]]


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_predict_ignores_scale(model, scale):
    expected = model.predict_proba(EMBEDDINGS)
    np.testing.assert_array_equal(model.predict_proba(scale * EMBEDDINGS), expected)


def test_learn_skips_repeated_embeddings_of_other_layout(model):
    assert model.learn(np.asfortranarray(EMBEDDINGS, np.float32), LABELS).repeated == 24


def test_chunk_size_does_not_change_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_EMBEDDING_VALUES_PER_CHUNK", 5 * 64)
    chunked = Classifier.create(tmp_path / "model", NO_BACKBONE)
    invalid_row = np.zeros((1, 64))
    embeddings, labels = np.insert(EMBEDDINGS, 7, invalid_row, 0), np.insert(LABELS, 7, 0)
    changes = chunked.learn(embeddings, labels, skip_unreadable=True)
    assert changes.unreadable == ["embedding 7: it is a zero vector"]
    assert chunked.checksum == model.checksum


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [
        (np.full((1, 64), np.nan), "embedding 0: it has a NaN"),
        (np.full((1, 64), 1e300), "finite in float32"),
        (np.zeros((1, 64)), "zero vector"),
        (np.ones((1, 63)), "width 64, got width 63"),
        (np.ones((1, 64), complex), "complex128"),
        ([[1.0, 2.0], [1.0]], "one width"),
        (make_images("cat", 1), r"shape \(count, width\)"),
        ("photo.png", "takes embeddings.*photo.png"),
    ],
)
def test_invalid_embeddings_are_refused(model, embeddings, message):
    with pytest.raises(InputError, match=message):
        model.predict(embeddings)
    with pytest.raises(InputError, match=message):
        model.learn(embeddings, [0])


def test_image_key_is_refused_without_backbone(tmp_path):
    with pytest.raises(InputError, match="image_size has no effect"):
        Classifier.create(tmp_path / "model", NO_BACKBONE | {"backbone.image_size": 32})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": EMBEDDINGS}, "named 'embeddings'"),
        ({"embeddings": EMBEDDINGS}, "named 'labels'"),
        ({"embeddings": EMBEDDINGS, "labels": LABELS[1:]}, "must have shape (24,)"),
        ({"embeddings": EMBEDDINGS, "labels": LABELS.astype(object)}, ".astype(str)"),
    ],
)
def test_invalid_file_is_refused(svcil, tmp_path, arrays, message):
    np.savez(path := tmp_path / "data.npz", **arrays)
    assert message in svcil("learn", tmp_path / "model", path, "--backbone.name", "none")[2]
    assert not (tmp_path / "model").exists()


def test_image_model_refuses_embedding_file(svcil, tmp_path):
    assert "--backbone.name none" in svcil("learn", tmp_path / "model", tmp_path / "data.npz")[2]


def test_commands_read_embedding_file(svcil, tmp_path):
    np.savez(path := tmp_path / "data.npz", embeddings=EMBEDDINGS, labels=LABELS)
    assert svcil("learn", tmp_path / "model", path, "--backbone.name", "none")[0] == 0
    assert json.loads(svcil("evaluate", tmp_path / "model", path, "--json")[1])["accuracy"] == 100
    rows = svcil("predict", tmp_path / "model", path, path, "--format", "jsonl")[1].splitlines()
    assert json.loads(rows[25]).items() >= {"path": f"{path}[1]", "label": LABELS[1]}.items()


def test_model_of_embed_output_matches_image_model(svcil, backbone_directory, tmp_path):
    photos = write_class_images(tmp_path / "photos", ["cat", "dog"])
    image_model = Classifier.create(tmp_path / "images", {"backbone.name": backbone_directory})
    assert svcil("embed", tmp_path / "images", photos, "--out", tmp_path / "out.npz")[0] == 0
    arrays = np.load(tmp_path / "out.npz")
    assert arrays["paths"].tolist() == sorted(map(str, photos.glob("*/*")))
    embedding_model = Classifier.create(tmp_path / "embeddings", NO_BACKBONE)
    embedding_model.learn(arrays["embeddings"], ["cat"] * 6 + ["dog"] * 6)
    image_model.learn(photos)
    actual = embedding_model.predict_proba(tmp_path / "out.npz")
    np.testing.assert_allclose(actual, image_model.predict_proba(photos), atol=0.01)


def test_trainable_backbone_embeds_unit_vectors():
    model = Classifier.open(Path(__file__).parent / "stored/format-5/trained")
    images = [*map(Image.fromarray, make_images("cat", 3))]
    np.testing.assert_allclose(np.linalg.norm(model.embed(images), axis=1), [1] * 3, rtol=1e-5)


def test_audit_relearns_embeddings(model):
    embeddings, labels, _ = make_blobs([12] * 4, features=64, spread=2)
    assert model.audit(3, embeddings, labels)["relearning"] == {"2": 100}


def test_operations_that_need_backbone_are_refused(model, tmp_path):
    with pytest.raises(InputError, match="requires a backbone"):
        model.embed(EMBEDDINGS)
    with pytest.raises(InputError, match="An export takes images"):
        model.export(tmp_path / "model.jax")
