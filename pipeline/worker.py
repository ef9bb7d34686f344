"""Takes whole groups from the results stream and gives each its outcome. Any number may share the stream."""

import asyncio
import traceback

from rollstream.config import Config
from rollstream.errors import describe
from rollstream.metrics.reduce import summarize
from rollstream.pipeline.advantages import grpo
from rollstream.store import Store
from rollstream.store.results import Result, Verdict
from rollstream.tasking import race
from rollstream.wire import encode_group

_BATCH = 64
_ABANDONED_AFTER = 2.0


class Worker:
    def __init__(self, config: Config, store: Store, name: str) -> None:
        self._config, self._results, self._name = config, store.results, name

    async def run(self) -> None:
        await race(self._take_new(), self._take_abandoned())

    async def _take_new(self) -> None:
        while True:
            await self._finish(await self._results.take(self._name, _BATCH, wait=5))

    async def _take_abandoned(self) -> None:
        while True:
            results = await self._results.reclaim(self._name, _ABANDONED_AFTER, _BATCH)
            await self._finish(results) if results else await asyncio.sleep(_ABANDONED_AFTER / 2)

    async def _finish(self, results: list[Result]) -> None:
        if results:
            await self._results.finish([self._judge(result) for result in results])

    def _judge(self, result: Result) -> tuple[Verdict, bytes]:
        try:
            group = result.group()
            if group.kind == "train":
                grpo(group)
            if not self._config.pipeline.keep_text:
                for experience in group.experiences:
                    experience.response, experience.messages = "", []
            verdict = Verdict(result.id, result.seq, "delivered" if group.kind == "train" else "evaluated")
            verdict.summary = summarize(group)
            return verdict, encode_group(group)
        except Exception as error:
            return Verdict(result.id, result.seq, "dead", describe(error), traceback.format_exc()), b""
