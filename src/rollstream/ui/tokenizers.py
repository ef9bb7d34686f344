"""Loads the tokenizer of the model that a run was started with, without keeping a request waiting for long."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rollstream.config.engine import EngineConfig
from rollstream.errors import describe
from rollstream.rendering.tokenizer import Tokenizer, load_tokenizer
from rollstream.util.logs import redact

_WAIT = 2.0


def engine_of_run(given: EngineConfig, saved: Mapping[str, Any] | None) -> EngineConfig:
    """Return the engine settings that name the run's model: those it was started with, which may have been overrides.

    Only the given config may allow remote code, since the saved one is data.
    """
    if not saved:
        return given
    engine = saved["engine"]
    args = engine.get("args", {}) | {"trust_remote_code": given.args.get("trust_remote_code")}
    return given.model_copy(update={name: engine.get(name) for name in ("kind", "model", "tokenizer")} | {"args": args})


class TokenizerLoader:
    """Holds one tokenizer, which is loaded when it is first asked for."""

    def __init__(self) -> None:
        self._source: tuple[str | None, str | None] | None = None
        self._loading: Future[Tokenizer] = Future()

    async def get(self, engine: EngineConfig) -> tuple[Tokenizer | None, dict[str, Any]]:
        """Return the engine's tokenizer, or None and the fields that tell the page why there is none."""
        if self._source != engine.tokenizer_source:
            self._source, self._loading = engine.tokenizer_source, _load_in_background(engine)
        if not (loading := self._loading).done():
            waited = asyncio.wrap_future(loading)
            waited.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([waited], timeout=_WAIT)
        if not loading.done():
            return None, {"note": "Token ids are shown while the tokenizer loads.", "ask_again": True}
        if error := loading.exception():
            return None, {"note": f"Token ids are shown, since the tokenizer did not load: {redact(describe(error))}"}
        return loading.result(), {}


def _load_in_background(engine: EngineConfig) -> Future[Tokenizer]:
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
