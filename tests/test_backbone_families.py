"""Every family of backbones, against the features that its publisher's library computed.

publishers.tar.xz holds tiny random checkpoints that timm and transformers saved, with their
features of two photos. `python benchmarks/backbones.py --check --record PATH` writes it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from backbones import edit_config, open_backbone
from PIL import Image
from safetensors.numpy import load_file, save_file

from svcil_jax import Classifier
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.errors import InputError
from svcil_jax.nets import convnext
from svcil_jax.pretrained import timm_format, transformers_format
from svcil_jax.pretrained.files import COMBINED_PROCESSOR_FILE, PROCESSOR_FILE, WEIGHTS_FILE
from svcil_jax.pretrained.positions import resample_positions

ARCHIVE = Path(__file__).with_name("publishers.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    CASES = [Path(name).parent.name for name in archive.getnames() if name.endswith(".npy")]
TIMM_INPUTS = {"input_size": [3, 224, 224], "interpolation": "bicubic", "mean": [0], "std": [1]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("publishers"))
    return directory


@pytest.fixture
def copy_checkpoint(checkpoints, tmp_path):
    return lambda case: shutil.copytree(checkpoints / case, tmp_path / case)


def compute_photo_features(checkpoints, directory):
    backbone, photos = open_backbone(directory), map(Image.open, sorted(checkpoints.glob("*.png")))
    return backbone.compute_features(np.stack([*map(backbone.resize_spec.resize_image, photos)]))


@pytest.mark.parametrize("case", CASES)
def test_features_match_publisher(checkpoints, case):
    expected = np.load(checkpoints / case / "features.npy")
    actual = compute_photo_features(checkpoints, checkpoints / case)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6)


def test_every_transformers_model_type_has_recorded_features(checkpoints):
    configs = [json.loads((checkpoints / case / "config.json").read_bytes()) for case in CASES]
    assert {config.get("model_type") for config in configs} >= {*transformers_format.MODEL_TYPES}


def test_bfloat16_checkpoint_matches_publisher(checkpoints, copy_checkpoint):
    directory = copy_checkpoint("siglip")
    tensors = load_file(directory / WEIGHTS_FILE)  # Their values are exact in bfloat16.
    save_file({k: v.astype(jnp.bfloat16) for k, v in tensors.items()}, directory / WEIGHTS_FILE)
    actual = compute_photo_features(checkpoints, directory)
    np.testing.assert_allclose(actual, np.load(directory / "features.npy"), rtol=0, atol=5e-6)


def test_depthwise_convolution_is_equal_on_every_backend(monkeypatch):
    rng = np.random.default_rng(0)
    x, kernel = (jnp.asarray(rng.normal(size=shape)) for shape in [(2, 4, 5, 3), (3, 3, 3)])
    expected = convnext.convolve_depthwise(x, kernel)
    monkeypatch.setattr(convnext, "is_cpu_backend", lambda: False)
    np.testing.assert_allclose(convnext.convolve_depthwise(x, kernel), expected, atol=1e-5)


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_processor_is_read_from_combined_file(hub, copy_checkpoint, tmp_path, is_on_hub):
    directory = copy_checkpoint("clip")
    processor = json.loads((directory / PROCESSOR_FILE).read_bytes())
    (directory / PROCESSOR_FILE).unlink()
    (directory / COMBINED_PROCESSOR_FILE).write_text(json.dumps({"image_processor": processor}))
    hub.publish("owner/clip", directory)
    name = "owner/clip" if is_on_hub else directory
    Classifier.create(tmp_path / "model", {"backbone.name": name})
    hub.reset()
    actual = open_backbone(
        name if is_on_hub else next(tmp_path.glob("model/**/*.safetensors")).parent
    )
    assert actual.resize_spec == ResizeSpec(16, 16, cover_size=(18, 18))
    assert hub.requests == []


def test_omitted_settings_have_library_defaults():
    config = {"model_type": "siglip", "vision_config": {"image_size": 384}}
    family = transformers_format.parse_config(config, {})
    assert family.resize_spec == ResizeSpec(384, 384)
    assert (family.layout.width, family.layout.activation) == (768, "gelu_tanh")


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("vit_base_patch16_224", (768, 12, 12, 3072, 16, 1e-6, "gelu")),
        ("vit_giant_patch14_clip_224", (1408, 40, 16, 6144, 14, 1e-5, "gelu")),
        ("vit_giant_patch14_dinov2", (1536, 40, 24, 4096, 14, 1e-6, "silu")),
        ("vit_so400m_patch14_siglip_378", (1152, 27, 16, 4304, 14, 1e-6, "gelu")),
        ("vit_large_patch16_siglip_512", (1024, 24, 16, 4096, 16, 1e-6, "gelu_tanh")),
    ],
)
def test_timm_architecture_name_gives_layout(architecture, expected):
    config = {"architecture": architecture, "pretrained_cfg": TIMM_INPUTS}
    assert (
        tuple(vars(timm_format.parse_config(config, legacy=False).layout).values())[:7] == expected
    )


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("siglip", {"model_type": "siglip2"}, "it is a siglip2. .* siglip_vision_model"),
        ("siglip_vision", {"vision_use_head": False}, "vision_use_head must be True"),
        ("clip_vision", {"hidden_act": "relu"}, "hidden_act must be one of .* got 'relu'"),
        ("clip_vision", {"num_hidden_layers": 1}, "extra tensors encoder.layers.1"),
        ("dinov3", {"patch_size": [4, 2]}, "patch_size must be one integer"),
        ("dinov3", {"num_channels": 4}, "num_channels must be 3, got 4"),
        ("resnet_bottleneck", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ("resnet_basic", {"hidden_sizes": [4, 4]}, r"hidden_sizes must be \[4, 8\]"),
        ("convnext", {"hidden_act": "relu"}, "hidden_act must be 'gelu'"),
        ("convnextv2", {"model_type": "convnext"}, "extra tensors .*grn"),
        ("timm_vit", {"architecture": "vit_base_patch16_gap_224"}, "it is a vit_base_patch16_gap"),
        ("timm_vit", {"global_pool": "avg"}, "global_pool must be 'token', got 'avg'"),
        ("timm_vit", {"model_args": {"act_layer": "relu"}}, "unsupported keys act_layer"),
        ("timm_convnext", {"architecture": "convnext_tiny_hnf"}, "it is a convnext_tiny_hnf"),
    ],
)
def test_unsupported_variant_is_rejected(copy_checkpoint, case, changes, message):
    edit_config(directory := copy_checkpoint(case), **changes)
    with pytest.raises(InputError, match=message):
        _ = open_backbone(directory).feature_size


def test_convnext_rejects_image_below_its_total_stride(checkpoints):
    with pytest.raises(InputError, match="has 32 pixels"):
        open_backbone(checkpoints / "convnext", image_size=31)


@pytest.mark.parametrize("antialias", [False, True])
def test_positions_of_native_rectangular_grid_are_unchanged(antialias):
    positions = np.random.default_rng(0).normal(size=(16, 3))
    actual = resample_positions(positions, (2, 8), (2, 8), antialias=antialias)
    np.testing.assert_allclose(actual, positions, atol=1e-6)
