"""The one family of errors that a user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class LakectlError(ValueError):
    """Bad input or a bad state. The message says what was found, what was expected and what to do."""


class DamagedLakeError(LakectlError):
    """A file is not what its commit recorded."""


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error):  # on MPS, it has no class of its own
            raise
        raise LakectlError(
            "The device ran out of memory. What was committed is safe. Free the device or choose another with "
            "--device, and run the same command again."
        ) from error
