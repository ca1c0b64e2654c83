"""Tests of `Classifier` with a backbone that trains."""

import shutil

import jax
import numpy as np
import pytest
from helpers import (
    TINY_CLASSIFIER_SETTINGS,
    load_model_arrays,
    read_all_files,
    read_checksum,
    select_classes,
)
from PIL import Image
from sklearn.metrics import recall_score

from svcil_jax import Classifier
from svcil_jax.errors import DivergedError, InputError
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.storage.store import Store, count_tree_bytes
from svcil_jax.training import loop

SETTINGS = TINY_CLASSIFIER_SETTINGS | {"train.epochs": 12, "memory.size": 24, "augment.shift": 0}


@pytest.fixture(scope="module")
def base_directory(digits, tmp_path_factory):
    """A model of the classes 0 and 1."""
    path = tmp_path_factory.mktemp("base") / "model"
    Classifier.create(path, SETTINGS).learn(*select_classes(digits.train, [0, 1]))
    return path


@pytest.fixture
def path(base_directory, tmp_path):
    """A writable copy of that model, which also tests that a model can be moved."""
    return shutil.copytree(base_directory, tmp_path / "model")


def test_learn_adds_classes_and_preserves_old_attention_rows(digits, path):
    model, before = Classifier.open(path), load_model_arrays(path)["weights"]["params"]
    model.learn(*select_classes(digits.train, [3, 2]))
    images, labels = select_classes(digits.test, range(4))
    assert model.classes == [0, 1, 2, 3]
    assert recall_score(labels, model.predict(images), average=None).min() > 0.7
    np.testing.assert_array_equal(Classifier.open(path).predict(images), model.predict(images))

    tree = load_model_arrays(path)
    after = tree["weights"]["params"]
    assert after["class_attention"].shape == (4, 32)
    assert after["class_attention"][:2].tobytes() == before["class_attention"].tobytes()
    assert (after["head"][:2] != before["head"]).all()
    assert list(np.bincount(tree["kept"]["labels"])) == [6] * 4
    assert model.memory_bytes == count_tree_bytes(tree) - count_tree_bytes(tree["weights"])
    assert model.history[-1]["excess_bytes"] == 0
    assert [p.name for p in path.parent.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("schedule", "rate_factors"),
    [
        ({"train.milestones": [0.5]}, [1, 1, 0.1, 0.1]),
        ({"train.decay": "cosine"}, np.cos(np.pi * np.array([1, 3, 5, 7]) / 16) ** 2),
    ],
)
def test_training_step_matches_sgd_formula(digits, tmp_path, schedule, rate_factors):
    # With one class the loss is constant, so only weight decay changes the weights.
    settings = {"train.weight_decay": 0.5, "train.epochs": 4, "method": "finetune", **schedule}
    kernels = []
    for name, overrides in ("initial", {"train.weight_decay": 0}), ("decayed", {}):
        model = Classifier.create(tmp_path / name, TINY_CLASSIFIER_SETTINGS | settings | overrides)
        model.learn(*select_classes(digits.train, [5], 10))
        params = load_model_arrays(tmp_path / name)["weights"]["params"]
        kernels.append(params["backbone"]["stem"]["kernel"])
    weight, velocity = 1, 0
    for rate in 0.05 * np.array(rate_factors):
        velocity = 0.9 * velocity + 0.5 * weight
        weight -= rate * velocity
    np.testing.assert_allclose(kernels[1], weight * kernels[0], rtol=1e-5)


def test_later_tasks_reuse_compiled_step(digits, path):
    model = Classifier.open(path)
    model.learn(*select_classes(digits.train, [2]))
    program_count = loop._run_steps._cache_size()
    model.learn(*select_classes(digits.train, [3, 4, 5], 7))
    assert loop._run_steps._cache_size() == program_count


@pytest.mark.parametrize("method", ["svcil", "svcil_paper", "finetune"])
def test_learn_starts_from_single_image(digits, tmp_path, method):
    model = Classifier.create(tmp_path / "model", TINY_CLASSIFIER_SETTINGS | {"method": method})
    model.learn(digits.train.images[:1, ..., 0], ["007"])
    assert set(Classifier.open(tmp_path / "model").predict(digits.test.images)) == {"007"}
    model.learn(digits.train.images[1:34], ["=1+1"] * 33)
    assert Classifier.open(tmp_path / "model").classes == ["007", "=1+1"]
    assert model.predict(digits.test.images[:0]).shape == (0,)
    if method == "finetune":
        assert model.memory_bytes == 0
    else:
        exemplars = load_model_arrays(tmp_path / "model")["kept"]["images"]
        assert sorted(map(bytes, exemplars)) == sorted(map(bytes, digits.train.images[:34]))


