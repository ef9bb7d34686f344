"""Starts or joins a run under the settings that a trainer's own config dictates.

A setting is a dotted key of the run's config with a JSON value. `tasks.KEY` stands for that key of every training set.
"""

import json
import socket
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rollstream.client.connect import connect
from rollstream.client.run import Run
from rollstream.config import Config, TrainingConfig, load_config
from rollstream.errors import InputError
from rollstream.stack.folder import in_use
from rollstream.stack.start import start
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.config_changes import HIDDEN, public_copy

Settings = Mapping[str, Any]

_UNSET: Any = object()
_MODEL = "engine.model"
_JOIN_TIMEOUT = 120


def start_or_join(
    path: str | Path,
    settings: Settings,
    origin: str,
    *,
    defaults: Mapping[str, Any] = {},
    per_task: Container[str] = (),
    fresh: bool = False,
) -> Run:
    """Join the run of a config file if it is up, and otherwise start it. Closing it stops only a run that was started.

    Args:
        path: The run's config.
        settings: What the trainer dictates. The run starts with these, and any other value in the file is an error.
        origin: Where the settings come from, for messages, such as `GRPOConfig`.
        defaults: What the run starts with where the file is silent.
        per_task: As for `check_running`.
        fresh: Whether a run that has to be started starts over.
    """
    config = load_with_model(path, {**defaults, **settings}.get(_MODEL))
    overrides = overrides_for(config, settings, origin, defaults)
    if not _is_up(config):
        return start(path, overrides=overrides, fresh=fresh)
    with ExitStack() as exits:
        run = exits.enter_context(connect(path, overrides=config._invocation.overrides, timeout=_JOIN_TIMEOUT))
        check_running(run, settings, origin, per_task)
        exits.pop_all()
    return run


def load_with_model(path: str | Path, model: str | None) -> Config:
    """Load a config, which may leave `engine.model` to the trainer."""
    if model:
        with suppress(InputError):
            return load_config(path)
    return load_config(path, _as_overrides({_MODEL: model}) if model else ())


def overrides_for(config: Config, settings: Settings, origin: str, defaults: Mapping[str, Any] = {}) -> list[str]:
    """Return the overrides that give a config these settings, or raise InputError if it sets one otherwise."""
    given = config.model_dump(mode="json", exclude_unset=True)
    if clashes := [text for _, _, text in _differences(given, settings, origin)]:
        raise InputError(
            f"the run's config clashes with {origin}: {'; '.join(clashes)}. Make them agree, or leave the setting "
            "out of the run's config"
        )
    wanted = dict(_for_each_set(given, {**defaults, **settings}))
    unset = {key: value for key, value in wanted.items() if _at(given, key) is _UNSET}
    return [*config._invocation.overrides, *_as_overrides(unset)]


def check_running(run: Run, settings: Settings, origin: str, per_task: Container[str] = ()) -> None:
    """Raise InputError unless a run that is up has these settings. `run.config` gets the run's present `training`.

    The keys in `per_task` are those that the caller can set on each task, so the run may have left them unset.
    """
    if not run.config:
        raise InputError("connect to the run by its config, and not by a URL: the trainer needs its settings")
    running = running_config(run)
    if not running["training"]:
        raise InputError("the run is up with no `training` section: add one to its config, and start it again")
    run.config.training = TrainingConfig.model_validate(running["training"])
    given = run.config.model_dump(mode="json", exclude_unset=True)
    unchanged = public_copy(run.config)
    clashes = [
        text
        for key, value, text in _differences(running, settings, origin)
        if not (key in per_task and _at(given, key) is _UNSET and _at(unchanged, key) == value)
    ]
    if clashes:
        raise InputError(
            f"run {run.config.name!r} is up with settings that clash with {origin}: {'; '.join(clashes)}. Start it "
            "with the same settings, or stop it and let the trainer start it"
        )


def running_config(run: Run) -> dict[str, Any]:
    """Return the config that the run was last started with, overrides included, as JSON values."""
    return run._bridge.run(Checkpoint(run._inner._store.client, None, "config").read_hash()) or {}


def _is_up(config: Config) -> bool:
    """Return whether a stack has the run's folder, or services that no stack of this machine started have its Redis."""
    if (is_up := in_use(config.dir)) or config.redis == "embedded":
        return is_up
    with suppress(InputError), connect(config, timeout=1) as run:
        processes = {(process["role"], process["host"]) for process in run.status()["processes"]}
        # The heartbeats of a stack that was killed a moment ago are still there.
        return ("supervisor", socket.gethostname()) not in processes and "scheduler" in dict(processes)
    return False


def _differences(config: Mapping[str, Any], settings: Settings, origin: str) -> Iterator[tuple[str, Any, str]]:
    """Yield the key, the value and a description of each setting that a config, or a task set in it, has otherwise."""
    for key, wanted in _for_each_set(config, settings):
        places = [key]
        if key.startswith("sampling."):
            stages = [f"stages.{index}" for index in range(len(config.get("stages", ())))]
            places += [f"{section}.{key}" for section in (*stages, *_task_sets(config))]
        for place in places:
            # A run's copy of its config hides what is named like a secret, as `bos_token` is.
            if (value := _at(config, place)) not in (_UNSET, HIDDEN, wanted):
                yield place, value, f"{place} is {json.dumps(value)}, and {origin} needs {json.dumps(wanted)}"


def _for_each_set(config: Mapping[str, Any], settings: Settings) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key.startswith("tasks."):
            yield from ((each + key.removeprefix("tasks"), value) for each in _task_sets(config))
        else:
            yield key, value


def _task_sets(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted key of each training set. The only one of a list has no index, as the file may have no list."""
    stages = [(f"stages.{index}.", stage) for index, stage in enumerate(config.get("stages", ()))]
    for prefix, stage in stages or [("", config)]:
        count = len(stage.get("tasks", ()))
        yield from (f"{prefix}tasks" + (f".{index}" if count > 1 else "") for index in range(count))


def _at(node: Any, key: str) -> Any:
    for name in key.split("."):
        if isinstance(node, list) and not name.isdigit():
            node = node[0]
        node = node[int(name)] if isinstance(node, list) else (node or {}).get(name, _UNSET)
        if node is _UNSET:
            break
    return node


def _as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
