"""Settings of a run that spans several nodes."""

import os
import re
from urllib.parse import quote

from pydantic import Field, field_validator

from rollstream.config.section import Section

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


class ClusterConfig(Section):
    """The `cluster` section: what runners and engines need on other nodes, and how long they wait for a node."""

    env: list[str] = []
    """Environment variables for runners and engines: `NAME=value`, or `NAME` alone.

    `NAME` alone passes on the scheduler's own value, which suits secrets.
    """
    files: list[str] = []
    """Globs under `base` of files that your code reads. They are sent to other nodes along with your Python files."""
    node_timeout: float = Field(300, ge=0)
    """Seconds that a runner or an engine waits for a node with free resources before the run stops with an error."""

    @field_validator("env")
    @classmethod
    def _check_env(cls, entries: list[str]) -> list[str]:
        for number, entry in enumerate(entries):
            if not re.fullmatch(f"{_NAME}(=[^\0]*)?", entry):
                raise ValueError(f"entry {number} must be NAME or NAME=value")
        return entries


def fill_url(url: str) -> str:
    """Replace each `${NAME}` with that environment variable, percent-encoded if it is a user name or a password."""

    def value(match: re.Match[str]) -> str:
        if not (found := os.environ.get(match[1])):
            raise ValueError(f"the environment variable {match[1]} is not set")
        is_credential = "@" in url[match.end() :] or url[: match.start()].endswith("password=")
        return quote(found, safe="") if is_credential else found

    return re.sub(rf"\$\{{({_NAME})\}}", value, url)
