# Ablation of the paper's loss terms. Combine with a protocol.
method: svcil_paper
sweep:
  - {loss.kd: [0.7], loss.svdl: [0.4], loss.alpha: [0.7]} # all
  - {loss.kd: [0, 0.7], loss.svdl: [0]} # CE, and with KD
  - {loss.kd: [0], loss.svdl: [0.4], loss.alpha: [1, 0, 0.7]} # with each SVDL term, and both
