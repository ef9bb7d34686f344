"""The checks of the checkpoint files, and of the folder against what Redis has."""

from pathlib import Path

from rollstream.config import Config
from rollstream.errors import DamagedError
from rollstream.producers.checkpoint import FeederState
from rollstream.stack.verify.report import Damage
from rollstream.store import Store
from rollstream.store.log.archive import Archive, Gap
from rollstream.store.recovery.checkpoints import FILES, Checkpoint, read_file
from rollstream.store.recovery.losses import MissingTasks, check_feeder, missing_tasks
from rollstream.util.formatting import counted
from rollstream.wire.batch_ids import training_batch_id


def damaged_checkpoints(config: Config) -> dict[Path, Damage]:
    """Return the checkpoint files that cannot be read."""
    found = {}
    for name, file in FILES.items():
        try:
            read_file(config.dir / file, name)
        except DamagedError as error:
            found[config.dir / file] = Damage("checkpoint", error.what)
    return found


async def missing_checkpoints(config: Config, store: Store, *, live: bool) -> list[Damage]:
    """Return the checkpoint files that should exist and do not. A `live` run writes some a moment after Redis."""
    expected = {name for name in FILES if not live and await Checkpoint(store.client, None, name).read_hash()}
    if (await store.log.head()).position:
        expected.add("config")
    paths = [config.dir / FILES[name] for name in sorted(expected - {"server"})]
    return [Damage("checkpoint", f"{path} is missing") for path in paths if not path.exists()]


async def lost_tail(store: Store, archive: Archive) -> Gap | None:
    """Return the part of the log that Redis counts as archived, and that lies past the archive's last file."""
    archived = await store.log.archived()
    try:
        end = archive.end()
    except DamagedError:
        return None
    return Gap(end, archived, f"the archive lacks the file {archive.paths(end)[0]}") if archived > end else None


async def disagreeing_checkpoints(config: Config, store: Store) -> dict[str, Damage]:
    """Return the checkpoints that disagree with what the run has, by name."""
    found = {}
    try:
        await check_feeder(store, config)
    except DamagedError as error:
        found["explorer"] = Damage("feeder", error.what)
    saved = (await Checkpoint(store.client, None, "trainer").read_hash() or {}).get("latest_iteration", 0)
    if saved > (last := (await store.log.head()).step):
        what = f"the archive has lost its last files: it ends at step {last}, and the trainer has saved step {saved}"
        found["trainer"] = Damage("checkpoint", f"{what} in {config.dir / FILES['trainer']}")
    return found


async def sort_missing(
    config: Config, store: Store, *, with_open: bool
) -> tuple[list[MissingTasks], list[MissingTasks]]:
    """Return the lost tasks that a repair can take from the config's files, and those that it cannot.

    The feeder submits its open batches again by itself. Only `with_open` are the training batches among them listed.
    """
    state = FeederState.of(await Checkpoint(store.client, None, "explorer").read_hash(), config.dir)
    still_open = {batch.id for batch in state.open}
    fed = {training_batch_id(number) for number in range(1, state.latest_iteration + 1)}
    missing = [
        one for one in await missing_tasks(store) if one.batch not in still_open or (with_open and one.batch in fed)
    ]
    return [one for one in missing if one.batch in fed], [one for one in missing if one.batch not in fed]


def describe_unfed(batches: list[MissingTasks]) -> Damage:
    tasks, names = sum(one.count for one in batches), ", ".join(one.batch for one in batches)
    return Damage("feeder", f"{counted(tasks, 'lost task')} of the config's files are not queued again: {names}")
