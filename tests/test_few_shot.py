"""Tests of the few-shot baselines' losses, samplers and heads against NumPy formulas."""

import jax
import numpy as np
import pytest
from helpers import make_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit, log_softmax, softmax
from sklearn.preprocessing import normalize

from svcil_jax.classifier.methods import cec, cfscil, topic
from svcil_jax.classifier.methods.episodic import EpisodeLayout, EpisodeSampler
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.training import Teacher
from svcil_jax.errors import InputError

FEATURE_SIZE = 5  # that of `make_view`
RNG = np.random.default_rng(0)


def sample_normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


GRAPH = {name: sample_normal(5, 5) / 2 for name in ("query", "key", "value", "output")}
GRAPH |= {name: sample_normal(5) for name in ("output_bias", "norm_scale", "norm_bias")}
PROJECTION = {"kernel": sample_normal(5, 4) / 2, "bias": sample_normal(4) / 2}
KEPT = {"sums": sample_normal(3, 5), "counts": np.array([2, 3, 5], np.float32)}
MEANS = FEATURE_SIZE**0.5 * KEPT["sums"] / KEPT["counts"][:, None]
QUERIES = normalize(sample_normal(4, 5))
LABELS = np.repeat([0, 1, 2, 3], [9, 9, 9, 2])
COLUMNS = {"image": np.arange(len(LABELS)), "label": LABELS}


def compute_reference_attention(queries, means, dropout_masks=None):
    """Run the layer on the stacked means and query, one query at a time."""
    logits = []
    for index, query in enumerate(queries):
        x = np.vstack([means, query]).astype(np.float64)
        scores = x @ GRAPH["query"] @ (x @ GRAPH["key"]).T / FEATURE_SIZE**0.5
        update = softmax(scores, 1) @ x @ GRAPH["value"] @ GRAPH["output"] + GRAPH["output_bias"]
        x += update if dropout_masks is None else 2 * dropout_masks[index] * update
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = x * GRAPH["norm_scale"] + GRAPH["norm_bias"]
        logits.append(16 * (1 - cdist(x[-1:], x[:-1], "cosine")[0]))
    return np.array(logits)


def project(features, params=PROJECTION):
    return features @ params["kernel"] + params["bias"]


def compute_tanh_cosines(a, b):
    return 1 - cdist(np.tanh(a), np.tanh(b), "cosine")


def get_episode_features(view):
    """Return the features of `view` as two classes of three rows."""
    return FEATURE_SIZE**0.5 * normalize(np.asarray(view.outputs.features)).reshape(2, 3, -1)


def build_trainable_method(name, **settings):
    settings |= {"method": name, "backbone.name": "resnet10"}
    return build_method(CLASSIFIER_RESOLVER.resolve(settings))


def minimize_numerically(loss, values, learning_rate, step_count):
    """Run Nesterov SGD on finite differences."""
    values, velocity = values.astype(np.float64), 0
    for _ in range(step_count):
        gradient = approx_fprime(values.ravel(), lambda x: loss(x.reshape(values.shape)))  # noqa: B023
        velocity = 0.9 * velocity + gradient
        values = values - learning_rate * (gradient + 0.9 * velocity).reshape(values.shape)
    return values


def test_topic_loss_separates_new_images_from_anchors():
    view = make_view(anchor_mask=np.arange(6) >= 3, label=np.array([2, 3, 3, 0, 1, 0]))
    teacher = Teacher({}, np.arange(128) < 2)
    actual = jax.jit(lambda: topic.TopicLoss(teacher, 350, 0.5)(view))()
    new, old = (normalize(np.asarray(o.features)) for o in (view.outputs, view.run(teacher)))
    logits = np.asarray(view.outputs.logits)[:5, :4]
    errors = -log_softmax(logits, 1)[range(5), [2, 3, 3, 0, 1]]
    ce = errors[:3].mean() + 0.5 * errors[3:].mean()
    expected = ce + 350 * np.square(new - old)[3:5].sum(1).mean() / 64
    assert_allclose(actual["loss"], expected, rtol=1e-5)


def test_neural_gas_selects_one_point_of_each_cluster_largest_first():
    clusters = np.repeat([0, 1, 2], [20, 40, 30])
    points = 10 * np.eye(3)[clusters] + np.random.default_rng(0).normal(size=(90, 3))
    actual = topic.select_by_neural_gas(points, 3, np.random.default_rng(0))
    means = np.array([points[clusters == cluster].mean(0) for cluster in (1, 2, 0)])
    assert_array_equal(actual, cdist(means, points).argmin(1))


def test_neural_gas_selects_distinct_indices_of_equal_points():
    actual = topic.select_by_neural_gas(np.ones((4, 3)), 4, np.random.default_rng(0))
    assert sorted(actual) == [0, 1, 2, 3]


def test_anchor_sampler_fills_each_half_from_its_own_rows():
    batch = topic.AnchorSampler.create(COLUMNS | {"anchor_mask": LABELS < 3}, 4, 0)(0)
    rows = batch["image"].indices[:8]
    assert sorted(rows[:4]) == [27, 27, 28, 28]
    assert len(set(rows[4:]) & set(range(27))) == 4
    assert_array_equal(batch["anchor_mask"][:8], np.arange(8) >= 4)


