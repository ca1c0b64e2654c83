"""Images that are decoded on demand: large directories, and TensorFlow Datasets."""

import sys
import tracemalloc

import numpy as np
import pytest
from helpers import (
    TINY_CLASSIFIER_SETTINGS,
    TINY_GENERATOR_SETTINGS,
    format_options,
    read_results,
    select_classes,
    write_class_images,
)
from PIL import Image

from svcil_jax import Classifier, Generator
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.data.parallel_decode import build_resize_spec
from svcil_jax.errors import InputError
from svcil_jax.model.encoders import InputEncoder, encode_inputs
from svcil_jax.runtime.monitor import NULL_MONITOR


def write_digits(directory, split, classes):
    for index, (image, label) in enumerate(zip(*select_classes(split, classes, 30), strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / str(label) / f"{index}.png")
    return directory


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [(Classifier, TINY_CLASSIFIER_SETTINGS), (Generator, TINY_GENERATOR_SETTINGS)],
)
def test_streamed_training_matches_in_memory_training(digits, tmp_path, model_class, settings):
    tasks = [write_digits(tmp_path / "a", digits.train, [0, 1])]
    tasks.append(write_digits(tmp_path / "b", digits.test, [1, 2]))
    if model_class is Generator:
        settings = settings | {"pretrain.steps": 20, "learn.steps": 20}
    checksums = set()
    for cache_bytes in 0, 10**6:
        model = model_class.create(
            tmp_path / str(cache_bytes), settings | {"train.cache_bytes": cache_bytes}
        )
        for task in tasks:
            model.learn(task)
        checksums.add(model.checksum)
    assert len(checksums) == 1


def test_lazy_images_use_little_memory_and_detect_changes(tmp_path):
    paths = sorted(write_class_images(tmp_path, ["a"], 10).rglob("*.png"))
    encoder = InputEncoder(build_resize_spec((128, 128, 3)), cache_bytes=10**6)
    tracemalloc.start()
    images = encode_inputs(paths * 100, encoder, NULL_MONITOR, skip_unreadable=False).examples
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert images.shape == (1000, 128, 128, 3)
    assert allocated_bytes < np.prod(images.shape) / 20
    paths[3].write_bytes(paths[4].read_bytes())
    assert np.asarray(images[:3]).shape == (3, 128, 128, 3)
    with pytest.raises(InputError, match=r"3\.png has changed"):
        np.asarray(images[:4])


@pytest.fixture(scope="module")
def tfds_directory(digits, tmp_path_factory):
    """The digits as a TFDS dataset, whose test split is unlabelled."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    root = tmp_path_factory.mktemp("tfds")

    class OwnDigits(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = root

        def _info(self):
            label = tfds.features.ClassLabel(names=["zero", "one", "two", "three"])
            features = {"picture": tfds.features.Image(shape=(8, 8, 1)), "digit": label}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            train, test = (select_classes(split, range(4)) for split in digits[:2])
            splits = {"train": train, "validation": test, "test": (test.images, [-1] * 9)}
            return {name: self._generate_examples(*split) for name, split in splits.items()}

        def _generate_examples(self, images, labels):
            for index, (image, label) in enumerate(zip(images, labels, strict=False)):
                Image.fromarray(image[..., 0]).save(root / "image.png")
                yield index, {"picture": (root / "image.png").read_bytes(), "digit": int(label)}

    OwnDigits(data_dir=root, file_format="array_record").download_and_prepare()
    return root


def test_tfds_dataset_preserves_images_labels_and_names(tfds_directory, digits):
    dataset = load_dataset(DataConfig("tfds:own_digits", str(tfds_directory)))
    assert dataset.names == ["zero", "one", "two", "three"]
    for split, original in zip(dataset[:2], digits[:2], strict=True):
        encoder = InputEncoder(build_resize_spec((8, 8, 1)))
        inputs = encode_inputs(split.images, encoder, NULL_MONITOR, skip_unreadable=False)
        actual = zip(map(bytes, np.asarray(inputs.examples)), split.labels, strict=True)
        images, labels = select_classes(original, range(4))
        assert sorted(actual) == sorted(zip(map(bytes, images), labels, strict=True))


def test_tfds_dataset_streams_without_tensorflow(svcil, tfds_directory, tmp_path):
    settings = TINY_CLASSIFIER_SETTINGS | {
        "data.name": "tfds:own_digits",
        "data.root": str(tfds_directory),
    }
    settings |= {"train.cache_bytes": 0, "train.epochs": 6}
    assert svcil("--config", "digits", "--output", tmp_path, *format_options(settings))[0] == 0
    assert read_results(tmp_path)["last_accuracy"] > 50
    assert "tensorflow" not in sys.modules


def test_load_dataset_reports_missing_tfds_dataset_or_extra(tfds_directory, monkeypatch):
    with pytest.raises(InputError, match="Could not open tfds:own_digitz"):
        load_dataset(DataConfig("tfds:own_digitz", str(tfds_directory)))
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match="tfds extra"):
        load_dataset(DataConfig("tfds:own_digits"))
