# Figure 2 of Togo et al.: the effect of forgetting with noise on the new class, for all 90 pairs.
kind: generator
data:
  name: mnist
schedule: brief
vae:
  architecture: mlp
judge:
  samples: 500
sweep:
  protocol.learn: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  protocol.forget: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  method: [finetune, ewc]
  forget.surrogate: [none, noise]
