"""Tiny checkpoints of every supported family, with random weights, saved by their own library."""

import timm
import torch
import transformers as tf
from timm.models._hub import save_for_hf

_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_VIT |= {"intermediate_size": 24, "image_size": 16}
_DINOV2 = _VIT | {"mlp_ratio": 2, "image_size": 28}  # Its position embeddings are resampled.
_TEXT = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 4}
_TEXT |= {"num_attention_heads": 1, "max_position_embeddings": 4}
_TOWERS = {"vision_config": _VIT, "text_config": _TEXT}
_RESNET = {"embedding_size": 4, "depths": [1, 2]}
_CONVNEXT = {"hidden_sizes": [6, 8, 10, 12], "depths": [1, 1, 2, 1]}
_SQUARE = {"size": {"height": 16, "width": 16}}
_CROP = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
_LARGE_CROP = {"size": {"shortest_edge": 70}}

# The model's class and config, and the image processor's class and settings.
TRANSFORMERS_CASES = {
    "vit": ("ViTForImageClassification", _VIT | {"qkv_bias": False}, "ViT", _SQUARE),
    "dinov2_swiglu": ("Dinov2Model", _DINOV2 | {"use_swiglu_ffn": True}, "Bit", _CROP),
    "dinov2_registers": ("Dinov2WithRegistersForImageClassification", _DINOV2, "Bit", _CROP),
    "dinov3": ("DINOv3ViTModel", _VIT, "DINOv3ViT", _SQUARE),
    "dinov3_gated": (
        "DINOv3ViTModel",
        _VIT | {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 4},
        "DINOv3ViT",
        {"size": {"height": 12, "width": 20}},
    ),
    "dinov3_convnext": (
        "DINOv3ConvNextModel",
        _CONVNEXT,
        "DINOv3ViT",
        {"size": {"height": 64, "width": 64}},
    ),
    "clip": ("CLIPModel", _TOWERS, "CLIP", _CROP),
    "clip_vision": ("CLIPVisionModel", _VIT, "CLIP", _CROP),
    "clip_projection": ("CLIPVisionModelWithProjection", _VIT, "CLIP", _CROP),
    "siglip": ("SiglipModel", _TOWERS, "Siglip", _SQUARE),
    "siglip_vision": ("SiglipVisionModel", _VIT, "Siglip", _SQUARE),
    "resnet_basic": (
        "ResNetModel",
        _RESNET | {"hidden_sizes": [4, 8], "layer_type": "basic"},
        "ConvNext",
        _LARGE_CROP,
    ),
    "resnet_bottleneck": (
        "ResNetForImageClassification",
        _RESNET | {"hidden_sizes": [16, 32]},
        "ConvNext",
        _LARGE_CROP,
    ),
    "convnext": ("ConvNextForImageClassification", _CONVNEXT, "ConvNext", _LARGE_CROP),
    "convnextv2": ("ConvNextV2Model", _CONVNEXT, "ConvNext", {"size": {"shortest_edge": 384}}),
}
_TIMM_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16}
_TIMM_CONVNEXT = {"dims": _CONVNEXT["hidden_sizes"], "depths": _CONVNEXT["depths"]}
# The architecture and its arguments.
TIMM_CASES = {
    "timm_vit": ("vit_base_patch16_224", _TIMM_VIT),
    "timm_deit3": ("deit3_small_patch16_224", _TIMM_VIT),
    "timm_clip": ("vit_base_patch32_clip_quickgelu_224", _TIMM_VIT),
    "timm_siglip": ("vit_so400m_patch16_siglip_256", _TIMM_VIT),
    "timm_dinov2_registers": ("vit_giant_patch14_reg4_dinov2", _TIMM_VIT | {"mlp_ratio": 4}),
    "timm_convnext": ("convnext_tiny", _TIMM_CONVNEXT),
    "timm_convnextv2": ("convnextv2_atto", _TIMM_CONVNEXT),
}


def write_random_backbones(parent):
    """Write each case to a directory of its name in `parent`, and return the directories."""
    for case, (model_name, config, processor_name, settings) in TRANSFORMERS_CASES.items():
        model_class = getattr(tf, model_name)
        randomize_weights(model_class(model_class.config_class(**config))).save_pretrained(
            parent / case
        )
        getattr(tf, f"{processor_name}ImageProcessor")(**settings).save_pretrained(parent / case)
    for case, (architecture, arguments) in TIMM_CASES.items():
        model = randomize_weights(timm.create_model(architecture, num_classes=2, **arguments))
        save_for_hf(model, parent / case, safe_serialization=True)
    return [parent / case for case in TRANSFORMERS_CASES | TIMM_CASES]


def randomize_weights(model):
    """Replace every parameter and statistic of `model`, so that none is neutral, and return it."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randint(-4, 5, tensor.shape, generator=generator) / 8  # It compresses well.
        if name.endswith("running_var") or (
            tensor.ndim == 1 and not name.endswith(("bias", "mean"))
        ):
            noise += 1
        tensor.copy_(noise)
    return model
