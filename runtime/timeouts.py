"""Time-outs that the HTTP library accepts."""

_A_WEEK = 7 * 86_400


def usable_timeout[Seconds: (int, float)](seconds: Seconds) -> Seconds:
    """People give decades to mean "never", but a connection cannot be awaited for more than 24 days."""
    return min(seconds, _A_WEEK)
