"""Tests of `il2a`, `ssre`, `praka` and `fser` against NumPy references."""

from itertools import combinations

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NO_ATTENTION_SETTINGS, make_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, rel_entr, softmax
from scipy.stats import beta, kstest

from svcil_jax.classifier.methods import fser, il2a, praka, ssre
from svcil_jax.classifier.methods.prototype_replay import OldClasses, update_class_rows
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER, build_method
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.task import SampleRemoval, Task
from svcil_jax.classifier.training import Teacher, View
from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig

RNG = np.random.default_rng(0)
HEAD = {"head": RNG.normal(size=(128, 5)) / 4, "head_bias": RNG.normal(size=128) / 4}
MEANS = RNG.normal(size=(128, 5))
OLD = OldClasses(Teacher({}, np.arange(128) < 2), MEANS, 3, 2)
BACKBONE = BackboneConfig("resnet10", width=2, channel_attention=False, spatial_attention=False)
IMAGES, CLASS_MASK = RNG.uniform(0, 255, (6, 8, 8, 1)).astype(np.float32), np.arange(128) < 4


def apply_reference_head(features, head=HEAD, row_count=4):
    return features @ head["head"][:row_count].T + head["head_bias"][:row_count]


def compute_reference_ce(logits, labels):
    return -log_softmax(logits, 1)[np.arange(len(labels)), labels]


def evaluate_loss(loss, view):
    return jax.jit(lambda: loss(view))()


def draw_old_labels(key, count):
    return np.asarray(OLD.sample_means(key, count)[1])


def build_view(params, **columns):
    """Return a view of four classes with these columns, its features, and the teacher's."""
    features, old_features = np.random.default_rng(1).normal(size=(2, len(columns["label"]), 5))
    new, old = (
        Outputs([], jnp.asarray(x), jnp.asarray(apply_reference_head(x, row_count=128)))
        for x in (features, old_features)
    )
    arguments = jax.tree.map(jnp.asarray, (columns, CLASS_MASK, params))
    return View(new, *arguments, jax.random.key(0), lambda _: old), features, old_features


def build_task(labels, **fields):
    labels, rng = np.array(labels, np.int32), np.random.default_rng(0)
    fields = {"classes": labels.max() + 1} | fields
    return Task(examples=None, labels=labels, hashes=None, rng=rng, **fields)


def resolve_method(name, **settings):
    settings = {"method": name, "backbone.name": "resnet10", "backbone.width": 2} | settings
    return build_method(CLASSIFIER_RESOLVER.resolve(NO_ATTENTION_SETTINGS | settings))


@pytest.fixture(scope="module")
def weights():
    """Random weights of BACKBONE, whose batch norms have gains of either sign and of zero."""
    shapes = jax.eval_shape(Network(BACKBONE).init, jax.random.key(0), IMAGES, CLASS_MASK)
    rng = np.random.default_rng(2)

    def draw_leaf(path, leaf):
        low, high = {"var": (0.5, 2), "scale": (-1, 2)}.get(path[-1].key, (-0.4, 0.5))
        return rng.uniform(low, high, leaf.shape).astype(np.float32)

    weights = jax.tree.map_with_path(draw_leaf, shapes)
    weights["params"]["backbone"]["stage4_block1"]["norm1"]["scale"][0] = 0
    return weights


@jax.jit
def apply_network(weights):
    return Network(BACKBONE).apply(weights, jnp.asarray(IMAGES), jnp.asarray(CLASS_MASK))


def test_sample_means_is_uniform_over_old_classes():
    means, labels = OLD.sample_means(jax.random.key(0), 2000)
    assert_allclose(np.bincount(labels) / 2000, [0.5, 0.5], atol=0.04)
    assert_allclose(means, MEANS[np.asarray(labels)], rtol=1e-6)


def test_update_class_rows_computes_only_new_and_replaced_classes():
    kept, removal = {"means": np.array([10.0, 11, 12])}, SampleRemoval(classes=(2,))
    task = build_task([0, 2, 2, 3, 3, 3], kept=kept, removal=removal)
    assert_array_equal(update_class_rows(task, "means", np.sum), [10, 11, 2, 3])
    assert_array_equal(kept["means"], [10, 11, 12])


