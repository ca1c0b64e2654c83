"""Time a training step of ResNet-18 with attention on 32 × 32 images, against plain PyTorch.

python benchmarks/training.py [--width 64] [--steps 20] [--precisions float32 bfloat16]

On a GPU, this also times `torch.compile`, and svcil-jax without XLA's deterministic operations:

python benchmarks/training.py --steps 600 --precisions float32 bfloat16 \\
    --compile-modes default reduce-overhead --nondeterministic

`--precompile DIRECTORY` shortens that run: all variants compile concurrently, and then each is
timed alone. It omits the compilation times, and autotuning on a busy GPU may select slower kernels.

svcil-jax is timed inside `Classifier.learn`, which includes batching and augmentation. PyTorch
repeats one batch that is already on the device, and is never restricted to deterministic kernels.
"""

import argparse
import os
import tempfile
from functools import partial

import numpy as np
from harness import StepTimer, print_header, print_row, run_in_processes, run_isolated, time_call

BATCH_SIZE = 128
TASK_NAMES = {"task 1": "first task", "task 2": "later task"}
BASELINE = "PyTorch, eager"


def measure_svcil(args, precision, deterministic, compile_only=False):
    """Return the seconds per step and the compilation seconds of each task."""
    from svcil_jax import Classifier

    timer, rng = StepTimer(), np.random.default_rng(0)
    step_count = 1 if compile_only else args.steps
    settings = {"method": "svcil_paper", "backbone.name": "resnet18", "backbone.width": args.width}
    settings |= {"memory.size": 2 * BATCH_SIZE, "memory.rule": "random"}
    settings |= {"train.max_steps": step_count, "train.epochs": step_count}
    settings |= {"train.learning_rate": 0.01, "train.precision": precision}
    settings |= {"train.deterministic": deterministic, "train.checkpoint_seconds": 1e9}
    with tempfile.TemporaryDirectory() as model_directory:
        model = Classifier.create(model_directory, settings)
        for first_label in 0, 8:
            images = rng.integers(256, size=(4 * BATCH_SIZE, 32, 32, 3), dtype=np.uint8)
            model.learn(images, first_label + np.arange(len(images)) % 8, monitor=timer)
    return None if compile_only else {label: timer.compute_timing(label) for label in TASK_NAMES}


def measure_pytorch(args, precision, compile_mode, compile_only=False):
    """Return the seconds per step of each task after warm-up, and None for its compilation."""
    from torch_peer import build_train_step

    def run_steps(step, count):
        for _ in range(count):
            loss = step()
        return loss.item()  # Synchronizes with the device.

    timings, step_count = {}, 1 if compile_only else args.steps // 2
    for label in TASK_NAMES:
        step = build_train_step(args.width, BATCH_SIZE, label == "task 2", precision, compile_mode)
        run_steps(step, 3)
        timings[label] = time_call(run_steps, step, step_count)[1] / step_count, None
    return timings


def build_variants(args, precision):
    """Return the function that measures each variant, by name."""
    variants = {BASELINE: partial(measure_pytorch, args, precision, None)}
    for mode in args.compile_modes:
        variants[f"torch.compile, {mode}"] = partial(measure_pytorch, args, precision, mode)
    variants["svcil-jax"] = partial(measure_svcil, args, precision, True)
    if args.nondeterministic:
        variants["svcil-jax, nondeterministic"] = partial(measure_svcil, args, precision, False)
    return variants


def precompile_variants(args):
    """Fill the caches in `args.precompile`, with one concurrent process for each variant."""
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one device.
    calls = [
        partial(measure, compile_only=True)
        for precision in args.precisions
        for name, measure in build_variants(args, precision).items()
        if name != BASELINE
    ]
    _, seconds = time_call(run_in_processes, calls, args.precompile)
    print(f"Compiled {len(calls)} variants in {seconds:.0f} s.\n", flush=True)


def measure_variant(args, measure):
    """Call `measure` in a process that has the device to itself."""
    if not args.precompile:
        return run_isolated(measure)
    (timings,) = run_in_processes([measure], args.precompile)
    return {label: (step_seconds, None) for label, (step_seconds, _) in timings.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20, help="At least 400 on an accelerator.")
    parser.add_argument("--precisions", nargs="+", default=["float32"])
    modes, help_text = ["default", "reduce-overhead", "max-autotune"], "Also time torch.compile."
    parser.add_argument("--compile-modes", nargs="+", default=[], choices=modes, help=help_text)
    help_text = "Also time svcil-jax with train.deterministic false, which only affects a GPU."
    parser.add_argument("--nondeterministic", action="store_true", help=help_text)
    help_text = "First compile all variants concurrently, into caches in this directory."
    parser.add_argument("--precompile", metavar="DIRECTORY", type=os.path.abspath, help=help_text)
    args = parser.parse_args()

    if args.precompile:
        precompile_variants(args)
    print_header("Width", "Precision", "Step of", "Variant", "Images/s", "Speedup", "Compilation")
    for precision in args.precisions:
        variants = build_variants(args, precision).items()
        timings = {name: measure_variant(args, measure) for name, measure in variants}
        for label, task_name in TASK_NAMES.items():
            baseline_seconds, _ = timings[BASELINE][label]
            for variant, timing in timings.items():
                step_seconds, compile_seconds = timing[label]
                compilation = "" if compile_seconds is None else f"{compile_seconds:.0f} s"
                throughput = f"{BATCH_SIZE / step_seconds:,.0f}"
                cells = throughput, f"{baseline_seconds / step_seconds:.2f}×", compilation
                print_row(args.width, precision, task_name, variant, *cells)


if __name__ == "__main__":
    main()
