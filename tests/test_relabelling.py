"""`learn` must not lose a class or an image, or count an image twice."""

import gc
import io
import shutil
import sys
import weakref

import numpy as np
import pytest
from helpers import TINY_CLASSIFIER_SETTINGS, make_images, read_all_files, write_class_images
from PIL import Image

from svcil_jax import Classifier
from svcil_jax.errors import InputError
from svcil_jax.model import preparation
from svcil_jax.storage.store import Store

PETS = ["cat", "dog", "hamster"]


@pytest.fixture
def photo_directory(tmp_path):
    return write_class_images(tmp_path / "parent" / "photos", PETS)


@pytest.fixture
def create_model(backbone_directory, tmp_path):
    def create(**settings):
        return Classifier.create(
            tmp_path / "model", {"backbone.name": backbone_directory} | settings
        )

    return create


@pytest.fixture
def model(create_model, photo_directory):
    classifier = create_model()
    classifier.learn(photo_directory)
    return classifier


def load_memory(tmp_path):
    return Store(tmp_path / "model", "model").load()[1]["kept"]


def test_learn_on_parent_directory_is_refused(svcil, model, photo_directory, tmp_path):
    before = read_all_files(tmp_path / "model")
    status, _, message = svcil("learn", tmp_path / "model", photo_directory.parent)
    assert status == 2
    assert "'cat', 'dog', 'hamster'" in message
    assert read_all_files(tmp_path / "model") == before


def test_learn_after_rename_needs_confirmation(model, photo_directory):
    model.rename("dog", "hound")
    with pytest.raises(InputError, match=r"'hound'.*--yes"):
        model.learn(photo_directory)
    assert model.learn(photo_directory, yes=True).emptied == ["hound"]


@pytest.mark.parametrize(("answer", "expected_class"), [("y\n", "dog"), ("\n", "hound")])
def test_learn_asks_at_terminal(
    svcil, model, photo_directory, tmp_path, monkeypatch, answer, expected_class
):
    terminal = io.StringIO(answer)
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", terminal)
    model.rename("dog", "hound")
    assert "[y/N]" in svcil("learn", tmp_path / "model", photo_directory)[2]
    assert set(model.classes) == {"cat", "hamster", expected_class}


@pytest.mark.parametrize("label", ["Cat", "cat ", "ｃat", "cat\u200b"])
def test_similar_label_needs_confirmation(model, label):
    with pytest.raises(InputError, match=r"'cat' and '.*at"):
        model.learn(make_images("parrot", 2), [label] * 2)


def test_confirmed_similar_labels_are_not_reported_again(model):
    model.learn(make_images("parrot", 2), ["Cat"] * 2, yes=True)
    assert model.learn(make_images("parrot", 1, start=2), ["Cat"]).extended == {"Cat": 1}


def test_open_handle_sees_forget_by_another(model, tmp_path):
    other_handle = Classifier.open(tmp_path / "model")
    assert other_handle.predict(make_images("dog", 1))[0] == "dog"
    model.forget("dog")
    assert other_handle.predict(make_images("dog", 1))[0] != "dog"
    model.rename("cat", "lion")
    assert other_handle.classes == ["lion", "hamster"]


@pytest.mark.parametrize(
    "settings",
    [{"memory.size": 3}, {"method": "simplecil"}, {"method": "teen"}, {"method": "fecam"}],
)
def test_relabelling_summarized_image_is_refused(create_model, photo_directory, settings):
    model = create_model(**settings)
    model.learn(photo_directory)
    checksum = model.checksum
    for image in make_images("cat", 6):
        with pytest.raises(InputError, match=r"'cat'.*--replace"):
            model.learn(image[None], ["dog"])
    assert model.checksum == checksum