def test_mixture_sampler_permutes_unpadded_rows_and_bounds_fractions():
    sampler = il2a.MixtureSampler({"label": np.arange(50)}, 32, 0)
    batch = sampler(1)
    assert_array_equal(np.sort(batch["partners"][:25], 0), np.tile(np.arange(25), (4, 1)).T)
    assert_array_equal(batch["partners"], sampler(1)["partners"])
    fractions = np.array([sampler(step)["fractions"][:25] for step in range(40)])
    assert abs(fractions - 0.5).max() <= 0.1
    assert (fractions == 0.5).mean() == pytest.approx(2 * beta.cdf(0.4, 20, 20), abs=0.02)


def test_add_mixtures_gives_each_pair_of_classes_one_label():
    labels, fractions = np.array([0, 1, 2, 3, 3, 0]), RNG.uniform(0.4, 0.6, (6, 4))
    partners = (np.arange(6)[:, None] + np.arange(1, 5)) % 5
    batch = {"image": IMAGES, "label": labels + 7, "task_label": labels, "partners": partners}
    batch |= {"fractions": fractions, "sample_mask": np.arange(6) < 5}
    actual = jax.device_get(jax.jit(il2a.add_mixtures)(batch))
    actual = {name: column.reshape(6, 5, *column.shape[1:]) for name, column in actual.items()}
    assert_array_equal(actual["image"][:, 0], IMAGES)
    assert_array_equal(actual["label"][:, 0], labels + 7)
    assert_array_equal(actual["pair"][:, 0], -1)
    assert_array_equal(actual["sample_mask"][:, 0], batch["sample_mask"])
    pairs = sorted(combinations(range(4), 2), key=lambda pair: pair[::-1])
    for (row, column), partner in np.ndenumerate(partners):
        index, fraction = (row, column + 1), fractions[row, column]
        assert actual["sample_mask"][index] == (row < 5 and labels[row] != labels[partner])
        if actual["sample_mask"][index]:
            assert set(pairs[actual["pair"][index]]) == {labels[row], labels[partner]}
            expected = fraction * IMAGES[row] + (1 - fraction) * IMAGES[partner]
            assert_allclose(actual["image"][index], expected, rtol=1e-5)


def test_il2a_loss_matches_formula():
    pair_head = {name: rows[::-1] for name, rows in HEAD.items()}
    factors = RNG.normal(size=(128, 5, 5))
    covariances = factors @ factors.mT / 5
    # Three images and one of padding. Pair 1 does not exist, so its rows are padding too.
    labels, pairs = np.repeat([2, 3, 3, 2], 5), np.tile([-1, 0, 1, 0, 0], 4)
    mask = (np.arange(20) < 15) & (pairs != 1)
    view, new, old = build_view(
        HEAD | {"pairs": pair_head}, label=labels, pair=pairs, sample_mask=mask
    )
    actual = evaluate_loss(il2a.Il2aLoss(0.1, np.arange(128) < 1, OLD, covariances), view)
    logits = np.hstack([apply_reference_head(new), apply_reference_head(new, pair_head, 1)])
    ce = compute_reference_ce(10 * logits[mask], np.where(pairs < 0, labels, 4)[mask]).mean()
    rows, old_labels = HEAD["head"][:4], draw_old_labels(view.key, 4)[:3]
    variances = [[(w - rows[y]) @ covariances[y] @ (w - rows[y]) for w in rows] for y in old_labels]
    semantic_logits = apply_reference_head(MEANS[old_labels]) + np.array(variances) / 2
    semantic = compute_reference_ce(10 * semantic_logits, old_labels).mean()
    kd = np.linalg.norm((new - old)[mask], "fro")
    assert_allclose(actual["loss"], ce + 3 * semantic + 2 * kd, rtol=1e-5)


def test_il2a_stores_sample_covariance_and_zero_for_single_example():
    features = RNG.normal(size=(7, 5)).astype(np.float32)
    actual = resolve_method("il2a").compute_statistics(build_task([0] * 6 + [1]), features)
    centered = features[:6] - features[:6].mean(0)
    assert_allclose(actual["covariances"], [centered.T @ centered / 5, np.zeros((5, 5))], atol=1e-6)
    assert_allclose(actual["means"], [features[:6].mean(0), features[6]])


def test_il2a_rejects_task_of_too_many_classes():
    with pytest.raises(InputError, match="at most 1000 classes, got 1001"):
        resolve_method("il2a").first_phases(build_task(range(1001)))


