"""The dashboard's view of a run, which is kept up to date in the background."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from rollstream.config import Config
from rollstream.config.engine import EngineConfig
from rollstream.errors import FormatError, RollstreamError, UnavailableError, describe
from rollstream.monitoring.status import RunStatus, status
from rollstream.rendering.tokenizer import Tokenizer, load_tokenizer
from rollstream.stack.open_run import OpenRun
from rollstream.ui import rollouts
from rollstream.ui.timeline import Timeline
from rollstream.util.logs import redact
from rollstream.wire import decode_group

_POLL_INTERVAL = 0.5
_TOKENIZER_WAIT = 2.0


class View:
    """The data behind the dashboard's routes. While no run is open, each query raises UnavailableError."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._run: OpenRun | None = None
        self._run_id = ""
        self._unavailable_reason = "the run is being opened"
        self._timeline, self._gap = Timeline(), ""
        self._tokenizer: Future[Tokenizer] | None = None

    async def watch(self, run: OpenRun) -> None:
        """Answer queries from this open run, and keep the timeline up to date with its journal, until cancelled."""
        if run.store.id != self._run_id or (await run.store.log.head()).position < self._timeline.position:
            self._run_id, self._timeline, self._gap = run.store.id, Timeline(), ""
        self._run = run
        try:
            while True:
                await self._catch_up(run)
                await asyncio.sleep(_POLL_INTERVAL)
        finally:
            self._run, self._unavailable_reason = None, "the run is being opened"

    def set_unavailable(self, error: RollstreamError) -> None:
        """Record why the run cannot be opened, for the page to show."""
        self._unavailable_reason = redact(str(error))

    @property
    def _open_run(self) -> OpenRun:
        if self._run is None:
            raise UnavailableError(self._unavailable_reason)
        return self._run

    async def _catch_up(self, run: OpenRun) -> None:
        try:
            async for records in run.history.replay(self._timeline.position):
                self._timeline.add(records)
                await asyncio.sleep(0)
        except (UnavailableError, FormatError) as error:
            # Without the archive, the charts begin where Redis's part of the journal does.
            kept = await run.store.log.records(self._timeline.position, 1)
            if kept and kept[0].position > self._timeline.position + 1:
                self._gap = f"The charts lack the start of the run: {error}"
            self._timeline.add(kept)

    async def status(self) -> RunStatus:
        return await status(self._open_run.store, stopped=self._open_run.stopped)

    async def overview(self) -> dict[str, Any]:
        current = await self.status()
        busy = current["pending"] and not current["stopped"]
        return {
            "status": current,
            "model": self._config.engine.model or self._config.engine.kind,
            "points": self._timeline.points(current["now"] if busy else None),
            "gap": self._gap,
            "dead": [rollouts.row(outcome) for outcome in reversed(self._timeline.dead.values())],
        }

    async def search(self, before: int | None, outcome: str, text: str) -> dict[str, Any]:
        run = self._open_run
        end = (await run.store.log.head()).position + 1
        return await rollouts.search(run.history, min(before or end, end), outcome, text)

    async def outcome(self, position: int) -> dict[str, Any] | None:
        """Describe the outcome at a journal position, with its group if it has one. Return None if there is none."""
        history = self._open_run.history
        if not (outcome := await rollouts.outcome_at(history, position)):
            return None
        shown = rollouts.row(outcome) | {"traceback": redact(outcome.traceback)}
        if outcome.size:
            group = decode_group((await history.payloads([outcome]))[0])
            tokenizer, notice = await self._get_tokenizer()
            shown |= await asyncio.to_thread(rollouts.group_detail, group, tokenizer) | notice
        return shown

    async def _get_tokenizer(self) -> tuple[Tokenizer | None, dict[str, Any]]:
        """Return the tokenizer, or None and the fields that tell the page why there is none."""
        self._tokenizer = self._tokenizer or _load_tokenizer_in_background(self._config.engine)
        if not self._tokenizer.done():
            await asyncio.wait([asyncio.wrap_future(self._tokenizer)], timeout=_TOKENIZER_WAIT)
        if not self._tokenizer.done():
            return None, {"note": "Token ids are shown while the tokenizer loads.", "ask_again": True}
        if error := self._tokenizer.exception():
            return None, {"note": f"Token ids are shown, since the tokenizer did not load: {redact(describe(error))}"}
        return self._tokenizer.result(), {}


def _load_tokenizer_in_background(engine: EngineConfig) -> Future[Tokenizer]:
    """Start loading the tokenizer on a daemon thread, so that a download that hangs does not delay the exit."""
    future: Future[Tokenizer] = Future()
    name, revision = engine.tokenizer_source

    def load() -> None:
        try:
            future.set_result(load_tokenizer(name, bool(engine.args.get("trust_remote_code")), revision))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load, name="tokenizer", daemon=True).start()
    return future
