# The weight of SVDL's boundary term, the paper's alpha. Combine with a protocol.
method: svcil_paper
sweep:
  loss.alpha: [0.1, 0.3, 0.5, 0.7, 0.9]
