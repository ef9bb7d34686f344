"""Moves a stopped run into `earlier/N` in its own folder.

The folder itself stays, since it may be a mount point, a symlink's target or the user's project. The steps make a kill
at any moment safe:

1. A draft of the new folder gets the old run's config, and a copy of its keys if they are in an external Redis. Nothing
   else has changed yet, so a draft without a plan is thrown away.
2. The plan is written into the draft. From then on the run's folder opens for nothing but a start, which goes on here.
3. The keys are deleted in one command. If a later start still finds them, it begins again at 1.
4. The files are moved, and the draft is renamed to `earlier/N`.
"""

import asyncio
import logging
import os
import shlex
import shutil
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from rollstream.cluster.address import address_file
from rollstream.cluster.identity import read_stamp, write_stamp
from rollstream.config import Config
from rollstream.errors import DamagedError, InputError, RollstreamError
from rollstream.stack.folder import in_use, locked
from rollstream.stack.fresh import external_redis
from rollstream.stack.fresh.actors import kill_actors
from rollstream.stack.fresh.files import files_to_move
from rollstream.stack.fresh.settings import CONFIG_FILE, write_config
from rollstream.stack.supervision.runtime import runtime_dir
from rollstream.store import Store
from rollstream.store.recovery.checkpoints import FILES, read_file
from rollstream.store.recovery.config_changes import public_copy
from rollstream.store.recovery.resume import MOVE_PLAN, has_run, was_interrupted
from rollstream.util import formats
from rollstream.util.files import atomic, sync
from rollstream.util.logs import printable

log = logging.getLogger(__name__)

_RETRY_TIMEOUT = 5.0


class _MovePlan(msgspec.Struct):
    """What is left to do once the draft is ready."""

    name: str
    """The old run's name."""
    paths: list[str]
    """The files and folders to move, relative to the run's folder."""
    is_shared: bool
    """Whether the folder has files of the user's, which stay."""
    copied_id: str | None
    """The id of the run whose keys the draft has a copy of, and which are to be deleted from the external Redis."""
    format: int = formats.MOVE_PLAN.version


def as_new(config: Config) -> Config:
    """Return the config with a folder that has no run, for the checks that a new run must pass."""
    return config.model_copy(update={"dir": config.dir / MOVE_PLAN.parent / "none"})


async def set_aside(config: Config) -> Path | None:
    """Set aside the run in the config's folder, and return where it went, or None if there was none.

    Raises InputError, with nothing moved, if that run is up or the config's Redis has another run of its name.
    """
    folder = config.dir
    for used in (folder, *folder.glob("evals/*")):
        if await asyncio.to_thread(in_use, used):
            raise InputError(f"{used} is in use by a run that is up: stop it before a fresh start")
    async with locked(folder), AsyncExitStack() as exits:
        runtime = exits.enter_context(runtime_dir(folder))  # This ends the processes that a killed stack has left.
        plan = _read_plan(folder)
        saved = _saved_config(folder)
        store = None
        if config.redis != "embedded":
            store = Store(config.redis, plan.name if plan else saved.get("name", config.name), _RETRY_TIMEOUT)
            exits.push_async_callback(store.close)
        try:
            if not plan or (store and plan.copied_id and await store.current_id() == plan.copied_id):
                plan = await _prepare(config, saved, store, runtime)
            if not plan:
                return None
            target = await asyncio.to_thread(_move, folder, plan)
        except OSError as error:
            raise RollstreamError(f"cannot set the run in {folder} aside: {error}") from None
        address_file(config).unlink(missing_ok=True)
    log.warning("%s", printable(_announcement(folder, target, plan)))
    return target


def _read_plan(folder: Path) -> _MovePlan | None:
    if not was_interrupted(folder):
        return None
    plan = msgspec.json.decode((folder / MOVE_PLAN).read_bytes(), type=_MovePlan)
    formats.MOVE_PLAN.check(plan.format, folder / MOVE_PLAN)
    return plan


def _saved_config(folder: Path) -> dict[str, Any]:
    """Return the folder's `config` checkpoint, which is empty if it is missing or damaged."""
    with suppress(DamagedError):
        return read_file(folder / FILES["config"], "config") or {}
    return {}


async def _prepare(config: Config, saved: dict[str, Any], store: Store | None, runtime: Path) -> _MovePlan | None:
    """Make the draft and its plan, and delete the old run's keys. Returns None if there is no old run."""
    folder, draft = config.dir, (config.dir / MOVE_PLAN).parent
    in_redis = await external_redis.stopped_run(store, config, saved) if store else None
    if in_redis is None and not has_run(folder):
        return None
    saved = saved or in_redis or public_copy(config)
    paths, is_shared = files_to_move(config, saved)
    stamp = read_stamp(folder)
    assert stamp is not None  # Locking the folder has stamped it.
    if config.ray != "local" and saved["ray"] != "local" and "run_id" in saved:
        # The stamp has the id of a copy that was never resumed, whose saved config is still the original's.
        await kill_actors(config, saved["name"], saved["run_id"] + stamp.copy_id)

    (folder / MOVE_PLAN).unlink(missing_ok=True)
    shutil.rmtree(draft, ignore_errors=True)
    copied_id = await store.current_id() if store and in_redis is not None else None
    try:
        write_stamp(draft, stamp.copy_id, torn=stamp.torn)
        if store and copied_id:
            await external_redis.copy_keys(store, draft, runtime)
        write_config(draft, saved, config)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    plan = _MovePlan(saved["name"], paths, is_shared, copied_id)
    with atomic(folder / MOVE_PLAN) as file:
        file.write(msgspec.json.encode(plan))
    for parent in (draft.parent, folder):
        sync(parent)
    if store and copied_id:
        await external_redis.delete_keys(store)
    return plan


def _move(folder: Path, plan: _MovePlan) -> Path:
    """Move whatever the plan lists and is still in place, and give the draft its name."""
    draft = (folder / MOVE_PLAN).parent
    moved = []
    for path in plan.paths:
        if os.path.lexists(source := folder / path):
            target = draft / path
            # The draft has its own `run.yaml`, and may have its own `redis`.
            target = target.with_name(f"{target.name}.before") if os.path.lexists(target) else target
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                _relink(source, source.resolve())
            source.rename(target)
            moved += [source.parent, target.parent]
    for changed in set(moved):
        sync(changed)
    write_stamp(folder)
    numbers = [int(path.name) for path in draft.parent.iterdir() if path.name.isdecimal()]
    target = draft.rename(draft.with_name(str(max(numbers, default=0) + 1)))
    sync(target.parent)
    (target / MOVE_PLAN.name).unlink()
    return target


def _relink(link: Path, destination: Path) -> None:
    """Make a relative link to somewhere outside its folder absolute, so that it survives a move."""
    if not link.readlink().is_absolute() and not destination.is_relative_to(link.parent):
        (draft := link.with_name(f".{link.name}.tmp")).unlink(missing_ok=True)
        draft.symlink_to(destination)
        draft.replace(link)


def _announcement(folder: Path, target: Path, plan: _MovePlan) -> str:
    words = ["rollstream", "status", str(target / CONFIG_FILE)]
    if os.environ.get("ROLLSTREAM_OVERRIDES"):  # Those would point the command at the new run.
        words = ["ROLLSTREAM_OVERRIDES=", *words]
    stayed = f" Your own files, and any trainer's checkpoint among them, stay in {folder}." if plan.is_shared else ""
    return f"The old run {plan.name!r} is now in {target}.{stayed} To open it: {shlex.join(words)}"
