"""The commands and their options. It does not import JAX."""

import argparse
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from svcil_jax.errors import InputError, resolve_local_path

DEFAULT_COMMAND = "experiment"  # selected when the first argument is an option
_EXPERIMENT_USAGE = "svcil --config CONFIG [--output DIRECTORY] [--fresh] [--KEY VALUE ...]"
_EXPERIMENT_DESCRIPTION = """\
With --config, learn and forget a dataset's classes task by task, and evaluate
after each task. Repeating the command resumes the run. A key overrides the
config file, and --sweep.KEY '[A, B]' runs every value. The defaults shown
apply unless the file or the method overrides them."""
_SOURCE_HELP = (
    "A directory with one subdirectory per class; a manifest (.csv, .tsv or .jsonl) with the "
    "columns path, label and optionally id; or, if backbone.name is none, an .npz file with the "
    "arrays embeddings and labels."
)

# The usage and summary of each command, by the name of its module, with hyphens.
COMMANDS = {
    "learn": (
        "MODEL SOURCE [--replace] [--dry-run] [--id-from content|path] [--KEY VALUE ...]",
        "Add classes, or examples of known classes. Creates MODEL if it is missing.",
    ),
    "forget": (
        "MODEL (CLASS ... | --sample ID ... | --sample-file IMAGE ...) [--yes] [--images PATH]",
        "Remove classes or single samples permanently.",
    ),
    "samples": ("MODEL [CLASS ...] [--format FORMAT]", "List the ids of the learned samples."),
    "relabel": ("MODEL CLASS --sample ID ...", "Move samples to a known or new class."),
    "merge": ("MODEL CLASS ... --into CLASS", "Move all samples of classes to another."),
    "rename": ("MODEL OLD NEW", "Change a class's label."),
    "predict": (
        "MODEL PATH ... [--top K] [--neighbors K] [--reject-below F] [--format FORMAT]",
        "Label images.",
    ),
    "evaluate": (
        "MODEL SOURCE [--report FILE.html] [--reject-below F] [--json]",
        "Measure a classifier on labelled images.",
    ),
    "calibrate": (
        "MODEL --known-recall FRACTION [--images SOURCE]",
        "Store the threshold that rejects unknown images.",
    ),
    "find-label-errors": (
        "MODEL [--images SOURCE] [--format FORMAT]",
        "List the samples that may be mislabelled.",
    ),
    "embed": ("MODEL PATH ... --out FILE.npz", "Write the features of images."),
    "sample": ("MODEL [CLASS ...] [--count N] --out FILE|DIRECTORY", "Generate images."),
    "audit": ("MODEL CLASS SOURCE [--json]", "Measure what a model retains of a class."),
    "info": ("MODEL [--json]", "Show a model's classes, size and history."),
    "export": ("MODEL OUT", "Write a classifier as one file, for JAX or ONNX."),
    "serve": ("MODEL [--host ADDRESS] [--port N]", "Answer predictions over HTTP."),
    "report": (
        "RUN ... [--out FILE] [--format FORMAT] [--figures DIRECTORY] [--published FILE]",
        "Compare runs.",
    ),
}


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Declare the arguments of `command` in its `parser`."""
    add = parser.add_argument
    if command not in ("report", DEFAULT_COMMAND):
        add("model", metavar="MODEL", type=_parse_path, help="The model directory.")
    if command == "audit":
        add("label", metavar="CLASS", help="A known, forgotten or never learned class.")
    if command in ("learn", "evaluate", "audit"):
        add("images", metavar="SOURCE", type=_parse_path, help=_SOURCE_HELP)
    if command in ("predict", "embed"):
        add("paths", metavar="PATH", type=_check_path, nargs="+", help="Files or directories.")
    match command:
        case "learn":
            add("--replace", action="store_true", help="Discard the classes' earlier examples.")
            add("--skip-unreadable", action="store_true", help="Skip images that fail to decode.")
            add("--yes", "-y", action="store_true", help="Confirm emptied or similar classes.")
            add("--dry-run", action="store_true", help="Show the changes, and write nothing.")
            id_help = "The samples' ids. The default is the manifest's, or else the content hash."
            add("--id-from", choices=["content", "path"], help=id_help)
            add("--config", help="A YAML file or a bundled config, with keys for a new model.")
        case "forget":
            add("classes", metavar="CLASS", nargs="*")
            add(
                "--sample-file",
                metavar="IMAGE",
                type=_check_path,
                nargs="+",
                action="extend",
                help="Images, or directories of them, that identify samples by their content.",
            )
            add(
                "--images",
                metavar="PATH",
                type=_parse_path,
                help="For a classifier with a trainable backbone: a directory of classes or a "
                "manifest. For a generator with forget.surrogate=new_class: the surrogate images.",
            )
        case "samples":
            add("classes", metavar="CLASS", nargs="*", help="The default is all classes.")
        case "relabel":
            add("label", metavar="CLASS", help="The samples' new label.")
        case "merge":
            add("classes", metavar="CLASS", nargs="+")
            add("--into", metavar="CLASS", required=True, help="A known or new class.")
        case "rename":
            add("old", metavar="OLD")
            add("new", metavar="NEW")
        case "predict":
            add("--top", metavar="K", type=_parse_count, help="Add the K most probable classes.")
            add("--neighbors", metavar="K", type=_parse_count, help="Add the K nearest samples.")
        case "evaluate":
            report_help = "Write an HTML report, with thumbnails of the errors."
            add("--report", metavar="FILE.html", type=_parse_path, help=report_help)
        case "calibrate":
            add(
                "--known-recall",
                metavar="FRACTION",
                type=_parse_fraction,
                required=True,
                help="The fraction of known images to accept, such as 0.95. 1 accepts all images.",
            )
            images_help = "Held-out images, as for learn. The default is the stored samples."
            add("--images", metavar="SOURCE", type=_parse_path, help=images_help)
        case "find-label-errors":
            images_help = "The learned directory or manifest, to show each sample's path."
            add("--images", metavar="SOURCE", type=_parse_path, help=images_help)
        case "embed":
            out_help = "Receives the arrays embeddings and paths."
            add("--out", metavar="FILE.npz", type=_parse_path, required=True, help=out_help)
        case "sample":
            add("classes", metavar="CLASS", nargs="*", help="The default is all but the forgotten.")
            add("--count", metavar="N", type=int, default=10, help="Samples per class (10).")
            add("--seed", metavar="N", type=int, default=0, help="The random seed (0).")
            out_help = "An image grid (.png), an array (.npy), or a directory for single images."
            add("--out", metavar="PATH", type=_parse_path, required=True, help=out_help)
        case "export":
            add("out", metavar="OUT", type=_parse_path, help="A .jax or .onnx file.")
        case "serve":
            add("--host", metavar="ADDRESS", default="127.0.0.1", help="The default is 127.0.0.1.")
            add("--port", metavar="N", type=int, default=8000, help="0 selects a free one (8000).")
            limit_help = "The maximum size of a request's body, in bytes (32000000)."
            add(
                "--max-upload-bytes",
                metavar="N",
                type=_parse_count,
                default=32_000_000,
                help=limit_help,
            )
        case "report":
            add("runs", metavar="RUN", type=_parse_path, nargs="+", help="A run or a sweep.")
            out_help = "The HTML report (report.html)."
            add("--out", metavar="FILE", type=_parse_path, default="report.html", help=out_help)
            formats = ["table", "markdown", "csv", "latex"]
            add("--format", choices=formats, default="table", help="The printed table's format.")
            add("--include-images", action="store_true", help="Embed stored training images.")
            figures_help = "Also write each figure there, as PDF and as SVG."
            add("--figures", metavar="DIRECTORY", type=_parse_path, help=figures_help)
            published_help = "Add published results: a CSV file, or cifar100 for the bundled table."
            add("--published", metavar="FILE", action="append", default=[], help=published_help)
        case "experiment":
            _add_experiment_arguments(parser)
    if command in ("forget", "relabel"):
        add(
            "--sample",
            metavar="ID",
            nargs="+",
            action="extend",
            required=command == "relabel",
            help="Ids from `svcil samples`. Write --sample=ID if one starts with a hyphen.",
        )
    if command in ("forget", "relabel", "merge"):
        add("--yes", "-y", action="store_true", help="Skip the confirmation at a terminal.")
    if command in ("predict", "evaluate"):
        add(
            "--reject-below",
            metavar="F",
            type=_parse_fraction,
            help="Reject an image whose familiarity, from 0 to 1, is below F. The default is the "
            "threshold of `svcil calibrate`, or 0.",
        )
    if command in ("predict", "samples", "find-label-errors"):
        add("--format", choices=["table", "csv", "jsonl"], default="table")
    if command in ("evaluate", "audit", "info"):
        add("--json", action="store_true", help="Print one JSON object.")
    if command not in ("learn", "rename", "sample", "info", "report", DEFAULT_COMMAND):
        method_help = "Import the model's user-defined method."
        add("--method", metavar="MODULE:NAME", type=_check_user_method, help=method_help)
    if command in ("learn", DEFAULT_COMMAND):
        cluster_help = "Join a cluster: slurm, auto (on a TPU pod), or process 0's HOST:PORT."
        add("--cluster", metavar="ADDRESS", help=cluster_help)
        add(
            "--processes", metavar="N", type=_parse_count, help="With HOST:PORT: the process count."
        )
        add(
            "--process", metavar="I", type=int, help="With HOST:PORT: this process's index, from 0."
        )


def _add_experiment_arguments(parser: ArgumentParser) -> None:
    """Configure the default command, whose help is also the overview of all commands."""
    from svcil_jax.experiment.config_files import list_shipped_configs

    usages = [f"svcil {name} {usage}" for name, (usage, _) in COMMANDS.items()]
    summaries = "".join(f"  {name:19}{summary}\n" for name, (_, summary) in COMMANDS.items())
    parser.usage = "\n       ".join([*usages, _EXPERIMENT_USAGE])
    parser.description = f"commands, each with a --help:\n{summaries}\n{_EXPERIMENT_DESCRIPTION}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add, names = parser.add_argument, ", ".join(list_shipped_configs())
    config_help = f"A YAML file, or one of: {names}. Later configs override earlier ones."
    add("--config", action="append", help=config_help)
    add(
        "--output", metavar="DIRECTORY", type=_parse_path, help="The default is runs/CONFIG-METHOD."
    )
    add("--fresh", action="store_true", help="Restart the run, unless you modified its model.")
    add("--part", metavar="I/N", type=_parse_part, help="Run every Nth run of a sweep, from run I.")


def _parse_path(text: str) -> Path:
    try:
        return resolve_local_path(text)
    except InputError as error:  # argparse would replace a ValueError's message.
        raise ArgumentTypeError(str(error)) from None


def _check_path(text: str) -> str:
    """Validate a path, and preserve its spelling for the output."""
    _parse_path(text)
    return text


def _check_user_method(text: str) -> str:
    if ":" not in text:
        raise ArgumentTypeError(f"must be MODULE:NAME, got {text}. A model's method cannot change")
    return text


def _parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def _parse_part(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ArgumentTypeError(f"must be I/N with 0 <= I < N, such as 0/4, got {text}")
    return int(index), int(count)


def _parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"must be a number from 0 to 1, got {text}")
    return float(text)
