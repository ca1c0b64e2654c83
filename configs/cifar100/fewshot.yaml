# Classes 0 to 59, then 8 tasks of 5 classes with 5 images each. For an accelerator.
# For the published images, add --data.train_index PATH/index_list/cifar100.
data:
  name: cifar100
protocol:
  order: natural
  base: 60
  increment: 5
  shots: 5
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
