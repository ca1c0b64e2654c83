"""The config.json of the timm library, which names an architecture instead of describing it."""

import re
from dataclasses import replace

from svcil_jax.nets.convnext import ConvNextLayout
from svcil_jax.nets.vit import VitLayout
from svcil_jax.pretrained import mappings
from svcil_jax.pretrained.convnext import ConvNextFamily
from svcil_jax.pretrained.family import BackboneFamily, check_settings
from svcil_jax.pretrained.files import JsonObject
from svcil_jax.pretrained.preprocessing import Preprocessing, parse_timm_preprocessing
from svcil_jax.pretrained.resnet import ResNetFamily
from svcil_jax.pretrained.vit import VitFamily

# The block count of each stage, and whether the blocks are bottlenecks.
_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet26": ((2, 2, 2, 2), True),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
# The width, depth, head count and MLP ratio.
_VIT_SIZES = {
    "tiny": (192, 12, 3, 4),
    "xsmall": (256, 10, 4, 4),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_GIANT_DINOV2_SIZE = 1536, 40, 24, 2 * 2.66667  # Its MLP ratio includes the gate.
_VIT_PATTERN = re.compile(
    rf"(?P<kind>vit|deit|deit3)_(?P<size>{'|'.join(_VIT_SIZES)})_patch(?P<patch_size>\d+)"
    r"(_(?P<variant>clip|clip_quickgelu|siglip|dinov2|reg4_dinov2))?(_\d{3})?(_miil)?"
)
_TANH_SIGLIP_PATTERN = re.compile(r"vit_(base_patch32|large_.*_512|so400m_patch16|giantopt)")
# The block count of each stage, and the first stage's width.
_CONVNEXT_SIZES = {
    "atto": ((2, 2, 6, 2), 40),
    "femto": ((2, 2, 6, 2), 48),
    "pico": ((2, 2, 6, 2), 64),
    "nano": ((2, 2, 8, 2), 80),
    "tiny": ((3, 3, 9, 3), 96),
    "small": ((3, 3, 27, 3), 96),
    "base": ((3, 3, 27, 3), 128),
    "large": ((3, 3, 27, 3), 192),
    "xlarge": ((3, 3, 27, 3), 256),
    "huge": ((3, 3, 27, 3), 352),
    "xxlarge": ((3, 4, 30, 3), 384),
}
_CONVNEXT_PATTERN = re.compile(rf"convnext(?P<v2>v2)?_(?P<size>{'|'.join(_CONVNEXT_SIZES)})")
# The keys of model_args that affect only training or the head, or that the weights reveal.
_IRRELEVANT_ARGUMENT_PATTERN = re.compile(
    r".*drop.*_rate|num_classes|dynamic_img_size|qkv_bias|(ls_)?init_values?|zero_init_last"
)


def parse_config(config: JsonObject, *, legacy: bool) -> BackboneFamily:
    """Parse a checkpoint's config.json.

    Args:
        config: The content of the file.
        legacy: Always use the training resolution.

    Returns:
        The architecture and its preprocessing.

    Raises:
        ValueError: If the architecture or one of its model_args is not supported.
    """
    name, inputs = config["architecture"], config.get("pretrained_cfg", config)
    # Each parser removes the arguments that it implements.
    arguments = {k: v for k, v in (config.get("model_args") or {}).items() if v is not None}
    check_settings({"in_chans": arguments.pop("in_chans", 3)}, in_chans=3)
    if size := arguments.pop("img_size", None):
        inputs = inputs | {"input_size": [3, size, size] if isinstance(size, int) else [3, *size]}
    family: BackboneFamily
    if name in _RESNETS:
        preprocessing = parse_timm_preprocessing(inputs, legacy=legacy)
        family = ResNetFamily(*preprocessing, mappings.TIMM_RESNET, *_RESNETS[name])
    elif match := _VIT_PATTERN.fullmatch(name):
        family = _parse_vit(match, arguments, parse_timm_preprocessing(inputs, legacy=legacy))
    elif match := _CONVNEXT_PATTERN.fullmatch(name):
        family = _parse_convnext(match, arguments, parse_timm_preprocessing(inputs, legacy=legacy))
    else:
        raise ValueError(
            f"it is a {name}. Of timm's models, choose a plain ViT, DeiT, DINOv2, CLIP or SigLIP, "
            f"a plain ConvNeXt or ConvNeXt V2, or one of {', '.join(_RESNETS)}."
        )
    for pooling in filter(None, [arguments.pop("global_pool", None), config.get("global_pool")]):
        check_settings({"global_pool": pooling}, global_pool=_get_pooling(family))
    if unknown := [key for key in arguments if not _IRRELEVANT_ARGUMENT_PATTERN.fullmatch(key)]:
        raise ValueError(f"its model_args has the unsupported keys {', '.join(unknown)}.")
    return family


def _parse_vit(match: re.Match[str], arguments: JsonObject, inputs: Preprocessing) -> VitFamily:
    variant = match["variant"] or ""
    is_gated = match["size"] == "giant" and variant.endswith("dinov2")
    width, depth, head_count, ratio = _GIANT_DINOV2_SIZE if is_gated else _VIT_SIZES[match["size"]]
    width = arguments.pop("embed_dim", width)
    mlp_width = int(width * arguments.pop("mlp_ratio", ratio))
    layout = VitLayout(
        width=width,
        depth=arguments.pop("depth", depth),
        head_count=arguments.pop("num_heads", head_count),
        mlp_width=mlp_width,
        patch_size=int(arguments.pop("patch_size", match["patch_size"])),
        epsilon=1e-5 if variant.startswith("clip") else 1e-6,
        has_class_token=variant != "siglip",
        register_count=4 if variant == "reg4_dinov2" else 0,
        has_pre_norm=variant.startswith("clip"),
    )
    if is_gated:
        layout = replace(layout, mlp_width=mlp_width // 2, activation="silu", is_gated=True)
    elif variant == "clip_quickgelu":
        layout = replace(layout, activation="quick_gelu")
    elif variant == "siglip" and _TANH_SIGLIP_PATTERN.match(match.string):
        layout = replace(layout, activation="gelu_tanh")
    has_class_position = match["kind"] != "deit3" and variant not in ("siglip", "reg4_dinov2")
    return VitFamily(*inputs, mappings.TIMM_VIT, layout, has_class_position, antialias=True)


def _parse_convnext(
    match: re.Match[str], arguments: JsonObject, inputs: Preprocessing
) -> ConvNextFamily:
    block_counts, width = _CONVNEXT_SIZES[match["size"]]
    epsilon = 1e-5 if match["size"] == "xxlarge" else 1e-6
    layout = ConvNextLayout(
        block_counts=tuple(arguments.pop("depths", block_counts)),
        widths=tuple(arguments.pop("dims", [width * 2**stage for stage in range(4)])),
        epsilon=epsilon,
        output_epsilon=epsilon,
        has_response_norm=bool(match["v2"]),
    )
    return ConvNextFamily(*inputs, mappings.TIMM_CONVNEXT, layout)


def _get_pooling(family: BackboneFamily) -> str:
    if not isinstance(family, VitFamily):
        return "avg"
    return "token" if family.layout.has_class_token else "map"
