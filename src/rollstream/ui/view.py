"""What the dashboard knows of a run, kept up to date in the background."""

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

_REST = 0.5
_TOKENIZER_PATIENCE = 2.0


class View:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._run: OpenRun | None = None
        self._run_id = ""
        self._why_not = "the run is being opened"
        self._timeline, self._gap = Timeline(), ""
        self._tokenizer: Future[Tokenizer] | None = None

    async def look(self, run: OpenRun) -> None:
        """Serve this visit, and follow its journal, until cancelled."""
        if run.store.id != self._run_id or (await run.store.log.head()).position < self._timeline.position:
            self._run_id, self._timeline, self._gap = run.store.id, Timeline(), ""
        self._run = run
        try:
            while True:
                await self._catch_up(run)
                await asyncio.sleep(_REST)
        finally:
            self._run, self._why_not = None, "the run is being opened"

    def lost(self, error: RollstreamError) -> None:
        self._why_not = redact(str(error))

    @property
    def _visit(self) -> OpenRun:
        if self._run is None:
            raise UnavailableError(self._why_not)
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
        return await status(self._visit.store, stopped=self._visit.stopped)

    async def overview(self) -> dict[str, Any]:
        account = await self.status()
        busy = account["pending"] and not account["stopped"]
        return {
            "status": account,
            "model": self._config.engine.model or self._config.engine.kind,
            "points": self._timeline.points(account["now"] if busy else None),
            "gap": self._gap,
            "dead": [rollouts.row(outcome) for outcome in reversed(self._timeline.dead.values())],
        }

    async def search(self, before: int | None, outcome: str, text: str) -> dict[str, Any]:
        run = self._visit
        end = (await run.store.log.head()).position + 1
        return await rollouts.search(run.history, min(before or end, end), outcome, text)

    async def outcome(self, position: int) -> dict[str, Any] | None:
        history = self._visit.history
        if not (outcome := await rollouts.outcome_at(history, position)):
            return None
        shown = rollouts.row(outcome) | {"traceback": redact(outcome.traceback)}
        if outcome.size:
            group = decode_group((await history.payloads([outcome]))[0])
            tokenizer, why_not = await self._spelling()
            shown |= await asyncio.to_thread(rollouts.spelled_out, group, tokenizer) | why_not
        return shown

    async def _spelling(self) -> tuple[Tokenizer | None, dict[str, Any]]:
        """The tokenizer, or what to tell the page of why there is none."""
        self._tokenizer = self._tokenizer or _in_background(self._config.engine)
        if not self._tokenizer.done():
            await asyncio.wait([asyncio.wrap_future(self._tokenizer)], timeout=_TOKENIZER_PATIENCE)
        if not self._tokenizer.done():
            return None, {"note": "Token ids are shown while the tokenizer loads.", "ask_again": True}
        if error := self._tokenizer.exception():
            return None, {"note": f"Token ids are shown, since the tokenizer did not load: {redact(describe(error))}"}
        return self._tokenizer.result(), {}


def _in_background(engine: EngineConfig) -> Future[Tokenizer]:
    """On a daemon thread, so that a download that hangs does not hold up the exit."""
    future: Future[Tokenizer] = Future()
    name = None if engine.kind == "sim" else engine.args.get("tokenizer") or engine.model
    revision = engine.args.get("tokenizer_revision") or engine.args.get("revision")

    def load() -> None:
        try:
            future.set_result(load_tokenizer(name, bool(engine.args.get("trust_remote_code")), revision))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load, name="tokenizer", daemon=True).start()
    return future
