"""The paper's conditional VAE, its forgetting step and its Fisher information, in plain PyTorch.

python benchmarks/torch_vae.py learn|forget|sample MODEL_FILE COUNT [IMAGE_DIRECTORY]
"""

import copy
import sys
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch_peer import autocast

CLASS_COUNT, LATENT_SIZE, PIXEL_COUNT = 10, 8, 784


def build_mlp(*widths):
    """Return dense layers of `widths`, with ReLUs between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Vae(nn.Module):
    """A VAE whose encoder and decoder are conditioned on a one-hot label."""

    def __init__(self):
        super().__init__()
        self.encoder = build_mlp(PIXEL_COUNT + CLASS_COUNT, 512, 256, 2 * LATENT_SIZE)
        self.decoder = build_mlp(LATENT_SIZE + CLASS_COUNT, 256, 512, PIXEL_COUNT)

    def decode(self, latents, labels):
        return self.decoder(torch.cat([latents, F.one_hot(labels, CLASS_COUNT)], 1))

    def compute_loss(self, x, labels, noise=None):
        """Return the negative ELBO, summed over the batch."""
        inputs = torch.cat([x, F.one_hot(labels, CLASS_COUNT)], 1)
        mean, log_variance = self.encoder(inputs).chunk(2, 1)
        noise = torch.randn_like(mean) if noise is None else noise
        logits = self.decode(mean + (log_variance / 2).exp() * noise, labels)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl

    @torch.no_grad()
    def sample(self, labels):
        return self.decode(torch.randn(len(labels), LATENT_SIZE), labels).sigmoid()


def minimize_loss(model, compute_loss, step_count):
    """Take `step_count` Adam steps on `compute_loss()`."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(step_count):
        optimizer.zero_grad()
        with autocast():
            loss = compute_loss()
        loss.backward()
        optimizer.step()
    loss.item()  # Synchronizes with the device.


def train_vae(model, images, labels, batch_size, step_count):
    """Train `model` on random batches of uint8 `images`."""
    x, labels = torch.tensor(images).flatten(1) / 255, torch.tensor(labels)

    def compute_loss():
        rows = torch.randint(len(x), (batch_size,))
        return model.compute_loss(x[rows], labels[rows])

    minimize_loss(model, compute_loss, step_count)


def forget_last_class(model, fisher, batch_size, step_count):
    """Train the last class on uniform noise, with generative replay and an EWC penalty."""
    teacher, label = copy.deepcopy(model).requires_grad_(False), CLASS_COUNT - 1

    def compute_loss():
        retained_labels = torch.randint(label, (batch_size,))
        surrogates = torch.rand(batch_size, PIXEL_COUNT)
        surrogate_loss = model.compute_loss(surrogates, torch.full((batch_size,), label))
        terms = zip(fisher, model.parameters(), teacher.parameters(), strict=True)
        penalty = sum((importance * (new - old).square()).sum() for importance, new, old in terms)
        replay_loss = model.compute_loss(teacher.sample(retained_labels), retained_labels)
        return surrogate_loss + replay_loss + 100 * penalty

    minimize_loss(model, compute_loss, step_count)


def sum_squared_gradients(model, x, labels, noise):
    """Return the sum of squared per-example gradients, with one backward pass for each example."""
    totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for example in zip(x.split(1), labels.split(1), noise.split(1), strict=True):
        gradients = torch.autograd.grad(model.compute_loss(*example), list(model.parameters()))
        for total, gradient in zip(totals, gradients, strict=True):
            total.addcmul_(gradient, gradient)
    return totals


def compute_fisher(model, sample_count):
    """Return the diagonal Fisher information over `sample_count` of the model's samples."""
    labels = torch.randint(CLASS_COUNT, (sample_count,))
    batch = model.sample(labels), labels, torch.randn(sample_count, LATENT_SIZE)
    return [total / sample_count for total in sum_squared_gradients(model, *batch)]


def convert_to_flax(tensors):
    """Convert `tensors`, in the order of `Vae.parameters()`, to svcil-jax's parameter tree."""
    arrays = (tensor.detach().cpu().numpy() for tensor in tensors)
    tree: dict[str, dict[str, np.ndarray]] = {"encoder": {}, "decoder": {}}
    for params in tree.values():
        for index in range(3):
            params[f"kernel{index}"], params[f"bias{index}"] = next(arrays).T, next(arrays)
        params["kernel0"], params["labels"] = np.split(params["kernel0"], [-CLASS_COUNT])
    return tree


def main(command, model_file, count, image_directory=None):
    model, count = Vae(), int(count)
    if command == "learn":
        from torch_trained import read_images

        images, labels = read_images(image_directory)
        train_vae(model, images.numpy(), labels.numpy(), 256, count)
    else:
        model.load_state_dict(torch.load(model_file))
    if command == "forget":
        forget_last_class(model, compute_fisher(model, 5 * count), 256, count)
    if command == "sample":
        with autocast():
            batches = torch.arange(CLASS_COUNT).repeat_interleave(count).split(1024)
            np.save("out.npy", torch.cat([(255 * model.sample(b)).round().byte() for b in batches]))
    else:
        torch.save(model.state_dict(), model_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
