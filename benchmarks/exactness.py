"""Check that a frozen classifier is independent of the order of learning and forgetting.

python benchmarks/exactness.py DATA_ROOT
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harness import print_header, print_row

from svcil_jax import Classifier
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset

SETTINGS = {"backbone.image_size": 112, "backbone.resize": "center_crop"}
CLASS_COUNT, IMAGES_PER_CLASS = 20, 100


def learn_classes(model, data_root, class_names):
    """Learn Tiny-ImageNet classes from copies of their images, which are then deleted."""
    with tempfile.TemporaryDirectory() as image_directory:
        for name in class_names:
            (class_directory := Path(image_directory, name)).mkdir()
            paths = sorted((data_root / "tiny-imagenet-200/train" / name).rglob("*.JPEG"))
            for path in paths[:IMAGES_PER_CLASS]:
                shutil.copy(path, class_directory)
        model.learn(image_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="The value of data.root.")
    data_root = parser.parse_args().root
    dataset = load_dataset(DataConfig("tiny_imagenet", str(data_root)))
    images, labels = dataset.test.take(dataset.test.labels < CLASS_COUNT)
    class_names = dataset.names[:CLASS_COUNT]
    true_names = np.array(class_names)[labels]

    with tempfile.TemporaryDirectory() as directory:
        model, joint, retrained = (Classifier.create(Path(directory, n), SETTINGS) for n in "abc")

        def print_comparison(title, reference):
            actual = model.assess(images, cache_directory=Path(directory, "features"))
            expected = reference.assess(images, cache_directory=Path(directory, "features"))
            known_mask = np.isin(true_names, model.classes)
            print_row(
                title,
                f"{100 * np.mean((actual.labels == true_names)[known_mask]):.1f}",
                f"{(actual.labels == expected.labels).sum()} of {len(labels)}",
                f"{abs(actual.probabilities - expected.probabilities).max():.0e}",
            )

        for name in class_names:
            learn_classes(model, data_root, [name])
        learn_classes(joint, data_root, class_names)
        print_header("Models", "Accuracy", "Equal labels", "Largest probability difference")
        print_comparison("Learned one class at a time, and all at once", joint)
        model.forget(*class_names[::4])
        learn_classes(retrained, data_root, model.classes)
        print_comparison("After forgetting 5 classes, and never trained on them", retrained)


if __name__ == "__main__":
    main()
