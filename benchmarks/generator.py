"""Time the paper's VAE on MNIST against plain PyTorch: training, forgetting and the Fisher.

python benchmarks/generator.py [--root DATA_ROOT] [--batch 256] [--steps 600] [--samples 50000]

svcil-jax is timed inside `Generator.learn` and `Generator.forget`, which includes batching.
"""

import argparse
import tempfile

import numpy as np
from harness import StepTimer, print_header, print_row, run_isolated, time_call

from svcil_jax import Generator
from svcil_jax.data.config import DataConfig
from svcil_jax.data.datasets import load_dataset
from svcil_jax.generator.architectures.mlp import MlpArchitecture
from svcil_jax.generator.fisher import compute_fisher
from svcil_jax.model.record import get_model_store

ARCHITECTURE = MlpArchitecture((28, 28, 1), 8, 10, hidden_sizes=(512, 256))


def measure_svcil(args):
    """Return the seconds and the compilation seconds of each operation."""
    settings = {"method": "finetune", "schedule": "published", "train.batch_size": args.batch}
    settings |= {"pretrain.steps": args.steps, "forget.steps": args.steps, "fisher.samples": 1}
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as model_directory:
        model = Generator.create(model_directory, settings)
        model.learn(*load_dataset(DataConfig("mnist", args.root)).train, monitor=timer)
        weights = get_model_store(model_directory).load()[1]["weights"]
        # This precedes `forget`, so that the first call compiles.
        arguments = ARCHITECTURE, weights, np.arange(10), args.samples, 0
        cold, warm = (time_call(compute_fisher, *arguments)[1] for _ in range(2))
        model.forget(9, monitor=timer)
    return timer.compute_timing("task 1"), timer.compute_timing("task 2"), (warm, cold - warm)


def measure_pytorch(args):
    """Return the seconds of each operation, and the error of svcil-jax's Fisher information."""
    import torch
    import torch_vae
    from torch_peer import DEVICE

    if DEVICE != "cpu":  # A default device adds overhead to every call.
        torch.set_default_device(DEVICE)
    model, split = torch_vae.Vae(), load_dataset(DataConfig("mnist", args.root)).train
    torch_vae.train_vae(model, split.images, split.labels, args.batch, 10)
    schedule = args.batch, args.steps
    _, train_seconds = time_call(torch_vae.train_vae, model, *split, *schedule)
    fisher, fisher_seconds = time_call(torch_vae.compute_fisher, model, args.samples)
    _, forget_seconds = time_call(torch_vae.forget_last_class, model, fisher, *schedule)
    seconds = train_seconds / args.steps, forget_seconds / args.steps, fisher_seconds
    return seconds, compute_fisher_error(model)


def compute_fisher_error(model):
    """Return the largest difference from PyTorch, as a fraction of its array's largest entry."""
    import jax
    import torch
    import torch_vae

    labels = torch.arange(200) % 10
    batch = model.sample(labels), labels, torch.randn(200, 8)
    expected = torch_vae.convert_to_flax(torch_vae.sum_squared_gradients(model, *batch))
    weights = {"params": torch_vae.convert_to_flax(model.parameters())}
    x, labels, noise = (tensor.cpu().numpy() for tensor in batch)
    actual = ARCHITECTURE.sum_squared_gradients(weights, x, labels, noise, np.ones(200))
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / b.max(), actual, expected)
    return float(max(jax.tree.leaves(errors)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="The value of data.root.")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--samples", type=int, default=50_000)
    args = parser.parse_args()

    timings = run_isolated(measure_svcil, args)
    baselines, error = run_isolated(measure_pytorch, args)
    operations = [
        (f"Training step, batch of {args.batch}", 1000, "ms"),
        (f"Forgetting step, batch of {args.batch}", 1000, "ms"),
        (f"Fisher information of {args.samples:,} samples", 1, "s"),
    ]
    print_header("Operation", "PyTorch", "svcil-jax", "Speedup", "Compilation")
    for (name, scale, unit), timing, baseline in zip(operations, timings, baselines, strict=True):
        seconds, compile_seconds = timing
        times = (f"{scale * value:.1f} {unit}" for value in (baseline, seconds))
        print_row(name, *times, f"{baseline / seconds:.2f}×", f"{compile_seconds:.1f} s")
    print(f"\nThe Fisher information differs by at most {error:.0e} of an array's largest entry.")


if __name__ == "__main__":
    main()
