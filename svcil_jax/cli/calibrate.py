"""The `svcil calibrate` command."""

from argparse import Namespace

from svcil_jax.classifier.model import Classifier
from svcil_jax.cli import progress


def run(arguments: Namespace) -> None:
    """Store the threshold that accepts `arguments.known_recall` of known images, and print it."""
    model, known_recall = Classifier.open(arguments.model), arguments.known_recall
    with progress.show_progress() as monitor:
        threshold = model.calibrate(known_recall, arguments.images, monitor=monitor)
    if known_recall == 1:
        print("The model now accepts every image.")
    else:
        print(
            f"The model now rejects an image whose familiarity is below {threshold:.4f}, which "
            f"accepts about {100 * known_recall:g}% of known images."
        )
