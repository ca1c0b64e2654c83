# The schedule and augmentation of Zhang et al. Combine with a full-size protocol.
train:
  decay: steps
  later_epochs: null
augment:
  trivial: 0
  rotate: 0
