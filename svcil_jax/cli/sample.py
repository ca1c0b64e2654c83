"""The `svcil sample` command."""

import io
import sys
from argparse import Namespace

import numpy as np

from svcil_jax.generator import image_files
from svcil_jax.generator.model import Generator
from svcil_jax.model.labels import Label, find_label_indices
from svcil_jax.storage.directory import write_bytes


def run(arguments: Namespace) -> None:
    """Write samples of `arguments.classes` to `arguments.out`: an array, a grid or a directory."""
    model = Generator.open(arguments.model)
    is_directory = not arguments.out.suffix or arguments.out.is_dir()
    write_samples = _write_directory if is_directory else _write_file
    sample_count = write_samples(model, arguments.classes or model.classes, arguments)
    print(f"Wrote {sample_count} samples to {arguments.out}.", file=sys.stderr)


def _write_directory(model: Generator, labels: list[Label], arguments: Namespace) -> int:
    all_labels = [str(label) for label in model.classes + model.forgotten]
    labels = [all_labels[index] for index in dict.fromkeys(find_label_indices(labels, all_labels))]
    # Naming all labels makes a class's directory independent of the others in the request.
    names_by_label = image_files.build_directory_names(all_labels)
    names = [names_by_label[str(label)] for label in labels]
    image_files.check_directories_absent(arguments.out, names)
    samples = model.sample(labels, arguments.count, seed=arguments.seed)
    class_samples = dict(zip(names, np.split(samples, len(names)), strict=True))
    image_files.write_image_files(arguments.out, class_samples)
    return len(samples)


def _write_file(model: Generator, labels: list[Label], arguments: Namespace) -> int:
    samples = model.sample(labels, arguments.count, seed=arguments.seed)
    buffer = io.BytesIO()
    if arguments.out.suffix.lower() == ".npy":
        np.save(buffer, samples)
    else:
        from svcil_jax.generator.grid import draw_sample_grid  # Imports matplotlib, which is slow.

        all_labels = model.classes + model.forgotten
        indices = find_label_indices(labels, all_labels)
        notes = ["forgotten" if index >= len(model.classes) else "" for index in indices]
        draw_sample_grid(samples, [str(all_labels[i]) for i in indices], notes).save(buffer, "png")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(arguments.out, buffer.getvalue())
    return len(samples)
