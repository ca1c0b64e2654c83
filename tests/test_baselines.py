"""Tests of the baselines' losses and scorers against NumPy, SciPy and scikit-learn references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import InMemoryClassifier, make_features, make_view
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, logsumexp, rel_entr, softmax
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from svcil_jax.classifier.features import dequantize_features
from svcil_jax.classifier.methods.ewc import EwcLoss
from svcil_jax.classifier.methods.podnet import PodLoss
from svcil_jax.classifier.methods.protoaug import PassLoss
from svcil_jax.classifier.methods.prototype_replay import OldClasses
from svcil_jax.classifier.methods.ranpac import _select_ridge
from svcil_jax.classifier.methods.rotations import add_rotations
from svcil_jax.classifier.objectives import CrossEntropy, EwcPenalty
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Teacher
from svcil_jax.errors import InputError
from svcil_jax.experiment.resolvers import EXPERIMENT_RESOLVERS, get_model_settings
from svcil_jax.losses import pod

TEACHER, ROWS = Teacher({}, np.arange(128) < 2), np.arange(5)
FEATURES, LABELS = make_features([30, 20, 25, 3], seed=1)
POINTS, QUERIES = dequantize_features(FEATURES), make_features([5] * 4, seed=2)[0]
MEANS = np.array([POINTS[label == LABELS].mean(0) for label in range(4)])


def sample_normal(*shape):
    """Return standard normal values that are seeded by their `shape`."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def evaluate_loss(loss, step_view):
    """Return the metrics, then the student's and teacher's outputs and the labels, unpadded."""
    metrics = jax.jit(lambda: loss(step_view))()
    padded = step_view.outputs, step_view.run(TEACHER), step_view.labels
    return metrics, *jax.tree.map(lambda array: np.asarray(array)[:5], padded)


@pytest.mark.parametrize(("labels", "columns"), [([2, 3], slice(2, 4)), ([3], slice(4))])
def test_cross_entropy_within_excludes_other_classes_unless_task_has_one(labels, columns):
    step_view = make_view(label=np.resize(labels, 6))
    actual, new, _, targets = evaluate_loss(CrossEntropy.within(np.array(labels), 4), step_view)
    expected = (logsumexp(new.logits[:, columns], 1) - new.logits[ROWS, targets]).mean()
    assert_allclose(actual["loss"], expected, rtol=1e-5)


def test_ewc_penalty_matches_formula():
    params, anchor, importance = (
        {"a": sample_normal(2, size)[:, :2], "b": sample_normal(size)[:1]} for size in (3, 4, 5)
    )
    loss = EwcLoss(CrossEntropy.over(np.arange(4), 4), EwcPenalty(anchor, importance))
    actual = evaluate_loss(loss, make_view(params=params))[0]
    expected = sum((importance[k] * (params[k] - anchor[k]) ** 2).sum() for k in params) / 2
    assert_allclose(actual["loss"] - actual["ce"], expected, rtol=1e-4)


def test_podnet_loss_matches_formula():
    proxies = sample_normal(128, 3, 5)
    loss = PodLoss(0.6, TEACHER, 5, 2)
    actual, new, old, labels = evaluate_loss(loss, make_view(params={"proxies": proxies}))
    distances = [
        cdist(3 * normalize(new.features), 3 * normalize(p), "sqeuclidean") for p in proxies[:4]
    ]
    scores = np.array([(softmax(-d, 1) * -d).sum(1) for d in distances]).T
    scores[ROWS, labels] -= 0.6
    nca = [
        logsumexp([*np.delete(row, label), row.max()]) - row[label]
        for row, label in zip(scores, labels, strict=True)
    ]

    def pool_maps(maps):
        return normalize(np.hstack([(maps**2).sum(axis).reshape(5, -1) for axis in (1, 2)]))

    stages = zip(new.maps, old.maps, strict=True)
    spatial = np.mean([np.linalg.norm(pool_maps(a) - pool_maps(b), axis=1) for a, b in stages])
    flat = np.diag(cdist(new.features, old.features, "cosine")).mean()
    assert_allclose(actual["loss"], np.mean(nca) + 5 * spatial + 2 * flat, rtol=1e-4)


@pytest.mark.parametrize("lead", [1.0, 5.0])
def test_nca_has_gradient_when_true_class_leads_by_more_than_margin(lead):
    def compute_loss(similarities):
        return pod.nca_loss(similarities, jnp.array([0]), jnp.ones(2, bool), 0.6).sum()

    gradient = jax.grad(compute_loss)(jnp.array([[lead, 0]]))
    assert_allclose(gradient[0], expit(0.6 - lead) * np.array([-1, 1]), rtol=1e-4)


