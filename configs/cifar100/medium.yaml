# 10 classes, then 5 tasks of 2, on a narrow network: cifar100/small with 20 epochs.
data:
  name: cifar100
protocol:
  classes: 20
  base: 10
  increment: 2
backbone:
  name: resnet18
  width: 16
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
train:
  epochs: 20
  batch_size: 32
  learning_rate: 0.05
  decay: cosine
memory:
  size: 400
