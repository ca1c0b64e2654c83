kind: generator
method: aligned
seed: 0
vae:
  hidden:
  - 32
  - 32
  latents: 4
train:
  checkpoint_seconds: 60.0
  batch_size: 64
  learning_rate: 0.01
  anneal: true
pretrain:
  steps: 300
learn:
  steps: 200
  replay: 1.0
forget:
  surrogate: noise
  steps: 400
align:
  weight: 10.0
  beta: 0.6
sample:
  temperature: 0.9
data:
  name: digits
  root: null
  validation: 0.0
  per_class: null
protocol:
  sequence:
  - learn 0 1
  - forget 1
  - learn 2
  joint: false
judge:
  steps: 150
  samples: 100
