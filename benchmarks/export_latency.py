"""Measure what a new image size costs an exported .jax model, with and without its `resize`.

python benchmarks/export_latency.py [BACKBONE]
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from harness import print_header, print_row

from svcil_jax import Classifier

SIZES = [(480, 640), (375, 500), (600, 400)]


def measure_cpu_seconds(function, images):
    """Return the median CPU time of `function` on each of `images`."""
    seconds = []
    for image in images:
        start = time.process_time()
        jax.block_until_ready(function(image))
        seconds.append(time.process_time() - start)
    return np.median(seconds)


def main(backbone_name="facebook/dinov2-small"):
    jax.config.update("jax_enable_compilation_cache", False)
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(1, *size, 3), dtype=np.uint8) for size in SIZES]
    with tempfile.TemporaryDirectory() as directory:
        model = Classifier.create(Path(directory, "model"), {"backbone.name": backbone_name})
        model.learn([image[0] for image in images], ["a", "b", "b"])
        model.export(path := Path(directory, "model.jax"))
        classify = jax.export.deserialize(bytearray(path.read_bytes())).call
    print_header("Call", "New size, CPU seconds", "Known size")
    print_row("classify", *(f"{measure_cpu_seconds(classify, images):.2f}" for _ in range(2)))
    resize = jax.export.deserialize(bytearray(bytes(classify(images[0])["resize"]))).call
    classify(resize(images[0][:, :9]))
    seconds = [measure_cpu_seconds(lambda x: classify(resize(x)), images) for _ in range(2)]
    print_row("resize, then classify", *(f"{value:.2f}" for value in seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
