# 10 tasks of 20 classes, on ImageNet-21k's ViT-B/16 with an adapter that trains on the first task.
# For an accelerator. --backbone.adapter none keeps the backbone frozen.
data:
  name: imagenet_r
protocol:
  base: 20
  increment: 20
backbone:
  name: timm/vit_base_patch16_224.augreg_in21k
  adapter: lora
