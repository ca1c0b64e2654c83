"""Time the default classifier on many classes of synthetic embeddings.

python benchmarks/scaling.py [CLASSESxSAMPLES ...] [--cpu-time] [--peer-limit CLASSES]

The default cases are 1000x10 and 10000x10. 10000x100 has a million samples. Each case runs in a new
process with an empty compilation cache, and its times include compiling and storing the model.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import get_peak_gb, print_header, print_row, run_isolated

WIDTH, GROUP_SIZE, QUERY_COUNT = 384, 20, 1000
# The deviations of a group's center, of a class's center within its group, and of a sample.
GROUP_SPREAD, CLASS_SPREAD, SAMPLE_SPREAD = 1.0, 0.6, 1.9
SPECTRUM = (np.arange(WIDTH, dtype=np.float32) + 10) ** -0.5  # a few directions dominate


def make_embeddings(class_count, labels, seed):
    """Return an embedding for each of `labels`. Classes overlap mostly within their group."""
    rng = np.random.default_rng(0)
    groups = GROUP_SPREAD * rng.standard_normal((class_count // GROUP_SIZE + 1, WIDTH), "f4")
    centers = CLASS_SPREAD * rng.standard_normal((class_count, WIDTH), "f4")
    centers += groups[np.arange(class_count) % len(groups)] + 0.5
    embeddings = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), "f4")
    for start in range(0, len(labels), 4096):  # in place, to keep the peak memory the model's
        rows = slice(start, start + 4096)
        embeddings[rows] = (SAMPLE_SPREAD * embeddings[rows] + centers[labels[rows]]) * SPECTRUM
    return embeddings


class SvcilModel:
    """A stored Classifier of embeddings."""

    def __init__(self, directory):
        from svcil_jax import Classifier

        model = Classifier.create(Path(directory, "model"), {"backbone.name": "none"})
        self.learn, self.forget, self.predict = model.learn, model.forget, model.predict


class SklearnModel:
    """scikit-learn's SVC with the same kernel, which is fitted again after each change."""

    def __init__(self, directory):
        self.x, self.y = np.zeros((0, WIDTH), "f4"), np.zeros(0, int)

    def learn(self, x, y):
        self._fit(np.vstack([self.x, self._normalize(x)]), np.append(self.y, y))

    def forget(self, label):
        self._fit(self.x[self.y != label], self.y[self.y != label])

    def predict(self, x):
        return self.svc.predict(self._normalize(x))

    def _fit(self, x, y):
        from sklearn.svm import SVC

        self.x, self.y, self.svc = x, y, SVC(C=10, gamma=1).fit(x, y)

    def _normalize(self, x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)


def measure_case(model_class, class_count, class_size, clock):
    """Return the cells of one row of the table."""

    def measure_seconds(function, *args):
        start = clock()
        function(*args)
        return clock() - start

    labels, new_labels = np.arange(class_count).repeat(class_size), np.full(class_size, class_count)
    query_labels = np.random.default_rng(0).integers(class_count, size=QUERY_COUNT)
    embeddings, new_embeddings, queries = (
        make_embeddings(class_count + 1, values, seed)
        for seed, values in enumerate([labels, new_labels, query_labels], 1)
    )
    with tempfile.TemporaryDirectory() as directory:
        model = model_class(directory)
        seconds = [measure_seconds(model.learn, embeddings, labels)]
        accuracy = np.mean(model.predict(queries) == query_labels)
        latency = np.median([measure_seconds(model.predict, row[None]) for row in queries[:51]])
        seconds += [measure_seconds(model.learn, new_embeddings, new_labels)]
        seconds += [measure_seconds(model.forget, 0)]
    cells = [f"{value:.1f} s" for value in seconds]
    return *cells, f"{1000 * latency:.1f} ms", f"{get_peak_gb():.2f} GB", f"{100 * accuracy:.1f}"


def parse_case(text):
    class_count, class_size = map(int, text.split("x"))
    return class_count, class_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, default=[(1000, 10), (10000, 10)])
    parser.add_argument("--cpu-time", action="store_true", help="Sum the time of all threads.")
    peer_help = "Also run scikit-learn, on cases of up to so many classes."
    parser.add_argument("--peer-limit", type=int, default=1000, help=peer_help)
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    columns = "Learn all", "Add a class", "Forget a class", "One prediction", "Peak memory"
    print_header("Classes × samples", "Library", *columns, "Accuracy")
    for class_count, class_size in args.cases:
        peers = {"scikit-learn": SklearnModel} if class_count <= args.peer_limit else {}
        for name, model_class in ({"svcil-jax": SvcilModel} | peers).items():
            cells = run_isolated(measure_case, model_class, class_count, class_size, clock)
            print_row(f"{class_count:,} × {class_size:,}", name, *cells)


if __name__ == "__main__":
    main()
