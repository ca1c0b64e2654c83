"""Time each command and Python call as a whole process, at three sizes, against a reference.

python benchmarks/peers.py RUN DATA_ROOT [GROUP ...] [--sizes N]

RUN is a finished run of cifar100/pretrained, which supplies the features of the frozen models.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import inputs
import numpy as np
from harness import print_header, print_row, time_call

from svcil_jax import Classifier
from svcil_jax.classifier.features import dequantize_features
from svcil_jax.runtime.devices import supports_bfloat16

# A child's peak memory includes its parent's at the fork, so a small launcher is the parent.
LAUNCHER = "import os, sys; _, status, usage = os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)"
LAUNCHER += "; print(usage.ru_maxrss); sys.exit(bool(status))"
CLASSIFIER, GENERATOR = "svcil_jax.Classifier.open('model')", "svcil_jax.Generator.open('model')"


def run_python(arguments, directory, environment):
    """Run Python with `arguments` in `directory`, and return its seconds and peak gigabytes."""
    command = [sys.executable, "-Sc", LAUNCHER, sys.executable, *arguments]
    options = {"cwd": directory, "env": os.environ | environment, "stdin": subprocess.DEVNULL}
    process, seconds = time_call(subprocess.run, command, capture_output=True, **options)
    if process.returncode:
        raise RuntimeError(f"Python failed with {arguments=}:\n{process.stderr.decode()}")
    return seconds, int(process.stdout.split()[-1]) / 1e6


def build_script_arguments(command_line):
    """Return Python's arguments for a `command_line` that starts with a benchmark script."""
    script, *arguments = command_line.split()
    return [Path(__file__).resolve().with_name(script), *arguments]


def build_learn_invocations(class_name, settings, image_directory):
    """Return the command and the Python call that learn a new model with `settings`."""
    options = " ".join(f"--{name} {value}" for name, value in settings.items())
    call = f"svcil_jax.{class_name}.create('model', {settings}).learn('{image_directory}')"
    return f"learn model {image_directory} {options}", call


class Table:
    """Measures and prints rows. `outputs` holds the latest row's `model` and `reference`."""

    def __init__(self, directory):
        self.directory, self.outputs = directory, directory / "outputs"

    def add_row(self, operation, size, models, command, call, reference, *, bfloat16=True):
        """Measure an operation with a cold compilation cache, with a warm one, and in a reference.

        Args:
            operation: The row's name.
            size: The row's size.
            models: The directory that each process gets a copy of, or None for an empty one.
            command: The arguments of `svcil`, for the cold run. With None, `call` is used.
            call: Python code, for the warm run. With None, `command` is used.
            reference: Python's arguments for the reference, or None.
            bfloat16: Whether to run the reference in bfloat16 too, if the CPU supports it.
        """
        cache_directory, next_outputs = self.directory / "cache", self.directory / "next-outputs"
        shutil.rmtree(cache_directory, ignore_errors=True)
        next_outputs.mkdir()
        # The library enables no compilation cache, so the Python call depends on these variables.
        environment = {"JAX_COMPILATION_CACHE_DIR": str(cache_directory), "HF_HUB_OFFLINE": "1"}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as the command's default

        def measure_process(arguments, output_name=None, **variables):
            with tempfile.TemporaryDirectory() as working_directory:
                if models:
                    shutil.copytree(models, working_directory, dirs_exist_ok=True)
                measurement = run_python(arguments, working_directory, environment | variables)
                if output_name and (output := Path(working_directory, output_name)).exists():
                    shutil.move(output, next_outputs)
                return measurement

        command = command and ["-m", "svcil_jax.main", *command.split()]
        call = call and ["-c", f"import svcil_jax; {call}"]
        cold, peak_gb = measure_process(command or call, "model")
        warm, _ = measure_process(call or command)
        reference_times, speedups, peaks = ["", ""], ["", ""], f"{peak_gb:.1f}"
        if reference:
            seconds, reference_gb = measure_process(reference, "reference")
            reference_times[0], peaks = f"{seconds:.1f}", f"{reference_gb:.1f} / {peaks}"
            speedups = [f"{seconds / cold:.1f}×", f"{seconds / warm:.1f}×"]
            if bfloat16 and supports_bfloat16():
                reference_times[1] = f"{measure_process(reference, BFLOAT16='1')[0]:.1f}"
        print_row(operation, size, *reference_times, f"{cold:.1f}", f"{warm:.1f}", *speedups, peaks)
        shutil.rmtree(self.outputs, ignore_errors=True)
        next_outputs.rename(self.outputs)

    def add_frozen_row(self, operation, size, models, command, call, *, bfloat16=True):
        """Add a row for a stored frozen classifier, which `command` and `call` omit."""
        name, _, arguments = command.partition(" ")
        invocations = f"{name} model {arguments}", call and f"{CLASSIFIER}.{call}"
        reference = build_script_arguments(f"torch_frozen.py {name} reference {arguments}")
        self.add_row(operation, size, models, *invocations, reference, bfloat16=bfloat16)


