"""Forks a run: makes the folder of a new one that goes on after one of its steps.

The child's archive is the parent's, as far as the step and its evals reach, and then a `Rewound` record. Archive files
never change, so they are hard links where the disk allows. The child has no Redis yet, and its first start restores one
from that archive. Nothing is written to the parent.
"""

import asyncio
import json
import os
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rollstream.config import Config
from rollstream.errors import DamagedError, InputError, UnavailableError
from rollstream.producers.checkpoint import FeederState
from rollstream.producers.curriculum.rewinding import MAPPING_KEYS, SetProgress
from rollstream.producers.feeder import check_selectors
from rollstream.producers.replay import FeederReplay
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.store.log.archive import Archive, first_file
from rollstream.store.log.streams import Mark
from rollstream.store.recovery.checkpoints import FILES, Checkpoint, read_file, write_file
from rollstream.store.recovery.config_changes import all_differences, public_copy
from rollstream.store.recovery.model_folders import is_same
from rollstream.store.recovery.reader_state import ReaderState
from rollstream.store.recovery.reading import reading_of
from rollstream.store.recovery.resume import require_run
from rollstream.store.recovery.rewind import JournalLedger, is_submitted
from rollstream.util import formats
from rollstream.util.files import sync
from rollstream.wire.journal import Outcome, Parent, Published, Record


@dataclass
class Fork:
    """What a fork has made."""

    changes: list[str] = field(default_factory=list)
    """Each setting that differs from what the parent last ran with, which may include overrides."""
    stage: int = 0
    sets: list[SetProgress] = field(default_factory=list)
    submitted: int | None = None
    """How many tasks that came through `submit` are used, or None if the parent had no such batch."""
    trained: int | None = None
    """The last step that the parent's trainer has acknowledged or saved, or None if it has no trainer."""
    linked: int = 0
    """The bytes of archive files that the child shares with its parent."""
    copied: int = 0
    weights_step: int | None = None
    """The step of the weights that the child's engines start with, or None if they wait for its trainer's."""


def parent_in(folder: Path, config: Config) -> Config:
    """Return `config` as that of the run in `folder`, which may have been started under another name."""
    if not (stored := read_file(folder / FILES["config"], "config")):
        raise InputError(f"there is no run in {folder}")
    # The stored config has the URL at which the services reached the embedded server.
    redis = "embedded" if (folder / "redis").is_dir() else config.redis
    return config.model_copy(update={"name": stored["name"], "dir": folder.resolve(), "redis": redis})


