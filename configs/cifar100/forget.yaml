# Ten classes on the network of cifar100/small, with compressed exemplars in the bytes of 20 raw
# images per class. Forgets one class and audits it against a model that never saw it. Repeated
# for three classes.
data:
  name: cifar100
protocol:
  classes: 10
  base: 10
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
  bytes: 614400
sweep:
  protocol.forget: [68, 56, 78]
