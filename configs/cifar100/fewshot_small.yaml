# 12 classes, then 4 tasks of 2 classes with 5 images each, on a narrow network. For a CPU.
data:
  name: cifar100
protocol:
  classes: 20
  base: 12
  increment: 2
  shots: 5
backbone:
  name: resnet18
  width: 16
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
train:
  epochs: 6
  batch_size: 32
  learning_rate: 0.05
  decay: cosine
memory:
  size: 400
