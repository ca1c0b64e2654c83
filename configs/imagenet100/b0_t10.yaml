# 10 tasks of 10 classes, at 224 pixels. For an accelerator.
data:
  name: imagenet100
protocol:
  base: 10
  increment: 10
backbone:
  name: resnet18
  image_size: 224
  resize: center_crop
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
augment:
  min_crop_area: 0.08
  shift: 0
train:
  epochs: 100
  later_epochs: 50
  decay: cosine
memory:
  size: 2000
