"""Tests of `memory.codec`. Features come from a random projection, so that no network compiles."""

from unittest.mock import Mock

import numpy as np
import pytest
from helpers import TINY_CLASSIFIER_SETTINGS, make_images
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from svcil_jax.classifier import inference
from svcil_jax.classifier.config import MemoryConfig
from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.memory.exemplar_storage import ImageBudget, store_exemplars
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.task import ExemplarSet, SampleRemoval, Task
from svcil_jax.data import tiles
from svcil_jax.data.lazy_images import LazyImages, concatenate_images, to_object_array
from svcil_jax.data.parallel_decode import build_resize_spec
from svcil_jax.data.round_trip import round_trip_images
from svcil_jax.data.tiles import compute_image_hashes, count_raw_bytes
from svcil_jax.errors import InputError
from svcil_jax.storage.migrations import migrate_model_record
from svcil_jax.storage.store import count_tree_bytes
from svcil_jax.svm.parameters import count_vector_bytes

SHAPE = 40, 40, 3
TILE_CAPACITY = 16


@pytest.fixture(autouse=True)
def fast_encoder(monkeypatch):
    monkeypatch.setattr(tiles, "_ENCODER_SPEED", 10)


@pytest.fixture(autouse=True)
def projected_features(monkeypatch):
    def patch_extractor(name, get_size):
        def build_extractor(config, weights, unit=True, network=None):
            projection = np.random.default_rng(0).normal(size=(np.prod(SHAPE), get_size(config)))
            return lambda images: normalize_rows(
                (np.asarray(images).reshape(len(images), -1) - 128.0) @ projection
            ).astype(np.float32)

        monkeypatch.setattr(inference, name, build_extractor)

    patch_extractor("build_feature_extractor", inference.get_feature_size)
    patch_extractor("build_embedding_extractor", inference.get_embedding_size)


def make_class_images(label, count, start=0):
    return make_images(label, count, start).repeat(2, 1).repeat(2, 2)


def build_task(images, labels, **fields):
    labels, rng = np.asarray(labels, np.int32), np.random.default_rng(0)
    fields = {"classes": int(labels.max(initial=0)) + 1} | fields
    hashes = compute_image_hashes(images)
    return Task(examples=images, labels=labels, hashes=hashes, rng=rng, **fields)


def take_first_rows(rows, quota):
    return rows[:quota]


def compute_error(actual, expected):
    return np.abs(np.asarray(actual, float) - expected).mean()


class UntrainedClassifier:
    """A method whose trainer is a mock."""

    def __init__(self, method="replay", **settings):
        settings = {f"memory.{name}": value for name, value in settings.items()}
        settings |= TINY_CLASSIFIER_SETTINGS | {"method": method}
        if method == "svcil_paper":  # Its excess vectors are exempt from the cap.
            settings["svm.refit"] = True
        self.method = build_method(CLASSIFIER_RESOLVER.resolve(settings))
        self.method.trainer = Mock(is_trainable=True)
        self.kept, self.class_count = {}, 0

    def learn(self, classes, count=64, start=0, **fields):
        images = np.concatenate([make_class_images(label, count, start) for label in classes])
        self.class_count = max(self.class_count, max(classes) + 1)
        fields |= {"classes": self.class_count, "kept": self.kept}
        _, self.kept = self.method.learn(
            build_task(images, np.repeat(classes, count), **fields), None
        )
        return self

    @property
    def exemplars(self):
        return ExemplarSet.from_arrays(self.kept)

    def get_files(self, label):
        exemplars = self.exemplars
        pairs = zip(exemplars.images.tiles, exemplars.labels[exemplars.images.offsets], strict=True)
        return [tile.data for tile, tile_label in pairs if tile_label == label]


@pytest.mark.parametrize(
    ("settings", "codec", "quality"),
    [
        ({}, "raw", None),
        ({"memory.bytes": 10**6}, "avif", 60),
        ({"memory.bytes": 10**6, "method": "podnet"}, "avif", 60),
        ({"memory.bytes": 10**6, "memory.codec": "raw"}, "raw", None),
        ({"memory.bytes": 10**6, "method": "joint"}, "raw", None),
        ({"memory.codec": "avif", "memory.quality": 80}, "avif", 80),
        ({"memory.bytes": 10**6, "memory.store": "features"}, None, None),
        ({"method": "finetune"}, None, None),
    ],
)
def test_effective_codec_follows_cap_and_store(settings, codec, quality):
    config = CLASSIFIER_RESOLVER.resolve(TINY_CLASSIFIER_SETTINGS | settings)
    effective = CLASSIFIER_RESOLVER.get_effective_settings(config)
    assert (effective.get("memory.codec"), effective.get("memory.quality")) == (codec, quality)


