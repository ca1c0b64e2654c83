"""Exports for JAX and ONNX, and lowering of the compiled programs for accelerators."""

import json
import lzma
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    TINY_CLASSIFIER_SETTINGS,
    make_blobs,
    make_images,
    select_classes,
    write_class_images,
)
from PIL import Image

from svcil_jax import SVC, Classifier
from svcil_jax.classifier import export
from svcil_jax.classifier.export_file import check_output_path
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError
from svcil_jax.nets import convolution
from svcil_jax.nets.resnet import apply_max_pool
from svcil_jax.runtime import batched_function
from svcil_jax.svm import batched, decomposed
from svcil_jax.training import loop

ROOT = Path(__file__).parents[1]


def test_docs_export_example_runs_without_package(svcil, backbone_directory, tmp_path):
    model_path, export_path = tmp_path / "pets", tmp_path / "pets.jax"
    image_directory = write_class_images(tmp_path / "images", ["cat", "dog", "猫"])
    svcil("learn", model_path, image_directory, "--backbone.name", backbone_directory)
    assert svcil("export", model_path, export_path)[0] == 0
    Image.fromarray(make_images("猫", 1, start=50)[0]).resize((50, 31)).save(tmp_path / "new.jpg")
    blocks = (ROOT / "docs/export.md").read_text("utf-8").split("```python")[1:]
    example = "".join(block.split("```")[0] for block in blocks)
    script = "import sys; sys.modules.update(svcil_jax=None, flax=None)\n" + example
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    label, probability, *after_resize = process.stdout.decode().split()
    expected = json.loads(
        svcil("predict", model_path, tmp_path / "new.jpg", "--format", "jsonl")[1]
    )
    assert label == "猫"
    assert after_resize == [label]
    assert float(probability) == pytest.approx(expected["probability"], abs=0.01)
    assert bytes(ROOT) not in export_path.read_bytes()
    assert "outside the model" in svcil("export", model_path, model_path / "a.jax")[2]


@pytest.mark.parametrize("method", ["frozen", "svcil", "finetune"])
def test_jax_export_matches_model_for_any_batch_size(backbone_directory, digits, tmp_path, method):
    settings = (
        {"backbone.name": backbone_directory}
        if method == "frozen"
        else TINY_CLASSIFIER_SETTINGS | {"method": method}
    )
    model = Classifier.create(tmp_path / "model", settings)
    images, labels = select_classes(digits.train, [7, 1, 4], 20)
    if method == "frozen":
        images = np.concatenate([make_images(label, 20) for label in (7, 1, 4)])
    model.learn(images[::2], labels[::2])
    model.export(path := tmp_path / "out")
    check_output_path(path)  # A later export may overwrite it.
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    test_images = images[1::4]
    expected = model.assess(test_images)
    for batch_size in (1, 11) if method == "frozen" else (11,):
        actual = exported.call(test_images[:batch_size])
        actual_labels = np.array(json.loads(bytes(actual["classes"])))[actual["label"]]
        np.testing.assert_array_equal(actual_labels, expected.labels[:batch_size])
        for name in "probabilities", "familiarity":
            np.testing.assert_allclose(
                actual[name], getattr(expected, name)[:batch_size], atol=0.01
            )


@pytest.mark.parametrize(
    ("resize_spec", "size"),
    [
        (ResizeSpec(16, 16, cover_size=(18, 18)), (61, 40)),
        (ResizeSpec(16, 16, cover_size=(19, 19), round_crop_offset=True), (9, 14)),
        (ResizeSpec(16, 12, resample=Image.Resampling.BILINEAR), (45, 70)),
    ],
)
def test_resize_image_matches_pillow(resize_spec, size):
    image = Image.fromarray(make_images("cat", 1)[0]).resize(size)
    actual = jax.jit(export.resize_image, static_argnums=0)(resize_spec, np.asarray(image))
    errors = abs(np.asarray(actual, int) - resize_spec.resize_image(image))
    assert errors.max() <= 1
    assert errors.mean() < 0.05