def test_bfloat16_training_approximates_float32_and_stores_float32(
    digits, base_directory, tmp_path
):
    heads = []
    for precision in "float32", "bfloat16":
        path = shutil.copytree(base_directory, tmp_path / precision)
        store = Store(path, "model")
        record, tree = store.load()
        record["config"] |= {"train.precision": precision, "train.max_steps": 2}
        store.commit(record, tree)
        Classifier.open(path).learn(*select_classes(digits.train, [2, 3]))
        heads.append(load_model_arrays(path)["weights"]["params"]["head"])
    assert heads[1].dtype == np.float32
    assert 0 < abs(heads[1] - heads[0]).max() < 0.01


def test_learn_extends_known_class_within_cap(digits, path):
    model = Classifier.open(path)
    model.learn(*select_classes(digits.test, [1], 5))
    assert model.classes == [0, 1]
    assert len(load_model_arrays(path)["kept"]["images"]) == 24
    assert [entry["memory_items"] for entry in model.history] == [80, 85]  # vectors, of up to 96


def test_repeated_image_is_stored_once_under_latest_label(digits, tmp_path):
    model = Classifier.create(tmp_path / "model", TINY_CLASSIFIER_SETTINGS)
    images, labels = select_classes(digits.train, [0, 1], 5)
    images = [Image.fromarray(image[..., 0]) for image in images]
    model.learn(images, labels)
    assert not model.learn(images, labels)
    assert len(model.history) == 1

    assert model.learn(images[:7], [0] * 6 + [1]).relabelled == ["image 5"]
    assert list(np.bincount(load_model_arrays(tmp_path / "model")["kept"]["labels"])) == [6, 4]
    model.learn(images[:2], [0, 0], replace=True)
    assert list(np.bincount(load_model_arrays(tmp_path / "model")["kept"]["labels"])) == [2, 4]
    with pytest.raises(InputError, match="Rename the class"):
        model.learn(images[:2], [1, 1])


def test_assess_accepts_files_of_another_size(digits, path, tmp_path):
    images, _ = select_classes(digits.test, [0, 1], 3)
    paths = [tmp_path / f"{i}.png" for i in range(len(images))]
    for image, file in zip(images, paths, strict=True):
        Image.fromarray(image[..., 0]).resize((64, 64), Image.Resampling.NEAREST).save(file)
    model = Classifier.open(path)
    actual = model.assess(paths)
    np.testing.assert_array_equal(actual.labels, model.predict(images))
    np.testing.assert_array_equal(actual.labels, actual.probabilities.argmax(1))
    assert actual.familiarity.min() > 0
    assert actual.familiarity.max() <= 1


@pytest.mark.parametrize("overrides", [{}, {"memory.store": "features"}, {"memory.packed": False}])
def test_memory_fills_byte_cap(digits, tmp_path, overrides):
    model = Classifier.create(
        tmp_path / "model", TINY_CLASSIFIER_SETTINGS | {"memory.bytes": 10000} | overrides
    )
    for classes in [0, 1], [2, 3]:
        model.learn(*select_classes(digits.train, classes))
        assert 9000 < model.memory_bytes <= 10000


def test_svcil_paper_reports_excess_vectors(digits, tmp_path):
    settings = TINY_CLASSIFIER_SETTINGS | {"method": "svcil_paper", "memory.size": 2}
    model = Classifier.create(tmp_path / "model", settings)
    model.learn(*select_classes(digits.train, [0, 1]))
    (entry,) = model.history
    assert entry["excess_vectors"] > 0
    assert entry["excess_vectors"] == entry["support_vectors"] - 2
    assert entry["excess_bytes"] == entry["excess_vectors"] * 4 * (32 + 1)


def test_svcil_paper_stores_features_within_byte_cap(digits, tmp_path):
    settings = TINY_CLASSIFIER_SETTINGS | {"method": "svcil_paper", "memory.store": "features"}
    model = Classifier.create(tmp_path, settings | {"memory.bytes": 6000, "svm.refit": True})
    images, labels = select_classes(digits.train, [0, 1, 2], 30)
    model.learn(images[labels == 0], labels[labels == 0])
    assert set(model.predict(images)) == {0}
    previous_features = load_model_arrays(tmp_path)["kept"]["features"]
    model.learn(images[labels > 0], labels[labels > 0])

    kept = load_model_arrays(tmp_path)["kept"]
    assert kept.keys() == {"features", "labels", "hashes", "svm"}
    assert model.memory_bytes <= 6000
    assert np.bincount(kept["labels"]).tolist() == [7, 7, 7]
    assert {*map(bytes, kept["features"][:7])} <= {*map(bytes, previous_features)}
    assert {*map(bytes, kept["svm"]["vectors"])} <= {*map(bytes, kept["features"])}
    assert (Classifier.open(tmp_path).predict(images) == labels).mean() > 0.6
    with pytest.raises(InputError, match="would not match a changed backbone"):
        model.forget(0)


