"""The training loop, its step, optimizers, samplers and stage cache."""
