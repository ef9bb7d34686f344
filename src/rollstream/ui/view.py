"""The dashboard's view of a run, which is kept up to date in the background."""

import asyncio
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from rollstream.cluster.address import read_address
from rollstream.config import Config
from rollstream.errors import FormatError, RollstreamError, UnavailableError
from rollstream.monitoring.scores import pass_reward_of
from rollstream.monitoring.status import RunStatus, status
from rollstream.stack.folder import in_use
from rollstream.stack.open_run import OpenRun
from rollstream.store.keys import Key
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.ui import rollouts
from rollstream.ui.index import curves, lists, search
from rollstream.ui.index.outcomes import MAX_NAMES, IndexFailedError, OutcomeIndex
from rollstream.ui.parent import ParentRun, add_in_parts, id_in_folder
from rollstream.ui.tokenizers import TokenizerLoader, engine_of_run
from rollstream.util.aio import race
from rollstream.util.logs import redact
from rollstream.wire import decode_group
from rollstream.wire.journal import Outcome
from rollstream.wire.media import Media

_POLL_INTERVAL = 0.5
_CATCH_UP_WAIT = 1.0
_OPENING = "the run is being opened"
_STOPPING = "the run is stopping"
_OTHER_TOKENIZER = "Token ids are shown, since this group is from before the fork, and of another tokenizer."


