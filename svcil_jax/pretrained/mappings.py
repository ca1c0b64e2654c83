"""The names that timm and transformers give to the layers of each architecture."""

from svcil_jax.pretrained.checkpoint import WeightMapping

# Tensors that only training uses, and those of heads.
_TIMM_IGNORED = r".*num_batches_tracked|(fc|head\.fc)\..*|head\.(weight|bias)"
_TRANSFORMERS_IGNORED = (
    r".*(num_batches_tracked|mask_token|position_ids)|(?!embed|encoder|layer|model|stages).*"
)

TIMM_VIT = WeightMapping(
    {
        "patches": "patch_embed.proj",
        "class_token": "cls_token",
        "registers": "reg_token",
        "positions": "pos_embed",
        "pre_norm": "norm_pre",
        "norm": "norm",
        "pool": "attn_pool",
        "block": "blocks.{0}",
        "probe": "latent",
        "norm1": "norm1",
        "query_key_value": "attn.qkv",
        "query": "q",
        "key_value": "kv",
        "mix": "attn.proj|proj",
        "mix_scale": "ls1.gamma",
        "norm2": "norm2|norm",
        "expand": "mlp.fc1",
        "contract": "mlp.fc2",
        "contract_scale": "ls2.gamma",
    },
    _TIMM_IGNORED,
)
# ViT, DINOv2 and DINOv3
TRANSFORMERS_VIT = WeightMapping(
    {
        "patches": "embeddings.patch_embeddings.projection|embeddings.patch_embeddings",
        "class_token": "embeddings.cls_token",
        "registers": "embeddings.register_tokens",
        "positions": "embeddings.position_embeddings",
        "norm": "layernorm|norm",
        "block": "encoder.layer.{0}|layer.{0}|model.layer.{0}|layers.{0}",
        "norm1": "layernorm_before|norm1",
        "query": "attention.attention.query|attention.q_proj",
        "key": "attention.attention.key|attention.k_proj",
        "value": "attention.attention.value|attention.v_proj",
        "mix": "attention.output.dense|attention.o_proj",
        "mix_scale": "layer_scale1.lambda1",
        "norm2": "layernorm_after|norm2",
        "gate": "mlp.gate_proj",
        "expand": "intermediate.dense|mlp.fc1|mlp.weights_in|mlp.up_proj",
        "contract": "output.dense|mlp.fc2|mlp.weights_out|mlp.down_proj",
        "contract_scale": "layer_scale2.lambda1",
    },
    _TRANSFORMERS_IGNORED,
    ("vit.", "dinov2.", "dinov2_with_registers.", "dinov3_vit."),
)
# CLIP and SigLIP
TRANSFORMERS_CLIP = WeightMapping(
    {
        "patches": "embeddings.patch_embedding",
        "class_token": "embeddings.class_embedding",
        "positions": "embeddings.position_embedding.weight",
        "pre_norm": "pre_layrnorm",
        "norm": "post_layernorm",
        "pool": "head",
        "block": "encoder.layers.{0}",
        "probe": "probe",
        "norm1": "layer_norm1",
        "query_key_value": "attention.in_proj_",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "mix": "self_attn.out_proj|attention.out_proj",
        "norm2": "layer_norm2|layernorm",
        "expand": "mlp.fc1",
        "contract": "mlp.fc2",
    },
    _TRANSFORMERS_IGNORED,
    ("vision_model.",),
)

TIMM_RESNET = WeightMapping(
    {
        "stem": "conv1",
        "stem_norm": "bn1",
        "block": "layer{1}.{2}",
        **{f"conv{number}": f"conv{number}" for number in (1, 2, 3)},
        **{f"norm{number}": f"bn{number}" for number in (1, 2, 3)},
        "shortcut": "downsample.0",
        "shortcut_norm": "downsample.1",
    },
    _TIMM_IGNORED,
)
TRANSFORMERS_RESNET = WeightMapping(
    {
        "stem": "embedder.embedder.convolution",
        "stem_norm": "embedder.embedder.normalization",
        "block": "encoder.stages.{0}.layers.{2}",
        **{f"conv{index + 1}": f"layer.{index}.convolution" for index in range(3)},
        **{f"norm{index + 1}": f"layer.{index}.normalization" for index in range(3)},
        "shortcut": "shortcut.convolution",
        "shortcut_norm": "shortcut.normalization",
    },
    _TRANSFORMERS_IGNORED,
    ("resnet.",),
)

TIMM_CONVNEXT = WeightMapping(
    {
        "stem": "stem.0",
        "stem_norm": "stem.1",
        "downsample_norm": "stages.{0}.downsample.0",
        "downsample": "stages.{0}.downsample.1",
        "norm": "head.norm",
        "block": "stages.{0}.blocks.{1}",
        "depthwise": "conv_dw",
        "block_norm": "norm",
        "expand": "mlp.fc1",
        "response_norm": "mlp.grn",
        "contract": "mlp.fc2",
        "contract_scale": "gamma",
    },
    _TIMM_IGNORED,
)
TRANSFORMERS_CONVNEXT = WeightMapping(
    {
        "stem": "embeddings.patch_embeddings",
        "stem_norm": "embeddings.layernorm",
        "downsample_norm": "encoder.stages.{0}.downsampling_layer.0",
        "downsample": "encoder.stages.{0}.downsampling_layer.1",
        "norm": "layernorm",
        "block": "encoder.stages.{0}.layers.{1}",
        "depthwise": "dwconv",
        "block_norm": "layernorm",
        "expand": "pwconv1",
        "response_norm": "grn",
        "contract": "pwconv2",
        "contract_scale": "layer_scale_parameter",
    },
    _TRANSFORMERS_IGNORED,
    ("convnext.", "convnextv2."),
)
TRANSFORMERS_DINOV3_CONVNEXT = WeightMapping(
    {
        "stem": "stages.0.downsample_layers.0",
        "stem_norm": "stages.0.downsample_layers.1",
        "downsample_norm": "stages.{0}.downsample_layers.0",
        "downsample": "stages.{0}.downsample_layers.1",
        "norm": "layer_norm",
        "block": "stages.{0}.layers.{1}",
        "depthwise": "depthwise_conv",
        "block_norm": "layer_norm",
        "expand": "pointwise_conv1",
        "contract": "pointwise_conv2",
        "contract_scale": "gamma",
    },
    _TRANSFORMERS_IGNORED,
)