@pytest.mark.parametrize(
    "resize_spec",
    [
        ResizeSpec(16, 12, resample=Image.Resampling.LANCZOS),
        ResizeSpec(16, 12, cover_size=(19, 17)),
        ResizeSpec(16, 12, cover_size=(19, 17), round_crop_offset=True),
    ],
)
def test_resize_to_fixed_size_preserves_network_input(resize_spec):
    @jax.jit
    def resize_both_ways(image):
        fixed = export.resize_to_fixed_size(resize_spec, image)
        return fixed, *(export.resize_image(resize_spec, x) for x in (fixed, image))

    image = np.random.default_rng(0).integers(256, size=(40, 61, 3), dtype=np.uint8)
    fixed, actual, expected = resize_both_ways(image)
    assert fixed.shape[:2] == (resize_spec.cover_size or (16, 12))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_onnx_export_matches_model(svcil, tmp_path, name):
    pytest.importorskip("jax2onnx")
    from onnxruntime import InferenceSession

    fixture_directory, path = ROOT / "tests/stored/format-2", tmp_path / "a.onnx"
    assert svcil("export", fixture_directory / name, path)[0] == 0
    session, answers = InferenceSession(path), np.load(fixture_directory / "answers.npz")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[2] == "猫"
    for batch_size in 1, 4:
        inputs = {"images": answers["test"][:batch_size]}
        labels, probabilities = session.run(["label", "probabilities"], inputs)
        np.testing.assert_allclose(probabilities, answers[name][:batch_size], atol=0.01)
        np.testing.assert_array_equal(labels, probabilities.argmax(1))
    assert bytes(ROOT) not in path.read_bytes()
    check_output_path(path)


def test_exported_max_pool_matches_native_one():
    x = np.random.default_rng(0).random((5, 6, 2, 3), np.float32)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("5, 6, batch, 3"), np.float32)
    exported = jax.export.export(jax.jit(apply_max_pool))(spec)
    np.testing.assert_array_equal(exported.call(x), jax.jit(apply_max_pool)(x))


@pytest.mark.parametrize("case", ["siglip", "dinov3_gated", "resnet_bottleneck", "convnextv2"])
def test_onnx_export_converts_each_architecture(tmp_path, case):
    pytest.importorskip("jax2onnx")
    from onnxruntime import InferenceSession

    shutil.unpack_archive(ROOT / "tests/publishers.tar.xz", tmp_path)
    settings = {"backbone.name": tmp_path / case, "backbone.image_size": 64}
    model = Classifier.create(tmp_path / "model", settings)
    model.learn([*make_images("a", 3), *make_images("b", 3)], list("aaabbb"))
    model.export(path := tmp_path / "a.onnx")
    images = make_images("c", 2)
    (actual,) = InferenceSession(path).run(["probabilities"], {"images": images})
    np.testing.assert_allclose(actual, model.predict_proba(images), atol=0.01)


@pytest.mark.parametrize("field", [b"jax2onnx", b"label", b"probabilities", b"classes"])
def test_check_output_path_rejects_onnx_model_with_other_field(tmp_path, field):
    content = lzma.decompress((ROOT / "tests/exports/model.onnx.xz").read_bytes())
    (path := tmp_path / "a.onnx").write_bytes(content.replace(field, field.upper()))
    with pytest.raises(InputError, match="is not an svcil export"):
        check_output_path(path)


def lower_for_accelerators(monkeypatch, module, function_name, operation):
    """Return the TPU and CUDA program of the first call that `operation` makes to a function."""
    function = getattr(module, function_name)

    def export_and_stop(*arguments):
        raise StopIteration(jax.export.export(function, platforms=["tpu", "cuda"])(*arguments))

    with monkeypatch.context() as patch, pytest.raises((StopIteration, RuntimeError)) as error:
        patch.setattr(module, function_name, export_and_stop)
        operation()
    exported = (error.value.__cause__ or error.value).value
    assert exported.platforms == ("tpu", "cuda")
    return exported.mlir_module()


def test_training_step_lowers_for_accelerators(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(convolution, "is_cpu_backend", lambda: False)
    settings = TINY_CLASSIFIER_SETTINGS | {
        "train.precision": "bfloat16",
        "train.steps_per_dispatch": 50,
    }
    model = Classifier.create(tmp_path / "model", settings)
    mlir = lower_for_accelerators(
        monkeypatch, loop, "_run_steps", lambda: model.learn(*digits.test)
    )
    for fragment in "convolution", "bf16", "while", "tensor<50x32x8x8x1xui8>":
        assert fragment in mlir


@pytest.mark.parametrize(
    ("module", "name", "class_sizes"),
    [
        (batched, "_run_batched_smo", [9, 9]),
        (decomposed, "_solve_working_set", [1300, 9]),
        (batched_function, "_run_compiled", [9, 9]),
    ],
)
def test_svm_lowers_for_accelerators_at_highest_precision(monkeypatch, module, name, class_sizes):
    x, y, x_test = make_blobs(class_sizes)
    mlir = lower_for_accelerators(
        monkeypatch, module, name, lambda: SVC(backend="jax").fit(x, y).predict(x_test)
    )
    assert "HIGHEST" in mlir
