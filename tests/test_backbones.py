"""Pretrained backbones: features, preprocessing and use in a classifier."""

import json
import shutil
from functools import partial

import backbones
import numpy as np
import pytest
from backbones import open_backbone
from helpers import make_images
from PIL import Image
from safetensors.numpy import load_file, save_file

from svcil_jax import Classifier
from svcil_jax.classifier.features import dequantize_features, quantize_features
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.pretrained.files import BackboneFiles
from svcil_jax.pretrained.positions import build_interpolation_matrix


def sample_noise(backbone, count=2):
    shape = (count, *backbone.resize_spec.shape)
    return np.random.default_rng(0).integers(256, size=shape, dtype="u1")


def assert_matches_reference(backbone, reference):
    images = sample_noise(backbone)
    standardized = (images / 255 - backbone.family.mean) / backbone.family.std
    expected = np.array([reference(image) for image in standardized])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(backbone.compute_features(images), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["dinov2", "swiglu", "vit"])
def test_vit_features_match_numpy_reference(tmp_path, kind):
    directory = backbones.write_vit(tmp_path, kind)
    reference = partial(backbones.compute_vit_features, directory, kind)
    assert_matches_reference(open_backbone(directory), reference)


@pytest.mark.parametrize("bottleneck", [False, True])
def test_resnet_features_match_numpy_reference(tmp_path, bottleneck):
    directory = backbones.write_resnet(tmp_path, bottleneck)
    reference = partial(backbones.compute_resnet_features, directory, bottleneck)
    assert_matches_reference(open_backbone(directory), reference)


def test_bfloat16_and_int8_preserve_feature_direction(backbone_directory):
    float32, bfloat16 = (
        open_backbone(backbone_directory),
        open_backbone(backbone_directory, precision="bfloat16"),
    )
    expected = float32.compute_features(images := sample_noise(float32))
    for actual in (
        bfloat16.compute_features(images),
        dequantize_features(quantize_features(expected)),
    ):
        assert abs(actual - expected).max() > 0
        assert (actual * expected).sum(1).min() > 0.999


def test_features_are_independent_of_batch(backbone_directory):
    network = open_backbone(backbone_directory)
    images = sample_noise(network, 500)
    np.testing.assert_array_equal(
        network.compute_features(images)[-3:], network.compute_features(images[-3:])
    )


def test_interpolation_matrix_matches_pytorch_when_enlarging():
    # torch.nn.functional.interpolate(tensor([[[[0., 1, 4, 9]]]]), (1, 6), mode="bicubic")
    expected = [-0.086806, 0.21875, 1.430555, 3.152778, 6.78125, 9.434028]
    actual = build_interpolation_matrix(4, 6, 6) @ [0, 1, 4, 9]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(build_interpolation_matrix(5, 5, 5), np.eye(5))


def test_interpolation_matrix_antialiases_when_reducing():
    # Without antialiasing, half of the 16 positions would have zero weight.
    assert (build_interpolation_matrix(16, 16, 2).sum(0) > 0.05).all()


def test_resize_spec_follows_published_preprocessing(tmp_path, backbone_directory):
    assert open_backbone(backbone_directory).resize_spec == ResizeSpec(16, 16, cover_size=(18, 18))
    assert open_backbone(backbone_directory, image_size=32).resize_spec == ResizeSpec(
        32, 32, cover_size=(36, 36)
    )
    vit = open_backbone(backbones.write_vit(tmp_path / "vit", "vit"))
    assert vit.resize_spec == ResizeSpec(16, 16, resample=2)
    resnet = open_backbone(backbones.write_resnet(tmp_path / "resnet", False))
    assert resnet.resize_spec == ResizeSpec(40, 40, cover_size=(42, 42), round_crop_offset=True)


@pytest.mark.parametrize(
    ("train_size", "test_size", "test_crop_pct", "legacy", "expected_size", "expected_cover"),
    [
        (160, 224, 1.0, False, 224, 224),
        (176, 224, None, False, 224, 235),
        (160, None, None, False, 160, 168),
        (224, 288, 1.0, False, 224, 235),
        (160, 224, 1.0, True, 160, 168),
    ],
)
def test_timm_resize_spec_uses_test_size_if_trained_below_224(
    tmp_path, train_size, test_size, test_crop_pct, legacy, expected_size, expected_cover
):
    config_path = backbones.write_resnet(tmp_path, False) / "config.json"
    config = json.loads(config_path.read_text())
    config["pretrained_cfg"] |= {
        "input_size": [3, train_size, train_size],
        "test_input_size": test_size and [3, test_size, test_size],
        "test_crop_pct": test_crop_pct,
    }
    config_path.write_text(json.dumps(config))
    files = BackboneFiles(tmp_path, "resnet")
    actual = PretrainedBackbone(files, BackboneConfig(), legacy=legacy).resize_spec
    expected = ResizeSpec(
        expected_size, expected_size, cover_size=(expected_cover,) * 2, round_crop_offset=True
    )
    assert actual == expected


