"""Measure `svcil serve` over HTTP: latency, throughput, and clients through a learn and a forget.

python benchmarks/serving.py DIRECTORY [--backbone NAME] [--per-class N] [--requests N]

DIRECTORY has train/ and test/, each with one subdirectory for each class.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from harness import print_header, print_row, time_call

from svcil_jax import Classifier
from svcil_jax.data.decode import decode_image
from svcil_jax.data.directories import find_images
from svcil_jax.pretrained.backbone import PretrainedBackbone
from svcil_jax.pretrained.files import BackboneFiles
from svcil_jax.runtime.monitor import NULL_MONITOR

COMMAND = [sys.executable, "-m", "svcil_jax.main"]
CLIENT_COUNT = 32


class Answer(NamedTuple):
    """The label of one request, which is None if it failed, and when the client received it."""

    label: str | None
    end_time: float


@contextmanager
def start_server(model_path):
    """Yield a client of a new server process."""
    command = [*COMMAND, "serve", model_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            limits = httpx.Limits(max_keepalive_connections=CLIENT_COUNT, keepalive_expiry=2)
            with httpx.Client(base_url=url, timeout=600, limits=limits, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def request_label(client, path):
    """Return the server's label for the image file `path`."""
    response = client.post("/predict", files={"file": (path.name, path.read_bytes())})
    return response.raise_for_status().json()[0]["label"]


def measure_latency(client, config, paths):
    """Return the median seconds of the backbone at batch size 1, and of a request."""
    files = BackboneFiles.find(config.name, config.revision)
    backbone = PretrainedBackbone(files, config)
    compute_features = replace(backbone.feature_function, batch_size=1)
    images = [decode_image(path, backbone.resize_spec)[0][None] for path in paths]
    compute_features(images[0])
    # Alternating the two exposes them to the same load on the machine.
    pairs = [
        (time_call(compute_features, image)[1], time_call(request_label, client, path)[1])
        for image, path in zip(images, paths, strict=True)
    ]
    return map(median, zip(*pairs, strict=True))


def measure_throughput(client, paths):
    """Return the images per second of CLIENT_COUNT clients."""
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        _, seconds = time_call(list, pool.map(partial(request_label, client), paths))
    return len(paths) / seconds


def run_through_updates(client, model_path, source, label, paths):
    """Learn `source` and forget its `label` under load. Return the answers and the forget's end."""
    answers, stop_event = [], threading.Event()

    def run_client(index):
        for path in islice(cycle(paths), index, None):
            if stop_event.is_set():
                return
            try:
                answers.append(Answer(request_label(client, path), time.monotonic()))
            except httpx.HTTPError:
                answers.append(Answer(None, time.monotonic()))

    def wait_for_answers():
        target_count = len(answers) + 2 * CLIENT_COUNT
        while len(answers) < target_count:
            time.sleep(0.1)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = pool.map(run_client, range(CLIENT_COUNT))
        try:
            subprocess.run([*COMMAND, "learn", model_path, source], check=True, stdout=sys.stderr)
            wait_for_answers()
            Classifier.open(model_path).forget(label)  # A command's exit would add a margin.
            forget_time = time.monotonic()
            wait_for_answers()
        finally:
            stop_event.set()
        list(clients)  # It raises a client's exception.
    return answers, forget_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--per-class", type=int, default=10, help="The training images.")
    parser.add_argument("--requests", type=int, default=128, help="For each timing.")
    args = parser.parse_args()

    *known, added = sorted(path for path in (args.directory / "train").iterdir() if path.is_dir())
    train = {d.name: find_images(d, NULL_MONITOR)[: args.per_class] for d in [*known, added]}
    test_paths = find_images(args.directory / "test", NULL_MONITOR)
    test_paths = test_paths[:: max(len(test_paths) // args.requests, 1)][: args.requests]
    added_paths = find_images(args.directory / "test" / added.name, NULL_MONITOR)
    with tempfile.TemporaryDirectory() as directory:
        model_path, source = Path(directory, "model"), Path(directory, "added")
        (source / added.name).mkdir(parents=True)
        for path in train.pop(added.name):
            path.copy_into(source / added.name)
        model = Classifier.create(model_path, {"backbone.name": args.backbone})
        labels = [label for label, paths in train.items() for _ in paths]
        model.learn([path for paths in train.values() for path in paths], labels)
        with start_server(model_path) as client:
            backbone_time, request_time = measure_latency(client, model.config.backbone, test_paths)
            throughput = measure_throughput(client, test_paths)
            answers, forget_time = run_through_updates(
                client, model_path, source, added.name, added_paths
            )

    print_header("Measurement", "Result")
    print_row("The backbone alone, one image (median)", f"{1000 * backbone_time:.0f} ms")
    ratio = request_time / backbone_time
    print_row("One image over HTTP (median)", f"{1000 * request_time:.0f} ms, {ratio:.2f}×")
    print_row(f"Throughput of {CLIENT_COUNT} clients", f"{throughput:.1f} images/s")
    failure_count = sum(answer.label is None for answer in answers)
    print_row("Failed requests through `learn` and `forget`", f"{failure_count} of {len(answers)}")
    for period, is_after in ("before", False), ("after", True):
        labels = [answer.label for answer in answers if (answer.end_time > forget_time) == is_after]
        count = f"{labels.count(added.name)} of {len(labels)}"
        print_row(f"Answers of that class {period} `forget` returned", count)


if __name__ == "__main__":
    main()
