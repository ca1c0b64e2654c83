"""Tests of low-rank adapters on a vision transformer, without a model."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backbones import DEPTH, WIDTH, compute_vit_features
from helpers import make_images, make_view
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.methods.ranpac import CosineCrossEntropy
from svcil_jax.classifier.network import resize_class_rows
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.config.fields import flatten_tree, unflatten_tree
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.lora import merge_adapter, scale_adapter
from svcil_jax.pretrained.loader import BackboneLoader

IMAGES, CLASS_MASK = make_images("cat", 3)[:, :16, :16], np.ones(2, bool)
TORCH_NAMES = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
TORCH_NAMES |= {"mix": "attention.output.dense", "expand": "mlp.fc1", "contract": "mlp.fc2"}


def build_network(directory, precision="float32"):
    config = BackboneConfig(str(directory), precision=precision, adapter="lora", adapter_rank=5)
    return AdapterNetwork(BackboneLoader(config))


@pytest.fixture(scope="module")
def weights(backbone_directory):
    """A head of two classes, and an adapter in which no factor is zero."""
    initial = resize_class_rows(build_network(backbone_directory).initialize_weights(0), 2)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype("f4"), initial)


@pytest.fixture(scope="module")
def expected_features(backbone_directory, weights, tmp_path_factory):
    """The NumPy reference's features, for a checkpoint to which the adapter has been added."""
    directory = shutil.copytree(backbone_directory, tmp_path_factory.mktemp("merged") / "vit")
    tensors, adapter = load_file(directory / "model.safetensors"), weights["params"]["backbone"]
    kernel = tensors["embeddings.patch_embeddings.projection.weight"]
    update = adapter["patches"]["up"] @ adapter["patches"]["down"]
    kernel += update.reshape(WIDTH, 4, 4, 3).transpose(0, 3, 1, 2)
    for name, torch_name in TORCH_NAMES.items():
        blocks, last = adapter["blocks"][name], adapter["last"][name]
        updates = [*(blocks["up"] @ blocks["down"]), last["up"] @ last["down"]]
        for index in range(DEPTH):
            tensors[f"encoder.layer.{index}.{torch_name}.weight"] += updates[index]
    save_file(tensors, directory / "model.safetensors")
    family = build_network(directory).loader.load().family
    standardized = (IMAGES / 255 - family.mean) / family.std
    features = np.array([compute_vit_features(directory, "dinov2", x) for x in standardized])
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def test_unmerged_adapter_matches_numpy(backbone_directory, weights, expected_features):
    outputs = jax.jit(build_network(backbone_directory).apply)(weights, IMAGES, CLASS_MASK)
    assert_allclose(outputs.features / WIDTH**0.5, expected_features, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_merged_adapter_matches_numpy_with_unchanged_program(
    backbone_directory, weights, expected_features, precision, tolerance
):
    loader = build_network(backbone_directory, precision).loader
    plain, merged = loader.load(), loader.load(weights["params"]["backbone"])
    assert_allclose(merged.compute_features(IMAGES), expected_features, atol=tolerance)

    def get_signature(function):
        arrays = jax.tree.map(jax.typeof, function.arrays)
        return function.function, function.static_arguments, function.batch_size, arrays

    assert get_signature(merged.feature_function) == get_signature(plain.feature_function)


def test_initial_adapter_changes_no_feature(backbone_directory):
    network = build_network(backbone_directory)
    expected = network.loader.load().compute_features(IMAGES)
    merged = network.loader.load(network.initialize_weights(0)["params"]["backbone"])
    np.testing.assert_array_equal(merged.compute_features(IMAGES), expected)


def test_scaled_adapter_interpolates_kernels(backbone_directory, weights):
    params = build_network(backbone_directory).prepare_training("float32")[1]["pretrained"]
    adapter = weights["params"]["backbone"]
    actual = merge_adapter(params, scale_adapter(adapter, 0.25))
    expected = jax.tree.map(
        lambda a, b: 0.75 * a + 0.25 * b, params, merge_adapter(params, adapter)
    )
    jax.tree.map(partial(assert_allclose, atol=1e-6), actual, expected)


def test_cache_key_depends_on_adapter(backbone_directory, weights):
    loader, adapter = build_network(backbone_directory).loader, weights["params"]["backbone"]
    adapters = None, adapter, jax.tree.map(np.negative, adapter), jax.tree.map(np.copy, adapter)
    keys = [loader.load(tree).cache_key for tree in adapters]
    assert len(set(keys[:3])) == 3
    assert keys[3] == keys[1]


def test_gradient_matches_autodiff_through_merged_kernels(backbone_directory, weights):
    network = build_network(backbone_directory)
    module, constants = network.prepare_training("float32")
    function = network.loader.load().feature_function

    def compute_actual(params, constants):
        return module.apply({"params": params} | constants, IMAGES, CLASS_MASK).logits.sum()

    def compute_expected(params, constants):
        tensors, factors = map(flatten_tree, (constants["pretrained"], params["backbone"]))
        for layer in {name.rpartition(".")[0] for name in factors}:
            tensors[f"{layer}.kernel"] += factors[f"{layer}.up"] @ factors[f"{layer}.down"]
        variables = {"params": unflatten_tree(tensors)}
        features = function.function(*function.static_arguments, variables, jnp.asarray(IMAGES))
        return (WIDTH**0.5 * features @ params["head"].T + params["head_bias"]).sum()

    def count_kernel_shaped_products(lowered):
        kernel_types = "<32x32xf32>", "<64x32xf32>", "<32x64xf32>"
        products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
        # A merge has that shape too, but contracts over the rank.
        return sum(line.endswith(kernel_types) and "x5xf32>," not in line for line in products)

    arguments = weights["params"], constants
    programs = [jax.jit(jax.grad(f)).lower(*arguments) for f in (compute_actual, compute_expected)]
    actual, expected = (program.compile()(*arguments) for program in programs)
    jax.tree.map(partial(assert_allclose, rtol=1e-3, atol=1e-4), actual, expected)
    assert count_kernel_shaped_products(programs[0]) == 0
    assert count_kernel_shaped_products(programs[1]) >= len(TORCH_NAMES)


def test_ranpac_loss_matches_numpy():
    head = np.zeros((128, 5), np.float32)
    head[:4] = np.random.default_rng(0).normal(size=(4, 5))
    view = make_view({"head": head, "scale": 3.0})
    features, labels = np.asarray(view.outputs.features[:5]), np.asarray(view.labels[:5])
    norms = np.linalg.norm(features, axis=1)[:, None] * np.linalg.norm(head[:4], axis=1)
    expected = -log_softmax(3 * features @ head[:4].T / norms, 1)[range(5), labels].mean()
    actual = CosineCrossEntropy(CrossEntropy.over(labels, 4))(view)["loss"]
    assert_allclose(actual, expected, rtol=1e-5)
