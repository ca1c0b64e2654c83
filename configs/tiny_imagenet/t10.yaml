# 100 classes, then 10 tasks of 10. For an accelerator.
data:
  name: tiny_imagenet
protocol:
  base: 100
  increment: 10
backbone:
  name: resnet18
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
augment:
  trivial: 1
  rotate: 0.3
train:
  epochs: 100
  later_epochs: 50
  decay: cosine
memory:
  size: 2000
