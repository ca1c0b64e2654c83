"""Time a LoRA training step against PyTorch with peft, and prediction with a merged adapter.

python benchmarks/adapter.py [--image-size 112] [--batch-size 16] [--steps 10] [--cpu-time]

Both train rank-8 updates of every linear layer and a linear head, with AdamW in float32. svcil-jax
is timed inside `Classifier.learn`, which includes batching and augmentation, and also adapts the
patch embedding. PyTorch repeats one batch. `--cpu-time` measures one thread's CPU time, for a
machine that is not idle.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import numpy as np
from harness import print_header, print_row, run_isolated

from svcil_jax.runtime.monitor import Monitor

CLASS_COUNT, RANK = 2, 8


def get_clock(args):
    """Return the function that reads the time in seconds."""
    return time.process_time if args.cpu_time else time.perf_counter


def measure_median(args, function, count):
    """Return the median seconds of `count` calls of `function`, after one for warm-up."""
    times = []
    for _ in range(count + 1):
        function()
        times.append(get_clock(args)())
    return np.median(np.diff(times))


def make_batch(args):
    """Return random uint8 images and their labels."""
    shape = args.batch_size, args.image_size, args.image_size, 3
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return images, np.arange(args.batch_size) % CLASS_COUNT


def measure_svcil(args):
    """Return the seconds of a step, and of a batch's features with and without the adapter."""
    from svcil_jax import Classifier

    class StepClock(Monitor):
        def progress(self, label, done, total):
            if label == "task 1" and done:
                reports.append((done, get_clock(args)()))

    reports, (images, labels) = [], make_batch(args)
    settings = {"backbone.name": args.backbone, "backbone.image_size": args.image_size}
    settings |= {"backbone.precision": "float32"}
    training = {"backbone.adapter": "lora", "backbone.adapter_rank": RANK}
    training |= {"train.batch_size": args.batch_size, "train.precision": "float32"}
    # The loop reports after every 10 steps, and after the last.
    training |= {"train.epochs": 10 + args.steps, "train.checkpoint_seconds": 1e9}
    with tempfile.TemporaryDirectory() as directory:
        adapted = Classifier.create(f"{directory}/adapted", settings | training)
        adapted.learn(images, labels, monitor=StepClock())
        models = adapted, Classifier.create(f"{directory}/frozen", settings)
        embed_seconds = [measure_median(args, partial(m.embed, images), args.steps) for m in models]
    (first_step, start), *_, (last_step, end) = reports
    return (end - start) / (last_step - first_step), *embed_seconds


def measure_peft(args):
    """Return the seconds of a step."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    backbone = AutoModel.from_pretrained(args.backbone)
    backbone = get_peft_model(backbone, LoraConfig(r=RANK, target_modules="all-linear")).train()
    head = torch.nn.Linear(backbone.config.hidden_size, CLASS_COUNT)
    trainable = [p for p in (*backbone.parameters(), *head.parameters()) if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True)
    images, labels = map(torch.from_numpy, make_batch(args))
    pixels = (images.permute(0, 3, 1, 2) / 255 - 0.5).contiguous()

    def run_step():
        optimizer.zero_grad()
        logits = head(backbone(pixel_values=pixels).last_hidden_state[:, 0])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()

    return measure_median(args, run_step, args.steps)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="A DINOv2.")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10, help="A CPU runs 10 in each dispatch.")
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    if args.cpu_time:
        os.environ |= dict.fromkeys(["PJRT_NPROC", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")

    print_header("Operation", "Variant", "Images/s", "Speedup")
    peft_seconds = run_isolated(measure_peft, args)
    step_seconds, merged_seconds, frozen_seconds = run_isolated(measure_svcil, args)
    for operation, variant, seconds, baseline_seconds in [
        ("Training step", "PyTorch with peft", peft_seconds, peft_seconds),
        ("Training step", "svcil-jax", step_seconds, peft_seconds),
        ("Features", "No adapter", frozen_seconds, frozen_seconds),
        ("Features", "Merged adapter", merged_seconds, frozen_seconds),
    ]:
        speedup = f"{baseline_seconds / seconds:.2f}×"
        print_row(operation, variant, f"{args.batch_size / seconds:.1f}", speedup)


if __name__ == "__main__":
    main()