def test_nca_is_zero_for_single_class():
    actual = pod.nca_loss(jnp.ones((1, 3)), jnp.array([0]), jnp.arange(3) < 1, 0.6)
    assert actual == pytest.approx(0)


def test_lwf_loss_weights_distillation_by_three():
    weights = {"params": {"head": np.zeros((2, 5))}}
    task = Task(
        examples=None, labels=np.arange(2, 4), hashes=None, classes=4, rng=None, old=weights
    )
    (phase,) = InMemoryClassifier(**{"method": "lwf", "backbone.name": "resnet10"}).method.phases(
        task
    )
    actual, new, old, labels = evaluate_loss(phase.loss, make_view(label=np.resize(task.labels, 6)))
    cross_entropy = -log_softmax(new.logits[:, 2:4], 1)[ROWS, labels - 2].mean()
    divergence = rel_entr(*(softmax(output.logits[:, :2] / 2, 1) for output in (old, new)))
    assert_allclose(actual["loss"], cross_entropy + 3 * divergence.sum(1).mean(), rtol=1e-5)


def test_pass_loss_matches_formula():
    rows, biases, means = sample_normal(128, 4, 5), sample_normal(128, 4), sample_normal(128, 5)
    rotation = np.arange(6) % 4
    params = {"head": rows[:, 0], "turned_head": rows[:, 1:]}
    params |= {"head_bias": biases[:, 0], "turned_bias": biases[:, 1:]}
    loss = PassLoss(0.1, OldClasses(Teacher({}, np.arange(128) < 1), means, 3, 2))
    actual, new, old, labels = evaluate_loss(loss, make_view(params=params, rotation=rotation))

    def compute_log_probabilities(x):
        return log_softmax(10 * (x @ rows[:4].reshape(16, 5).T + biases[:4].ravel()), -1)

    ce = -compute_log_probabilities(new.features)[ROWS, 4 * labels + rotation[:5]].mean()
    kd = np.linalg.norm(new.features - old.features, "fro")
    prototypes = -compute_log_probabilities(means[0])[0]
    assert_allclose(actual["loss"], ce + 3 * prototypes + 2 * kd, rtol=1e-5)


def test_add_rotations_produces_every_quarter_turn():
    images = sample_normal(2, 3, 3, 1)
    batch = add_rotations({"image": jnp.asarray(images), "label": jnp.arange(2)})
    assert len({*zip(batch["label"].tolist(), batch["rotation"].tolist(), strict=True)}) == 8
    for row, image in enumerate(batch["image"]):
        assert_allclose(image, np.rot90(images[batch["label"][row]], int(batch["rotation"][row])))


def learn_incrementally(method, **settings):
    """Learn two base classes, two more classes, and then more examples of the base classes."""
    learner, deferred_mask = (
        InMemoryClassifier(method=method, **settings),
        np.arange(len(LABELS)) % 3 == 0,
    )
    for task_mask in (LABELS < 2) & ~deferred_mask, LABELS >= 2, (LABELS < 2) & deferred_mask:
        learner.learn(FEATURES[task_mask], LABELS[task_mask])
    return learner


def test_simplecil_logits_match_cosine_to_class_mean():
    expected = 1 - cdist(dequantize_features(QUERIES), MEANS, "cosine")
    actual = learn_incrementally("simplecil").compute_logits(QUERIES)
    assert_allclose(actual, 16 * expected, atol=1e-4)


def test_teen_shifts_only_later_class_means():
    base, later = normalize(MEANS[:2]), normalize(MEANS[2:])
    later = 0.6 * later + 0.4 * normalize(softmax(16 * later @ base.T, 1) @ base)
    expected = 1 - cdist(dequantize_features(QUERIES), np.vstack([base, later]), "cosine")
    actual = learn_incrementally("teen", **{"teen.shift": 0.4}).compute_logits(QUERIES)
    assert_allclose(actual, 16 * expected, atol=1e-4)


@pytest.mark.parametrize("power", [1, 0.5])
def test_fecam_logits_match_mahalanobis_distance(power):
    points, queries = (
        normalize(np.sign(x) * abs(x) ** power) for x in (POINTS, dequantize_features(QUERIES))
    )
    actual = learn_incrementally("fecam", **{"fecam.power": power}).compute_logits(QUERIES)
    diagonal_mask = np.eye(64, dtype=bool)
    for label in range(4):
        class_points = points[label == LABELS]
        covariance = np.cov(class_points.T)
        covariance += diagonal_mask * covariance[diagonal_mask].mean()
        variances = covariance[diagonal_mask]
        precision = np.linalg.inv(covariance / np.sqrt(np.outer(variances, variances)))
        distances = cdist(queries, normalize([class_points.mean(0)]), "mahalanobis", VI=precision)
        assert_allclose(actual[:, label], -50 * distances[:, 0] ** 2, rtol=0.02)


