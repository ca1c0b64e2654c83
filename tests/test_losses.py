"""Tests of the classification losses against SciPy and NumPy references."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import make_outputs, make_view
from numpy.testing import assert_allclose
from scipy.special import log_softmax, rel_entr, softmax

from svcil_jax.classifier.objectives import CrossEntropy, Distilled, Svdl
from svcil_jax.classifier.training import Teacher
from svcil_jax.losses import classification as losses

LABELS = np.array([0, 0, 0, 1, 2, 3], np.int32)
OLD_CLASS_MASK = np.arange(128) < 2
KD_LOSS = Distilled(CrossEntropy.over(LABELS, 4), Teacher({}, OLD_CLASS_MASK), 0.7, 2.0)
PAPER_LOSS = Svdl(KD_LOSS, 0.4, 0.7)


def test_balanced_cross_entropy_weights_softmax_by_class_size():
    new = make_outputs(0)
    weighted = np.exp(new.logits[:, :4]) * np.array([3, 1, 1, 1])
    expected = -np.log(weighted[np.arange(6), LABELS] / weighted.sum(1)).mean()
    actual = CrossEntropy.over(LABELS, 4, balance=True)(make_view(sample_mask=np.ones(6, bool)))
    assert_allclose(actual["loss"], expected, rtol=1e-5)


def test_svdl_loss_matches_paper_formula():
    new, old = make_outputs(0), make_outputs(1)
    sample_mask, exemplar_mask = np.bool_([1, 1, 1, 1, 1, 0]), np.bool_([1, 0, 1, 0, 0, 1])
    actual = PAPER_LOSS(make_view(exemplar_mask=exemplar_mask))

    new, old = jax.device_get((new, old))
    ce = -log_softmax(new.logits[:, :4], 1)[np.arange(6), LABELS][sample_mask].mean()
    p, q = (softmax(output.logits[:, :2] / 2, 1) for output in (old, new))
    kd = rel_entr(p, q).sum(1)[sample_mask].mean()
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (new.features, old.features))
    boundary = ((a - b) ** 2).sum(1)[[0, 2]].mean()
    feature = ((new.maps[2] - old.maps[2]) ** 2)[[0, 2]].mean()
    total = ce + 0.7 * kd + 0.4 * (0.7 * boundary + 0.3 * feature)
    expected = {"loss": total, "ce": ce, "kd": kd, "boundary": boundary, "feature": feature}
    for name, value in expected.items():
        assert_allclose(actual[name], value, rtol=1e-5, err_msg=name)


def test_svdl_is_zero_with_finite_gradients_without_exemplars():
    def compute_loss(new):
        metrics = PAPER_LOSS(make_view(exemplar_mask=np.zeros(6, bool))._replace(outputs=new))
        return metrics["loss"], metrics

    zero_feature_outputs = make_outputs(0)._replace(features=jnp.zeros((6, 5)))
    gradients, metrics = jax.jit(jax.grad(compute_loss, has_aux=True))(zero_feature_outputs)
    assert metrics["boundary"] == 0
    assert metrics["feature"] == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not gradients.logits[:, 4:].any()


def test_distillation_is_zero_for_equal_distributions():
    logits = make_outputs(0).logits
    assert_allclose(
        losses.distillation_loss(logits, logits + 3, jnp.asarray(OLD_CLASS_MASK), 2.0), 0, atol=1e-6
    )
