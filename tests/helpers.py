"""Settings, synthetic data and test doubles that several test files use."""

import gzip
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from svcil_jax.classifier.features import quantize_features
from svcil_jax.classifier.memory.feature_bank import FeatureBank
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.network import Outputs
from svcil_jax.classifier.predictor import Predictor
from svcil_jax.classifier.task import SampleRemoval, Task
from svcil_jax.classifier.training import View
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.storage.store import Store
from svcil_jax.training.config import LoopConfig
from svcil_jax.training.stage_cache import StageCache

# These attention modules double the compilation time. test_network.py and the demo cover them.
NO_ATTENTION_SETTINGS = {"backbone.channel_attention": False, "backbone.spatial_attention": False}
TINY_CLASSIFIER_SETTINGS = NO_ATTENTION_SETTINGS | {
    "backbone.name": "resnet10",
    "backbone.width": 4,
    "augment.shift": 1,
    "augment.flip": False,
    "train.epochs": 2,
    "train.batch_size": 32,
    "train.learning_rate": 0.05,
}


def format_options(settings):
    """Return the command-line options that set the config keys in `settings`."""
    options = []
    for name, value in settings.items():
        options += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return options


def build_classification_arguments(output_directory):
    """Return the arguments of a three-task classification run that takes seconds."""
    settings = TINY_CLASSIFIER_SETTINGS | {"protocol.classes": 6, "data.per_class": 120}
    return ["--config", "digits", "--output", str(output_directory), *format_options(settings)]


TINY_GENERATOR_SETTINGS = {
    "vae.hidden": [32, 32],
    "vae.latents": 4,
    "train.batch_size": 64,
    "train.learning_rate": 0.01,
    "pretrain.steps": 300,
    "learn.steps": 200,
    "forget.steps": 400,
}


def build_generation_arguments(output_directory):
    """Return the arguments of a generation run that takes seconds."""
    settings = TINY_GENERATOR_SETTINGS | {"judge.steps": 150, "judge.samples": 100}
    return [
        "--config",
        "digits_generative",
        "--output",
        str(output_directory),
        *format_options(settings),
    ]


def read_results(run_directory):
    """Read a run's results.json without the durations, which differ between runs."""
    content = json.loads((run_directory / "results.json").read_text())
    for entry in content, *content["tasks"]:
        del entry["seconds"], entry["training_seconds"]
    return content


def read_checksum(model_directory):
    """Read the hash of a stored model's arrays."""
    return json.loads((model_directory / "svcil-model.json").read_text())["sha256"]


def load_model_arrays(model_directory):
    """Read a stored model's array tree."""
    return Store(model_directory, "model").load()[1]


def read_all_files(directory):
    """Read the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def select_classes(split, classes, count_per_class=40):
    """Select the first `count_per_class` examples of each of `classes` from `split`."""
    rows = [np.flatnonzero(split.labels == label)[:count_per_class] for label in classes]
    return split.take(np.concatenate(rows))


def make_blobs(sizes, features=8, spread=1.0, seed=0):
    """Return shuffled Gaussian clusters of `sizes`, their labels, and 400 test points."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(len(sizes), features)) * spread
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, test = (
        centers[labels] + rng.normal(size=(len(labels), features))
        for labels in (y, rng.integers(len(sizes), size=400))
    )
    return x, y, test


