"""How a failure in scoring or in an operator is told."""

import traceback

from rollstream.errors import InputError, PermanentError, RollstreamError, describe, storable


class StageError(RollstreamError):
    """An error with its traceback as text, which may come from another process. Both can be stored."""

    def __init__(self, message: str, trace: str = "", permanent: bool = False) -> None:
        super().__init__(storable(message[:2000]))
        self.trace, self.permanent = storable(trace[-8000:]), permanent

    @classmethod
    def of(cls, error: BaseException, prefix: str = "") -> "StageError":
        if isinstance(error, StageError):
            return cls(prefix + str(error), error.trace, error.permanent)
        message, trace = describe(error) or type(error).__name__, "".join(traceback.format_exception(error))
        return cls(prefix + message, trace, isinstance(error, PermanentError | InputError))
