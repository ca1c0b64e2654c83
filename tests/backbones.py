"""Tiny random backbones in their publishers' formats, and NumPy references for their features."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import erf, expit, softmax

from svcil_jax.nets.config import BackboneConfig
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.pretrained.files import BackboneFiles

WIDTH, HEAD_COUNT, PATCH_SIZE, IMAGE_SIZE, DEPTH = 32, 2, 4, 16, 3
_LAYER_NAMES = {
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "swiglu": ("norm1", "norm2", "mlp.weights_in", "mlp.weights_out"),
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}
_PATCH_LAYER = "embeddings.patch_embeddings.projection"


class _RandomStateDict(dict):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def add_layer(self, name, *shape, bias=True):
        weight = self.rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        self[f"{name}.weight"] = weight if len(shape) > 1 else 1 + weight / 10
        if bias:
            self[f"{name}.bias"] = self.rng.normal(size=shape[0]) / 10

    def save(self, directory, config, prefix=""):
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config))
        tensors = {prefix + name: array.astype(np.float32) for name, array in self.items()}
        save_file(tensors, directory / "model.safetensors")
        return directory


def write_vit(directory, kind="dinov2", seed=0):
    """Write a transformers checkpoint of `kind` (dinov2, swiglu or vit), and return `directory`."""
    tensors, (norm1, norm2, expand, contract) = _RandomStateDict(seed), _LAYER_NAMES[kind]
    rng, mlp_width = tensors.rng, 48 if kind == "swiglu" else 64
    token_count = 1 + (IMAGE_SIZE // PATCH_SIZE) ** 2
    tensors["embeddings.cls_token"] = rng.normal(size=(1, 1, WIDTH)) / 10
    tensors["embeddings.position_embeddings"] = rng.normal(size=(1, token_count, WIDTH)) / 4
    tensors.add_layer(_PATCH_LAYER, WIDTH, 3, PATCH_SIZE, PATCH_SIZE)
    tensors.add_layer("layernorm", WIDTH)
    for prefix in (f"encoder.layer.{index}." for index in range(DEPTH)):
        for name in "attention.query", "attention.key", "attention.value", "output.dense":
            tensors.add_layer(f"{prefix}attention.{name}", WIDTH, WIDTH)
        tensors.add_layer(prefix + norm1, WIDTH)
        tensors.add_layer(prefix + norm2, WIDTH)
        tensors.add_layer(prefix + expand, mlp_width * (2 if kind == "swiglu" else 1), WIDTH)
        tensors.add_layer(prefix + contract, WIDTH, mlp_width)
        if kind != "vit":
            for number in 1, 2:
                tensors[f"{prefix}layer_scale{number}.lambda1"] = rng.uniform(0.5, 1, WIDTH)
    config = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEAD_COUNT}
    config |= {"patch_size": PATCH_SIZE, "image_size": IMAGE_SIZE, "layer_norm_eps": 1e-6}
    if kind == "vit":
        config |= {"model_type": "vit", "intermediate_size": mlp_width}
        processor = {"size": IMAGE_SIZE}
    else:
        config |= {"model_type": "dinov2", "mlp_ratio": 2.25 if kind == "swiglu" else 2}
        config |= {"use_swiglu_ffn": kind == "swiglu"}
        processor = {"size": {"shortest_edge": IMAGE_SIZE + 2}, "crop_size": IMAGE_SIZE}
    tensors.save(directory, config, "vit." if kind == "vit" else "")
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def open_backbone(directory, **settings):
    """Return the backbone in `directory`, by default in float32."""
    config = BackboneConfig(str(directory), **{"precision": "float32"} | settings)
    return PretrainedBackbone(BackboneFiles.find(config.name, config.revision), config)


def edit_config(directory, **changes):
    """Replace top-level values of the config.json in `directory`."""
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | changes))


def shard_weights(directory):
    """Split model.safetensors into two shards and an index, as transformers does."""
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: shards[index % 2] for index, name in enumerate(tensors)}
    for shard in shards:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def compute_vit_features(directory, kind, image):
    """Return the features of one standardized `image`, for a checkpoint from `write_vit`."""
    tensors = load_file(directory / "model.safetensors")
    tensors = {name.removeprefix("vit."): array for name, array in tensors.items()}
    norm1, norm2, expand, contract = _LAYER_NAMES[kind]

    def apply_dense(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def apply_layer_norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    patches = _convolve(image, tensors[f"{_PATCH_LAYER}.weight"], PATCH_SIZE, 0)
    patches = patches + tensors[f"{_PATCH_LAYER}.bias"]
    x = np.vstack([tensors["embeddings.cls_token"][0], patches.reshape(-1, WIDTH)])
    x = x + tensors["embeddings.position_embeddings"][0]
    for prefix in (f"encoder.layer.{index}." for index in range(DEPTH)):
        y = apply_layer_norm(prefix + norm1, x)
        qkv = (
            np.split(apply_dense(f"{prefix}attention.attention.{name}", y), HEAD_COUNT, 1)
            for name in ("query", "key", "value")
        )
        heads = [softmax(q @ k.T / len(q.T) ** 0.5, 1) @ v for q, k, v in zip(*qkv, strict=True)]
        attention = apply_dense(f"{prefix}attention.output.dense", np.hstack(heads))
        x = x + attention * tensors.get(f"{prefix}layer_scale1.lambda1", 1)
        y = apply_dense(prefix + expand, apply_layer_norm(prefix + norm2, x))
        if kind == "swiglu":
            gate, y = np.split(y, 2, 1)
            y = y * gate * expit(gate)
        else:
            y = y * (1 + erf(y / 2**0.5)) / 2
        x = x + apply_dense(prefix + contract, y) * tensors.get(f"{prefix}layer_scale2.lambda1", 1)
    return apply_layer_norm("layernorm", x)[0]


def write_resnet(directory, bottleneck):
    """Write a timm checkpoint of basic or `bottleneck` blocks, and return `directory`."""
    tensors = _RandomStateDict(0)

    def add_conv_norm(conv, norm, out_channels, in_channels, kernel_size):
        tensors.add_layer(conv, out_channels, in_channels, kernel_size, kernel_size, bias=False)
        tensors.add_layer(norm, out_channels)
        tensors[f"{norm}.running_mean"] = tensors.rng.normal(size=out_channels) / 10
        tensors[f"{norm}.running_var"] = tensors.rng.uniform(0.5, 1, out_channels)
        tensors[f"{norm}.num_batches_tracked"] = np.ones(())

    add_conv_norm("conv1", "bn1", channels := 4, 3, 7)
    for stage, block in np.ndindex(4, 2):
        prefix, width, in_channels = f"layer{stage + 1}.{block}.", 4 * 2**stage, channels
        layers = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
        for i, (out_channels, kernel_size) in enumerate(layers, start=1):
            add_conv_norm(f"{prefix}conv{i}", f"{prefix}bn{i}", out_channels, channels, kernel_size)
            channels = out_channels
        if in_channels != channels:
            shortcut = f"{prefix}downsample"
            add_conv_norm(f"{shortcut}.0", f"{shortcut}.1", channels, in_channels, 1)
    tensors.add_layer("fc", 10, channels)
    preprocessing = {"input_size": [3, 40, 40], "crop_pct": 0.95, "interpolation": "bicubic"}
    preprocessing |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    architecture = "resnet26" if bottleneck else "resnet18"
    return tensors.save(directory, {"architecture": architecture, "pretrained_cfg": preprocessing})


def compute_resnet_features(directory, bottleneck, image):
    """Return the features of one standardized `image`, for a checkpoint from `write_resnet`."""
    tensors = load_file(directory / "model.safetensors")

    def apply_conv_norm(conv, norm, x, stride):
        weight = tensors[f"{conv}.weight"]
        x = _convolve(x, weight, stride, weight.shape[-1] // 2) - tensors[f"{norm}.running_mean"]
        x = x / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        return x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]

    x = _extract_windows(apply_conv_norm("conv1", "bn1", image, 2).clip(0), 3, 2, 1).max((-1, -2))
    for stage, block in np.ndindex(4, 2):
        prefix, stride = f"layer{stage + 1}.{block}.", 2 if stage and not block else 1
        y = x
        for i, conv_stride in enumerate([1, stride, 1] if bottleneck else [stride, 1], start=1):
            y = apply_conv_norm(f"{prefix}conv{i}", f"{prefix}bn{i}", y.clip(0), conv_stride)
        if f"{prefix}downsample.0.weight" in tensors:
            x = apply_conv_norm(f"{prefix}downsample.0", f"{prefix}downsample.1", x, stride)
        x = (x + y).clip(0)
    return x.mean((0, 1))


def _extract_windows(x, size, stride, padding):
    x = np.pad(x, [(padding, padding), (padding, padding), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (0, 1))[::stride, ::stride]


def _convolve(x, weight, stride, padding):
    windows = _extract_windows(x, weight.shape[-1], stride, padding)
    return np.einsum("hwcij,ocij->hwo", windows, weight)