def write_cifar100(root, count_per_class=3):
    """Write random images in CIFAR-100's binary format. Return each split's images and labels."""
    directory = root / "cifar-100-binary"
    directory.mkdir(parents=True)
    (directory / "fine_label_names.txt").write_text("".join(f"c{i}\n" for i in range(100)) + "\n")
    rng, splits = np.random.default_rng(0), []
    for name, count in ("train", 100 * count_per_class), ("test", 100):
        images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        labels = np.arange(count) % 100
        records = [
            bytes([label // 5, label]) + b"".join(image[..., c].tobytes() for c in range(3))
            for image, label in zip(images, labels, strict=True)
        ]
        (directory / f"{name}.bin").write_bytes(b"".join(records))
        splits.append((images, labels))
    return splits


def write_idx(directory):
    """Write random images in MNIST's IDX format. Return each split's images and labels."""
    directory.mkdir(parents=True)
    rng, splits = np.random.default_rng(0), []
    for name, count in ("train", 30), ("t10k", 10):
        images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = (np.arange(count) % 10).astype(np.uint8)
        for kind, array in ("images-idx3", images), ("labels-idx1", labels):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (directory / f"{name}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
        splits.append((images[..., None], labels))
    return splits


def write_tiny_imagenet(root, classes=4):
    """Write constant images whose value is 10 times their class index, in gray and in RGB."""
    directory = root / "tiny-imagenet-200"
    (directory / "val/images").mkdir(parents=True)
    names = [f"n{c:08}" for c in range(classes)]
    (directory / "wnids.txt").write_text("\n".join(reversed(names)) + "\n")
    annotations = ""
    for c, name in enumerate(names):
        (directory / "train" / name / "images").mkdir(parents=True)
        image = Image.new("L", (64, 64), 10 * c)
        image.save(directory / "train" / name / "images" / f"{name}_0.JPEG")
        image.convert("RGB").save(directory / "train" / name / "images" / f"{name}_1.JPEG")
        image.save(directory / "val/images" / f"val_{classes - c}.JPEG")
        annotations += f"val_{classes - c}.JPEG\t{name}\t0\t0\t63\t63\n"
    (directory / "val/val_annotations.txt").write_text(annotations)


def make_images(label, count, start=0):
    """Return distinct uint8 (20, 20, 3) images: noise on two colors that `label` determines."""
    seed = zlib.crc32(str(label).encode())
    pattern = np.random.default_rng(seed).uniform(30, 225, (2, 1, 3)).repeat(10, 0)
    noise = (
        np.random.default_rng([seed, i]).normal(0, 25, (20, 20, 3))
        for i in range(start, start + count)
    )
    return np.array([np.clip(pattern + offset, 0, 255) for offset in noise], np.uint8)


def write_class_images(directory, labels, count=6, start=0):
    """Write `count` PNG files to a subdirectory for each of `labels`, and return `directory`."""
    for label in labels:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for i, image in enumerate(make_images(label, count, start), start):
            Image.fromarray(image).save(directory / label / f"{i}.png")
    return directory


FEATURE_SIZE = 64


def make_features(sizes, seed, noise=1.6):
    """Return quantized Gaussian features of classes of `sizes`, and their labels."""
    centers = np.random.default_rng(0).normal(size=(len(sizes), FEATURE_SIZE))
    labels = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    offsets = np.random.default_rng(seed).normal(size=(len(labels), FEATURE_SIZE))
    features = centers[labels] + noise * offsets * np.linspace(0.5, 2, FEATURE_SIZE)
    return quantize_features(features), labels


class InMemoryClassifier:
    """A method on a frozen backbone, with no model directory."""

    def __init__(self, **settings):
        self.method = build_method(CLASSIFIER_RESOLVER.resolve(settings))
        self.kept, self.metrics, self.class_count = {}, {}, 0
        self._cache = StageCache(None, False, LoopConfig(), "", NULL_MONITOR)

    def learn(self, features, labels, replaced_classes=()):
        self.class_count = max(int(labels.max()) + 1, self.class_count)
        task = Task(
            examples=features,
            labels=labels,
            hashes=features.view("u8")[:, 0],
            classes=self.class_count,
            rng=np.random.default_rng(0),
            kept=self.kept,
            measure=self.metrics.update,
            removal=SampleRemoval(classes=replaced_classes),
        )
        _, self.kept = self.method.learn(task, self._cache)
        return self

    def forget(self, retained_class_mask):
        labels, rng = np.zeros(0, np.int32), np.random.default_rng(0)
        columns = {"examples": np.zeros(0), "labels": labels, "hashes": np.zeros(0, np.uint64)}
        task = Task(**columns, classes=self.class_count, rng=rng, kept=self.kept)
        _, self.kept = self.method.forget(task, retained_class_mask, self._cache)
        self.class_count = int(retained_class_mask.sum())
        return self

    def predict(self, features):
        """Return the logits and the familiarity of `features`."""
        chain = self.method.predictor({"weights": {}, "kept": self.kept})
        return Predictor.create(chain, self.class_count)(features)

    def compute_logits(self, features):
        return self.predict(features)[0]

    def compute_recalls(self, class_count):
        features, labels = make_features([200] * class_count, seed=9)
        return np.bincount(labels, self.compute_logits(features).argmax(1) == labels) / 200

    @property
    def bank(self):
        return FeatureBank.from_arrays(self.kept)


def make_outputs(seed):
    """Return random network outputs for a batch of six."""
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in [(6, 2, 2, 3)] * 4 + [(6, 5), (6, 128)]]
    *maps, features, logits = (jnp.asarray(array, jnp.float32) for array in arrays)
    return Outputs(maps, features, logits)


def make_view(params=None, **columns):
    """Return a loss's argument for four classes and six rows, of which the last is padding."""
    batch = {"label": np.array([0, 0, 0, 1, 2, 3]), "sample_mask": np.arange(6) < 5} | columns
    batch, params, class_mask = jax.tree.map(jnp.asarray, (batch, params, np.arange(128) < 4))
    return View(
        make_outputs(0), batch, class_mask, params, jax.random.key(0), lambda _: make_outputs(1)
    )
