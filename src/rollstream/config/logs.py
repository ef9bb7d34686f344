"""Settings of the services' logs."""

from typing import Literal

from rollstream.config.section import Section


class LogsConfig(Section):
    format: Literal["text", "json"] = "text"
    """With `json`, each record is one object on one line."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least grave records to write."""
