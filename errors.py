"""The one family of errors that a user can mend."""


class LakectlError(ValueError):
    """Bad input or a bad state. The message says what was found, what was expected and what to do."""


class DamagedLakeError(LakectlError):
    """A file is not what its commit recorded."""
