# The weights of KD and of SVDL, the paper's lambda 1 and lambda 2. Combine with a protocol.
method: svcil_paper
sweep:
  loss.kd: [0.2, 0.7, 1.2]
  loss.svdl: [0.1, 0.4, 0.8]