def benchmark_photos(table, args):
    """Time a frozen classifier by the number of photos."""
    models = inputs.write_frozen_models(table.directory / "models", args.run, 10, 50)
    for count in [4, 40, 400][: args.sizes]:
        images = inputs.write_photos(table.directory / f"{count}", ["c0", "c1"], count)
        invocations = build_learn_invocations("Classifier", inputs.FROZEN_SETTINGS, images)
        reference = build_script_arguments(f"torch_frozen.py learn reference {images}")
        table.add_row("`learn` a new model", f"{count} photos", None, *invocations, reference)
        for name in "predict", "evaluate":
            invocations = f"{name} {images}", f"{name}('{images}')"
            table.add_frozen_row(f"`{name}`", f"{count} photos", models, *invocations)
    for count in [20, 40, 400][: args.sizes]:
        images = inputs.write_photos(table.directory / f"audit{count}", ["new", "c1"], count)
        invocations = f"audit new {images}", f"audit('new', '{images}')"
        table.add_frozen_row("`audit`", f"{count} photos", models, *invocations)


def benchmark_models(table, args):
    """Time a frozen classifier by the number of features in its memory."""
    images = inputs.write_photos(table.directory / "new", ["new"], 20, (4000, 3000))
    for class_count, per_class in [(10, 50), (50, 100), (100, 500)][: args.sizes]:
        models, size = table.directory / f"{class_count}", f"{class_count * per_class:,} features"
        inputs.write_frozen_models(models, args.run, class_count, per_class)
        for operation, command, call in [
            ("`learn` 20 large photos", f"learn {images}", f"learn('{images}')"),
            ("`forget`", "forget c1", "forget('c1')"),
            ("`rename`", "rename c1 x", "rename('c1', 'x')"),
            ("`info`", "info", None),
            ("`export`", "export out.jax", "export('out.jax')"),
        ]:
            table.add_frozen_row(operation, size, models, command, call, bfloat16=False)


def benchmark_svm(table, args):
    """Time `SVC` by the number of training points."""
    path, operation = table.directory / "features.npz", "`SVC`: fit, predict a fifth"
    code = f"import numpy, {{0}}; data = numpy.load('{path}'); "
    code += "{0}.SVC(C=10).fit(data['x'], data['y']).predict(data['x'][::5])"
    call, reference = code.format("svcil_jax"), ["-c", code.format("sklearn.svm")]
    for class_count, per_class in [(5, 50), (10, 250), (50, 500)][: args.sizes]:
        features, labels, _ = inputs.load_features(args.run, class_count, per_class)
        np.savez(path, x=dequantize_features(features), y=labels)
        size = f"{len(labels):,} × 384"
        table.add_row(operation, size, None, None, call, reference, bfloat16=False)


