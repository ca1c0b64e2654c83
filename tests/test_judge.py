"""The judge, and its metrics of sample diversity."""

import numpy as np
import pytest
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from svcil_jax.data.formats import Dataset, Split
from svcil_jax.experiment.evaluation import memorization
from svcil_jax.experiment.evaluation.classifier import EvaluationClassifier
from svcil_jax.experiment.evaluation.diversity import compute_recall, frechet_distance
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.training.config import LoopConfig
from svcil_jax.training.stage_cache import StageCache


def sample_points(count, seed, scale=1.0):
    return scale * np.random.default_rng(seed).normal(size=(count, 6))


def test_frechet_distance_matches_scipy():
    a = sample_points(300, 0) @ sample_points(6, 1)
    b = sample_points(200, 2) @ sample_points(6, 3) + 1
    covariance_a, covariance_b = np.cov(a.T), np.cov(b.T)
    trace = np.trace(covariance_a + covariance_b - 2 * sqrtm(covariance_a @ covariance_b))
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + trace
    assert frechet_distance(a, b) == pytest.approx(expected.real)
    assert frechet_distance(a[:3], a[:3]) == pytest.approx(0, abs=1e-6)  # singular covariance


def test_recall_is_mean_over_subsets_of_1000():
    reference, samples = sample_points(300, 0), sample_points(2500, 1, scale=0.6)
    expected_recalls = []
    for subset in samples[:1000], samples[1000:2000]:
        radii = NearestNeighbors(n_neighbors=5).fit(subset).kneighbors()[0][:, -1]
        expected_recalls.append((cdist(reference, subset) <= radii).any(1).mean())
    actual = compute_recall(reference, samples)
    assert actual == pytest.approx(np.mean(expected_recalls))
    assert actual > 0.2


def test_recall_is_zero_after_mode_collapse():
    reference = sample_points(300, 0)
    assert compute_recall(reference, sample_points(500, 1)) > 0.9
    assert compute_recall(reference, np.tile(reference.mean(0), (500, 1))) == 0
    assert compute_recall(reference, sample_points(1, 1)) == 0


def test_memorization_metrics_detect_noisy_copies_across_chunks(monkeypatch):
    monkeypatch.setattr(memorization, "_CHUNK_VALUE_COUNT", 7000)  # 7 images in a chunk
    rng = np.random.default_rng(0)
    train_images, images = rng.integers(250, size=(2, 50, 6, 5, 3), dtype=np.uint8)
    images[:10] = train_images[::5] + rng.integers(6, size=(10, 6, 5, 3))
    distances = cdist(images.reshape(50, -1), train_images.reshape(50, -1)).min(1)
    actual = memorization.compute_memorization_metrics(images, train_images)
    expected = {"neighbor_distance": np.median(distances) / 255 / 90**0.5, "copy_fraction": 0.2}
    assert actual == pytest.approx(expected, rel=1e-4)


def test_judge_learns_non_square_color_images(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(240) % 3
    images = rng.integers(100, size=(240, 20, 9, 3)) + 150 * np.eye(3)[labels][:, None, None]
    split = Split(images.astype(np.uint8), labels)
    train, test = split.take(slice(180)), split.take(slice(180, None))
    cache = StageCache(tmp_path, False, LoopConfig(), "judge", NULL_MONITOR)
    judge = EvaluationClassifier(Dataset(train, test, ["red", "green", "blue"]), 30, cache)
    assert judge.accuracy == 1
    assert judge.score_test_images(1) > 0.95
    green_images = train.images[train.labels == 1]
    as_green, as_blue = (judge.evaluate_samples(green_images, index) for index in (1, 2))
    assert as_green["score"] > 0.95
    assert as_blue["score"] < 0.05
    assert as_blue["score"] == judge.score_images(green_images, 2)
    assert as_green["recall"] > 0.8
    assert as_blue["recall"] < 0.8
    assert as_green["frechet"] < as_blue["frechet"] / 10