class View:
    """The data behind the dashboard's routes. While no run is open, each query raises UnavailableError."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._pass_reward = pass_reward_of(config)
        self._run: OpenRun | None = None
        self._closed = asyncio.Event()
        """Set when `_run` is closed."""
        self._run_id = ""
        self._saved_config: dict[str, Any] | None = None
        self._error: str | None = None
        self._was_stopping = False
        self._index, self._gap = OutcomeIndex(self._pass_reward), ""
        self._parent: ParentRun | None = None
        self._tokenizers = TokenizerLoader()
        self._images: dict[str, Media] = {}
        """The images of the group that was read last, by digest, since the page asks for each by itself."""

    async def watch(self, run: OpenRun) -> None:
        """Answer queries from this open run, and keep the index up to date, until another run takes its place."""
        has_failed = self._index.failed or (self._parent and self._parent.index.failed)
        if has_failed or run.store.id != self._run_id or (await run.store.log.head()).position < self._index.position:
            self._run_id, self._index, self._gap = run.store.id, OutcomeIndex(self._pass_reward), ""
            self._parent = None
        self._saved_config = await Checkpoint(run.store.client, None, "config").read_hash()
        self._run, self._closed, self._error = run, asyncio.Event(), None
        self._was_stopping &= not run.stopped
        try:
            await race(self._keep_indexing(run), self._keep_indexing_parent(run), self._until_replaced(run))
        finally:
            self._run = None
            self._closed.set()

    def set_unavailable(self, error: RollstreamError) -> None:
        """Record why the run cannot be opened, for the page to show."""
        self._error = redact(str(error))

    def unavailable(self, error: RollstreamError) -> dict[str, str]:
        """Return the `error` and the `state` to show for a query that has failed."""
        if isinstance(error, UnavailableError) and self._is_stopping():
            return {"error": _STOPPING, "state": "stopping"}
        return {"error": redact(str(error)), "state": "opening" if str(error) == _OPENING else "unreachable"}

    @property
    def _open_run(self) -> OpenRun:
        if self._run is None:
            raise UnavailableError(self._error or _OPENING)
        return self._run

    def _is_stopping(self) -> bool:
        """Return whether the run's stack is stopping, or has stopped and its embedded Redis is yet to be reopened."""
        with suppress(RollstreamError):
            address = read_address(self._config)
            if address.supervisor and in_use(self._config.dir):
                self._was_stopping = address.stopping
                return address.stopping
        is_there = id_in_folder(self._config.dir) == self._run_id
        return self._was_stopping and self._config.redis == "embedded" and is_there

    async def _until_replaced(self, run: OpenRun) -> None:
        """Wait until the folder or the Redis holds another run, or Redis has lost records that the index has."""
        in_folder, client = id_in_folder(self._config.dir), run.store.client
        while not self._index.failed and not (run.stopped and id_in_folder(self._config.dir) != in_folder):
            indexed = self._index.position
            run_id, position = await client.call("HMGET", client.key(Key.META), "id", "position")
            if (run_id or b"").decode() != run.store.id or int(position or 0) < indexed:
                return
            if not run.stopped:
                self._is_stopping()  # A short stop may fall between two of the page's requests.
                self._saved_config = await Checkpoint(client, None, "config").read_hash()
            await asyncio.sleep(_POLL_INTERVAL)

    async def _keep_indexing(self, run: OpenRun) -> None:
        while True:
            await self._catch_up(run)
            await asyncio.sleep(_POLL_INTERVAL)

    async def _catch_up(self, run: OpenRun) -> None:
        index = self._index
        try:
            async for records in run.history.replay(index.position):
                await add_in_parts(index, records)
        except IndexFailedError:
            raise
        except (UnavailableError, FormatError) as error:
            # Without the archive, the index goes on where Redis's part of the journal begins.
            kept = await run.store.log.records(index.position, 1)
            if not kept or kept[0].position > index.position + 1:
                self._gap = f"The charts lack {'a part' if index.position else 'the start'} of the run: {error}"
            await add_in_parts(index, kept)

    async def _keep_indexing_parent(self, run: OpenRun) -> None:
        while True:
            fork = next((rewound for rewound, _ in reversed(self._index.rewinds) if rewound.parent), None)
            if fork and fork.parent:
                if not self._parent or self._parent.fork_position != fork.position:
                    self._parent = ParentRun(fork.parent, fork.step, fork.position, self._pass_reward)
                await self._parent.catch_up(run.history)
            await asyncio.sleep(_POLL_INTERVAL)

    async def _current_index(self) -> OutcomeIndex:
        """Return the index, once it has the journal's latest record or a short wait is over."""
        run, index = self._open_run, self._index
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_WAIT):
                await self._catch_up(run)
        return index

    async def status(self) -> RunStatus:
        run, closed = self._open_run, self._closed

        async def until_closed() -> NoReturn:
            await closed.wait()
            raise UnavailableError(_OPENING)

        # A request would otherwise go on waiting for the Redis of a stack that has stopped, and report that as a fault.
        return await race(until_closed(), status(run.store, stopped=run.stopped))

    async def overview(self) -> dict[str, Any]:
        """Return the run's status, and what the page needs to know before it asks for curves and lists."""
        run_id, index, parent = self._run_id, self._index, self._parent
        current = await self.status()
        engine = engine_of_run(self._config.engine, self._saved_config)
        notes = [self._gap, parent and parent.note]
        if len(index.names) >= MAX_NAMES:
            notes.append(f"The run has too many metrics, so only the first {MAX_NAMES} measures can be charted.")
        return await index.call(_contents, self._now(current)) | {
            "run": run_id,
            "status": current,
            "shown": self._shown_state(current),
            "model": engine.model or engine.kind,
            "keeps_text": (self._saved_config or {}).get("pipeline", {}).get("keep_text", True),
            "gap": self._gap,
            "notes": [note for note in notes if note],
            "parent": parent and {"name": parent.name, "step": parent.step, "indexed": parent.index.position},
        }

    def _shown_state(self, current: RunStatus) -> tuple[str, str]:
        """Return the state and its sentence. The status cannot tell services that were stopped from missing ones."""
        if not current["stopped"] and not current["error"]:
            if self._is_stopping():
                return "stopping", _STOPPING
            if self._was_stopping and not in_use(self._config.dir) and not current["leading"]:
                return "stopped", "the run is stopped"
        return current["state"], current["waiting_for"]

    def _now(self, current: RunStatus) -> float | None:
        """Return the time that the charts extend to, so that a stall shows, or None if the run is not at work."""
        is_at_work = current["pending"] and not current["stopped"] and self._index.position >= current["position"]
        return current["now"] if is_at_work else None

    async def curves(self, query: curves.CurveQuery) -> dict[str, Any]:
        """Return the run's curves and evals, and those of a fork's parent by step."""
        run, index, parent = self._open_run, self._index, self._parent
        by_step, now = query.axis == "step", None
        if not by_step:
            now = self._now(msgspec.to_builtins(await run.store.ledger()) | {"stopped": run.stopped})
        elif parent and query.last is None:
            query.last = max(index.last_step, parent.index.last_step)
        found: dict[str, Any] = {"pass_reward": self._pass_reward, "own": await index.call(_drawn, query, now)}
        if parent and by_step:
            query.first = max(query.first, parent.step)
            found["parent"] = await parent.index.call(_drawn, query, None)
        return found

    async def comparison(self, first: int, last: int) -> dict[str, Any]:
        return await (await self._current_index()).call(curves.comparison, first, last)

    async def groups(self, query: lists.GroupQuery) -> dict[str, Any]:
        """Return a page of outcomes. With a search, each call reads more groups, and says how many are left."""
        run, index = self._open_run, self._index
        query.search = query.search.strip()
        progress = await search.advance(index, run, query) if query.search else {}
        return await index.call(lists.page, query) | progress

    async def outcomes_before(self, before: int | None, outcome: str, text: str) -> dict[str, Any]:
        index = await self._current_index()
        return await index.call(lists.page_before, before or index.position + 1, outcome, text)

    async def outcome(self, position: int, skip: int | None = None) -> dict[str, Any] | None:
        """Describe the outcome at a journal position, with its group if it has one. Return None if there is none."""
        run, index, run_id = self._open_run, self._index, self._run_id
        outcome = next(iter(await run.history.records(position - 1)), None)
        if not isinstance(outcome, Outcome):
            return None
        if index.position < position and (await self._current_index()).position < position:
            raise UnavailableError("the dashboard is still reading the journal, and has not come to this outcome")
        shown = await index.call(lists.with_history, position) or {}
        shown |= {"run": run_id, "traceback": redact(outcome.traceback), "rewards": outcome.summary.rewards}
        if outcome.size:
            group = decode_group((await run.history.payloads([outcome]))[0])
            self._images = await asyncio.to_thread(rollouts.images_of, group)
            tokenizer, notice = await self._tokenizers.get(engine_of_run(self._config.engine, self._saved_config))
            is_inherited = any(rewound.parent and rewound.position > position for rewound, _ in index.rewinds)
            if tokenizer and is_inherited and not await asyncio.to_thread(rollouts.fits, tokenizer, group):
                tokenizer, notice = None, {"note": _OTHER_TOKENIZER}
            shown |= await asyncio.to_thread(rollouts.group_detail, group, tokenizer, skip) | notice
        return shown

    async def image(self, position: int, digest: str) -> tuple[bytes, str] | None:
        """Return the file and the type of an image of the group at a journal position, or None if it has no such."""
        if not (media := self._images.get(digest)):
            history = self._open_run.history
            outcome = next(iter(await history.records(position - 1)), None)
            if not isinstance(outcome, Outcome) or not outcome.size:
                return None
            group = decode_group((await history.payloads([outcome]))[0])
            self._images = await asyncio.to_thread(rollouts.images_of, group)
            media = self._images.get(digest)
        return await asyncio.to_thread(rollouts.for_browser, media) if media else None


def _contents(index: OutcomeIndex, now: float | None) -> dict[str, Any]:
    return {
        "indexed": index.position,
        "last_step": index.last_step,
        "measures": list(index.names),
        "tasksets": [name for name in index.tasksets if name],
        "rewinds": [
            {"step": rewound.step, "seconds": seconds, "parent": rewound.parent and rewound.parent.name}
            for rewound, seconds in index.rewinds
        ],
        "points": curves.overview_points(index, now),
        "dead": lists.dead(index),
    }


def _drawn(index: OutcomeIndex, query: curves.CurveQuery, now: float | None) -> dict[str, Any]:
    return {"curves": curves.curves(index, query, now), "evals": curves.evaluations(index)}
