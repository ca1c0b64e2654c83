"""Image directories, features and models that the benchmarks take as input."""

import pickle
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.svm import SVC

from svcil_jax import Classifier
from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.methods.registry import build_method
from svcil_jax.classifier.task import Task
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.model.record import get_model_store
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.training.stage_cache import StageCache

# The publisher's preprocessing, which torch_frozen.py uses. The default would stretch the image.
FROZEN_SETTINGS = {"backbone.resize": "center_crop"}


def write_photos(directory, class_names, image_count, size=(500, 375)):
    """Write JPEG crops of scikit-learn's two sample photos, and return `directory`."""
    rng, photos = np.random.default_rng(image_count), load_sample_images().images
    for index, (left, top) in enumerate(rng.uniform(0, 120, (image_count, 2))):
        label = index % len(class_names)
        (directory / class_names[label]).mkdir(parents=True, exist_ok=True)
        crop = Image.fromarray(photos[label]).resize(size, box=(left, top, left + 400, top + 300))
        crop.save(directory / class_names[label] / f"{index}.jpg", quality=90)
    return directory


def write_dataset(directory, dataset_name, data_root, class_count, image_count):
    """Write a data set's images as PNGs, labelled modulo `class_count`, and return `directory`."""
    images, labels = load_dataset(DataConfig(dataset_name, data_root, per_class=800)).train
    for label in range(class_count):
        (directory / str(label)).mkdir(parents=True)
        class_images = images[labels % class_count == label][: image_count // class_count]
        for index, image in enumerate(class_images):
            Image.fromarray(image.squeeze()).save(directory / str(label) / f"{index}.png")
    return directory


def load_features(run_directory, class_count, per_class):
    """Return quantized features from a run's model, with their class indices and hashes."""
    bank = FeatureBank.from_arrays(get_model_store(run_directory / "model").load()[1]["kept"])
    rows = np.hstack([np.flatnonzero(bank.labels == c)[:per_class] for c in range(class_count)])
    return bank.features[rows], bank.labels[rows].astype(np.int32), bank.hashes[rows]


def learn_features(config, features, labels, hashes):
    """Return a frozen classifier's arrays after one task of quantized `features`."""
    class_count, rng = int(labels.max()) + 1, np.random.default_rng(0)
    task = Task(examples=features, labels=labels, hashes=hashes, classes=class_count, rng=rng)
    disabled_cache = StageCache(Path(), False, config.train, "", NULL_MONITOR)
    weights, kept = build_method(config).learn(task, disabled_cache)
    return {"weights": weights, "kept": kept}


def write_frozen_models(directory, run_directory, class_count, per_class):
    """Write a run's features as the 224-pixel models `model` and `reference` in `directory`."""
    features, labels, hashes = load_features(run_directory, class_count, per_class)
    class_names = [f"c{index}" for index in range(class_count)]
    config = Classifier.create(directory / "model", FROZEN_SETTINGS).config
    store = get_model_store(directory / "model")
    record = store.read() | {"classes": class_names, "image_shape": [224, 224, 3]}
    store.commit(record, learn_features(config, features, labels, hashes))
    x, y = dequantize_features(features), np.array(class_names)[labels]
    (directory / "reference").write_bytes(pickle.dumps((x, y, SVC(C=10, gamma=1).fit(x, y))))
    return directory


def update_settings(model_directory, settings):
    """Overwrite `settings` in a stored model's config, which the public interface forbids."""
    store = get_model_store(model_directory)
    store.write(store.read() | {"config": store.read()["config"] | settings})
