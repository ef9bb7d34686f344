"""Scores the experiences that reach the pipeline with no reward: their reward is not inline, or it failed inline."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import msgspec

from rollstream.config import Config
from rollstream.episodes.grader import Grader, Graders, RewardPart, fill_messages
from rollstream.monitoring.reduce import by_sample
from rollstream.pipeline.budget import ByteBudget
from rollstream.store import Store
from rollstream.store.tasks.results import Result
from rollstream.util.aio import cancel
from rollstream.wire import Experience, Group, encode_group
from rollstream.wire.failure import Failure, FailureError

if TYPE_CHECKING:
    from rollstream.pipeline.scoring.scorer_client import ScorerClient

_MAX_CONCURRENT_CALLS = 256
"""The most reward calls that run in this process at once, since each may take a thread."""
_LEAST_JOB_BYTES = 4 << 20
"""The bytes of scoring jobs that even a small group may have under way."""

Values = dict[tuple[int, str], float]
"""The weighted value of each part so far, by the experience's index and the part's name."""


class Scoring:
    """Scores a group in two phases: `score_remotely` and then `score_locally`."""

    def __init__(self, config: Config, store: Store, models: object) -> None:
        self._graders, self._models, self._backoff = Graders(config, ["pipeline"]), models, config.scheduler.backoff
        self._calls = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self.scorers: ScorerClient | None = None
        if config.needs_scorers:
            from rollstream.pipeline.scoring import scorer_client  # RQ is imported only where it is used.

            self.scorers = scorer_client.ScorerClient(store)

    def needed(self, group: Group) -> bool:
        """Return whether the group has an experience whose reward the pipeline must set."""
        unscored = [experience for experience in group.experiences if experience.reward is None]
        return bool(unscored) and (bool(self._graders.named) or any(map(_inherits_reward, unscored)))

    async def score_remotely(self, group: Group, result: Result) -> Values:
        """Run the parts that belong on scorers, and return their values. No user code runs in this process."""
        # Each job repeats what its experience shares with the others, so all at once may be a hundred times the group.
        on_scorer = partial(self._on_scorer, result.seq, ByteBudget(max(2 * result.size, _LEAST_JOB_BYTES)))
        return await self._score_parts(group, on_scorer, lambda part: part.config.where == "scorer")

    async def score_locally(self, group: Group, values: Values) -> None:
        """Run the remaining parts in this process, and set the rewards from those and the scorers' `values`."""
        values = values | await self._score_parts(group, self._in_process, lambda part: part.config.where != "scorer")
        if values and (grader := self._graders.of(group.task)):
            for index in {index for index, _ in values}:
                group.experiences[index].reward = sum(values[index, part.name] for part in grader.parts)
        share_rewards(group)

    async def _score_parts(
        self,
        group: Group,
        call: Callable[[Grader, RewardPart, Group], Awaitable[float]],
        wanted: Callable[[RewardPart], bool],
    ) -> Values:
        """Run the `wanted` parts through `call`, concurrently, on every experience that needs a score of its own."""
        grader = self._graders.of(group.task) if self.needed(group) else None
        if not grader:
            return {}
        values: Values = {}

        async def score(index: int, experience: Experience, part: RewardPart) -> None:
            values[index, part.name] = await self._with_retries(part, partial(call, grader, part), group, experience)

        await _gather_or_cancel(
            score(index, experience, part)
            for index, experience in enumerate(group.experiences)
            if experience.reward is None and not _inherits_reward(experience)
            for part in filter(wanted, grader.parts)
        )
        return values

    async def _with_retries(
        self, part: RewardPart, call: Callable[[Group], Awaitable[float]], group: Group, experience: Experience
    ) -> float:
        """Score one experience with one part, retrying with backoff. Raises FailureError when it gives up."""
        attempt = 0
        while True:
            # Each call gets a copy, so that the stored experience gains only the metrics of the call that succeeded.
            copy = msgspec.structs.replace(experience, metrics=dict(experience.metrics))
            fill_messages(copy, group.task)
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

    async def _on_scorer(self, seq: int, jobs: ByteBudget, grader: Grader, part: RewardPart, single: Group) -> float:
        assert self.scorers
        await jobs.wait_for_room()
        payload = encode_group(single)
        with jobs.holding(len(payload)):
            report = await self.scorers.score(grader.name, part.name, payload, part.config.timeout, seq)
        assert report.value is not None
        single.experiences[0].metrics |= report.metrics
        return report.value

    async def _in_process(self, _: Grader, part: RewardPart, single: Group) -> float:
        async with self._calls:
            return await part.score(single.experiences[0], single.task, self._models)


def share_rewards(group: Group) -> None:
    """Give each experience that waits for the reward of its episode's last turn that reward."""
    for turns in by_sample(group):
        # The loop runs backwards, since a sample may be several episodes, each ending in a turn that was scored.
        for later, turn in pairwise(reversed(turns)):
            if _inherits_reward(turn):
                turn.reward = later.reward


def _inherits_reward(experience: Experience) -> bool:
    """Return whether an experience is to get the reward of its episode's last turn."""
    return experience.reward is None and experience.info.get("reward_from") == "last"


async def _gather_or_cancel(awaitables: Iterable[Awaitable[None]]) -> None:
    """Await all of these concurrently, and cancel the rest as soon as one fails."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)
