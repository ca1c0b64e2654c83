"""The class-conditional prior of a generator."""

import numpy as np
import pytest

from svcil_jax.generator.prior import MIN_COMPONENT_SIZE, LatentPrior, fit_class_prior

COVARIANCE = np.array([[1.0, 0.6], [0.6, 0.5]])


def fit_prior(means, label=0, max_component_count=16):
    log_variance = np.full_like(means, np.log(0.1), np.float32)
    return fit_class_prior(label, np.float32(means), log_variance, max_component_count, seed=0)


def sample_prior(prior, label, count=40_000):
    rng = np.random.default_rng(1)
    return prior.transform_noise(rng.standard_normal((count, 2)), np.full(count, label), rng)


def test_samples_have_weights_and_moments_of_aggregate_posterior():
    means = np.random.default_rng(0).multivariate_normal([0, 0], COVARIANCE, 1200)
    means[:300] += 30
    stored = fit_prior(means, label=3, max_component_count=2).to_arrays()
    samples = sample_prior(LatentPrior.from_arrays(stored, 2), 3)
    is_shifted = samples[:, 0] > 15
    assert is_shifted.mean() == pytest.approx(0.25, abs=0.01)
    for actual, expected in (samples[is_shifted], means[:300]), (samples[~is_shifted], means[300:]):
        np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=0.04)
        covariance = np.cov(expected.T) + 0.1 * np.eye(2)
        np.testing.assert_allclose(np.cov(actual.T), covariance, atol=0.04)


@pytest.mark.parametrize("count", [1, 49, 199, 200, 700, 3000])
@pytest.mark.parametrize("scale", [0, 1])
def test_no_component_isolates_few_images(count, scale):
    means = scale * np.random.default_rng(count).standard_cauchy((count, 2))  # It has outliers.
    prior = fit_prior(means)
    assert prior.counts.sum() == count
    assert prior.counts.min() >= min(count, MIN_COMPONENT_SIZE)
    assert len(prior.counts) <= 16
    assert np.isfinite(sample_prior(prior, 0, 100)).all()


def test_removed_label_has_no_arrays_and_samples_standard_normal():
    first, second = (fit_prior(np.full((3, 2), 9.0 * i), label=i) for i in (1, 2))
    prior = first.append([second]).remove_labels(np.array([1]))
    np.testing.assert_equal(prior.to_arrays(), second.to_arrays())
    expected = np.random.default_rng(1).standard_normal((5, 2))
    np.testing.assert_array_equal(sample_prior(prior, 1, 5), expected)
    assert prior.remove_labels(np.array([2])).to_arrays() == {}