@pytest.mark.parametrize(
    ("settings", "diagonal_weight", "off_diagonal_weight"),
    [
        ({}, 1, 0),
        ({"fecam.off_diagonal": True}, 1, 1),
        # Two passes at weight w add 2w + w² times the original means.
        ({"backbone.name": "resnet10"}, 3, 3),
        ({"backbone.name": "resnet10", "fecam.shrinkage": 2}, 8, 8),
        ({"backbone.name": "resnet10", "fecam.shrinkage_passes": 1}, 1, 1),
    ],
)
def test_fecam_shrinkage_matches_closed_form(settings, diagonal_weight, off_diagonal_weight):
    covariance = np.cov((sample_normal(20, 6) + sample_normal(20, 1)).T)
    diagonal_mask = np.eye(6, dtype=bool)
    shrunk = covariance + np.where(
        diagonal_mask,
        diagonal_weight * covariance[diagonal_mask].mean(),
        off_diagonal_weight * covariance[~diagonal_mask].mean(),
    )
    expected = np.linalg.inv(shrunk / np.sqrt(np.outer(np.diag(shrunk), np.diag(shrunk))))
    actual = InMemoryClassifier(method="fecam", **settings).method._compute_precision(covariance)
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 1), ({"protocol.shots": 5}, 100), ({"protocol.shots": 5, "fecam.shrinkage": 1}, 1)],
)
def test_fecam_default_shrinkage_depends_on_protocol_shots(settings, expected):
    config = EXPERIMENT_RESOLVERS["classifier"].resolve({"method": "fecam"} | settings)
    assert get_model_settings(config)["fecam.shrinkage"] == expected


def test_ranpac_matches_ridge_regression_on_all_examples():
    learner = learn_incrementally("ranpac", **{"ranpac.width": 200})
    hidden, queries = (
        np.maximum(x @ learner.kept["projection"], 0)
        for x in (POINTS, dequantize_features(QUERIES))
    )
    reference = Ridge(learner.metrics["ridge"], fit_intercept=False)
    reference.fit(hidden.astype(float), np.eye(4)[LABELS])
    assert_allclose(learner.compute_logits(QUERIES), 10 * reference.predict(queries), atol=0.25)


def test_select_ridge_minimizes_validation_error():
    hidden = sample_normal(100, 30).astype(float)
    targets = hidden[:, :2] + 2 * sample_normal(100, 2)

    def compute_error(ridge):
        fitted = Ridge(ridge, fit_intercept=False).fit(hidden[:80], targets[:80])
        return np.square(fitted.predict(hidden[80:]) - targets[80:]).sum()

    expected = min(10.0 ** np.arange(-8, 9), key=compute_error)
    assert expected > 1
    assert _select_ridge(hidden, targets) == expected


@pytest.mark.parametrize("method", ["simplecil", "teen", "fecam"])
def test_replace_and_forget_match_learning_from_scratch(method):
    learner = InMemoryClassifier(method=method).learn(FEATURES, LABELS)
    learner.learn(QUERIES[:5], LABELS[:5], replaced_classes=(0,))
    learner.forget(np.arange(4) < 3)
    reference = InMemoryClassifier(method=method)
    reference.learn(np.vstack([QUERIES[:5], FEATURES[30:75]]), LABELS[25:75])
    np.testing.assert_equal(learner.kept, reference.kept)


def test_ranpac_rejects_forget_and_replace():
    learner = learn_incrementally("ranpac", **{"ranpac.width": 200})
    with pytest.raises(InputError, match="cannot forget"):
        learner.forget(np.arange(4) < 3)
    with pytest.raises(InputError, match="cannot replace"):
        learner.learn(QUERIES[:5], LABELS[:5], replaced_classes=(0,))


@pytest.mark.parametrize("method", ["simplecil", "teen", "fecam", "ranpac"])
def test_settled_method_learns_single_example_classes(method):
    learner = InMemoryClassifier(**{"method": method, "ranpac.width": 200})
    for label, row in enumerate([0, 30]):
        learner.learn(FEATURES[[row]], LABELS[[row]])
        assert list(learner.compute_logits(FEATURES[[0, 30]]).argmax(1)) == [0, label]
