"""Opens a run with its config: checks that folder, Redis and config are of one run, and restores Redis if need be."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollstream.cluster.identity import detach, is_copy, read_stamp, write_stamp
from rollstream.config import Config
from rollstream.errors import DamagedError, FormatError, InputError
from rollstream.store.keys import Key
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import FILES, Checkpoint, read_file
from rollstream.store.recovery.config_changes import differences, public_copy
from rollstream.store.recovery.hint import resume_hint
from rollstream.store.recovery.losses import check_feeder
from rollstream.store.recovery.model_folders import fingerprints
from rollstream.store.recovery.reading import reading_of
from rollstream.store.recovery.restore import matches_journal, restore_if_needed
from rollstream.store.store import Store

EARLIER = "earlier"
"""The folder, within a run's, into which a fresh start moves the old run."""
MOVE_PLAN = Path(EARLIER, ".moving", "plan.json")
"""The file that a run's folder has while a fresh start is moving the run out of it."""


async def resume(store: Store, config: Config, *, owns_folder: bool, despite_damage: bool = False) -> None:
    """Open the run, after refusing a folder, a Redis or a config that does not belong to it.

    Services that write the archive pass `owns_folder`. The others may run where the folder cannot be seen. Only a
    repair passes `despite_damage`.
    """
    check_not_moving(config)
    archive, client = Archive(config.dir), store.client
    checkpoint = Checkpoint(client, config.dir, "config")
    exists, position = await client.call("HMGET", client.key(Key.META), "format", "position")
    saved = await checkpoint.read_hash() if exists else None
    try:
        mirrored = checkpoint.read_mirror()
    except FormatError:
        if not saved:
            raise
        mirrored = None

    await check_identity(store, config)
    if owns_folder and not despite_damage:
        archive.check_files()
    if owns_folder and exists:
        try:
            await check_archive(store, archive)
        except InputError as error:
            # A fresh start takes over only the keys of a run that was in this folder.
            if not saved or saved["dir"] == str(config.dir) or config.redis == "embedded" or mirrored:
                raise InputError(f"{error}.\n{resume_hint(config, can_fork=False)}") from None
            raise
    if before := (saved if position else mirrored):
        ledger = await store.ledger() if position else None
        begun = bool(ledger.submitted if ledger else archive.end().position)
        generated = bool(ledger.scoring or any(ledger.samples.values())) if ledger else begun
        changes = differences(before, config, generated=generated) if begun else []
        if before.get("is_new_fork"):  # Its config may be edited until it starts, but not the model of its weights.
            of_model = ("engine.model", "engine.tokenizer")
            changes = [change for change in changes if change.startswith(of_model) and before["has_weights"]]
        if changes:
            raise InputError(
                f"run {config.name!r} cannot resume with a config that changes what its data means: "
                f"{'; '.join(changes)}. Change that back to resume.\n{resume_hint(config)}"
            )
    reading = reading_of(before or saved)

    has_folder = owns_folder or mirrored is not None
    copy_id = _claim_folder(config.dir, owns_folder) if has_folder else (saved or {}).get("copy_id", "")
    if has_folder and saved and not mirrored:
        await checkpoint.mirror()
    if has_folder and (mirrored or archive.end().position):
        await restore_if_needed(store, config, archive, despite_damage=despite_damage)
    await store.open(config)
    if saved and saved.get("copy_id", "") != copy_id:
        # The gateway's URL is the original's, and would send the copy's agents there.
        await client.call("DEL", client.key(Key.CHECKPOINT_SERVER))
        (config.dir / FILES["server"]).unlink(missing_ok=True)
    stored = public_copy(config)
    stored["fingerprints"] = await asyncio.to_thread(fingerprints, stored, before or saved, refresh=owns_folder)
    await Checkpoint(client, config.dir if has_folder else None, "config").save(
        stored | {"run_id": store.id, "reading": reading, "copy_id": copy_id}
    )
    store.copy_id = copy_id
    if owns_folder:
        for name in FILES:
            await Checkpoint(client, config.dir, name).load()
        if not despite_damage:
            await check_feeder(store, config)


def require_run(config: Config) -> None:
    """Raise InputError unless the config's folder has a run, and that run has the config's name."""
    check_not_moving(config)
    _own_checkpoint(config)
    if not has_run(config.dir):
        raise InputError(f"there is no run in {config.dir} yet: start it with `rollstream run`")


def has_run(folder: Path) -> bool:
    """Return whether a run has stored anything in the folder."""
    return any((folder / name).exists() for name in ("redis", FILES["config"])) or bool(Archive(folder).starts())


