# Attention ablation: none, each module, each pair, and all. Combine with a protocol.
method: svcil_paper
sweep:
  backbone.channel_attention: [true, false]
  backbone.spatial_attention: [true, false]
  backbone.class_attention: [true, false]
