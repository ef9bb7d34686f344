"""The episode drill's engine, which logs every token before it generates it."""

import asyncio
import secrets
import time
from pathlib import Path

import msgspec

from rollstream.config.engine import EngineConfig
from rollstream.drill import event_log
from rollstream.engines.chunks import ChunkTimer
from rollstream.engines.common import read_args
from rollstream.engines.protocol import OnChunk, Request
from rollstream.engines.sim import SimArgs, SimEngine
from rollstream.wire.tokens import Tokens

TOKENS_PER_STEP = 4


class CountingArgs(SimArgs):
    """The `engine.args` of a `CountingEngine`. Its `latency` is that of one decoding step, not of a reply."""

    folder: Path
    """The folder of the event logs."""


class CountingEngine(SimEngine):
    """A `sim` engine that decodes in steps, and logs each as it begins, so that one cut short by a kill counts too."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config.model_copy(update={"args": {}}))
        self._settings = read_args(CountingArgs, config)
        self._log = event_log.generations(self._settings.folder)

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        # A real engine does not repeat itself either. One that did would hide a turn that was generated twice.
        seed = secrets.randbits(62)
        reply = await super().generate(msgspec.structs.replace(request, seed=seed))
        self._log.add(event_log.Requested(seed, len(request.prompt), event_log.checksum([request.prompt]), time.time()))
        timer, seconds, due = ChunkTimer(request), self._settings.seconds(seed), time.monotonic()
        steps: list[Tokens] = []
        sent = 0
        for start in range(0, len(reply), TOKENS_PER_STEP):
            if on_chunk and steps[sent:] and timer.take(start - sent * TOKENS_PER_STEP):
                on_chunk(Tokens.join(steps[sent:]))
                sent = len(steps)
            steps.append(step := reply[start : start + TOKENS_PER_STEP])
            step.spans = [(0, len(step), self.version)]
            self._log.add(event_log.Decoding(seed, start + len(step)))
            due += seconds
            await asyncio.sleep(due - time.monotonic())
        return Tokens.join(steps)
