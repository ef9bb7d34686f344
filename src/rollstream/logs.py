"""How the services log, and how foreign text is made safe to print."""

import logging
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CREDENTIALS = re.compile(r"(?<=://)([^:/@\s]*):\S*@")
_QUERY_PASSWORD = re.compile(r"(?<=[?&])((?:ssl_)?password)=[^&\s]*")


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def redact(text: str) -> str:
    """Hide the passwords of any URLs in `text`."""
    return _QUERY_PASSWORD.sub(r"\1=***", _CREDENTIALS.sub(r"\1:***@", text))


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


def configure(role: str, run: str) -> None:
    """Send this process's rollstream logs to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter(f"%(asctime)s %(levelname)s {run}/{role}: %(message)s"))
    logger = logging.getLogger("rollstream")
    logger.handlers[:] = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
