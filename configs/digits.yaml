# scikit-learn's 8x8 digits, two at a time. No download; ends above 90% within a minute.
data:
  name: digits
protocol:
  base: 2
  increment: 2
backbone:
  name: resnet10
  width: 16
augment:
  shift: 0
  flip: false
train:
  epochs: 8
  batch_size: 32
  learning_rate: 0.05
memory:
  size: 200
