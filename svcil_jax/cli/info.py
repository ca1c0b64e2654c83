"""The `svcil info` command. It does not import JAX."""

import json
from argparse import Namespace
from typing import Any

from rich.filesize import decimal

from svcil_jax.cli import output
from svcil_jax.errors import escape_text, format_list
from svcil_jax.model.record import read_model_info

_MAX_HISTORY_ROW_COUNT = 20


def run(arguments: Namespace) -> None:
    """Print the method, backbone, memory size, classes and history of `arguments.model`."""
    info = read_model_info(arguments.model)
    if arguments.json:
        print(json.dumps(info))
        return
    config, classes = info["config"], info["classes"]
    class_count = output.format_count(len(classes), "class")
    print(f"A {info['kind']} of {class_count}, with method {config['method']}.")
    if backbone_name := config.get("backbone.name"):
        revision = config.get("backbone.revision")
        print(f"Backbone: {escape_text(backbone_name)}" + (f", at {revision}" if revision else ""))
    if (adapter := config.get("backbone.adapter", "none")) != "none":
        print(escape_text(f"Adapter: {adapter}, of rank {config['backbone.adapter_rank']}"))
    store = config.get("memory.store")
    print(f"Memory: {decimal(info['memory_bytes'])}" + (f", of {store}" if store else ""))
    if calibration := info["calibration"]:
        threshold, percent = calibration["threshold"], 100 * calibration["known_recall"]
        print(f"Rejects: familiarity below {threshold:.4f}, for a known recall of {percent:g}%")
    if forgotten := info["forgotten"]:
        print(f"Forgotten: {format_list(forgotten, len(forgotten))}")
    if classes:
        print()
        image_counts = (count or "" for count in info["images"])
        output.print_table(["class", "images"], *zip(classes, image_counts, strict=True))
    if info["history"]:
        print()
        _print_history(info["history"])


def _print_history(history: list[dict[str, Any]]) -> None:
    recent = history[-_MAX_HISTORY_ROW_COUNT:]
    rows = ([entry["date"] or "-", entry["operation"] or "-", entry["classes"]] for entry in recent)
    output.print_table(["date", "operation", "classes"], *rows, text_column_count=2)
    if len(recent) < len(history):
        print(f"These are the last {len(recent)} of {len(history):,} operations. --json has all.")