@pytest.mark.parametrize(("rounds", "left"), [(False, 5), (True, 6)])
def test_resize_spec_scales_shorter_side_and_crops_center(rounds, left):
    image = Image.fromarray(make_images("a", 1)[0]).resize((61, 40))
    expected = image.resize((27, 18), Image.Resampling.BICUBIC).crop((left, 1, left + 16, 17))
    resize_spec = ResizeSpec(16, 16, cover_size=(18, 18), round_crop_offset=rounds)
    assert resize_spec.resize_image(image).tobytes() == expected.tobytes()
    assert resize_spec.resize_image(Image.new("RGB", (1, 10**6))).size == (16, 16)


def test_classifier_pins_revision_and_reopens_offline(hub, backbone_directory, tmp_path):
    first_commit = hub.publish("facebook/dinov2-small", backbone_directory)
    model = Classifier.create(tmp_path / "model")
    model.learn([*make_images("a", 3), *make_images("b", 3)], list("aaabbb"))
    expected = model.predict_proba(make_images("a", 2, 9))
    assert model.config.backbone.revision == first_commit

    new_backbone = backbones.write_vit(tmp_path / "new", seed=1)
    second_commit = hub.publish("facebook/dinov2-small", new_backbone)
    pinned = Classifier.create(tmp_path / "pinned", {"backbone.revision": second_commit})
    assert second_commit != first_commit
    assert pinned.config.backbone.revision == second_commit
    hub.reset()
    actual = Classifier.open(tmp_path / "model").predict_proba(make_images("a", 2, 9))
    np.testing.assert_array_equal(actual, expected)
    assert not hub.requests


def test_classifier_works_after_backbone_directory_is_deleted(backbone_directory, tmp_path):
    directory = shutil.copytree(backbone_directory, tmp_path / "weights")
    model = Classifier.create(tmp_path / "model", {"backbone.name": directory})
    shutil.rmtree(directory)
    model.learn([*make_images("a", 3), *make_images("b", 3)], list("aaabbb"))
    moved = Classifier.open((tmp_path / "model").rename(tmp_path / "moved"))
    assert list(moved.predict(make_images("b", 2, 9))) == ["b", "b"]


def remove_tensor(directory):
    tensors = load_file(directory / "model.safetensors")
    del tensors["layernorm.bias"]
    save_file(tensors, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: (path / "model.safetensors").unlink(), "lacks model.safetensors"),
        (lambda path: (path / "model.safetensors").write_bytes(b"12"), "cannot be used"),
        (lambda path: (path / "config.json").write_text("{"), "cannot be used"),
        (remove_tensor, "lacks 'layernorm.bias'"),
        (partial(backbones.edit_config, model_type="bert"), "it is a bert"),
        (partial(backbones.edit_config, mlp_ratio=3), "cannot be used"),
        (shutil.rmtree, "neither an existing directory nor a valid name"),
    ],
)
def test_create_rejects_invalid_backbone_and_writes_nothing(
    backbone_directory, tmp_path, corrupt, message
):
    corrupt(directory := shutil.copytree(backbone_directory, tmp_path / "weights"))
    with pytest.raises(InputError, match=message):
        Classifier.create(tmp_path / "model", {"backbone.name": directory})
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone.name": "nobody/nothing"}, "neither a directory nor a model on the Hugging"),
        ({"backbone.name": "resnet50"}, "no backbone resnet50.* like timm/"),
        ({"backbone.image_size": 3}, "a patch .* has 4 pixels"),
        ({"train.epochs": 3}, "no effect, because backbone.name is"),
        ({"svm.gamma": "scale"}, "give a number"),
        ({"memory.store": "images"}, "must be features"),
        ({"method": "finetune"}, "trains its backbone"),
        ({"backbone.name": "resnet10", "backbone.precision": "float32"}, "no effect"),
    ],
)
def test_create_rejects_settings_incompatible_with_backbone(
    backbone_directory, tmp_path, settings, message
):
    with pytest.raises(InputError, match=message):
        Classifier.create(tmp_path / "model", {"backbone.name": backbone_directory} | settings)
