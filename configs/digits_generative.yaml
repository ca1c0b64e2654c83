# scikit-learn's 8x8 digits: forget 9, then learn 1. No download; under a minute.
kind: generator
data:
  name: digits
protocol:
  forget: 9
  learn: 1
vae:
  architecture: mlp
  hidden: [128, 128]
pretrain:
  steps: 2000
learn:
  steps: 400
forget:
  steps: 200
train:
  learning_rate: 0.004
judge:
  steps: 500
  samples: 1000
