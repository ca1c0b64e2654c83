"""Measure label-error detection beside cleanlab, and the recall of a calibrated threshold.

python benchmarks/curation.py FEATURES.npz ... [--per-class N] [--seeds 5]

Each file has the arrays train, train_labels, test and test_labels. To write one with DINOv2-small:

python benchmarks/curation.py FEATURES.npz --data cifar100 --root DATA_ROOT --image-size 112

`--data` is a data set's name or directory. cleanlab gets out-of-sample probabilities from 5-fold
logistic regression on the same features, and its best penalty and score are reported.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from cleanlab.rank import get_label_quality_scores
from harness import print_header, print_row, time_call
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from svcil_jax import Classifier
from svcil_jax.data.datasets import DataConfig, load_dataset

FLIPPED_FRACTION, REVIEWED_FRACTION, KNOWN_RECALL = 0.05, 0.075, 0.95
CLEANLAB_PENALTIES, CLEANLAB_SCORES = (0.1, 0.01), ("self_confidence", "normalized_margin")


def write_features(args, directory):
    dataset = load_dataset(DataConfig(name=args.data, root=args.root))
    model = Classifier.create(directory, {"backbone.image_size": args.image_size})
    arrays = {}
    for name, split in ("train", dataset.train), ("test", dataset.test):
        arrays |= {name: model.embed(split.images), f"{name}_labels": split.labels}
    np.savez(args.files[0], **arrays)


def select_per_class(arrays, split, count):
    """Return the features and labels of the first `count` rows of each class of `split`."""
    labels = arrays[f"{split}_labels"].astype(int)
    rows = np.hstack([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)])
    return arrays[split][rows], labels[rows]


def learn_model(directory, features, labels):
    model = Classifier.create(tempfile.mkdtemp(dir=directory), {"backbone.name": "none"})
    model.learn(features, labels, ids=range(len(labels)))
    return model


def rank_with_cleanlab(features, labels, penalty):
    classifier = LogisticRegression(alpha=penalty, max_iter=1000)
    probabilities = cross_val_predict(classifier, features, labels, cv=5, method="predict_proba")
    scores = (get_label_quality_scores(labels, probabilities, method=m) for m in CLEANLAB_SCORES)
    return [*map(np.argsort, scores)]


def measure_label_errors(directory, features, labels, seed):
    """Return the percentage of flips found and the seconds: ours, then each setting of cleanlab."""
    rng, class_count, noisy = np.random.default_rng(seed), labels.max() + 1, labels.copy()
    flipped = rng.choice(len(labels), round(FLIPPED_FRACTION * len(labels)), replace=False)
    noisy[flipped] = (labels[flipped] + rng.integers(1, class_count, len(flipped))) % class_count
    suspects, seconds = time_call(learn_model(directory, features, noisy).find_label_errors)
    results = [([int(suspect["id"]) for suspect in suspects], seconds)]
    for penalty in CLEANLAB_PENALTIES:
        rankings, seconds = time_call(rank_with_cleanlab, normalize(features), noisy, penalty)
        results += [(ranking, seconds) for ranking in rankings]
    count = round(REVIEWED_FRACTION * len(labels))
    return [(100 * np.isin(flipped, rows[:count]).mean(), seconds) for rows, seconds in results]


def measure_rejection(directory, features, labels, test, seed):
    """Learn a random half of the classes, and return the percentages that the threshold accepts."""
    known = np.random.default_rng(seed).permutation(labels.max() + 1)[::2]
    mask = np.isin(labels, known)
    model = learn_model(directory, features[mask], labels[mask])
    model.calibrate(KNOWN_RECALL)
    metrics = model.evaluate(*test)
    return 100 - metrics["known_rejection_rate"], 100 - metrics["unknown_rejection_rate"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--per-class", type=int, nargs="+", default=[None])
    parser.add_argument("--test-per-class", type=int)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data")
    parser.add_argument("--root")
    parser.add_argument("--image-size", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if args.data:
            write_features(args, Path(directory, "backbone"))
        columns = "Flips found", "s", "cleanlab", "s", "Known accepted", "Unknown accepted"
        print_header("Features", "Samples", *columns)
        for path in args.files:
            arrays = dict(np.load(path))
            test, seeds = select_per_class(arrays, "test", args.test_per_class), range(args.seeds)
            for per_class in args.per_class:
                inputs = directory, *select_per_class(arrays, "train", per_class)
                ours, *peers = np.mean([measure_label_errors(*inputs, s) for s in seeds], 0)
                known, unknown = np.transpose([measure_rejection(*inputs, test, s) for s in seeds])
                cells = [f"{value:.1f}" for value in (*ours, *max(peers, key=lambda p: p[0]))]
                accepted = f"{known.mean():.1f} ({known.min():.1f} to {known.max():.1f})"
                print_row(
                    path.stem, f"{len(inputs[1]):,}", *cells, accepted, f"{unknown.mean():.1f}"
                )


if __name__ == "__main__":
    main()