@pytest.mark.parametrize("step", range(4))
def test_episode_has_distinct_classes_and_repeats_only_scarce_images(step):
    batch = EpisodeSampler.create(EpisodeLayout(3, 1, 3), COLUMNS, 32, 0)(step)
    rows = batch["image"].indices[:12].reshape(3, 4)
    classes = LABELS[rows[:, 0]]
    assert len(set(classes)) == 3
    assert_array_equal(LABELS[rows], classes[:, None].repeat(4, 1))
    assert [len(set(group)) for group in rows] == [2 if label == 3 else 4 for label in classes]


def test_rotated_episode_repeats_each_class_under_one_rotation():
    batch = cec.RotatedEpisodeSampler.create(EpisodeLayout(6, 1, 1), COLUMNS, 32, 0)(0)
    rows, turns = (
        column[:12].reshape(2, 3, 2) for column in (batch["image"].indices, batch["turns"])
    )
    assert_array_equal(rows[0], rows[1])
    assert not turns[0].any()
    assert turns[1].all()
    assert_array_equal(turns[..., 0], turns[..., 1])


@pytest.mark.parametrize(("width", "expected_turns"), [(2, [0, 1, 2, 3]), (3, [0, 2, 2, 2])])
def test_rotate_images_matches_rot90(width, expected_turns):
    images = sample_normal(4, 2, width, 1)
    actual = jax.jit(cec.rotate_images)({"image": images, "turns": np.arange(4)})["image"]
    assert_array_equal(actual, [*map(np.rot90, images, expected_turns, strict=True)])


def test_cec_scorer_matches_attention_over_stacked_tokens():
    actual, _ = build_trainable_method("cec").scorer(KEPT | {"graph": GRAPH})(QUERIES)
    expected = compute_reference_attention(FEATURE_SIZE**0.5 * QUERIES, MEANS)
    assert_allclose(actual[:, :3], expected, atol=1e-3)


def test_cec_loss_matches_formula_under_same_dropout():
    view = make_view({"graph": GRAPH})

    def compute_loss_and_masks():
        mean_key, query_key = jax.random.split(view.key)
        masks = jax.random.bernoulli(mean_key, 0.5, (4, 2, 5))
        query_masks = jax.random.bernoulli(query_key, 0.5, (4, 1, 5))
        return cec.CecLoss(EpisodeLayout(2, 1, 2))(view)["loss"], masks, query_masks

    actual, *masks = jax.jit(compute_loss_and_masks)()
    features = get_episode_features(view)
    queries, means = features[:, 1:].reshape(4, -1), features[:, 0]
    logits = compute_reference_attention(queries, means, np.concatenate(masks, 1))
    assert_allclose(actual, -log_softmax(logits, 1)[range(4), [0, 0, 1, 1]].mean(), rtol=1e-4)


def test_cfscil_loss_matches_formula():
    view = make_view({"projection": PROJECTION})
    actual = jax.jit(lambda: cfscil.CfscilLoss(EpisodeLayout(2, 2, 1))(view))()["loss"]
    projected = project(get_episode_features(view))
    s = compute_tanh_cosines(projected[:, 2], projected[:, :2].sum(1))
    scores = normalize(expit(10 * (s - 0.5)) + expit(10 * (-s - 0.5)), "l1")
    expected = -(np.eye(2) * np.log(scores) + (1 - np.eye(2)) * np.log(1 - scores)).mean()
    assert_allclose(actual, expected, rtol=1e-4)


def test_cfscil_scorer_matches_absolute_similarity():
    actual, _ = build_trainable_method("cfscil").scorer(KEPT | {"projection": PROJECTION})(QUERIES)
    expected = compute_tanh_cosines(project(FEATURE_SIZE**0.5 * QUERIES), project(MEANS))
    assert expected.min() < 0
    assert_allclose(actual[:, :3], 16 * abs(expected), atol=1e-4)


@pytest.mark.parametrize(("mode", "step_count"), [(2, 10), (3, 50)])
def test_cfscil_refit_matches_numerical_descent(mode, step_count):
    def compute_deviation(rows, targets):
        return 1 - np.diag(compute_tanh_cosines(rows, targets)).mean()

    def compute_nudging_loss(rows):
        s = 1 - pdist(np.tanh(rows), "cosine")
        return (np.exp(4 * s) + np.exp(-4 * s) - 2).mean() + compute_deviation(rows, prototypes)

    def compute_refit_loss(weights):
        rows = MEANS @ weights[:-1] + weights[-1]
        return compute_deviation(rows, targets) + 0.1 / 2 * np.square(weights).sum()

    prototypes = project(MEANS)
    targets = np.sign(prototypes)
    if mode == 3:
        targets = minimize_numerically(compute_nudging_loss, prototypes, 0.1, 100)
    start = np.vstack([PROJECTION["kernel"], PROJECTION["bias"]])
    expected = minimize_numerically(compute_refit_loss, start, 0.01, step_count)
    padded = np.vstack([MEANS, np.zeros((2, 5), np.float32)])
    actual = cfscil.refit_projection(mode, PROJECTION, padded, np.arange(5) < 3, 0.01, 0.1)
    assert_allclose(np.vstack([actual["kernel"], actual["bias"]]), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["topic", "cec", "cfscil"])
def test_few_shot_method_rejects_frozen_backbone(name):
    with pytest.raises(InputError, match="trains its backbone"):
        CLASSIFIER_RESOLVER.resolve({"method": name})
