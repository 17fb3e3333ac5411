"""Downloading from the Hugging Face Hub, whose failures become messages that name the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_session, hf_hub_download, try_to_load_from_cache, utils

from ...errors import LakectlError
from ...runtime.timeouts import usable_timeout

_SECONDS_TO_ANSWER = 15

# The hub's client has read these from the environment, and transformers downloads through it too.
constants.HF_HUB_ETAG_TIMEOUT = usable_timeout(constants.HF_HUB_ETAG_TIMEOUT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = usable_timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT)


def hub_download(repository: str, file: str, **where: Any) -> Path:
    """A repository's first file. Without a network it fails at once, where the hub's client would retry for long."""
    out_of_reach = not try_to_load_from_cache(repository, file, **where) and not _hub_answers()
    return Path(hf_hub_download(repository, file, local_files_only=out_of_reach, **where))


def _hub_answers() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=_SECONDS_TO_ANSWER)
    except Exception:  # the classes are those of its HTTP library, which differs between its versions
        return False
    return True


@contextmanager
def hub_errors(repository: str, page: str, offline_fix: str) -> Iterator[None]:
    """`page` is the repository's path on the hub's site, and `offline_fix` the way to do without the hub."""
    verbosity = utils.logging.get_verbosity()
    utils.logging.set_verbosity_error()  # it would report each of its retries
    try:
        yield
    except Exception as error:
        # transformers wraps the hub's errors in a plain OSError.
        causes = [error, error.__cause__]
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            raise LakectlError(
                f"{repository} is gated. Accept its terms at https://huggingface.co/{page}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        if any(isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) for cause in causes):
            raise LakectlError(
                f"{repository} is neither a folder nor on the Hugging Face Hub. Check its spelling; "
                "if it is private, run `hf auth login`."
            ) from error
        if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            raise LakectlError(
                f"{repository} has no such revision. Give --revision a branch, tag or commit."
            ) from error
        refusals = [cause for cause in causes if isinstance(cause, errors.HfHubHTTPError)]
        if refusals:
            raise LakectlError(
                f"The Hugging Face Hub answered {refusals[0].response.status_code} for {repository}. Check its "
                f"spelling, its revision and your access (`hf auth login`), or {offline_fix}."
            ) from error
        if any(isinstance(cause, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled) for cause in causes):
            raise LakectlError(
                f"{repository} is not in the cache, and the Hugging Face Hub cannot be reached. "
                f"Check the network and HF_HUB_OFFLINE, or {offline_fix}."
            ) from error
        raise
    finally:
        utils.logging.set_verbosity(verbosity)
