"""Locating a backbone's files: the hub cache, hub errors, shards and mistyped names."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import backbones
import jax
import numpy as np
import pytest
from helpers import make_images, write_class_images
from huggingface_hub import hf_hub_download

from svcil_jax import Classifier
from svcil_jax.classifier.methods.registry import CLASSIFIER_RESOLVER
from svcil_jax.classifier.model import check_learnable
from svcil_jax.errors import InputError
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.pretrained.files import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, BackboneFiles
from svcil_jax.pretrained.hub import resolve_snapshot

NAME = "owner/model"


@pytest.fixture
def sharded_backbone(backbone_directory, tmp_path):
    return backbones.shard_weights(shutil.copytree(backbone_directory, tmp_path / "sharded"))


def load_weights(name, revision=None):
    files = BackboneFiles.find(str(name), revision)
    return PretrainedBackbone(files, BackboneConfig()).feature_function.arrays


@pytest.mark.parametrize("fixture_name", ["backbone_directory", "sharded_backbone"])
@pytest.mark.parametrize("revision", [None, "main"])
def test_cached_backbone_makes_no_request(hub, request, fixture_name, revision):
    hub.publish(NAME, request.getfixturevalue(fixture_name))
    load_weights(NAME)
    resolve_snapshot.cache_clear()  # as in a new process
    hub.reset()
    hub.failure = 503, None
    load_weights(NAME, revision)
    assert hub.requests == []


def test_revision_is_resolved_once_per_process(hub, backbone_directory, tmp_path):
    first_commit = hub.publish(NAME, backbone_directory)
    check_learnable(CLASSIFIER_RESOLVER.resolve({"backbone.name": NAME}), 2, [])
    hub.requests.clear()
    Classifier.create(tmp_path / "model", {"backbone.name": NAME})
    Classifier.open(tmp_path / "model").learn(make_images("a", 1), ["a"])
    assert hub.requests == []

    second_commit = hub.publish(NAME, backbones.write_vit(tmp_path / "newer", seed=1))
    hf_hub_download(NAME, CONFIG_FILE)  # what `hf download` does
    assert BackboneFiles.find(NAME, None).revision == first_commit
    resolve_snapshot.cache_clear()
    assert BackboneFiles.find(NAME, None).revision == second_commit


@pytest.mark.parametrize(
    ("name", "revision", "failure", "expected_message"),
    [
        (NAME, None, (401, "GatedRepo"), "is a gated model"),
        (NAME, None, (403, "GatedRepo"), "is a gated model"),
        ("owner/modle", None, None, "'owner/modle' is neither .* Check the spelling"),
        (NAME, "v9", None, "backbone.revision='v9' is not a commit"),
        (NAME, None, (403, None), "download failed: 403 Forbidden"),
    ],
)
def test_hub_error_names_its_cause(
    hub, backbone_directory, name, revision, failure, expected_message
):
    hub.publish(NAME, backbone_directory)
    hub.failure = failure
    with pytest.raises(InputError, match=expected_message):
        BackboneFiles.find(name, revision)


def test_hub_model_without_safetensors_names_missing_file(hub, tmp_path):
    (backbones.write_vit(tmp_path) / WEIGHTS_FILE).unlink()
    hub.publish(NAME, tmp_path)
    with pytest.raises(InputError, match=r"on the hub lacks model\.safetensors\. .* To convert"):
        load_weights(NAME)


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_sharded_backbone_matches_single_file(hub, backbone_directory, sharded_backbone, is_on_hub):
    hub.publish(NAME, sharded_backbone)
    actual = load_weights(NAME if is_on_hub else sharded_backbone)
    np.testing.assert_equal(
        jax.device_get(actual), jax.device_get(load_weights(backbone_directory))
    )


def test_sharded_backbone_is_copied_into_model(sharded_backbone, tmp_path):
    model = Classifier.create(tmp_path / "model", {"backbone.name": sharded_backbone})
    shutil.rmtree(sharded_backbone)
    model.learn([*make_images("a", 3), *make_images("b", 3)], list("aaabbb"))
    assert list(Classifier.open(tmp_path / "model").predict(make_images("b", 2, 9))) == ["b", "b"]


def test_backbone_identity_depends_on_every_shard(sharded_backbone):
    def get_identity():
        files = BackboneFiles(sharded_backbone, "sharded")
        return PretrainedBackbone(files, BackboneConfig()).cache_key

    original_identity = get_identity()
    last_shard = max(sharded_backbone.glob("*.safetensors"))
    last_shard.write_bytes(last_shard.read_bytes()[:-4] + bytes(4))
    assert get_identity() != original_identity


@pytest.mark.parametrize("shard", ["../model.safetensors", "{parent}/model.safetensors", ".."])
def test_shard_outside_directory_is_refused(backbone_directory, sharded_backbone, tmp_path, shard):
    shutil.copy(backbone_directory / WEIGHTS_FILE, tmp_path)
    index = {"weight_map": {"layernorm.bias": shard.format(parent=tmp_path)}}
    (sharded_backbone / INDEX_FILE).write_text(json.dumps(index))
    with pytest.raises(InputError, match="file in the same directory"):
        load_weights(sharded_backbone)


def test_unreadable_weights_are_not_reported_as_missing(backbone_directory, monkeypatch):
    unloaded = PretrainedBackbone(BackboneFiles(backbone_directory, "weights"), BackboneConfig())
    monkeypatch.setattr(Path, "open", Mock(side_effect=PermissionError))
    with pytest.raises(PermissionError):
        unloaded.compute_features(np.zeros((1, *unloaded.resize_spec.shape), np.uint8))


def test_missing_shard_is_named(sharded_backbone):
    max(sharded_backbone.glob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="lacks model-00002-of-00002"):
        load_weights(sharded_backbone)


@pytest.mark.parametrize(
    "options",
    [[], ["--config", "digits"], ["--method", "icarl"], ["--train.epochs", "3"]],
)
@pytest.mark.parametrize("is_experiment", [False, True])
def test_unknown_backbone_name_is_reported_first(svcil, tmp_path, is_experiment, options):
    if is_experiment:
        command = ["--output", tmp_path / "run", "--config", "digits"]
    else:
        command = ["learn", tmp_path / "model", write_class_images(tmp_path / "images", ["cat"], 1)]
    _, _, stderr = svcil(*command, *options, "--backbone.name", "resnet99")
    assert "There is no backbone resnet99." in stderr


def test_learn_needs_no_original_backbone_directory(
    svcil, backbone_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone_directory, "weights")
    Classifier.create("model", {"backbone.name": "weights"})
    shutil.rmtree("weights")
    images = write_class_images(tmp_path / "images", ["cat"], 1)
    assert svcil("learn", "model", images, "--backbone.name", "weights")[0] == 0