def test_relabelling_with_replace_counts_each_image_once(create_model, photo_directory, tmp_path):
    model = create_model(**{"memory.size": 3})
    model.learn(photo_directory)
    (photo_directory / "cat/0.png").rename(photo_directory / "dog/moved.png")
    model.learn(photo_directory, replace=True)
    assert load_memory(tmp_path)["weights"].tolist() == [5, 7, 6]


@pytest.mark.parametrize("settings", [{"memory.size": 4}, {"method": "simplecil"}])
def test_relabelling_whole_summarized_class_removes_it(create_model, photo_directory, settings):
    model = create_model(**settings)
    model.learn(photo_directory)
    model.learn(make_images("cat", 6), ["lion"] * 6, yes=True)
    assert model.classes == ["dog", "hamster", "lion"]


def test_relabelling_only_exemplar_keeps_class(create_model, photo_directory):
    model = create_model(**{"memory.size": 4, "memory.rule": "herding"})
    model.learn(photo_directory)
    refusals = []
    for image in make_images("cat", 6):
        try:
            model.learn(image[None], ["dog"], yes=True)
        except InputError as error:
            refusals.append(error)
    assert len(refusals) == 1
    assert model.classes == PETS


@pytest.mark.parametrize("method", ["svcil", "fecam"])
def test_trained_backbone_counts_repeated_images_once(digits, tmp_path, method):
    settings = (
        TINY_CLASSIFIER_SETTINGS
        | {"method": method}
        | ({"memory.size": 8} if method == "svcil" else {})
    )
    model = Classifier.create(tmp_path / "model", settings)
    rows = np.flatnonzero(digits.train.labels < 2)[:44]
    for row_count in 40, 44:
        model.learn(*digits.train.take(rows[:row_count]), deduplicate=True)
    memory = load_memory(tmp_path)
    assert (memory["bank"]["weights"] if method == "svcil" else memory["counts"]).sum() == 44


def build_wide_photo(label, index):
    """Return a 16:9 photo whose subject fills only its left quarter."""
    canvas = Image.new("RGB", (80, 45), "gray")
    canvas.paste(Image.fromarray(make_images(label, 1, index)[0]).resize((16, 45)))
    return canvas


def test_default_model_sees_whole_image(create_model):
    model = create_model()
    model.learn(
        [build_wide_photo(label, i) for label in PETS for i in range(4)], np.repeat(PETS, 4)
    )
    assert model.predict([build_wide_photo(label, 50) for label in PETS]).tolist() == PETS


def test_photos_that_agree_inside_crop_are_distinct(create_model):
    model = create_model(**{"backbone.resize": "center_crop"})
    images = [build_wide_photo("cat", index) for index in range(4)]
    assert model.learn(images, ["cat"] * 4).added == {"cat": 4}
    assert model.learn(images, ["cat"] * 4).repeated == 4


def test_value_range_setting_matches_8_bit_copy(create_model, photo_directory):
    model = create_model(**{"backbone.value_range": [0, 4080]})
    model.learn(photo_directory)
    gray = make_images("cat", 1)[0, ..., 0]
    np.testing.assert_array_equal(
        model.predict_proba(Image.fromarray(gray.astype("u2") * 16)),
        model.predict_proba(Image.fromarray(gray)),
    )


def test_forget_releases_previous_generation(model):
    features = weakref.ref(model._learner.state.kept["features"])
    model.forget("dog")
    gc.collect()
    assert features() is None


def test_refused_learn_leaves_no_features(create_model, photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_MIN_CHECKPOINTED_IMAGE_COUNT", 1)
    model = create_model()
    model.learn(photo_directory)
    with pytest.raises(InputError, match="--yes"):
        model.learn(make_images("cat", 6), ["lion"] * 6)
    assert not (tmp_path / "model.svcil-checkpoints").exists()


def test_evaluate_names_unknown_classes(model, photo_directory):
    shutil.rmtree(photo_directory)
    with pytest.raises(InputError, match=r"None of the images belongs.*parrot.*cat, dog, hamster"):
        model.evaluate(write_class_images(photo_directory, ["parrot"]))
