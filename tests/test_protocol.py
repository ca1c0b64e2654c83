"""The division of classes into tasks, and the accuracy metrics."""

import numpy as np
import pytest
from scipy.stats import hmean

from svcil_jax.data.formats import Dataset, Split
from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files
from svcil_jax.experiment.classification import metrics
from svcil_jax.experiment.classification.protocol import IncrementalProtocol
from svcil_jax.experiment.config import ProtocolConfig
from svcil_jax.experiment.planning import plan_runs


def build_dataset(class_count):
    labels = np.arange(8 * class_count) % class_count
    split = Split(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    return Dataset(split, split, [str(c) for c in range(class_count)])


def load_protocol(name):
    config = plan_runs([config_files.read_config(name)], {})[""]
    return IncrementalProtocol.from_config(
        build_dataset(200 if "tiny" in name else 100), config.protocol
    )


@pytest.mark.parametrize(
    ("name", "expected_sizes"),
    [
        ("cifar100/t5", [50] + 5 * [10]),
        ("cifar100/t10", [50] + 10 * [5]),
        ("cifar100/t20", [40] + 20 * [3]),
        ("cifar100/small", [10] + 5 * [2]),
        ("cifar100/fewshot", [60] + 8 * [5]),
        ("tiny_imagenet/t5", [100] + 5 * [20]),
        ("tiny_imagenet/t10", [100] + 10 * [10]),
        ("tiny_imagenet/t20", [100] + 20 * [5]),
    ],
)
def test_shipped_protocol_has_expected_task_sizes(name, expected_sizes):
    assert [len(task) for task in load_protocol(name).tasks] == expected_sizes


def test_default_class_order_matches_literature():
    assert list(load_protocol("cifar100/t5").tasks[0][:5]) == [68, 56, 78, 8, 23]


def test_shots_limit_only_training_images_of_later_tasks():
    protocol = load_protocol("cifar100/fewshot")
    assert list(np.bincount(protocol.get_train_split(0).labels)) == [8] * 60
    assert list(np.bincount(protocol.get_train_split(1).labels)) == [0] * 60 + [5] * 5
    assert list(np.bincount(protocol.get_test_split(1).labels)) == [0] * 60 + [8] * 5


def test_protocol_follows_explicit_order_and_increments():
    config = ProtocolConfig(order=(4, 2, 0, 1), base=1, increment=(2, 1))
    assert [
        list(task) for task in IncrementalProtocol.from_config(build_dataset(5), config).tasks
    ] == [
        [4],
        [2, 0],
        [1],
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"increment": 3}, r"8 classes .* tasks of 3: 2 would be left.*\[3, 3, 2\]"),
        ({"increment": (3, 3)}, "add up to 8 classes, but 10"),
        ({"base": 11}, "only 10"),
        ({"classes": 12}, "only 10"),
        ({"order": (1, 1)}, "distinct"),
        ({"order": (1, 10)}, "from 0 to 9"),
    ],
)
def test_protocol_refuses_inconsistent_class_counts(settings, message):
    with pytest.raises(InputError, match=message):
        IncrementalProtocol.from_config(build_dataset(10), ProtocolConfig(**settings))


def test_compute_accuracies_averages_over_classes():
    targets, is_correct = np.array([7, 7, 7, 7, 2, 4]), np.bool_([1, 1, 1, 0, 0, 1])
    actual = metrics.compute_accuracies(targets, is_correct, [np.array([7, 2]), np.array([4])])
    assert actual == {
        "accuracy": pytest.approx(175 / 3),
        "accuracy_by_task": [37.5, 100],
        "base_accuracy": 37.5,
        "new_accuracy": 100,
        "harmonic_mean": pytest.approx(hmean([37.5, 100])),
    }


@pytest.mark.parametrize("k", [1, 5, 9])
def test_compute_top_k_mask_matches_stable_sort(k):
    rng = np.random.default_rng(0)
    probabilities, targets = rng.integers(0, 4, (200, 8)) / 4, rng.integers(0, 8, 200)
    expected = (np.argsort(-probabilities, stable=True)[:, :k] == targets[:, None]).any(1)
    np.testing.assert_array_equal(metrics.compute_top_k_mask(probabilities, targets, k), expected)


def test_summarize_accuracies_matches_definitions():
    rows = [(80, [80]), (75, [90, 60]), (55, [50, 45, 70])]
    tasks = [{"accuracy": a, "top5_accuracy": a + 9, "accuracy_by_task": row} for a, row in rows]
    assert metrics.summarize_accuracies(tasks) == {
        "average_accuracy": 70,
        "last_accuracy": 55,
        "average_top5_accuracy": 79,
        "last_top5_accuracy": 64,
        "harmonic_mean": None,
        "forgetting": (40 + 15) / 2,
        "backward_transfer": (-30 - 15) / 2,
    }
    assert metrics.summarize_accuracies(tasks[:1])["forgetting"] == 0
