kind: classifier
method: fecam
seed: 0
backbone:
  name: resnet10
  image_size: null
  resize: stretch
  value_range: null
  width: 4
  stem: small
  channel_attention: false
  spatial_attention: false
  class_attention: true
  mirror: false
  mean:
  - 0.5
  std:
  - 0.25
augment:
  shift: 1
  flip: false
  brightness: 0.24705882352941178
  trivial: 0.0
  cutout: 0
  cutmix: 0.0
  rotate: 0.0
  permute: 0.0
  min_crop_area: 1.0
train:
  checkpoint_seconds: 60.0
  steps_per_dispatch: null
  cache_bytes: 32000000
  deterministic: true
  epochs: 2
  max_steps: null
  batch_size: 32
  optimizer: sgd
  learning_rate: 0.05
  decay: steps
  milestones:
  - 0.3
  - 0.6
  - 0.8
  momentum: 0.9
  weight_decay: 0.0005
  clip_norm: null
  precision: auto
fecam:
  shrinkage: 1.0
  shrinkage_passes: null
  off_diagonal: null
  power: null
data:
  name: digits
  root: null
  validation: 0.0
  per_class: 40
  train_index: null
protocol:
  order: 1993
  classes: 4
  base: 2
  increment: 2
  shots: null
  forget: null
