"""Every error that rollstream raises on purpose. A message names the cause and stands without a traceback."""


class RollstreamError(Exception):
    """The root of them all. `exit_status` is what a command that ends on it returns."""

    exit_status = 1


class InputError(RollstreamError, ValueError):
    """A config, file or argument is wrong. Nothing was changed."""

    exit_status = 2


class FormatError(RollstreamError):
    """Stored data is damaged, or comes from a newer release."""


class UnavailableError(RollstreamError, ConnectionError):
    """Redis, Ray or the run's folder cannot be reached."""


class StoreFullError(RollstreamError):
    """Redis is out of memory and takes no new tasks."""


class FencedError(RollstreamError):
    """Another process has taken this one's place, so its writes are refused."""


class WaitTimeoutError(RollstreamError, TimeoutError):
    """A wait ran out. The work goes on and nothing is lost."""


class PermanentError(RollstreamError):
    """A failure that no retry can mend. Raised in a workflow, it makes the task dead at once."""


def describe(error: BaseException) -> str:
    """One line for a person: our own messages as they are, others behind their type."""
    if isinstance(error, RollstreamError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def storable(text: str) -> str:
    """An error's text may hold half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
