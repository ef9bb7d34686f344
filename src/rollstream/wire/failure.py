"""An error as data, for a failure that must be stored or sent to another process."""

import traceback

import msgspec

from rollstream.errors import InputError, PermanentError, RollstreamError, describe, storable


class Failure(msgspec.Struct, omit_defaults=True):
    """Why an attempt, a reward or an operator failed."""

    message: str
    traceback: str = ""
    permanent: bool = False
    """Whether a retry would fail in the same way."""

    @staticmethod
    def of(error: BaseException, prefix: str = "") -> "Failure":
        """Describe an error in text of a bounded length that can be stored, with `prefix` before its message."""
        if isinstance(error, FailureError):
            message, trace, permanent = error.failure.message, error.failure.traceback, error.failure.permanent
        else:
            message, trace = describe(error) or type(error).__name__, "".join(traceback.format_exception(error))
            permanent = isinstance(error, PermanentError | InputError)
        return Failure(storable((prefix + message)[:2000]), storable(trace[-8000:]), permanent)


class FailureError(RollstreamError):
    """An exception that carries a `Failure`, with the traceback of the place where that first happened."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