def was_interrupted(folder: Path) -> bool:
    """Return whether a fresh start has begun to move this folder's run, and has not finished."""
    return (folder / MOVE_PLAN).exists()


def check_not_moving(config: Config) -> None:
    """Raise InputError if some of the run's files may have been moved by a fresh start, and others not yet."""
    if was_interrupted(config.dir):
        raise InputError(
            f"the run in {config.dir} is being set aside. If that was interrupted, `rollstream run` or `up` finishes it"
        )


def _own_checkpoint(config: Config) -> dict[str, Any] | None:
    """Return the folder's `config` checkpoint if it can be read. Raises InputError if it is another run's."""
    mirrored = None
    with suppress(FormatError):
        mirrored = read_file(config.dir / FILES["config"], "config")
    if mirrored and mirrored.get("name") != config.name:
        raise InputError(f"{config.dir} is the folder of run {mirrored.get('name')!r}: give {config.name!r} its own")
    return mirrored


async def check_identity(store: Store, config: Config) -> None:
    """Raise InputError if the config's folder and its Redis belong to different runs."""
    exists, run_id, position = await store.client.call("HMGET", store.client.key(Key.META), "format", "id", "position")
    try:
        mirrored = _own_checkpoint(config)
    except InputError as error:
        raise InputError(f"{error}.\n{resume_hint(config)}") from None
    if mirrored and exists and position and mirrored.get("run_id") != run_id.decode():
        raise InputError(
            f"{config.dir} is the folder of another run than the {config.name!r} that this Redis has: "
            "set `dir` to that run's folder, or `redis` to this folder's Redis.\n"
            + resume_hint(config, overrides=["redis=embedded"])
        )
    await check_folder(store, config)


def _claim_folder(folder: Path, owns_folder: bool) -> str:
    """Make the folder's files its own, if they were copied or have no stamp yet, and return its `copy_id`."""
    try:
        detach(folder)
        if not (stamp := read_stamp(folder)) and owns_folder:
            write_stamp(folder)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the run's folder: {error.strerror}") from None
    return stamp.copy_id if stamp else ""


async def check_folder(store: Store, config: Config) -> None:
    """Raise InputError if the config's folder is a copy, and the run in its external Redis is still the original's.

    A move to another disk makes a copy too. That one may go on, since its original is neither running nor there.
    """
    if config.redis == "embedded" or not (stamp := read_stamp(config.dir)):
        return
    saved = await Checkpoint(store.client, None, "config").read_hash()
    if not saved or (stamp.copy_id == saved.get("copy_id", "") and not is_copy(config.dir)):
        return
    original = Path(saved["dir"])
    theirs = read_stamp(original) if original != config.dir else None
    is_there = theirs and theirs.copy_id == saved.get("copy_id", "") and not is_copy(original)
    if is_there or await store.registry.processes():
        raise InputError(
            f"{config.dir} is a copy, and run {config.name!r} in this Redis belongs to {original}, which is still "
            f"{'there' if is_there else 'running'}: give the copy a Redis of its own, as with `redis=embedded`"
        )


async def view(store: Store, config: Config) -> str | None:
    """Open a private copy of the run's Redis, with all that the folder has. Nothing is written to the folder.

    Returns the error with which a resume would refuse the folder as damaged, if it would.
    """
    archive = Archive(config.dir)
    if archive.starts():
        await restore_if_needed(store, config, archive, despite_damage=True)
    await store.open()
    try:
        archive.check_files()
        # Reading all records is slow, so it is left for a run that would be called done, or whose restore met a gap.
        ledger = await store.ledger()
        if (ledger.ended and not ledger.pending) or archive.end().position > ledger.position:
            archive.check_all_files()
        await check_archive(store, archive)
        for name in FILES:
            if not await (checkpoint := Checkpoint(store.client, config.dir, name)).read_hash():
                checkpoint.read_mirror()
        await check_feeder(store, config)
    except (DamagedError, InputError) as error:
        return str(error)
    return None


async def check_archive(store: Store, archive: Archive) -> None:
    """Raise InputError unless this archive holds what Redis has recorded as archived."""
    if not (mark := await store.log.archived()).position:
        return
    segment = archive.find("position", mark.position)
    if not segment or segment.end != mark or not await matches_journal(store, segment):
        raise InputError(
            f"run {store.name!r} has archived {mark.offset:,} groups, and {archive.folder} does not hold them: "
            "set `dir` to the run's folder, or start a new run with another `name`. If files are lost, run "
            "`rollstream verify CONFIG --repair`"
        )
