"""Print the table that compares backbones: accuracy, speed, download size and licence.

python benchmarks/choose_backbone.py DATA_ROOT CACHE_DIRECTORY [NAME ...]

DATA_ROOT holds textures/, steel-defects/ and tiny-imagenet-200/. Features are cached in
CACHE_DIRECTORY, so an interrupted run resumes. For the speed of one core, set PJRT_NPROC=1 and
OPENBLAS_NUM_THREADS=1. `--speed-only` omits the accuracies, and takes a minute or two.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from huggingface_hub import ModelCard

from svcil_jax import Classifier
from svcil_jax.data.datasets import DataConfig, load_dataset
from svcil_jax.pretrained.files import BackboneFiles

BACKBONE_NAMES = [
    "facebook/dinov2-small",
    "google/siglip-base-patch16-224",
    "laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
    "timm/vit_base_patch16_224.augreg_in21k",
    "timm/convnext_tiny.fb_in22k",
    "timm/resnet18.a1_in1k",
]
# The maximum number of training and test images of each class.
DATASETS = {"textures": (None, None), "steel-defects": (None, None), "tiny_imagenet": (15, 10)}
SHOT_COUNT, TIMED_IMAGE_COUNT = 5, 12


def select_rows(labels, count, rng=None):
    """Return `count` rows of each class: the first, or with `rng` a random draw."""
    rows_by_class = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return np.hstack([(rng.permutation(r) if rng else r)[:count] for r in rows_by_class])


def extract_features(name, dataset_name, root):
    """Return the features and labels of both splits."""
    dataset, arrays = load_dataset(DataConfig(name=dataset_name, root=root)), {}
    splits = {"train": dataset.train, "test": dataset.test}
    with tempfile.TemporaryDirectory() as directory:
        model = Classifier.create(directory, {"backbone.name": name})
        for (key, split), count in zip(splits.items(), DATASETS[dataset_name], strict=True):
            rows = select_rows(split.labels, count)
            arrays |= {key: model.embed(split.images[rows]), f"{key}_labels": split.labels[rows]}
    return arrays


def measure_speed(name, root):
    """Return the JPEG files per second of CPU time that the backbone embeds, once compiled."""
    paths = sorted(Path(root, "textures/test").glob("*/*"))[:TIMED_IMAGE_COUNT]
    with tempfile.TemporaryDirectory() as directory:
        model = Classifier.create(directory, {"backbone.name": name})
        model.embed(paths[:1])
        start = time.process_time()
        model.embed(paths)
        return len(paths) / (time.process_time() - start)


def load_features(name, dataset_name, args):
    """Return the result of `extract_features`, from the cache if it is there."""
    path = args.cache_directory / f"{name.replace('/', '--')}-{dataset_name}.npz"
    if not path.exists():
        np.savez(path, **extract_features(name, dataset_name, args.root))
    return dict(np.load(path))


def measure_accuracy(arrays, rows):
    """Return the test accuracy in percent of the default classifier, from the training `rows`."""
    with tempfile.TemporaryDirectory() as directory:
        model = Classifier.create(directory, {"backbone.name": "none"})
        model.learn(arrays["train"][rows], arrays["train_labels"][rows])
        return 100 * np.mean(model.predict(arrays["test"]) == arrays["test_labels"])


def format_accuracies(arrays, draw_count):
    """Return the mean accuracy from SHOT_COUNT images of each class, and that from all."""
    rngs = map(np.random.default_rng, range(draw_count))
    draws = [select_rows(arrays["train_labels"], SHOT_COUNT, rng) for rng in rngs]
    few_shot = np.mean([measure_accuracy(arrays, rows) for rows in draws])
    return f"{few_shot:.1f} / {measure_accuracy(arrays, slice(None)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("names", nargs="*", default=BACKBONE_NAMES)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--speed-only", action="store_true")
    args = parser.parse_args()
    args.cache_directory.mkdir(parents=True, exist_ok=True)
    dataset_names = [] if args.speed_only else DATASETS
    print_header("Backbone", *dataset_names, "Images per CPU second", "Download, MB", "Licence")
    for name in args.names:
        datasets = (load_features(name, dataset_name, args) for dataset_name in dataset_names)
        accuracies = [format_accuracies(arrays, args.draws) for arrays in datasets]
        speed = measure_speed(name, args.root)
        files = BackboneFiles.find(name, None)
        size = sum(path.stat().st_size for path in files.get_weight_paths())
        licence = ModelCard.load(files.get_path("README.md")).data.license
        print_row(f"`{name}`", *accuracies, f"{speed:.1f}", f"{size / 1e6:.0f}", licence)


if __name__ == "__main__":
    main()
