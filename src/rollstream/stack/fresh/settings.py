"""The config file of a run that is set aside, made from the copy that the run kept of the config that it last had."""

from collections.abc import Iterator, Mapping
from os.path import relpath
from pathlib import Path
from typing import Any

from rollstream.config import Config
from rollstream.config.yaml_text import as_yaml
from rollstream.errors import InputError
from rollstream.store.recovery.config_changes import HIDDEN, is_secret
from rollstream.util.files import atomic

CONFIG_FILE = "run.yaml"
_PLACEHOLDER = "SECRET_NOT_KEPT"
_HEADING = "# The config that this run was last started with.\n"


def write_config(folder: Path, saved: Mapping[str, Any], successor: Config) -> None:
    """Write the file that opens the run in `folder`. `successor` is the config of the run that takes its place."""
    settings = {key: saved[key] for key in Config.model_fields if key in saved}
    if relpath(saved["dir"], saved["base"]) == relpath(successor.dir, successor.base):
        settings = _rebased(settings, saved["base"], str(successor.base))  # The project may have moved since.
    settings |= {"dir": ".", "redis": "embedded"}
    # Release 0.1 hid the variables' names too.
    settings["cluster"] |= {"env": [f"NAME={HIDDEN}" if e == HIDDEN else e for e in settings["cluster"]["env"]]}
    with atomic(folder / CONFIG_FILE) as file:
        file.write((_HEADING + as_yaml(_marked(settings))).encode())


def _rebased(value: Any, old: str, new: str) -> Any:
    """Replace the folder `old` with `new` at the start of each path among JSON values."""
    if isinstance(value, dict):
        return {key: _rebased(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list):
        return [_rebased(inner, old, new) for inner in value]
    return new + value.removeprefix(old) if isinstance(value, str) and f"{value}/".startswith(f"{old}/") else value


def _marked(value: Any, secret: bool = False) -> Any:
    """Put the placeholder wherever the run's config has a secret hidden. Elsewhere, `***` may be a real value."""
    if isinstance(value, dict):
        return {key: _marked(inner, secret or is_secret(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_marked(inner, secret) for inner in value]
    return value.replace(HIDDEN, _PLACEHOLDER) if isinstance(value, str) and (secret or "://" in value) else value


def check_nothing_hidden(config: Config) -> None:
    """Raise InputError if the config comes from a run that was set aside, and still lacks one of its secrets."""
    if keys := list(_hidden(config.model_dump(mode="json"), ())):
        raise InputError(f"the run did not keep the value of {', '.join(keys)}: give each again, as KEY=VALUE")


def _hidden(value: Any, key: tuple[str, ...]) -> Iterator[str]:
    """Yield the dotted key of each value that has the placeholder."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _hidden(inner, (*key, str(name)))
    elif isinstance(value, str) and _PLACEHOLDER in value:
        yield ".".join(key)