@pytest.mark.parametrize(
    ("version", "store", "expected"),
    [(3, "images", "raw"), (4, "images", "raw"), (4, "features", None), (5, "images", None)],
)
def test_migration_sets_raw_codec_under_byte_cap(version, store, expected):
    config = {"method": "svcil", "memory.bytes": 10**6, "memory.store": store}
    record = migrate_model_record({"format": version, "kind": "classifier", "config": config})
    assert record["config"].get("memory.codec") == expected


@pytest.mark.parametrize("method", ["icarl", "svcil_paper", "svcil"])
def test_cap_is_filled_with_equal_counts_and_unchanged_tiles(method):
    cap, files = 120_000, {}
    model = UntrainedClassifier(method, bytes=cap)
    for classes in [0, 1], [2, 3]:
        model.learn(classes, count=96)
        counts = np.bincount(model.exemplars.labels)
        max_unused_bytes = max(tile.byte_count for tile in model.exemplars.images.tiles)
        if method == "svcil_paper":  # It reserves a support vector for each image.
            unused_count = counts.sum() + TILE_CAPACITY - len(model.kept["svm"]["vectors"])
            max_unused_bytes += unused_count * count_vector_bytes(len(counts), 32)
        assert 0 <= cap - count_tree_bytes(model.kept) < max_unused_bytes
        assert counts.min() > 3 * cap / (len(counts) * count_raw_bytes(SHAPE))
        assert np.ptp(counts) <= TILE_CAPACITY
        files = files or {label: model.get_files(label) for label in classes}
    for label, before in files.items():
        after = model.get_files(label)
        assert len(after) < len(before)
        assert after == before[: len(after)]


def test_drift_memory_gives_images_four_fifths_of_free_bytes():
    model = UntrainedClassifier("svcil", bytes=40_000).learn([0, 1], count=96)
    free_bytes = 40_000 - model.method.memory.count_bytes(2, SHAPE)[1]
    assert 0.75 * free_bytes < count_tree_bytes(model.kept["tiles"]) <= 0.8 * free_bytes + 1


@pytest.mark.parametrize("method", ["replay", "svcil"])
def test_tiles_hold_hashes_of_originals_in_herding_order(method):
    raw = UntrainedClassifier(method, size=40).learn([0, 1], count=24).exemplars
    compressed = UntrainedClassifier(method, bytes=10**6).learn([0, 1], count=24).exemplars
    rows = np.r_[:20, 24:44]
    assert_array_equal(compressed.compute_hashes()[rows], raw.compute_hashes())
    assert 0 < compute_error(np.asarray(compressed.images)[rows], raw.images) < 12


def test_item_cap_stores_exact_count():
    model = UntrainedClassifier(size=60, codec="avif").learn([0, 1], count=32)
    first_file = model.get_files(0)[0]
    assert np.bincount(model.learn([2], count=32).exemplars.labels).tolist() == [20] * 3
    assert model.get_files(0)[0] == first_file


def test_error_names_cap_that_holds_one_image_per_class():
    model = UntrainedClassifier("svcil", bytes=1000)
    with pytest.raises(InputError, match="smallest cap") as error:
        model.learn([0, 1], count=4)
    model.method.trainer.train.assert_not_called()
    cap = int(str(error.value).split()[-1].rstrip("."))
    model = UntrainedClassifier("svcil", bytes=cap).learn([0, 1], count=4)
    assert set(model.exemplars.labels) == {0, 1}
    assert count_tree_bytes(model.kept) <= cap


def test_sample_removal_encodes_only_its_tile_again():
    model = UntrainedClassifier(bytes=10**6).learn([0], count=40)
    before = model.exemplars
    hashes = before.compute_hashes()
    after = model.method.memory.remove_samples(before, SampleRemoval(hashes[20:21]))
    assert_array_equal(after.compute_hashes(), np.delete(hashes, 20))
    assert compute_error(after.images, np.delete(np.asarray(before.images), 20, 0)) < 8
    pairs = zip(before.images.tiles, after.images.tiles, strict=True)
    assert [old.data == new.data for old, new in pairs] == [True, False, True]


def test_known_class_gains_tiles_of_new_images():
    model = UntrainedClassifier(bytes=60_000).learn([0], count=48)
    files, hashes = model.get_files(0), model.exemplars.compute_hashes()
    model.learn([0], count=48, start=48)
    old_mask = np.isin(model.exemplars.compute_hashes(), hashes)
    assert 0.25 < old_mask.mean() < 0.75
    assert old_mask.sum() == TILE_CAPACITY * len(set(files) & set(model.get_files(0)))
    assert count_tree_bytes(model.kept) <= 60_000


