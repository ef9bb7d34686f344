"""The commands that a refusal to resume suggests: a fork, or a fresh start."""

import itertools
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollstream.config import Config
from rollstream.errors import FormatError, InputError
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import FILES, peek_config, read_file
from rollstream.util.logs import redact

_IDENTITY_KEYS = ("name", "dir")


def resume_hint(config: Config, *, overrides: Sequence[str] = (), can_fork: bool = True) -> str:
    """Return the lines that end a refusal to resume. Each command is on a line of its own, quoted for a shell.

    `overrides` are settings that the commands need besides the user's own.
    """
    invocation = config._invocation
    path, overrides = invocation.path or "CONFIG", [*invocation.overrides, *overrides]
    # Given to `fork`, these keys would name the child, and the parent would be looked for in another folder.
    changes = [override for override in overrides if override.partition("=")[0] not in _IDENTITY_KEYS]
    parent = ["--from", str(config.dir)] if changes != overrides or _is_renamed(config) else []
    fork = ["fork", path, _unused_file(invocation.path), "--step", _latest_step(config.dir), *parent, *changes]
    command, *options = invocation.command or ["run" if config.plan and not config.training else "up"]
    in_python = "" if invocation.command else " (in `rs.start`, pass `fresh=True`)"
    lines = ["To go on from a step with this config, as a new run:", _as_command(fork)] if can_fork else []
    lines += [f"To set the old run aside and start over{in_python}:"]
    return "\n".join([*lines, _as_command([command, path, *overrides, *options, "--fresh"])])


def put_back_error(config: Config, change: str) -> InputError:
    """Return the refusal to resume with a change to the run's task sets or stages."""
    return InputError(f"{change}. Put it back to resume.\n{resume_hint(config)}")


def _as_command(words: Sequence[str]) -> str:
    return f"  rollstream {shlex.join(map(redact, words))}"


def _unused_file(config_file: str | None) -> str:
    """Return a name for the fork's config, beside the parent's."""
    if not config_file:
        return "NEW.yaml"
    path = Path(config_file)
    names = (path.parent / f"{path.stem}-fork{number if number > 1 else ''}.yaml" for number in itertools.count(1))
    return str(next(name for name in names if not name.exists()))


def _is_renamed(config: Config) -> bool:
    """Return whether the run in the config's folder has another name than the config."""
    saved = peek_config(config.dir)
    return bool(saved and saved.get("name") != config.name)


def _latest_step(folder: Path) -> str:
    """Return the step that the trainer last saved, or else the archive's last, or `K` if the folder tells neither."""
    with suppress(FormatError, OSError):
        if saved := read_file(folder / FILES["trainer"], "trainer"):
            return str(saved["latest_iteration"])
        if (end := Archive(folder).end()).position:
            return str(end.step)
    return "K"
