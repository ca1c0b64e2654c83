# Table 1 of Togo et al.: four pairs and six methods, and a control for each method that spends
# the compute of forgetting on learning. `--schedule published` gives the published schedule.
kind: generator
data:
  name: mnist
schedule: short
vae:
  architecture: mlp
sweep:
  protocol.forget: [9, 8]
  protocol.learn: [1, 2]
  method: [finetune, ewc]
  forget.surrogate: [none, new_class, noise]
  protocol.equal_compute: [false, true]
