"""The services' log format, and helpers that make untrusted text and URLs safe to print."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CREDENTIALS = re.compile(r"(?<=://)([^:/@\s]*):\S*@")
# This matches a token, or a password that lacks the colon before it.
_LONE_CREDENTIAL = re.compile(r"(?<=://)[^:/?#@\s]+@")
_QUERY_SECRET = re.compile(r"(?<=[?&])((?:\w+[_-])?(?:password|token|secret|key|apikey))=[^&\s]*", re.IGNORECASE)


def printable(text: str) -> str:
    """Escape control characters, so that a model's or a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def for_stdout(text: str) -> str:
    """Return text that can neither drive the terminal nor fail in the encoding of standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def redact(text: str) -> str:
    """Hide the passwords and tokens of any URLs in `text`."""
    text = _LONE_CREDENTIAL.sub("***@", _CREDENTIALS.sub(r"\1:***@", text))
    return _QUERY_SECRET.sub(r"\1=***", text)


def about(batch: str, task: str, attempt: int | None = None) -> dict[str, object]:
    """Return the `extra` of a log line about one task."""
    return {"about": {"batch": batch, "task": task} | ({} if attempt is None else {"attempt": attempt})}


class _Formatter(logging.Formatter):
    """Formats a record as text or JSON, with its run, role and task, and without the secrets in URLs."""

    def __init__(self, role: str, run: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._run, self._as_json = role, run, as_json

    def format(self, record: logging.LogRecord) -> str:
        subject: dict[str, object] = getattr(record, "about", {})
        message = redact(record.getMessage())
        trace = redact(self.formatException(record.exc_info) if record.exc_info else getattr(record, "traceback", ""))
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": time, "level": record.levelname.lower(), "run": self._run, "role": self._role}
            return json.dumps(line | subject | {"message": message} | ({"traceback": trace} if trace else {}))
        fields = "".join(f" {name}={value!r}" for name, value in subject.items())
        text = f"{self.formatTime(record)} {record.levelname} {self._run}/{self._role}{fields}: {message}\n{trace}"
        # Later lines are indented, so that a line of untrusted text cannot pass for a log record.
        return printable(text.rstrip()).replace("\n", "\n    ")


def configure(role: str, run: str, format: str = "text", level: str = "info") -> None:
    """Send this process's rollstream logs to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, run, format == "json"))
    logger = logging.getLogger("rollstream")
    logger.handlers[:] = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