def test_only_later_tasks_train_on_round_tripped_images():
    model = UntrainedClassifier(bytes=10**6).learn([0], count=8).learn([1], count=8)
    first, second = (call.args[0] for call in model.method.trainer.train.call_args_list)
    originals = make_class_images(1, 8)
    assert_array_equal(first.examples, make_class_images(0, 8))
    assert_array_equal(second.append_exemplars()[0][:8], tiles.encode_tile(originals, 60).decode())
    hashes = compute_image_hashes(originals).tolist()
    rows = [hashes.index(key) for key in model.exemplars.compute_hashes()[8:].tolist()]
    assert model.get_files(1) == [tiles.encode_tile(originals[rows], 60).data]


def test_forget_decodes_each_tile_once(monkeypatch):
    model = UntrainedClassifier("icarl", bytes=10**6).learn([0, 1, 2], count=20)
    decoded, decode = [], tiles.Tile.decode
    monkeypatch.setattr(tiles.Tile, "decode", lambda x: decoded.append(x.data) or decode(x))
    files = [file for label in range(3) for file in model.get_files(label)]
    model.method.trainer.reset_mock()  # The recorded tasks hold decoded tiles.
    model.method.predictor({"weights": {}, "kept": model.kept})
    assert not decoded
    model.method.trainer.unlearn = lambda task, *_: task.append_exemplars() and {}
    task = build_task(make_class_images(0, 1)[:0], [], classes=3, kept=model.kept)
    model.method.forget(task, np.array([True, False, True]), None)
    assert sorted(decoded) == sorted(files)


def test_round_trip_of_lazy_images_is_lazy_and_equal():
    images, labels = make_class_images(0, 40), np.arange(40) % 2
    lazy = LazyImages(
        to_object_array(images), compute_image_hashes(images), build_resize_spec(SHAPE)
    )
    actual = concatenate_images(round_trip_images(lazy, labels, 60), images[:2])
    expected = np.concatenate([round_trip_images(images, labels, 60), images[:2]])
    rows = np.random.default_rng(0).permutation(42)
    assert isinstance(actual, LazyImages)
    assert_array_equal(np.asarray(actual[rows]), expected[rows])
    assert_array_equal(actual.hashes, compute_image_hashes(expected))


def test_tiles_are_independent_of_worker_count(monkeypatch):
    files = []
    for worker_count in 1, 4:
        monkeypatch.setattr(tiles, "_WORKER_COUNT", worker_count)
        files.append(
            UntrainedClassifier(bytes=30_000).learn([0, 1], count=40).kept["tiles"]["data"]
        )
    assert_array_equal(*files)


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 4)),
    noise_fraction=st.sampled_from([0, 0.5, 1]),
    quality=st.sampled_from([60, 100]),
    raw_count=st.integers(4, 24),
)
@example(shape=(8, 8, 1), noise_fraction=1, quality=60, raw_count=4)
@example(shape=(16, 32, 1), noise_fraction=0.5, quality=100, raw_count=4)
@example(shape=(161, 200, 3), noise_fraction=0.5, quality=100, raw_count=5)
def test_cap_holds_at_least_raw_count_of_any_shape(shape, noise_fraction, quality, raw_count):
    rng, config = np.random.default_rng(0), MemoryConfig(codec="avif", quality=quality)
    max_bytes, class_size = raw_count * count_raw_bytes(shape), 6
    images = rng.integers(256, size=(4 * class_size, *shape), dtype=np.uint8)
    flat_mask = rng.random(len(images)) >= noise_fraction
    images[flat_mask] = images[flat_mask, :1, :1]
    labels = np.arange(len(images)) // class_size
    originals = dict(zip(compute_image_hashes(images).tolist(), images, strict=True))
    exemplars = None
    for label in range(4):
        task = build_task(images[labels == label], labels[labels == label], exemplars=exemplars)
        budget = ImageBudget(raw_count // (label + 1), max_bytes)
        stored, _ = store_exemplars(config, task, take_first_rows, budget)
        exemplars = ExemplarSet.from_arrays(arrays := stored.to_arrays())
        assert count_tree_bytes(arrays) <= max_bytes
        assert np.bincount(exemplars.labels).min() >= min(budget.quota, class_size)
        assert_array_equal(exemplars.labels, stored.labels)
        assert_array_equal(exemplars.compute_hashes(), stored.compute_hashes())
    expected = np.array([originals[key] for key in exemplars.compute_hashes().tolist()])
    assert compute_error(exemplars.images, expected) < 30  # Unrelated images differ by 64 or more.
