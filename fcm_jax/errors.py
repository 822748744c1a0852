"""Failures whose message is all that a user needs, so the command line prints no traceback."""


class FcmError(Exception):
    """Something went wrong outside this package, and the message says what to do about it."""


class InputError(FcmError, ValueError):
    """A setting, file or array cannot be used."""


class DivergedError(FcmError):
    """Training produced a loss or a weight that is not finite."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step
