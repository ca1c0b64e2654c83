"""Tests of precision and determinism that need a GPU. The rest of the suite also runs on one."""

from importlib.util import find_spec

import jax
import numpy as np
import pytest
from backbones import compute_vit_features
from helpers import TINY_CLASSIFIER_SETTINGS, make_blobs, make_images, read_checksum, select_classes
from sklearn.svm import SVC as ReferenceSVC

from svcil_jax import SVC, Classifier
from svcil_jax.classifier import inference, network
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.loader import BackboneLoader

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("backend", ["jax", "cuml"])
def test_svc_matches_scikit_learn_on_high_dimensional_features(backend):
    if backend == "cuml" and not find_spec("cuml"):
        pytest.skip("needs cuML")
    x, y, test = make_blobs([1500, 200, 200, 10], features=512, spread=0.1)
    arguments = {"C": 10, "tol": 1e-5, "decision_function_shape": "ovo"}
    actual = SVC(backend=backend, **arguments).fit(x, y).decision_function(test)
    expected = ReferenceSVC(**arguments).fit(x, y).decision_function(test)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_feature_extractor_matches_cpu(digits):
    config = BackboneConfig("resnet10", width=16)
    weights = network.add_class_rows(
        network.initialize_network(config, 1, 0), 3, np.random.default_rng(0)
    )
    images = digits.test.images[:16]
    actual = inference.build_feature_extractor(config, weights, normalize=False)(images)
    with jax.default_device(jax.devices("cpu")[0]):
        padded, class_mask = network.pad_class_rows(weights)
        expected = jax.jit(network.Network(config).apply)(padded, images, class_mask).features
    np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_bfloat16_training_is_accurate_and_deterministic(digits, tmp_path):
    for name in "ab":
        model = Classifier.create(
            tmp_path / name, TINY_CLASSIFIER_SETTINGS | {"train.epochs": 30, "backbone.width": 16}
        )
        model.learn(*select_classes(digits.train, [0, 1]))
        model.learn(*select_classes(digits.train, [2, 3]))
    assert read_checksum(tmp_path / "a") == read_checksum(tmp_path / "b")
    images, labels = select_classes(digits.test, range(4))
    assert np.mean(model.predict(images) == labels) > 0.8


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_pretrained_backbone_matches_numpy(backbone_directory, precision, tolerance):
    frozen = BackboneLoader(BackboneConfig(str(backbone_directory), precision=precision)).load()
    image = make_images("cat", 1)[0, :16, :16]
    expected = compute_vit_features(
        backbone_directory, "dinov2", (image / 255 - frozen.family.mean) / frozen.family.std
    )
    expected /= np.linalg.norm(expected)
    np.testing.assert_allclose(frozen.compute_features(image[None])[0], expected, atol=tolerance)
