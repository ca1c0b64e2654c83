"""The `svcil embed` command."""

from argparse import Namespace

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import output, progress
from svcil_jax.errors import InputError, escape_text
from svcil_jax.model.embeddings import write_embedding_file
from svcil_jax.model.sources import SourceReader


def run(arguments: Namespace) -> None:
    """Write the features and the paths of the images in `arguments.paths` to `arguments.out`."""
    model, path = Classifier.open(arguments.model), arguments.out
    if path.resolve().is_relative_to(arguments.model.resolve()):
        raise InputError(f"--out must be a file outside the model, got {escape_text(path)}.")
    with progress.show_progress() as monitor:
        files = SourceReader(takes_embeddings=False).list_sources(arguments.paths, monitor).sources
        embeddings = model.embed(files, monitor=monitor)
    write_embedding_file(path, embeddings, [*map(str, files)])
    count, width = embeddings.shape
    print(f"Wrote {output.format_count(count, 'embedding')} of width {width} to {path}.")
