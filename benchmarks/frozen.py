"""Measure a frozen classifier's calibration, class imbalance and out-of-distribution detection.

python benchmarks/frozen.py RUN [--root DATA_ROOT]

RUN is a finished run of cifar100/pretrained, whose features are reused.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from inputs import learn_features, load_features
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.predictor import Predictor
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.experiment.classification.metrics import compute_calibration_metrics
from svcil_jax.model.encoders import encode_inputs
from svcil_jax.model.record import get_model_store
from svcil_jax.model.transaction import ModelRepository
from svcil_jax.runtime.monitor import NULL_MONITOR

PLAIN_SVM_SETTINGS = {"method": "svcil_paper", "memory.size": None}
TRIAL_COUNT = 10


def load_run(run_directory, data_root):
    """Return a run's predictor, and the quantized features and class indices of both splits."""
    store = get_model_store(run_directory / "model")
    repository = ModelRepository(store, ClassifierConfig)
    state = repository.state
    learner = ClassifierLearner(state, store.assets_directory)
    cache = repository.create_stage_cache(NULL_MONITOR, run_directory / "stages")
    encoder = learner.build_encoder([], cache)
    dataset = load_dataset(DataConfig("cifar100", data_root))
    labels = np.array([state.classes.index(name) for name in dataset.names])[dataset.test.labels]
    # The run cached the test features task by task, so only the same grouping reuses them.
    task_indices = np.digitize(labels, [entry["classes"] for entry in state.history])
    masks = [task_indices == index for index in range(len(state.history))]
    tasks = [encode_inputs(dataset.test.images[mask], encoder, NULL_MONITOR) for mask in masks]
    test = np.vstack([task.examples for task in tasks]), np.hstack([labels[m] for m in masks])
    return learner.predictor, (*load_features(run_directory, len(state.classes), None)[:2], *test)


def fit_predictor(features, labels, settings):
    """Return a function from quantized features to logits and familiarity."""
    config = CLASSIFIER_RESOLVER.resolve(settings)
    arrays = learn_features(config, features, labels, np.arange(len(labels), dtype=np.uint64))
    return Predictor.create(build_method(config).predictor(arrays), labels.max() + 1)


def report_calibration(predictor, train_x, train_y, test_x, test_y):
    """Print the accuracy and calibration of `predictor` and of logistic regression."""

    def print_metrics(name, probabilities):
        accuracy = 100 * np.mean(probabilities.argmax(1) == test_y)
        metrics = compute_calibration_metrics(probabilities, test_y).values()
        print_row(name, f"{accuracy:.2f}", *(f"{value:.3f}" for value in metrics))

    def predict_logistic(cost, train_rows, features):
        model = LogisticRegression(alpha=1 / cost, max_iter=500)
        model.fit(dequantize_features(train_x[train_rows]), train_y[train_rows])
        return model.predict_proba(dequantize_features(features))

    def compute_validation_loss(cost):
        mask = np.arange(len(train_y)) % 5 == 0
        return log_loss(train_y[mask], predict_logistic(cost, ~mask, train_x[mask]))

    print_header("Classifier", "Accuracy", "Log loss", "Calibration error")
    print_metrics("`svcil`", softmax(predictor(test_x)[0].astype(float), axis=1))
    cost = min([5, 10, 20], key=compute_validation_loss)
    print_metrics(f"logistic regression, C = {cost}", predict_logistic(cost, ..., test_x))


def report_imbalance(train_x, train_y, test_x, test_y):
    """Print the recall of five small classes and of fifteen large ones."""

    def measure_recalls(class_sizes, settings):
        recalls = []
        for rng in map(np.random.default_rng, range(TRIAL_COUNT)):
            classes = rng.permutation(100)[:20]
            pairs = zip(classes, class_sizes, strict=True)
            rows = np.hstack([rng.permutation(np.flatnonzero(train_y == c))[:n] for c, n in pairs])
            predict = fit_predictor(train_x[rows], np.repeat(np.arange(20), class_sizes), settings)
            test_rows = np.hstack([np.flatnonzero(test_y == c) for c in classes])
            correct_mask = classes[predict(test_x[test_rows])[0].argmax(1)] == test_y[test_rows]
            small_mask = np.isin(test_y[test_rows], classes[:5])
            recalls.append([correct_mask[small_mask].mean(), correct_mask[~small_mask].mean()])
        return 100 * np.array(recalls)

    print_header("Images, small : large", "Plain SVM", "`svcil`", "Worst case", "All classes small")
    for small, large in (1, 500), (2, 500), (5, 500), (50, 500), (2, 20):
        sizes = [small] * 5 + [large] * 15
        plain, svcil = measure_recalls(sizes, PLAIN_SVM_SETTINGS), measure_recalls(sizes, {})
        means = ("{:.1f} / {:.1f}".format(*recalls.mean(0)) for recalls in (plain, svcil))
        worst_case = f"{svcil[:, 0].min():.0f} / −{(plain - svcil)[:, 1].max():.1f}"
        balanced_recall = measure_recalls([small] * 20, {}).mean()
        print_row(f"{small} : {large}", *means, worst_case, f"{balanced_recall:.1f}")


def report_familiarity(train_x, train_y, test_x, test_y):
    """Print how well familiarity separates known from unknown classes."""
    print_header("Known classes × images", "AUROC", "Median, known", "Median, unknown")
    for class_count, per_class in (2, 20), (30, 20), (30, 500):
        rows = np.hstack([np.flatnonzero(train_y == c)[:per_class] for c in range(class_count)])
        _, familiarity = fit_predictor(train_x[rows], train_y[rows], {})(test_x)
        known_mask = test_y < class_count
        medians = (f"{np.median(familiarity[mask]):.2f}" for mask in (known_mask, ~known_mask))
        auroc = roc_auc_score(known_mask, familiarity)
        print_row(f"{class_count} × {per_class}", f"{auroc:.2f}", *medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--root", help="The value of data.root.")
    args = parser.parse_args()
    predictor, arrays = load_run(args.run, args.root)
    report_calibration(predictor, *arrays)
    report_imbalance(*arrays)
    report_familiarity(*arrays)


if __name__ == "__main__":
    main()
