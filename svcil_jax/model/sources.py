"""A user's inputs as one list: images or embeddings, with their labels and ids."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from svcil_jax.data.directories import list_labelled_images
from svcil_jax.data.huggingface import is_huggingface_dataset, read_dataset_labels
from svcil_jax.data.inputs import normalize_image_inputs
from svcil_jax.data.manifest import is_manifest, read_manifest
from svcil_jax.data.parallel_decode import ImageSources, select_sources
from svcil_jax.errors import InputError, escape_text, resolve_local_path
from svcil_jax.model.embeddings import is_embedding_file, read_embedding_file, to_embedding_array
from svcil_jax.model.labels import Label, LabelInputs, parse_label, validate_labels
from svcil_jax.model.samples import validate_ids
from svcil_jax.runtime.monitor import Monitor

# What `normalize_image_inputs` takes. For a model without a backbone, an array or .npz files.
type ImageInputs = object
type IdSource = Literal["content", "path"] | None


@dataclass(frozen=True)
class SourceList:
    """The inputs of one call, of which none is decoded yet.

    Attributes:
        sources: The images, or embeddings of shape (count, width).
        labels: The label of each source, or empty if the call takes none.
        ids: An object array of ids, with "" for the content id. With None, no stored id changes.
        names: For embeddings from files, the `paths` that these hold, or else FILE[ROW].
    """

    sources: ImageSources
    labels: list[Label] = field(default_factory=list)
    ids: np.ndarray | None = None
    names: np.ndarray | None = None

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the list of the sources at the indices `rows`."""
        labels = [*map(self.labels.__getitem__, rows.tolist())] if self.labels else []
        ids, names = (None if column is None else column[rows] for column in (self.ids, self.names))
        return type(self)(select_sources(self.sources, rows), labels, ids, names)

    def get_paths(self, rows: np.ndarray) -> list[Path | None]:
        """Return the path of each source at `rows`, or None if it has none."""
        if self.names is not None:
            return [*map(Path, self.names[rows].tolist())]
        if isinstance(self.sources, np.ndarray):
            return [None] * len(rows)
        return [path if isinstance(path := self.sources[row], Path) else None for row in rows]

    def assign_ids(self, ids: object, id_from: IdSource) -> Self:
        """Return this list with the `ids` or `id_from` of `Model.learn` applied.

        Raises:
            InputError: If both are given, either is invalid, or a source has no path to use.
        """
        if id_from not in (None, "content", "path"):
            raise InputError(f"id_from must be 'content' or 'path', got {id_from!r}.")
        if id_from and ids is not None:
            raise InputError(f"ids and id_from={id_from!r} are exclusive. Remove one.")
        if id_from == "path":
            paths = self.get_paths(np.arange(len(self.sources)))
            if None in paths:
                raise InputError("id_from='path' requires files. For other inputs, pass ids.")
            ids = [path.as_posix() for path in paths if path]
        if id_from == "content":
            return replace(self, ids=np.full(len(self.sources), "", object))
        if ids is None:
            return self
        if len(texts := validate_ids(ids)) != len(self.sources):
            counts = f"there are {len(self.sources)} images and {len(texts)} ids"
            raise InputError(f"ids must have one id for each image: {counts}.")
        return replace(self, ids=np.array(texts, object))


@dataclass(frozen=True)
class SourceReader:
    """Lists the inputs of a model, which takes either embeddings or images."""

    takes_embeddings: bool

    def list_sources(self, images: ImageInputs, monitor: Monitor) -> SourceList:
        """List inputs that need no labels. A single manifest stands for the files that it lists.

        Raises:
            InputError: If they are invalid, or not of the kind that the model takes.
        """
        if files := self._list_embedding_files(images):
            return _read_embedding_files(files)
        if self.takes_embeddings:
            return SourceList(to_embedding_array(images))
        path = images[0] if isinstance(images, list) and len(images) == 1 else images
        if isinstance(path, str | os.PathLike) and is_manifest(path):
            images = read_manifest(path).paths
        return SourceList(normalize_image_inputs(images, monitor))

    def list_labelled_sources(
        self, images: ImageInputs, labels: LabelInputs, known_labels: list[Label], monitor: Monitor
    ) -> SourceList:
        """List inputs with their labels and ids.

        Args:
            images: The inputs. Without `labels`, a directory of classes, a manifest, a Hugging
                Face data set or an .npz file.
            labels: One label for each input.
            known_labels: The model's labels, which determine the type and spelling of `labels`.
            monitor: Is notified of skipped files.

        Returns:
            The list.

        Raises:
            InputError: If the inputs or labels are invalid, or their counts differ.
        """
        ids = None
        if labels is not None:
            listed = self.list_sources(images, monitor)
        elif self.takes_embeddings and is_embedding_file(images):
            path = resolve_local_path(images)
            arrays = read_embedding_file(path)
            if (labels := arrays.get("labels")) is None:
                raise InputError(f"{escape_text(path)} has no array named 'labels'. Add one.")
            listed, ids = _list_embeddings(path, arrays), arrays.get("ids")
        elif self.takes_embeddings or self._list_embedding_files(images):
            to_embedding_array(images)
            raise InputError("Give a label for each embedding, or an .npz file that has `labels`.")
        else:
            images, names, ids = _list_labelled_images(images, monitor)
            listed = self.list_sources(images, monitor)
            labels = [parse_label(known_labels, name) for name in names]
        labels = validate_labels(labels, len(listed.sources), known_labels)
        return replace(listed, labels=labels).assign_ids(ids, None)

    def _list_embedding_files(self, images: ImageInputs) -> list[Path]:
        values: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
        if not (values and all(map(is_embedding_file, values))):
            return []
        if not self.takes_embeddings:
            raise InputError(
                f"The model takes images, got the .npz file {escape_text(values[0])}. Only a "
                "classifier that was created with --backbone.name none takes embeddings."
            )
        return [*map(resolve_local_path, values)]


def _list_labelled_images(
    images: ImageInputs, monitor: Monitor
) -> tuple[ImageInputs, list[str], list[str] | None]:
    if is_huggingface_dataset(images):
        return images, read_dataset_labels(images), None
    if not isinstance(images, str | os.PathLike):
        raise InputError(
            "Give a label for each image, or a directory with a subdirectory for each class, or "
            "a manifest."
        )
    if is_manifest(images):
        return read_manifest(images)
    return *list_labelled_images(resolve_local_path(images), monitor), None


def _list_embeddings(path: Path, arrays: dict[str, np.ndarray]) -> SourceList:
    embeddings, text = arrays["embeddings"], np.dtypes.StringDType()
    if (names := arrays.get("paths")) is None:
        names = f"{escape_text(path)}[" + np.arange(len(embeddings)).astype(text) + "]"
    return SourceList(embeddings, names=names if names.dtype.kind == "U" else names.astype(text))


def _read_embedding_files(paths: list[Path]) -> SourceList:
    parts = [_list_embeddings(path, read_embedding_file(path)) for path in paths]
    if len(widths := {np.shape(part.sources)[1] for part in parts}) > 1:
        raise InputError(f"The .npz files must have embeddings of one width, got {sorted(widths)}.")
    embeddings, names = [part.sources for part in parts], [part.names for part in parts]
    return (
        parts[0] if len(parts) == 1 else SourceList(np.vstack(embeddings), names=np.hstack(names))
    )
