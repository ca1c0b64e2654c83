"""Downloads from the Hugging Face hub. A cached file causes no request."""

from functools import cache
from pathlib import Path

from svcil_jax.errors import InputError


class MissingFileError(InputError):
    """The backbone exists, but lacks the requested file."""


@cache
def resolve_snapshot(name: str, revision: str | None) -> Path:
    """Return the cache directory of model `name` at `revision`, whose name is the commit.

    The result is memoized, so that all runs of a sweep use the same commit.
    """
    return download_file(name, "config.json", revision).parent


def download_file(name: str, filename: str, revision: str | None) -> Path:
    """Download a file into the hub's cache, unless it is already there.

    Args:
        name: The model's name on the hub.
        filename: The file's name in the model's repository.
        revision: A commit, tag or branch. None is the main branch.

    Returns:
        The local path.

    Raises:
        InputError: If the file is unavailable. The message gives the cause.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, filename, revision=revision)
        if path is None:
            path = hf_hub_download(name, filename, revision=revision)
        if not isinstance(path, str):  # The cache also records that a commit lacks a file.
            raise MissingFileError
        return Path(path)
    except errors.RemoteEntryNotFoundError, MissingFileError:
        raise MissingFileError(f"The backbone {name} on the hub lacks {filename}.") from None
    except errors.HFValidationError:
        message = (
            f"backbone.name={name!r} is neither an existing directory nor a valid name on the "
            "Hugging Face hub (owner/model). Check the path."
        )
    except errors.GatedRepoError:
        message = (
            f"backbone.name={name!r} is a gated model. Request access on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    except errors.RepositoryNotFoundError:
        message = (
            f"backbone.name={name!r} is neither a directory nor a model on the Hugging Face hub. "
            "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        message = f"backbone.revision={revision!r} is not a commit, tag or branch of {name}."
    except Exception as error:  # The hub and its HTTP client have no narrower common class.
        is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
        cause = error.__cause__ if is_wrapper and error.__cause__ else error
        summary = str(cause).strip().partition("\n")[0] or type(cause).__name__
        message = (
            f"{filename} of the backbone {name} is not cached, and its download failed: {summary}"
        )
    raise InputError(message)
