"""The config.json of each supported model type of the transformers library."""

from collections.abc import Callable
from dataclasses import replace

from svcil_jax.nets.convnext import ConvNextLayout
from svcil_jax.nets.vit import VitLayout
from svcil_jax.pretrained import mappings
from svcil_jax.pretrained.convnext import ConvNextFamily
from svcil_jax.pretrained.family import BackboneFamily, check_settings
from svcil_jax.pretrained.files import JsonObject
from svcil_jax.pretrained.preprocessing import parse_image_processor
from svcil_jax.pretrained.resnet import ResNetFamily
from svcil_jax.pretrained.vit import VitFamily

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}
# The library omits the default values from a nested config, and from an image processor's.
_VIT_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
    "image_size": 224,
}
_SYMMETRIC_PIXELS = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET_PIXELS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CONVNEXT_PROCESSOR = _IMAGENET_PIXELS | {"size": 224, "crop_pct": 0.875, "resample": 3}
_DINOV3_PROCESSOR = _IMAGENET_PIXELS | {"size": 224, "resample": 2}


def parse_config(config: JsonObject, processor: JsonObject) -> BackboneFamily:
    """Parse a checkpoint's JSON files.

    Args:
        config: The content of config.json, whose model_type is in MODEL_TYPES.
        processor: The settings of the image processor, which may be empty.

    Returns:
        The architecture and its preprocessing.

    Raises:
        ValueError: If a setting is not supported.
    """
    parse = MODEL_TYPES[config["model_type"]]
    if config["model_type"] in ("clip", "siglip"):
        config = config.get("vision_config_dict") or config.get("vision_config") or {}
    config = {name: value for name, value in config.items() if value is not None}
    check_settings(config, num_channels=3)
    return parse(config, processor)


def _parse_vit(config: JsonObject, processor: JsonObject) -> VitFamily:
    inputs = parse_image_processor(processor, _SYMMETRIC_PIXELS | {"size": 224, "resample": 2})
    layout = _parse_vit_layout(config, layer_norm_eps=1e-12)
    return VitFamily(*inputs, mappings.TRANSFORMERS_VIT, layout)


def _parse_dinov2(config: JsonObject, processor: JsonObject) -> VitFamily:
    defaults = _IMAGENET_PIXELS | {"size": 256, "crop_size": 224, "resample": 3}
    has_registers = config["model_type"] == "dinov2_with_registers"
    layout = _parse_vit_layout(config, patch_size=16 if has_registers else 14)
    layout = replace(layout, mlp_width=int(layout.width * config.get("mlp_ratio", 4)))
    if config.get("use_swiglu_ffn"):
        mlp_width = (int(layout.mlp_width * 2 / 3) + 7) // 8 * 8
        layout = replace(layout, mlp_width=mlp_width, activation="silu", is_gated=True)
    if has_registers:
        layout = replace(layout, register_count=config.get("num_register_tokens", 4))
    inputs = parse_image_processor(processor, defaults)
    return VitFamily(*inputs, mappings.TRANSFORMERS_VIT, layout, antialias=has_registers)


def _parse_dinov3(config: JsonObject, processor: JsonObject) -> VitFamily:
    defaults = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    layout = replace(
        _parse_vit_layout(config, layer_norm_eps=1e-5, **defaults),
        is_gated=config.get("use_gated_mlp", False),
        register_count=config.get("num_register_tokens", 0),
        rotary_base=float(config.get("rope_theta", 100)),
    )
    inputs = parse_image_processor(processor, _DINOV3_PROCESSOR)
    return VitFamily(*inputs, mappings.TRANSFORMERS_VIT, layout)


def _parse_clip(config: JsonObject, processor: JsonObject) -> VitFamily:
    size = (_VIT_BASE | config)["image_size"]
    defaults = _CLIP_PIXELS | {"size": size, "crop_size": size, "resample": 3}
    layout = _parse_vit_layout(config, patch_size=32, hidden_act="quick_gelu", layer_norm_eps=1e-5)
    inputs = parse_image_processor(processor, defaults)
    return VitFamily(*inputs, mappings.TRANSFORMERS_CLIP, replace(layout, has_pre_norm=True))


