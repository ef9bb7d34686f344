"""Scores the experiences that reach the pipeline with no reward: the reward is a slow one, or failed inline."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from rollstream.config import Config
from rollstream.episodes.grader import Grader, Graders, RewardPart, spell_out
from rollstream.monitoring.reduce import by_sample
from rollstream.store import Store
from rollstream.util.aio import cancel
from rollstream.wire import Experience, Group, encode_group
from rollstream.wire.failure import Failure, FailureError

if TYPE_CHECKING:
    from rollstream.pipeline.scoring.scorer_client import ScorerClient

_MOST_CALLS = 256  # In this process at once: each may be a thread.

Values = dict[tuple[int, str], float]
"""The weighted value of each part so far, by the experience's index and the part's name."""


class Scoring:
    def __init__(self, config: Config, store: Store, models: object) -> None:
        self._graders, self._models, self._backoff = Graders(config, ["pipeline"]), models, config.scheduler.backoff
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self.scorers: ScorerClient | None = None
        if config.needs_scorers:
            from rollstream.pipeline.scoring import scorer_client  # RQ is imported only where it is used.

            self.scorers = scorer_client.ScorerClient(store)

    def needed(self, group: Group) -> bool:
        unscored = [experience for experience in group.experiences if experience.reward is None]
        return bool(unscored) and (bool(self._graders.named) or any(map(_follows_last, unscored)))

    async def on_scorers(self, group: Group) -> Values:
        """The first half, in which no user's code runs in this process."""
        return await self._run(group, self._on_scorer, lambda part: part.config.where == "scorer")

    async def here(self, group: Group, values: Values) -> None:
        """The second half: run the other parts, and set the rewards."""
        values = values | await self._run(group, self._in_process, lambda part: part.config.where != "scorer")
        if values and (grader := self._graders.of(group.task)):
            for index in {index for index, _ in values}:
                group.experiences[index].reward = sum(values[index, part.name] for part in grader.parts)
        for turns in by_sample(group):
            # Backwards, since a sample may be several episodes, each ending in a turn that was scored.
            for later, turn in pairwise(reversed(turns)):
                if _follows_last(turn):
                    turn.reward = later.reward

    async def _run(
        self,
        group: Group,
        call: Callable[[Grader, RewardPart, Group], Awaitable[float]],
        wanted: Callable[[RewardPart], bool],
    ) -> Values:
        grader = self._graders.of(group.task) if self.needed(group) else None
        if not grader:
            return {}
        values: Values = {}

        async def score(index: int, experience: Experience, part: RewardPart) -> None:
            values[index, part.name] = await self._retrying(part, partial(call, grader, part), group, experience)

        await _all(
            score(index, experience, part)
            for index, experience in enumerate(group.experiences)
            if experience.reward is None and not _follows_last(experience)
            for part in filter(wanted, grader.parts)
        )
        return values

    async def _retrying(
        self, part: RewardPart, call: Callable[[Group], Awaitable[float]], group: Group, experience: Experience
    ) -> float:
        attempt = 0
        while True:
            # A copy, so that the stored experience gains the metrics of the call that succeeded and nothing else.
            copy = msgspec.structs.replace(experience, metrics=dict(experience.metrics))
            spell_out(copy, group.task)
            try:
                value = await call(msgspec.structs.replace(group, experiences=[copy]))
            except Exception as error:
                failure = Failure.of(error, f"reward {part.name!r} failed on sample {experience.sample}: ")
                if failure.permanent or attempt == part.config.retries:
                    raise FailureError(failure) from None
            else:
                experience.metrics |= copy.metrics
                return value
            await asyncio.sleep(self._backoff * 2**attempt)
            attempt += 1

    async def _on_scorer(self, grader: Grader, part: RewardPart, one: Group) -> float:
        assert self.scorers
        report = await self.scorers.score(grader.name, part.name, encode_group(one), part.config.timeout)
        assert report.value is not None
        one.experiences[0].metrics |= report.metrics
        return report.value

    async def _in_process(self, _: Grader, part: RewardPart, one: Group) -> float:
        async with self._calls:
            return await part.score(one.experiences[0], one.task, self._models)


def _follows_last(experience: Experience) -> bool:
    """A turn that is to have the reward of its episode's last."""
    return experience.reward is None and experience.info.get("reward_from") == "last"


async def _all(awaitables: Iterable[Awaitable[None]]) -> None:
    """The first to fail ends the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)