def test_ssre_loss_matches_formula():
    labels, mask = np.array([2, 3, 3, 2, 2, 0]), np.arange(6) < 5
    view, new, old = build_view(HEAD, label=labels, sample_mask=mask)
    actual = evaluate_loss(ssre.SsreLoss(0.1, OLD), view)
    similarities = (1 - cdist(new, MEANS[:2], "cosine")).max(1)
    ce = (1 - similarities) * compute_reference_ce(10 * apply_reference_head(new), labels)
    kd = similarities * np.linalg.norm(new - old, axis=1)
    old_labels = draw_old_labels(view.key, 6)
    prototypes = compute_reference_ce(10 * apply_reference_head(MEANS[old_labels]), old_labels)
    expected = ce[mask].mean() + 3 * prototypes[mask].mean() + 2 * kd[mask].sum()
    assert_allclose(actual["loss"], expected, rtol=1e-5)


@pytest.mark.parametrize("loss", [ssre.SsreLoss(0.1, OLD), OLD.compute_batch_distance])
def test_distillation_gradient_is_finite_where_features_equal_teacher(loss):
    view = make_view(params=HEAD)
    old = view.outputs._replace(features=view.outputs.features.at[0].set(0))

    def compute_loss(features):
        result = loss(view._replace(outputs=old._replace(features=features), run=lambda _: old))
        return result["loss"] if isinstance(result, dict) else result

    assert np.isfinite(jax.jit(jax.grad(compute_loss))(old.features)).all()


def test_ssre_folding_preserves_function_and_shapes(weights):
    start = ssre.build_adapter_parameters(weights)
    merged = ssre.merge_adapters(weights | {"params": weights["params"] | start})
    assert jax.tree.map(np.shape, merged) == jax.tree.map(np.shape, weights)
    expected = apply_network(weights).features
    assert np.std(expected, 0).max() > 0.01
    assert_allclose(apply_network(merged).features, expected, rtol=1e-4, atol=1e-5)


def test_ssre_merged_kernels_match_parallel_convolutions(weights):
    start, rng = ssre.build_adapter_parameters(weights), np.random.default_rng(3)
    adapters = jax.tree.map(lambda zeros: rng.normal(0, 0.2, zeros.shape), start["adapters"])
    adapted = weights | {"params": weights["params"] | start | {"adapters": adapters}}

    def add_parallel_convolution(call, args, kwargs, context):
        outputs, path = call(*args, **kwargs), context.module.path
        if context.method_name == "__call__" and path[-1:] in [("conv1",), ("conv2",)]:
            stride = context.module.stride
            return outputs + args[0][::stride, ::stride] @ adapters[path[-2]][path[-1]]
        return outputs

    with nn.intercept_methods(add_parallel_convolution):
        expected = jax.jit(Network(BACKBONE).apply)(adapted, IMAGES, CLASS_MASK).features
    in_training = jax.jit(ssre.AdaptedNetwork(BACKBONE).apply)(adapted, IMAGES, CLASS_MASK)
    assert abs(expected - apply_network(weights).features).max() > 0.01
    assert_allclose(in_training.features, expected, rtol=1e-4, atol=1e-5)
    merged = ssre.merge_adapters(adapted)
    assert_allclose(apply_network(merged).features, expected, rtol=1e-4, atol=1e-5)


def test_praka_prototypes_match_step_distribution():
    features = np.where(np.arange(8000)[:, None] < 4, np.ones(5), np.nan)
    arguments = OLD, features, np.arange(8000) < 4, jax.random.key(0)
    prototypes, labels = jax.device_get(jax.jit(praka.sample_prototypes)(*arguments))
    steps = (prototypes - MEANS[labels]) / (1 - MEANS[labels])
    assert_allclose(steps, steps[:, :1].repeat(5, 1), atol=1e-3)
    rng = np.random.default_rng(0)
    expected = rng.beta(0.5, 0.5, 20_000)
    expected *= np.where(expected > 0.6, 0.6, 1) * rng.choice([-1, 1], len(expected))
    assert kstest(steps[:, 0], expected).pvalue > 0.01


