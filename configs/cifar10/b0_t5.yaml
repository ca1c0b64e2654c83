# 5 tasks of 2 classes. For an accelerator.
data:
  name: cifar10
protocol:
  base: 2
  increment: 2
backbone:
  name: resnet32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
augment:
  trivial: 1
  rotate: 0.3
train:
  epochs: 100
  later_epochs: 50
  decay: cosine
memory:
  size: 200
