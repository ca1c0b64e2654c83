method: svcil
seed: 0
backbone:
  name: resnet10
  width: 4
  channel_attention: true
  spatial_attention: true
  class_attention: true
  mean:
  - 0.5
  std:
  - 0.25
augment:
  shift: 1
  flip: false
  brightness: 0.24705882352941178
train:
  epochs: 6
  max_steps: null
  batch_size: 32
  learning_rate: 0.05
  milestones:
  - 0.3
  - 0.6
  - 0.8
  momentum: 0.9
  weight_decay: 0.0005
  precision: auto
  checkpoint_seconds: 60.0
loss:
  kd: 0.7
  temperature: 2.0
  svdl: 0.4
  alpha: 0.7
  balance: true
memory:
  store: images
  size: 40
  bytes: null
  rule: support_herding
svm:
  C: 10.0
  gamma: scale
  tol: 0.001
  normalize: true
  refit: true
  backend: auto
data:
  name: digits
  root: null
  validation: 0.0
  per_class: 120
protocol:
  order: 1993
  classes: 4
  base: 2
  increment: 2
  shots: null
