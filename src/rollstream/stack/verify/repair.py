"""Repairs a stopped run's folder. What it replaces or removes is kept under `damaged` there.

The steps are in an order that makes a repair safe to kill and repeat: after each, either the damage is still there to
find, or the ledger counts its tasks as lost, so that the run cannot end as done.

1. The embedded server's files are cut back to what loads.
2. Records that are in no file are taken from Redis. Failing that, the archive is cut back to before them.
3. Redis is restored if it is behind the archive, and the checkpoint files are written from it.
4. Damaged groups are taken from Redis, or journalled as lost. Only then are their files replaced.
5. The feeder's checkpoint is rebuilt if need be, and its batches that have lost tasks are submitted again.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError
from rollstream.producers.replay import FeederReplay
from rollstream.stack.folder import in_use, locked
from rollstream.stack.supervision.runtime import runtime_dir
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.stack.verify import archive_files, checks
from rollstream.stack.verify.aside import Aside
from rollstream.stack.verify.groups import repair_groups
from rollstream.stack.verify.report import Damage, VerifyReport
from rollstream.stack.verify.server import start_server
from rollstream.store import Store
from rollstream.store.keys import Key
from rollstream.store.log.archive import Archive, Gap, encode_records, end_of, first_file
from rollstream.store.log.streams import Mark
from rollstream.store.recovery.checkpoints import FILES, Checkpoint
from rollstream.store.recovery.losses import MissingTasks
from rollstream.store.recovery.restore import restore_if_needed
from rollstream.store.recovery.resume import check_folder, check_identity, require_run, resume
from rollstream.util.files import atomic
from rollstream.util.formatting import counted
from rollstream.wire.journal import Submitted

_EXTERNAL_RETRY_TIMEOUT = 5.0


async def repair(config: Config, *, go_back: bool = False) -> VerifyReport:
    """Repair the run, which must be stopped, and return what was done and what is still damaged.

    With `go_back`, the run goes back to before a missing archive file even if its records are known.
    """
    require_run(config)
    if in_use(config.dir):
        raise InputError(f"run {config.name!r} is up: stop it before a repair. Without `--repair`, verify works now")
    async with locked(config.dir):
        return await _Repair(config, go_back).run()


class _Repair:
    """One repair of a locked folder."""

    def __init__(self, config: Config, go_back: bool) -> None:
        self._go_back = go_back
        self._config, self._aside, self._report = config, Aside(config.dir), VerifyReport()

    async def run(self) -> VerifyReport:
        report = self._report
        while True:
            async with AsyncExitStack() as exits:
                store = await self._connect(exits)
                if not (gap := await self._repair_records(store)):
                    await self._repair_checkpoints(store)
                    await self._repair_files(store)
                    await self._repair_feeder(store)
                    break
                redis_is_past = (await store.log.archived()).position > gap.start.position
                if redis_is_past and self._config.redis != "embedded":
                    raise RollstreamError(
                        f"{gap.what}, and Redis no longer has its records. Put the file back. Or, to take the run back "
                        "to before it, repair and resume with an empty Redis, as with `redis=embedded`"
                    )
            self._cut_back(gap, redis_is_past)
        if self._aside.folder.exists():
            report.actions.append(f"All that was replaced or removed is in {self._aside.folder}.")
        return report

    async def _connect(self, exits: AsyncExitStack) -> Store:
        """Return a store on the run's Redis, after refusing a run that is up or a folder of another run."""
        config = self._config
        if config.redis == "embedded":
            runtime = exits.enter_context(runtime_dir(config.dir))
            # The socket is not the one that clients know, so nothing else writes during the repair.
            data, socket, supervisor = (
                config.dir / "redis",
                runtime / "repair.sock",
                partial(Supervisor, config.dir, runtime),
            )
            store, found = await start_server(config.name, data, socket, supervisor, self._aside, exits)
            self._report.repaired += [Damage("redis", message) for message in found]
            if found:
                self._report.actions.append(
                    "Kept what can be loaded of the embedded Redis's files. If a script or `rollstream submit` sent "
                    "batches shortly before the run stopped, send them again: those that the run has are recognised."
                )
        else:
            store = Store(config.redis, config.name, _EXTERNAL_RETRY_TIMEOUT)
            exits.push_async_callback(store.close)
            await check_folder(store, config)  # The run that is up may be the one of which this folder is a copy.
            if await store.client.counter("format") and (alive := await store.registry.processes()):
                names = ", ".join(process.name for process in alive)
                raise InputError(f"run {config.name!r} is up ({names}): stop it, wait a few seconds, and repair again")
        await check_identity(store, config)
        return store

    async def _repair_records(self, store: Store) -> Gap | None:
        """Take from Redis the records that no file has. Returns the first gap that it lacks too."""
        archive = Archive(self._config.dir)
        gaps = await asyncio.to_thread(_gaps, archive)
        if self._go_back:
            missing = [start for start in archive.starts() if not archive.paths(start)[0].exists()]
            gaps += [Gap(start, None, f"the archive lacks the file {archive.paths(start)[0]}") for start in missing]
            gaps.sort(key=lambda gap: gap.start)
        for gap in filter(None, (*gaps, await checks.lost_tail(store, archive))):
            self._report.repaired.append(archive_files.describe_gap(gap))
            start, end = gap.start.position, (gap.end or await store.log.archived()).position
            records = await store.log.records(start, end - start, whole=True) if end > start else []
            if self._go_back or not records or [records[0].position, records[-1].position] != [start + 1, end]:
                return gap
            # With its copy in place, the file counts as one whose groups are damaged.
            mark = gap.start
            while part := first_file(records[mark.position - start :]):
                self._aside.move(copy := archive.paths(mark)[1])
                with atomic(copy) as file:
                    file.write(encode_records(part))
                mark = end_of(mark, part)
        return None

    def _cut_back(self, gap: Gap, with_redis: bool) -> None:
        """Set aside all that follows a gap. The last files go first, so that a repair that is killed finds it again."""
        config, archive = self._config, Archive(self._config.dir)
        later = (part for part in archive.survey() if not isinstance(part, Gap) and part.start >= gap.start)
        batches = [r.batch for part in later for r in part.records if isinstance(r, Submitted) and not r.rows]
        if with_redis:
            self._aside.move(config.dir / "redis")
        for start in reversed([start for start in archive.starts() if start >= min(gap.start, gap.end or gap.start)]):
            for path in archive.paths(start):
                self._aside.move(path)
        self._report.actions.append(
            f"Took the run back to step {archive.end().step}, since the archive lacks what came next. Batches "
            "that a script or `rollstream submit` sent after that must be sent again."
            + (f" The later files name {', '.join(map(repr, batches))}." if batches else "")
        )

    async def _repair_checkpoints(self, store: Store) -> None:
        """Bring Redis up to the archive, and make each checkpoint's file and hash agree."""
        config, report = self._config, self._report
        damaged = checks.damaged_checkpoints(config)
        report.repaired += damaged.values()
        await restore_if_needed(store, config, Archive(config.dir), despite_damage=True)
        report.repaired += await checks.missing_checkpoints(config, store, live=False)
        for path in damaged:
            self._aside.move(path)
        for name in FILES:
            await Checkpoint(store.client, config.dir, name).load()
        if not (config.dir / FILES["config"]).exists():
            report.actions.append(f"Nothing had a copy of {FILES['config']}, so this config is taken to be the run's.")
        await resume(store, config, owns_folder=True, despite_damage=True)

    async def _repair_files(self, store: Store) -> None:
        config, report = self._config, self._report
        found = await asyncio.to_thread(_damaged_files, Archive(config.dir), report)
        if found:
            report.actions += await repair_groups(config, store, found, self._aside)

    async def _repair_feeder(self, store: Store) -> None:
        """Take the checkpoints back to the archive's end, and queue the lost tasks of the config's files."""
        config, report = self._config, self._report
        wrong = await checks.disagreeing_checkpoints(config, store)
        if damage := wrong.get("trainer"):
            report.repaired.append(damage)
            self._aside.move(config.dir / FILES["trainer"])
            await store.client.call("DEL", store.client.key(Key.CHECKPOINT_TRAINER))
            step = (await store.log.head()).step
            report.actions.append(f"Restart the trainer from a checkpoint of step {step} or earlier.")
        unfed: list[MissingTasks] = []
        try:
            async with FeederReplay(config, store) as replay:
                if damage := wrong.get("explorer"):
                    self._aside.copy(config.dir / FILES["explorer"])
                    state = await replay.rebuild_checkpoint()
                    report.repaired.append(damage)
                    report.actions.append(f"The feeder goes on after its batch number {state.latest_iteration:,}.")
                unfed, _ = await checks.sort_missing(config, store, with_open=True)
                await replay.submit_again([one.batch for one in unfed])
        except InputError as error:
            report.damage.append(Damage("feeder", f"the lost tasks cannot be read from the config's files: {error}"))
        left, named = await checks.sort_missing(config, store, with_open=True)
        report.missing = left + named
        if queued := sum(one.count for one in unfed) - sum(one.count for one in left):
            report.actions.append(f"Queued {counted(queued, 'lost task')} again: start the run to generate them.")


def _gaps(archive: Archive) -> list[Gap]:
    return [part for part in archive.survey() if isinstance(part, Gap)]


def _damaged_files(archive: Archive, report: VerifyReport) -> list[Mark]:
    """Add the damage of each archive file to what the report lists as repaired, and return where those files start."""
    starts = set()
    for part, found in archive_files.scan(archive, report):
        report.repaired += found
        starts.add(part.start)
    return sorted(starts)
