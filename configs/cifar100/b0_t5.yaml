# 5 tasks of 20 classes. For an accelerator.
data:
  name: cifar100
protocol:
  base: 20
  increment: 20
backbone:
  name: resnet18
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
augment:
  trivial: 1
  rotate: 0.3
train:
  epochs: 100
  later_epochs: 50
  decay: cosine
memory:
  size: 2000
