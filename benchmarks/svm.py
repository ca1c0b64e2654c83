"""Compare svcil_jax.SVC with sklearn.svm.SVC. C is 10, except in the case C-300.

python benchmarks/svm.py [CASE ...] [--features FILE.npz] [--root DATA_ROOT] [--alone]

The cases `features` and `unequal` read the file that benchmarks/features.py writes.
"""

import argparse
from importlib import import_module
from typing import NamedTuple

import numpy as np
from harness import get_peak_gb, print_header, print_row, run_isolated, time_call

from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset


class Measurement(NamedTuple):
    """One library's results. `seconds` has the time of each call of "fit" and of "predict"."""

    problem_size: str
    seconds: dict[str, list[float]]
    predictions: np.ndarray
    peak_gb: float


def load_features(args):
    """Return the training inputs and labels, and the test inputs and labels, in `--features`."""
    arrays = np.load(args.features)
    return arrays["train_x"], arrays["train_y"], arrays["test_x"], arrays["test_y"]


def load_imbalanced_features(args):
    """Return 20 classes merged into one of 10,000 rows, and 30 classes of 500 down to 2 rows."""
    x, y, test_x, test_y = load_features(args)
    classes = np.unique(y)
    sizes = [500] * 20 + list(np.geomspace(500, 2, 30).round().astype(int))
    rows = np.concatenate([np.flatnonzero(y == c)[:n] for c, n in zip(classes, sizes, strict=True)])
    return x[rows], np.maximum(y[rows], classes[19]), test_x, np.maximum(test_y, classes[19])


def load_pixels(dataset_name, data_root, classes=range(10), per_class=None):
    """Return the flattened pixels in 0..1 and the labels of both splits of a data set."""
    arrays = []
    for split in load_dataset(DataConfig(dataset_name, data_root, per_class=per_class))[:2]:
        images, labels = split.take(np.isin(split.labels, classes))
        arrays += [images.reshape(len(images), -1) / np.float32(255), labels]
    return arrays


def generate_clusters(class_count, per_class, dimension, center_std):
    """Return the points and labels of two splits, with one unit Gaussian for each class."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((class_count, dimension), np.float32) * center_std
    arrays = []
    for count in class_count * per_class, 2000:
        labels = np.arange(count) % class_count
        arrays += [centers[labels] + rng.standard_normal((count, dimension), np.float32), labels]
    return arrays


CASES = {
    "features": load_features,
    "two-classes": lambda args: load_pixels("fashion_mnist", args.root, [0, 6]),
    "two-overlapping": lambda args: generate_clusters(2, 10_000, 8, 0.4),
    "ten-classes": lambda args: load_pixels("mnist", args.root, per_class=2000),
    "500-classes": lambda args: generate_clusters(500, 30, 128, 0.45),
    "unequal": load_imbalanced_features,
    "C-300": lambda args: generate_clusters(12, 1000, 4, 0.6),
    "digits": lambda args: load_pixels("digits", None),
    "largest": lambda args: generate_clusters(200, 500, 512, 0.2),
}


def measure_svc(module_name, call_count, case, args):
    """Fit and predict `call_count` times with the `SVC` of the module `module_name`."""
    x, y, test_x, _ = CASES[case](args)
    model = import_module(module_name).SVC(C=300 if case == "C-300" else 10)
    seconds: dict[str, list[float]] = {"fit": [], "predict": []}
    for _ in range(call_count):
        seconds["fit"].append(time_call(model.fit, x, y)[1])
        predictions, predict_seconds = time_call(model.predict, test_x)
        seconds["predict"].append(predict_seconds)
    problem_size = f"{len(x):,} × {x.shape[1]}, {len(model.classes_)}, {len(model.support_):,}"
    return Measurement(problem_size, seconds, predictions, get_peak_gb())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--features", help="The output of benchmarks/features.py.")
    parser.add_argument("--root", help="The value of data.root.")
    parser.add_argument("--alone", action="store_true", help="Skip scikit-learn.")
    args = parser.parse_args()

    print_header(
        *["Case", "Size, classes, support vectors", "scikit-learn fit", "Cold fit", "Warm fit"],
        *["scikit-learn predict", "Cold predict", "Warm predict", "Agreement"],
        "Peak GB, scikit-learn / svcil-jax",
    )
    for case in args.cases:
        svcil = run_isolated(measure_svc, "svcil_jax", 2, case, args)
        # scikit-learn compiles nothing, so one call is enough.
        reference = None if args.alone else run_isolated(measure_svc, "sklearn.svm", 1, case, args)
        cells = []
        for operation in "fit", "predict":
            baseline = reference and reference.seconds[operation][0]
            cells.append(f"{baseline:.2f} s" if baseline else "")
            for seconds in svcil.seconds[operation]:
                speedup = f" ({baseline / seconds:.1f}×)" if baseline else ""
                cells.append(f"{seconds:.2f} s{speedup}")
        agreement = reference and f"{np.mean(svcil.predictions == reference.predictions):.2%}"
        peaks = " / ".join(f"{result.peak_gb:.1f}" for result in (reference, svcil) if result)
        print_row(case, svcil.problem_size, *cells, agreement or "", peaks)


if __name__ == "__main__":
    main()
