# The steps of the paper's exemplar selection, and random selection. Combine with a protocol.
method: svcil_paper
sweep:
  memory.rule: [boundary, random]
  memory.cosine: [true, false]
  memory.farthest: [true, false]
