"""The error that a sweep records for one probe before it goes on to the next."""

from ...errors import LakectlError


class FitError(LakectlError):
    """These rows admit no probe. The message gives the cause and the fix."""
