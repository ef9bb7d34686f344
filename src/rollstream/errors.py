"""The errors that rollstream raises on purpose. Each message names the cause, and makes sense without a traceback."""


class RollstreamError(Exception):
    """The base class of every error that rollstream raises on purpose."""

    exit_status: int = 1
    """The exit status of a command that ends with this error."""


class InputError(RollstreamError, ValueError):
    """A config, file or argument is wrong. Nothing was changed."""

    exit_status = 2
    """The exit status for bad usage or input."""


class BatchConflictError(InputError):
    """A batch was submitted under an id that the run has for other content."""


class FormatError(RollstreamError):
    """Stored data is damaged, or comes from a newer release."""


class DamagedError(FormatError):
    """A file in the run's folder is damaged or missing. The message adds the remedy to `what`."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what: str = what
        """What is damaged, without the remedy."""

    def __str__(self) -> str:
        return f"{self.what}. `rollstream verify CONFIG` lists all damage, and with `--repair` mends the stopped run"


class UnavailableError(RollstreamError, ConnectionError):
    """Redis, Ray or the run's folder cannot be reached."""


class StoreFullError(RollstreamError):
    """The run takes no new tasks, because Redis is out of memory or the run's disk is nearly full."""


class FencedError(RollstreamError):
    """This reader or scheduler may not go on: another has replaced it, or Redis has lost what it had read."""


class WaitTimeoutError(RollstreamError, TimeoutError):
    """A wait reached its `timeout`. The work goes on and nothing is lost."""


class PermanentError(RollstreamError):
    """A failure that no retry can fix. Raised in a workflow or a reward, it makes the task dead at once."""


class ContextFullError(PermanentError):
    """A prompt fills the model's `max_length`, so that no token of a reply would fit."""


class RefusedError(PermanentError):
    """Redis is up and refuses a command, as it does one that is past its limits on size."""


def describe(error: BaseException) -> str:
    """Describe an error for a person: a RollstreamError by its message, and any other by its type and message."""
    if isinstance(error, RollstreamError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def storable(text: str) -> str:
    """Escape any lone surrogate in an error's text, since UTF-8 cannot encode it."""
    return text.encode(errors="backslashreplace").decode()