def test_praka_loss_matches_formula():
    params = HEAD | {"joint_head": RNG.normal(size=(128, 4, 5)), "joint_bias": MEANS[:, :4]}
    labels, rotations, mask = np.repeat([2, 3, 3, 0], 4), np.arange(16) % 4, np.arange(16) < 12
    view, new, old = build_view(params, label=labels, rotation=rotations, sample_mask=mask)
    actual = evaluate_loss(praka.PrakaLoss(0.1, OLD), view)

    def apply_joint_head(x):
        return x @ params["joint_head"][:4].reshape(16, 5).T + params["joint_bias"][:4].ravel()

    def compute_single_loss(x, labels, targets):
        logits = apply_reference_head(x)
        kl = rel_entr(softmax(targets, 1), softmax(logits, 1)).sum(1)
        return (compute_reference_ce(10 * logits, labels) + kl).mean()

    joint = apply_joint_head(new[mask])
    aggregate = np.mean([joint[turns::4, turns::4] for turns in range(4)], 0)
    ce = compute_reference_ce(10 * joint, (4 * labels + rotations)[mask]).mean()
    ce += compute_single_loss(new[mask][::4], labels[mask][::4], aggregate)
    drawn = jax.jit(praka.sample_prototypes)(OLD, new, mask, view.key)
    prototypes, old_labels = (np.asarray(array)[:3] for array in drawn)
    joint = apply_joint_head(prototypes)
    replay = compute_reference_ce(10 * joint, 4 * old_labels).mean()
    replay += compute_single_loss(prototypes, old_labels, joint[:, ::4])
    kd = np.linalg.norm((new - old)[mask], "fro")
    assert_allclose(actual["loss"], ce + 3 * replay + 2 * kd, rtol=1e-5)


def test_praka_rejects_non_square_images():
    with pytest.raises(InputError, match=r"praka .* must be square"):
        resolve_method("praka").check_capacity(2, (8, 12, 1))


def test_stage_split_composes_to_network(weights):
    split, expected = fser.StageSplit(BACKBONE, 3), apply_network(weights)
    actual = jax.jit(split.compute_logits)(weights, CLASS_MASK, expected.maps[2])
    assert_allclose(actual, expected.logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "stage"), [("resnet10", 4), ("resnet20", 3)])
def test_fser_trains_only_last_stage_and_head(name, stage):
    is_trainable = resolve_method("fser", **{"backbone.name": name}).split
    paths = [
        "head",
        *(f"backbone/stage{index}_block1/conv1/kernel" for index in (stage, stage - 1)),
    ]
    assert [*map(is_trainable, [*paths, "backbone/stem/kernel"])] == [True, True, False, False]


def test_fser_rejects_training_every_stage():
    with pytest.raises(InputError, match="below the 4 stages of resnet10, got 4"):
        resolve_method("fser", **{"fser.trained_stages": 4}).check_capacity(2, (8, 8, 1))


def test_fser_loss_matches_formula(weights):
    split, outputs = fser.StageSplit(BACKBONE, 3), apply_network(weights)
    means = RNG.uniform(0, 2, (128, *outputs.maps[2].shape[1:])).astype(np.float32)
    labels = np.array([1, 2, 3, 3, 2, 0])
    view = make_view(params=weights["params"], label=labels)._replace(outputs=outputs)
    actual = evaluate_loss(fser.FserLoss(split, weights["batch_stats"], means, 1, 3), view)
    maps = np.maximum(np.asarray(outputs.maps[2]) - means[labels] + means[0], 0)
    replayed = np.asarray(jax.jit(split.compute_logits)(weights, CLASS_MASK, maps))
    ce = compute_reference_ce(np.asarray(outputs.logits)[:5, :4], labels[:5]).mean()
    replay = compute_reference_ce(replayed[:5, :4], np.zeros(5, int)).mean()
    assert_allclose(actual["loss"], ce + 3 * replay, rtol=1e-5)


def test_fit_task_scales_minimizes_penalized_cross_entropy():
    labels, class_tasks = np.arange(200) % 4, np.array([0, 0, 0, 1])
    logits = (RNG.normal(1, 1, (200, 4)) + 2 * np.eye(4)[labels]) * [1, 1, 1, 3]

    def compute_loss(log_scales):
        ce = compute_reference_ce(logits * np.exp(log_scales)[class_tasks], labels).mean()
        return ce + 0.1 * np.square(log_scales).sum()

    expected = np.exp(minimize(compute_loss, [0.1, 0.1], method="Nelder-Mead").x)
    assert expected[1] < expected[0] / 2
    actual = fser.fit_task_scales(logits, labels, class_tasks)
    assert_allclose(actual, expected[class_tasks], rtol=1e-2)