def _parse_siglip(config: JsonObject, processor: JsonObject) -> VitFamily:
    check_settings(config, vision_use_head=True)
    defaults = _SYMMETRIC_PIXELS | {"size": (_VIT_BASE | config)["image_size"], "resample": 3}
    layout = _parse_vit_layout(config, hidden_act="gelu_pytorch_tanh")
    layout = replace(layout, has_class_token=False)
    inputs = parse_image_processor(processor, defaults)
    return VitFamily(*inputs, mappings.TRANSFORMERS_CLIP, layout, has_class_position=False)


def _parse_vit_layout(config: JsonObject, **defaults: object) -> VitLayout:
    values: JsonObject = _VIT_BASE | defaults | config
    if (activation := values["hidden_act"]) not in _ACTIVATIONS:
        raise ValueError(
            f"hidden_act must be one of {', '.join(_ACTIVATIONS)}, got {activation!r}."
        )
    return VitLayout(
        width=values["hidden_size"],
        depth=values["num_hidden_layers"],
        head_count=values["num_attention_heads"],
        mlp_width=values["intermediate_size"],
        patch_size=_parse_patch_size(values["patch_size"]),
        epsilon=values["layer_norm_eps"],
        activation=_ACTIVATIONS[activation],
    )


def _parse_resnet(config: JsonObject, processor: JsonObject) -> ResNetFamily:
    block_counts = tuple(config.get("depths", (3, 4, 6, 3)))
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    width = config.get("embedding_size", 64) * (4 if bottleneck else 1)
    check_settings(
        config,
        hidden_act="relu",
        hidden_sizes=[width * 2**stage for stage in range(len(block_counts))],
        downsample_in_first_stage=False,
        downsample_in_bottleneck=False,
    )
    inputs = parse_image_processor(processor, _CONVNEXT_PROCESSOR)
    return ResNetFamily(*inputs, mappings.TRANSFORMERS_RESNET, block_counts, bottleneck)


def _parse_convnext(config: JsonObject, processor: JsonObject) -> ConvNextFamily:
    layout = replace(
        _parse_convnext_layout(config),
        patch_size=_parse_patch_size(config.get("patch_size", 4)),
        output_epsilon=config.get("layer_norm_eps", 1e-12),
        has_response_norm=config["model_type"] == "convnextv2",
    )
    inputs = parse_image_processor(processor, _CONVNEXT_PROCESSOR)
    return ConvNextFamily(*inputs, mappings.TRANSFORMERS_CONVNEXT, layout)


def _parse_dinov3_convnext(config: JsonObject, processor: JsonObject) -> ConvNextFamily:
    epsilon = config.get("layer_norm_eps", 1e-6)
    layout = replace(_parse_convnext_layout(config), epsilon=epsilon, output_epsilon=epsilon)
    inputs = parse_image_processor(processor, _DINOV3_PROCESSOR)
    return ConvNextFamily(*inputs, mappings.TRANSFORMERS_DINOV3_CONVNEXT, layout)


def _parse_convnext_layout(config: JsonObject) -> ConvNextLayout:
    check_settings(config, hidden_act="gelu")
    widths = tuple(config.get("hidden_sizes", (96, 192, 384, 768)))
    return ConvNextLayout(tuple(config.get("depths", (3, 3, 9, 3))), widths)


def _parse_patch_size(size: object) -> int:
    if not isinstance(size, int):
        raise ValueError(f"patch_size must be one integer, got {size!r}.")
    return size


MODEL_TYPES: dict[str, Callable[[JsonObject, JsonObject], BackboneFamily]] = {
    "vit": _parse_vit,
    "dinov2": _parse_dinov2,
    "dinov2_with_registers": _parse_dinov2,
    "dinov3_vit": _parse_dinov3,
    "dinov3_convnext": _parse_dinov3_convnext,
    "clip": _parse_clip,
    "clip_vision_model": _parse_clip,
    "siglip": _parse_siglip,
    "siglip_vision_model": _parse_siglip,
    "resnet": _parse_resnet,
    "convnext": _parse_convnext,
    "convnextv2": _parse_convnext,
}
