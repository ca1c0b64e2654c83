"""The `svcil learn` command."""

from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from svcil_jax.classifier.methods.registry import get_user_method_class, import_user_method
from svcil_jax.cli import models, progress, prompts
from svcil_jax.cli.output import format_count
from svcil_jax.config.fields import Settings
from svcil_jax.errors import InputError, escape_text
from svcil_jax.experiment import config_files, planning
from svcil_jax.experiment.resolvers import ALL_KEYS, MODEL_KEYS, MODEL_RESOLVERS
from svcil_jax.model import record
from svcil_jax.model.encoders import format_unreadable
from svcil_jax.model.ingestion import Changes
from svcil_jax.model.labels import Label
from svcil_jax.model.sources import SourceReader
from svcil_jax.pretrained.files import NO_BACKBONE
from svcil_jax.runtime.monitor import NULL_MONITOR, Monitor

# Creating a model replaces these values, so they match whatever it stored.
_UNRESOLVED_SETTINGS = ("backbone.precision", "auto"), ("backbone.revision", None)
_MAX_LISTED_CLASS_COUNT = 200  # More are summarized in one line.


def run(arguments: Namespace) -> None:
    """Learn `arguments.images` into `arguments.model`, which is created if it is missing."""
    is_new = not (store := record.get_model_store(arguments.model)).exists()
    if arguments.dry_run and is_new:
        record.check_vacant(store)
        with TemporaryDirectory() as directory:
            changes, classes = _learn(Path(directory) / "model", arguments)
    else:
        changes, classes = _learn(arguments.model, arguments)
    _print_summary(changes, is_dry_run=arguments.dry_run)
    class_count = format_count(len({*classes, *changes.added} - {*changes.emptied}), "class")
    if arguments.dry_run:
        print(f"{arguments.model} would know {class_count}. This dry run wrote nothing.")
    else:
        print(f"{arguments.model} knows {class_count}.")


def _learn(path: Path, arguments: Namespace) -> tuple[Changes, list[Label]]:
    """Return the changes, and the classes of the model that is now stored in `path`."""
    store = record.get_model_store(path)
    file_settings = _read_model_settings(arguments.config) if arguments.config else {}
    is_new, directory_existed = not store.exists(), path.exists()
    with progress.show_progress() as monitor:
        if is_new:
            requested = {**file_settings, **arguments.overrides}
            if requested.get("backbone.name") != NO_BACKBONE:  # Fail before any download.
                reader = SourceReader(takes_embeddings=False)
                reader.list_labelled_sources(arguments.images, None, [], NULL_MONITOR)
            settings = _resolve_settings(file_settings, arguments.overrides)
            model = models.get_model_class(settings["kind"]).create(path, settings)
        else:
            stored = store.read()
            _check_settings_unchanged(path, stored["config"], file_settings, arguments.overrides)
            model = models.get_model_class(stored["kind"]).open(path)
        try:
            changes = model.learn(
                arguments.images,
                id_from=arguments.id_from,
                replace=arguments.replace,
                skip_unreadable=arguments.skip_unreadable,
                yes=arguments.yes or partial(prompts.ask_confirmation, monitor),
                dry_run=arguments.dry_run,
                monitor=monitor,
            )
        finally:
            is_blank, classes = not model.history, model.classes
            if is_new and is_blank:
                with suppress(InputError):  # Another writer holds the lock.
                    record.discard_if_blank(path, keep_directory=directory_existed)
        _report_files(changes, monitor)
    if is_blank and not changes:
        raise InputError(f"There is no image left to learn in {arguments.images}.")
    return changes, classes


def _read_model_settings(config_name: str) -> Settings:
    """Read a config, and skip the keys that only an experiment has."""
    settings = config_files.read_config(config_name)
    if any(key.split(".")[0] == planning.SWEEP_KEY for key in settings):
        raise InputError(f"{config_name} is a sweep, but learn creates one model. Remove `sweep`.")
    return {k: v for k, v in settings.items() if k in MODEL_KEYS or k not in ALL_KEYS}


def _resolve_settings(file_settings: Settings, overrides: Settings) -> Settings:
    config = planning.plan_runs([file_settings], overrides, MODEL_RESOLVERS)[""]
    return MODEL_RESOLVERS[config.kind].get_effective_settings(config)


def _check_settings_unchanged(
    path: Path, stored: Settings, file_settings: Settings, overrides: Settings
) -> None:
    requested = {**file_settings, **overrides}
    if requested.get("kind", stored["kind"]) != stored["kind"]:
        raise InputError(f"{path} holds a {stored['kind']}. Choose another directory.")
    if ":" in stored["method"]:  # Resolution would import it, which only the user may request.
        import_user_method(str(requested.get("method", "")))
        get_user_method_class(stored["method"])
    file_settings, overrides = (
        dict(item for item in layer.items() if item not in _UNRESOLVED_SETTINGS)
        for layer in (file_settings, overrides)
    )
    for key, value in _resolve_settings({**stored, **file_settings}, overrides).items():
        if key in requested and value != stored.get(key):
            raise InputError(
                f"{key} is {stored.get(key)} in {path}, and cannot change to {value}. "
                "Omit it, or learn into a new model."
            )


def _report_files(changes: Changes, monitor: Monitor) -> None:
    if changes.unreadable:
        monitor.notice(format_unreadable(changes.unreadable))
    for title, filenames in (
        ("Relabelled, because they were learned under another label:", changes.relabelled),
        ("Excluded, because the same image has two labels:", changes.ambiguous),
    ):
        if filenames:
            monitor.notice("\n  ".join([title, *filenames]))


def _print_summary(changes: Changes, *, is_dry_run: bool) -> None:
    def print_change(verb: str, past_tense: str, text: str) -> None:
        print(f"Would {verb} {text}." if is_dry_run else f"{past_tense} {text}.")

    for verbs, template, counts_by_label in (
        (("add", "Added"), "{new_class}, with {images}", changes.added),
        (("add", "Added"), "{images} to {label}", changes.extended),
        (("replace", "Replaced"), "the examples of {label} with {images}", changes.replaced),
    ):
        prefix, counts = "the class ", list(counts_by_label.items())
        if len(counts) > _MAX_LISTED_CLASS_COUNT:
            prefix = ""
            counts = [(format_count(len(counts), "class"), sum(counts_by_label.values()))]
        for label, image_count in counts:
            name, images = escape_text(label), format_count(image_count)
            print_change(
                *verbs, template.format(new_class=prefix + name, label=name, images=images)
            )
    for label in changes.emptied:
        text = f"the class {escape_text(label)}: all its examples have a new label"
        print_change("remove", "Removed", text)
    for verbs, template, image_count in (
        (("relabel", "Relabelled"), "{}", len(changes.relabelled)),
        (("update", "Updated"), "the id of {}", changes.updated_ids),
        (("exclude", "Excluded"), "{} with two labels", len(changes.ambiguous)),
        (("skip", "Skipped"), "{} that could not be read", len(changes.unreadable)),
        (("skip", "Skipped"), "{} already learned or duplicated", changes.repeated),
    ):
        if image_count:
            print_change(*verbs, template.format(format_count(image_count)))
    if not changes:
        print("Nothing would change." if is_dry_run else "Nothing has changed.")
