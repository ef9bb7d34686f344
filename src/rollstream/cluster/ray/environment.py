"""The environment that keeps Ray to this machine. All of it must be in place before `ray` is imported.

Left alone, Ray listens beyond loopback whatever address it is given, and a starting head asks cloud metadata addresses
who hosts it, even with usage statistics off, unless its HOME holds a cluster config.
"""

import os
import secrets
from pathlib import Path

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
"""The variables for every process of ours that imports Ray, whichever cluster it joins."""

ACTOR_HOME = "ROLLSTREAM_ACTOR_HOME"
"""The variable with the user's real HOME, which actors need for the model cache if their node has a private HOME."""

MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""The variable that, despite its name, is the one switch on any system that keeps Ray to loopback."""


def loopback_environment(token: str | None = None) -> dict[str, str]:
    """Return the variables for the head of a cluster on loopback. A process that joins needs the same token."""
    return QUIET | {MULTI_NODE: "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token or secrets.token_hex(32)}


def listening_environment(token: str) -> dict[str, str]:
    """Return the variables for a cluster that other hosts may join with this token."""
    return loopback_environment(token) | {MULTI_NODE: "1"}


def is_loopback() -> bool:
    """Return whether this process belongs to a cluster that no other node can join."""
    return os.environ.get(MULTI_NODE) == "0"


def private_home(folder: Path) -> Path:
    """Make `folder` a HOME for a Ray head, with a config which tells Ray that it is in no cloud."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return folder