def benchmark_trained(table, args):
    """Time a trainable ResNet-18 by the number of images or steps."""
    settings = {"method": "finetune", "backbone.name": "resnet18", "train.epochs": 1}
    settings |= {"train.learning_rate": 0.01}
    for count in [64, 640, 6400][: args.sizes]:
        images = inputs.write_dataset(table.directory / f"{count}", "cifar100", args.root, 8, count)
        size = f"{count:,} images"
        invocations = build_learn_invocations("Classifier", settings, images)
        reference = build_script_arguments(f"torch_trained.py learn reference {images} 64")
        table.add_row("`learn`, ResNet-18, one epoch", size, None, *invocations, reference)
        invocations = f"predict model {images}", f"{CLASSIFIER}.predict('{images}')"
        reference = build_script_arguments(f"torch_trained.py predict reference {images}")
        table.add_row("`predict`, ResNet-18", size, table.outputs, *invocations, reference)

    models, operation = table.directory / "width16", "`forget`, ResNet-18 of width 16"
    images = inputs.write_dataset(table.directory / "forget", "cifar100", args.root, 8, 640)
    Classifier.create(models / "model", settings | {"backbone.width": 16}).learn(images)
    run_python(build_script_arguments(f"torch_trained.py learn reference {images} 16"), models, {})
    command = f"forget model 0 --images {images}"
    call = f"{CLASSIFIER}.forget('0', images='{images}')"
    for steps in [20, 200, 2000][: args.sizes]:
        inputs.update_settings(models / "model", {"forget.steps": steps})
        reference = build_script_arguments(f"torch_trained.py forget reference {images} {steps}")
        size = f"{steps:,} steps"
        table.add_row(operation, size, models, command, call, reference, bfloat16=False)


def benchmark_experiment(table, args):
    """Time an iCaRL experiment by the number of images, and a report by the number of runs."""
    for per_class in [5, 50, 500][: args.sizes]:
        command = f"--config cifar100/small --method icarl --output model --data.root {args.root}"
        command, size = f"{command} --data.per_class {per_class}", f"{per_class} images per class"
        reference = build_script_arguments(f"torch_trained.py icarl {args.root} {per_class}")
        table.add_row("iCaRL on `cifar100/small`", size, None, command, None, reference)
    runs = [shutil.copytree(table.outputs / "model", f"{table.directory}/{i}") for i in range(30)]
    for count in [1, 3, 30][: args.sizes]:
        size = "1 run" if count == 1 else f"{count} runs"
        table.add_row("`report`", size, None, f"report {' '.join(runs[:count])}", None, None)


def benchmark_generator(table, args):
    """Time a generator by the number of steps or images."""
    images = inputs.write_dataset(table.directory / "mnist", "mnist", args.root, 10, 5000)
    base_settings = {"kind": "generator", "method": "finetune", "schedule": "published"}
    for steps in [40, 400, 4000][: args.sizes]:
        settings = {"pretrain.steps": steps, "forget.steps": steps, "fisher.samples": 5 * steps}
        size = f"{steps:,} steps"
        invocations = build_learn_invocations("Generator", base_settings | settings, images)
        reference = build_script_arguments(f"torch_vae.py learn reference {steps} {images}")
        table.add_row("`learn`, generator", size, None, *invocations, reference)
        invocations = "forget model 9", f"{GENERATOR}.forget('9')"
        reference = build_script_arguments(f"torch_vae.py forget reference {steps}")
        table.add_row("`forget`, generator", size, table.outputs, *invocations, reference)
    models, labels = shutil.copytree(table.outputs, table.directory / "models"), list("0123456789")
    for count in [10, 1000, 10_000][: args.sizes]:
        command = f"sample model {' '.join(labels)} --count {count} --out out.npy"
        call = f"{GENERATOR}.sample({labels}, {count})"
        reference = build_script_arguments(f"torch_vae.py sample reference {count}")
        table.add_row("`sample`", f"{10 * count:,} images", models, command, call, reference)
    for count in [10, 50, 500][: args.sizes]:
        images = table.directory / f"audit{count}"
        inputs.write_dataset(images, "mnist", args.root, 10, 10 * count)
        invocations = f"audit model 9 {images}", f"{GENERATOR}.audit('9', '{images}')"
        table.add_row("`audit`, generator", f"{count} images", models, *invocations, None)


GROUPS = ["photos", "models", "svm", "trained", "experiment", "generator"]  # benchmark_NAME


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("root", type=os.path.abspath, help="The value of data.root.")
    parser.add_argument("groups", nargs="*", default=GROUPS, help=", ".join(GROUPS))
    parser.add_argument("--sizes", type=int, default=3, help="Run only the smallest SIZES sizes.")
    args = parser.parse_args()
    print_header(
        *["Operation", "Size", "Reference, s", "Reference in bfloat16, s", "Cold, s", "Warm, s"],
        *["Speedup, cold", "Speedup, warm", "Peak GB, reference / svcil-jax"],
    )
    for name in args.groups:
        with tempfile.TemporaryDirectory() as directory:
            globals()[f"benchmark_{name}"](Table(Path(directory)), args)


if __name__ == "__main__":
    main()
