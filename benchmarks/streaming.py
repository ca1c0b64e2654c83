"""Measure the peak memory of training on a directory of 5,000 images, and of 50,000.

python benchmarks/streaming.py
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import StepTimer, get_peak_gb, print_header, print_row, run_isolated, time_call
from PIL import Image

CLASS_COUNT, IMAGE_SIZE = 10, 64
SETTINGS = {"backbone.name": "resnet10", "backbone.width": 8, "train.max_steps": 30}
SETTINGS |= {"train.batch_size": 64, "memory.size": 200}


def write_images(directory, image_count):
    """Write JPEGs that are noisy copies of a random 4 × 4 pattern for each class."""
    rng = np.random.default_rng(0)
    for label, pattern in enumerate(rng.uniform(60, 195, (CLASS_COUNT, 4, 4, 3))):
        (directory / str(label)).mkdir(parents=True)
        for index in range(image_count // CLASS_COUNT):
            image = Image.fromarray(np.uint8(pattern + rng.uniform(-60, 60, pattern.shape)))
            image.resize((IMAGE_SIZE, IMAGE_SIZE)).save(directory / str(label) / f"{index}.jpg")


def measure_learning(image_directory, settings):
    """Learn a new model, and return the peak memory, step time and total time as table cells."""
    from svcil_jax import Classifier

    with tempfile.TemporaryDirectory() as model_directory:
        model, timer = Classifier.create(model_directory, SETTINGS | settings), StepTimer()
        _, total_seconds = time_call(model.learn, image_directory, monitor=timer)
    step_seconds, _ = timer.compute_timing("task 1")
    return f"{get_peak_gb():.2f}", f"{1000 * step_seconds:.0f}", f"{total_seconds:.0f}"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("Images of 64 × 64", "`train.cache_bytes`", "Peak GB", "ms per step", "Total, s")
    with tempfile.TemporaryDirectory() as directory:
        for image_count, cache_bytes in (5000, None), (50_000, None), (50_000, 10**9):
            if not (image_directory := Path(directory, str(image_count))).exists():
                write_images(image_directory, image_count)
            settings = {"train.cache_bytes": cache_bytes} if cache_bytes else {}
            cells = run_isolated(measure_learning, image_directory, settings)
            print_row(f"{image_count:,}", f"{cache_bytes:,}" if cache_bytes else "default", *cells)


if __name__ == "__main__":
    main()
