"""The HTML report of an evaluation, with thumbnails of the misclassified images."""

import io
import os
from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from svcil_jax.data.parallel_decode import decode_images
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.data.value_range import ValueRange
from svcil_jax.errors import resolve_local_path
from svcil_jax.reporting import plots
from svcil_jax.reporting.evaluation import tables
from svcil_jax.reporting.evaluation.tables import Metrics
from svcil_jax.reporting.page import Report, Section, Thumbnail, check_replaceable

_MAX_THUMBNAIL_COUNT, _THUMBNAIL_SIZE = 300, 160
_MAX_MATRIX_CLASS_COUNT, _MAX_CONFUSION_COUNT = 40, 30


def write_evaluation_report(
    metrics: Metrics, path: str | os.PathLike[str], value_range: ValueRange | None = None
) -> None:
    """Write a self-contained HTML report, which embeds the misclassified images.

    Args:
        metrics: The result of `Classifier.evaluate`.
        path: The output file.
        value_range: The model's `backbone.value_range`, for images of more than 8 bits.

    Raises:
        InputError: If `path` is a file that is not a report.
    """
    check_replaceable(path := resolve_local_path(path))
    classes = Section("Classes", note="In percent.", table=tables.build_class_table(metrics))
    confusions = tables.build_confusion_table(metrics, _MAX_CONFUSION_COUNT)
    sections = [
        Section("Confusion matrix", images=_plot_confusion_matrix(metrics)),
        Section("Most frequent errors", table=confusions),
        _build_error_section(metrics["errors"], value_range),
        classes,
    ]
    unreadable_count = len(metrics["unreadable"])
    report = Report(
        title="Evaluation",
        summary=" ".join(tables.describe_metrics(metrics)),
        tables=[classes],
        csv_rows=classes.table,
        sections=sections,
        warnings=[f"Could not read {unreadable_count:,} of the images."]
        if unreadable_count
        else [],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    report.write_html(path)


def _build_error_section(errors: list[dict], value_range: ValueRange | None) -> Section:
    shown = errors[:_MAX_THUMBNAIL_COUNT]
    paths = [Path(error.get("path", "")) for error in shown]
    resize_spec = ResizeSpec(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, value_range=value_range)
    thumbnails = []
    for error, image in zip(shown, decode_images(paths, resize_spec), strict=True):
        file = io.BytesIO()
        if image.pixels is not None:  # Arrays and embeddings have no file.
            Image.fromarray(image.pixels).save(file, "JPEG", quality=80)
        caption = f"{error['label']} → {tables.format_label(error['predicted_label'])}"
        scores = f"p {error['probability']:.2f}, familiarity {error['familiarity']:.2f}"
        name = error.get("path") or f"image {error['index']}"
        thumbnails.append(Thumbnail(file.getvalue(), caption, [scores, name]))
    note = "True class → predicted class, the most confident first. Rejected images come last."
    if len(shown) < len(errors):
        note += f" These are {len(shown)} of {len(errors):,}; --json lists all."
    return Section("Errors", note=note, thumbnails=thumbnails)


@plots.use_report_style
def _plot_confusion_matrix(metrics: Metrics) -> dict[str, bytes]:
    cells, totals, error_counts = metrics["confusion"], Counter[object](), Counter[object]()
    for cell in cells:
        totals[cell["label"]] += cell["count"]
        error_count = cell["count"] if cell["label"] != cell["predicted_label"] else 0
        for label in cell["label"], cell["predicted_label"]:
            error_counts[label] += error_count
    has_rejections = error_counts.pop(None, None) is not None
    selected = {label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASS_COUNT)}
    labels = [label for label in dict.fromkeys([*totals, *error_counts]) if label in selected]
    rows = {label: row for row, label in enumerate(labels)}
    columns = rows | {None: len(rows)} if has_rejections else rows
    counts = np.full((len(rows), len(columns)), np.nan)
    for cell in cells:
        if cell["label"] in rows and cell["predicted_label"] in columns:
            counts[rows[cell["label"]], columns[cell["predicted_label"]]] = cell["count"]
    fractions = counts / np.array([totals[label] or 1 for label in labels])[:, None]

    side = min(2.5 + 0.15 * len(rows), 7)
    figure = Figure((side + 0.8, side), layout="constrained")
    axes = figure.subplots()
    mesh = plots.draw_heat_map(axes, 100 * fractions, "Blues", (-10, 100))
    plots.add_color_bar(axes, mesh, "% of the true class")
    plots.annotate_cells(axes, counts, ".0f", fractions > 0.55)
    column_names = plots.truncate_labels(map(tables.format_label, columns))
    axes.set_xticks(range(len(columns)), column_names, rotation=90)
    axes.set_yticks(range(len(rows)), plots.truncate_labels(rows))
    axes.set(xlabel="predicted", ylabel="true")
    caption = "Images by true and predicted class"
    if len(labels) < len(error_counts):
        caption += f", for the {len(labels)} classes with the most errors"
    return {caption: plots.render_figure(figure)}