def test_interrupted_learn_resumes_from_checkpoint(digits, tmp_path):
    class InterruptingMonitor(Monitor):
        def progress(self, label, done, total):
            if label == "task 1" and done == total:
                raise KeyboardInterrupt

    class NoticeRecorder(list, Monitor):
        notice = list.append

    settings = TINY_CLASSIFIER_SETTINGS | {
        "train.epochs": 201 if jax.default_backend() != "cpu" else 11
    }
    task, notices = select_classes(digits.train, [0, 1], 10), NoticeRecorder()
    Classifier.create(tmp_path / "reference", settings).learn(*task)
    model = Classifier.create(tmp_path / "resumed", settings | {"train.checkpoint_seconds": 0})
    with pytest.raises(KeyboardInterrupt):
        model.learn(*task, monitor=InterruptingMonitor())
    assert Classifier.open(tmp_path / "resumed").classes == []
    model.learn(*task, monitor=notices)
    assert "come from a checkpoint" in notices[0]
    assert read_checksum(tmp_path / "resumed") == read_checksum(tmp_path / "reference")


def test_stale_handle_preserves_concurrent_change(digits, path):
    first, stale = Classifier.open(path), Classifier.open(path)
    first.learn(*select_classes(digits.train, [2], 5))
    stale.learn(*select_classes(digits.train, [3], 5))
    assert Classifier.open(path).classes == [0, 1, 2, 3]


@pytest.mark.parametrize(("steps", "message"), [(6, "task 1, at step"), (1, "features overflow")])
def test_diverged_learn_leaves_model_unchanged(digits, tmp_path, steps, message):
    settings = {"train.learning_rate": 1e30, "train.max_steps": steps}
    model = Classifier.create(tmp_path / "model", TINY_CLASSIFIER_SETTINGS | settings)
    with pytest.raises(DivergedError, match=message):
        model.learn(*select_classes(digits.train, [0, 1]))
    assert Classifier.open(tmp_path / "model").classes == []


IMAGES = np.zeros((30, 8, 8, 1), np.uint8)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES / 255, [2] * 30, "uint8"),
        (IMAGES[:, :7], [2] * 30, r"takes images of shape \(8, 8, 1\)"),
        ([IMAGES[0], IMAGES[0] / 2], [2, 2], "uint8"),
        (IMAGES, None, "a label for each image, or a directory"),
        (IMAGES, [2] * 29, "one label for each"),
        (IMAGES[:0], [], "at least one image"),
        (IMAGES, ["2"] * 30, "all str or all int"),
        (IMAGES, [2.5] * 30, "all str or all int"),
        (IMAGES, range(30), "smallest cap that works is 30"),
    ],
)
def test_learn_rejects_invalid_input_and_changes_nothing(path, images, labels, message):
    before = read_all_files(path)
    with pytest.raises(InputError, match=message):
        Classifier.open(path).learn(images, labels)
    assert read_all_files(path) == before


def test_create_rejects_existing_model(path):
    with pytest.raises(InputError, match="holds a model already"):
        Classifier.create(path)


def test_open_rejects_missing_model(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        Classifier.open(tmp_path / "missing")


def test_create_rejects_ignored_key(tmp_path):
    with pytest.raises(InputError, match="has no effect"):
        Classifier.create(
            tmp_path / "new",
            TINY_CLASSIFIER_SETTINGS | {"method": "finetune", "memory": {"size": 5}},
        )


def test_predict_rejects_model_without_classes(tmp_path):
    with pytest.raises(InputError, match="knows no class"):
        Classifier.create(tmp_path / "new", TINY_CLASSIFIER_SETTINGS).predict(IMAGES)


def test_learn_rejects_mean_of_wrong_channel_count(tmp_path):
    model = Classifier.create(
        tmp_path / "rgb", TINY_CLASSIFIER_SETTINGS | {"backbone.mean": [0, 0, 0]}
    )
    with pytest.raises(InputError, match="has 3 values, for images of 1"):
        model.learn(IMAGES, [0] * 30)


@pytest.mark.parametrize(
    ("store", "message"), [("images", "keeps images"), ("features", "selects its support vectors")]
)
def test_svcil_paper_rejects_merge_rule(tmp_path, store, message):
    overrides = {"memory.store": store, "memory.rule": "merge"}
    with pytest.raises(InputError, match=f"svcil_paper {message}"):
        Classifier.create(
            tmp_path / "paper", TINY_CLASSIFIER_SETTINGS | {"method": "svcil_paper"} | overrides
        )
