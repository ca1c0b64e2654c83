"""The URLs and checksums of the published data sets, and the download of missing files."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock

from svcil_jax.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DownloadSource:
    """The files of a published data set.

    Attributes:
        directory: The name of the data set's directory under `data.root`.
        base_url: The prefix of each file's URL.
        checksums: The SHA-256 of each file, by file name.
        extractor: The pooch processor, if the only file is an archive that contains `directory`.
    """

    directory: str
    base_url: str
    checksums: dict[str, str]
    extractor: type | None = None


_IDX_FILE_KINDS = ("images-idx3", "labels-idx1")
_IDX_FILES = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in _IDX_FILE_KINDS]
_CIFAR10_CHECKSUM = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CIFAR100_CHECKSUM = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
_TINY_IMAGENET_CHECKSUM = "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821"
_MNIST_CHECKSUMS = (
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
_FASHION_MNIST_CHECKSUMS = (
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
DOWNLOAD_SOURCES = {
    "cifar10": DownloadSource(
        directory="cifar-10-batches-bin",
        base_url="https://www.cs.toronto.edu/~kriz/",
        checksums={"cifar-10-binary.tar.gz": _CIFAR10_CHECKSUM},
        extractor=pooch.Untar,
    ),
    "cifar100": DownloadSource(
        directory="cifar-100-binary",
        base_url="https://www.cs.toronto.edu/~kriz/",
        checksums={"cifar-100-binary.tar.gz": _CIFAR100_CHECKSUM},
        extractor=pooch.Untar,
    ),
    "tiny_imagenet": DownloadSource(
        directory="tiny-imagenet-200",
        base_url="http://cs231n.stanford.edu/",
        checksums={"tiny-imagenet-200.zip": _TINY_IMAGENET_CHECKSUM},
        extractor=pooch.Unzip,
    ),
    "mnist": DownloadSource(
        directory="mnist",
        base_url="https://storage.googleapis.com/cvdf-datasets/mnist/",
        checksums=dict(zip(_IDX_FILES, _MNIST_CHECKSUMS, strict=True)),
    ),
    "fashion_mnist": DownloadSource(
        directory="fashion-mnist",
        base_url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        checksums=dict(zip(_IDX_FILES, _FASHION_MNIST_CHECKSUMS, strict=True)),
    ),
}


def fetch_dataset(source: DownloadSource, root: Path) -> Path:
    """Download and extract the missing files of a data set. Existing files are not verified.

    Args:
        source: The data set's files.
        root: The parent of the data set's directory.

    Returns:
        The data set's directory.

    Raises:
        InputError: If a download, its checksum or its extraction fails.
    """
    directory = root / source.directory
    if not source.extractor:
        for name in source.checksums:
            _download_file(source, directory / name)
    elif not directory.exists():
        (name,) = source.checksums
        _download_file(source, root / name)
        with FileLock(root / f".{name}.lock"):
            if not directory.exists():  # Another process may have extracted it in the meantime.
                _extract_archive(source.extractor, root / name, directory)
    return directory


def _download_file(source: DownloadSource, path: Path) -> None:
    if path.exists():
        return
    url, checksum = source.base_url + path.name, source.checksums[path.name]
    try:
        pooch.retrieve(url, checksum, path.name, path.parent, progressbar=sys.stderr.isatty())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not download {url}: {error}\n"
            f"Put the file at {path} manually, or set data.root to a directory that contains it."
        ) from None


def _extract_archive(extractor: type, archive: Path, directory: Path) -> None:
    # The rename is atomic, so a partial extraction is never mistaken for the data set.
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".unpacking-") as temporary:
        try:
            extractor(extract_dir=Path(temporary).name)(str(archive), "download", None)
            (Path(temporary) / directory.name).rename(directory)
        except Exception as error:  # tarfile, zipfile and zlib have no narrower common base class.
            raise InputError(
                f"Could not extract {archive}: {error}. Delete it to have it downloaded again."
            ) from None