async def fork(parent: Config, child: Config, step: int) -> Fork:
    """Make the folder of `child`, which goes on after `step` of `parent`. It appears whole, or not at all."""
    try:
        require_run(parent)
    except InputError as error:
        raise InputError(f"{error}. If it was started with another `name` or `dir`, add `--from FOLDER`") from None
    if child.name == parent.name:
        raise InputError(f"the fork needs another name than its parent's, {parent.name!r}: add name=NAME")
    if child.dir.is_relative_to(parent.dir):
        raise InputError(f"{child.dir} is within the parent's folder, and would be lost with it: add dir=FOLDER")
    if child.dir.exists() and not (child.dir.is_dir() and not any(child.dir.iterdir())):
        raise InputError(f"{child.dir} exists already: give the fork another `name` or `dir`")
    check_selectors(child)
    draft = child.dir.with_name(f".{child.dir.name}.{secrets.token_hex(4)}.tmp")
    try:
        async with open_run(parent) as run:
            made = await _Forking(run, parent, child, step, draft).run()
        draft.rename(child.dir)
        sync(child.dir.parent)
    except OSError as error:
        raise UnavailableError(f"cannot make {child.dir}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return made


class _Forking:
    """Fills the folder `draft` with the child's files."""

    def __init__(self, run: OpenRun, parent: Config, child: Config, step: int, draft: Path) -> None:
        self._run, self._parent, self._child, self._step, self._draft = run, parent, child, step, draft
        self._archive, self._made = Archive(draft), Fork()

    async def run(self) -> Fork:
        store, history, step = self._run.store, self._run.history, self._step
        stored = await Checkpoint(store.client, None, "config").read_hash() or public_copy(self._parent)
        feeder = await Checkpoint(store.client, None, "explorer").read_hash() or {}
        end = await self._share_archive(await self._last_needed_position())
        await (ledger := JournalLedger()).catch_up(history, until=end.position)

        parent = Parent(self._parent.name, store.id, str(self._parent.dir), _mappings(stored))
        rewound = ledger.plan(step, feeder, parent)
        rewound.position, rewound.time = end.position + 1, time.time()
        ledger.add(rewound)
        end = self._archive.write(end, [rewound], {}).end
        if publication := await asyncio.to_thread(self._carry_weights, ledger, stored):
            publication.position, publication.time = end.position + 1, time.time()
            self._archive.write(end, [publication], {})

        # The feeder does this again when it starts, with the files as they are then. Here it refuses bad ones early.
        async with FeederReplay(self._child.model_copy(update={"dir": self._draft}), store) as replay:
            self._made.stage, self._made.sets = await replay.start_at_rewind(ledger, history)
        self._write_checkpoints(ledger, stored, feeder, has_weights=bool(publication and publication.transport))

        self._made.changes = all_differences(stored, self._child)
        if submitted := [batch for batch in ledger.batches.values() if is_submitted(batch, feeder)]:
            self._made.submitted = sum(batch.size for batch in submitted)
        if stored["training"]:
            saved = await Checkpoint(store.client, None, "trainer").read_hash() or {}
            self._made.trained = max((await store.ledger()).acked, saved.get("latest_iteration", 0))
        return self._made

    async def _last_needed_position(self) -> int:
        """Return the position of the last record that the child needs of the parent's journal."""
        await (ledger := JournalLedger()).catch_up(self._run.history)
        lineage, step = ledger.lineage, self._step
        if not 0 <= step <= len(lineage.steps):
            reached = f"steps 1 to {len(lineage.steps)}" if lineage.steps else "no step yet"
            raise InputError(f"run {self._parent.name!r} has {reached}, so it cannot be forked at step {step}")
        needed: list[Record] = [*lineage.steps[step - 1 : step], *self._kept_publications(ledger)]
        needed += [end for batch in ledger.kept_evals(step, is_fork=True) for end in batch.outcomes.values()]
        # A file from which a repair has taken groups is sound only with the later record of that.
        return max((ledger.last_loss, *(record.position for record in needed)))

    def _kept_publications(self, ledger: JournalLedger) -> list[Published]:
        published = ledger.lineage.publications.values()
        return [one for one in published if one.step <= self._step and not ledger.lineage.is_superseded(one)]

    async def _share_archive(self, position: int) -> Mark:
        """Give the child the parent's log up to at least `position`, and return where it ends."""
        theirs, history, end = Archive(self._parent.dir), self._run.history, Mark()
        for folder in self._archive.paths(end):
            folder.parent.mkdir(parents=True)
        while end.position < position and (segment := theirs.at(end)):
            if segment.damage:
                raise DamagedError(segment.damage)
            segment.check_size()
            if await asyncio.to_thread(_link_or_copy, segment.path, self._archive.paths(end)[0]):
                self._made.linked += segment.size
            else:
                self._made.copied += segment.size
            with suppress(FileNotFoundError):  # The child's first start writes any copy that is missing.
                _link_or_copy(segment.copy, self._archive.paths(end)[1])
            end = segment.end
        while end.position < position:  # The rest is only in the parent's Redis.
            records = first_file((await history.records(end.position, whole=True))[: position - end.position])
            kept = [record for record in records if isinstance(record, Outcome) and record.size]
            groups = zip(kept, await history.payloads(kept), strict=True)
            segment = self._archive.write(end, records, {outcome.position: bytes(group) for outcome, group in groups})
            self._made.copied, end = self._made.copied + segment.size, segment.end
        for folder in self._archive.paths(end):
            sync(folder.parent)
        return end

    def _carry_weights(self, ledger: JournalLedger, stored: Mapping[str, Any]) -> Published | None:
        """Give the child the parent's weights of the step if those are still there, and return their publication."""
        if not (kept := self._kept_publications(ledger)):
            self._made.weights_step = 0
            return None
        last, training, now = kept[-1], self._child.training, public_copy(self._child)
        is_whole = last.kind != "delta" and last.engines is None and last.version not in ledger.refused
        is_adapter = bool(training and training.weights == "adapter")
        fits = is_same("model", stored, now) and is_adapter == (last.kind == "adapter")
        if not (is_whole and (last.transport is None or (last.transport == "folder" and fits))):
            return None
        if last.transport:
            source, target = (folder / "weights" / last.name for folder in (self._parent.dir, self._draft))
            try:
                shutil.copytree(source, target, copy_function=_link_or_copy)
                # A parent that is up may prune the files meanwhile, and then the copy may lack some.
                is_whole = sorted(os.listdir(source)) == sorted(os.listdir(target))
            except (FileNotFoundError, shutil.Error):
                is_whole = False
            if not is_whole:
                shutil.rmtree(target, ignore_errors=True)
                return None
        self._made.weights_step = last.step
        return msgspec.structs.replace(last, version=max(ledger.lineage.publications) + 1)

    def _write_checkpoints(
        self, ledger: JournalLedger, stored: Mapping[str, Any], feeder: Mapping[str, Any], has_weights: bool
    ) -> None:
        identity = {"run_id": secrets.token_hex(6), "reading": reading_of(stored), "copy_id": ""}
        identity |= {"is_new_fork": True, "has_weights": has_weights}
        write_file(self._draft / FILES["config"], "config", public_copy(self._child) | identity)
        sealed_at = ledger.lineage.steps[-1].time if self._step else None
        state = ReaderState(formats.READER_STATE.version, self._step, sealed_at)
        write_file(self._draft / FILES["trainer"], "trainer", state.as_checkpoint())
        if feeder:
            # This state lacks the rewind, so the feeder works its own out from the journal.
            explorer = FeederState(latest_iteration=ledger.last_fed() if feeder.get("latest_iteration") else 0)
            write_file(self._draft / FILES["explorer"], "explorer", msgspec.to_builtins(explorer))


def _link_or_copy(source: str | Path, target: str | Path) -> bool:
    """Make a hard link, or a copy where the disk allows none. Returns whether it is a link."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(Path(target))
        return False
    return True


def _mappings(stored: Mapping[str, Any]) -> list[str]:
    """Return `Parent.task_sets` for a run with this `config` checkpoint."""
    stages: Sequence[Mapping[str, Any]] = [stored, *stored.get("stages", ())]
    sets = (taskset for stage in stages for taskset in stage["tasks"])
    return sorted({json.dumps({key: taskset[key] for key in MAPPING_KEYS}) for taskset in sets})
