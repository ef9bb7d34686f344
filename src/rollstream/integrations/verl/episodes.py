"""Turns groups into the outputs of verl's agent loops, has verl score them, and puts them into its TransferQueue."""

import asyncio
import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import transfer_queue as tq
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ

from rollstream.errors import InputError, RollstreamError, describe
from rollstream.integrations.verl.rows import Row
from rollstream.monitoring.reduce import by_sample
from rollstream.wire import Experience, Group

log = logging.getLogger(__name__)


@dataclass
class VerlEpisode:
    """One sample of a row, which verl calls a session."""

    row: Row
    experiences: list[Experience]
    outputs: list[Any]
    """An `AgentLoopOutput` for each experience. The last has the episode's reward."""

    @property
    def columns(self) -> Row:
        """The row with the sample's index. It is a copy, since verl's reward managers write into `extra_info`."""
        return copy.deepcopy(self.row) | {"session_id": self.experiences[0].sample}

    def value(self, metric: str) -> float:
        """Return the reward, or another number that the reward function has given."""
        last = self.outputs[-1]
        values = last.extra_fields["reward_extra_info"] | {"reward": last.reward_score}
        if metric not in values:
            raise InputError(f"algorithm.filter_groups.metric is {metric!r}, and the reward gives {sorted(values)}")
        return float(values[metric])


def episodes_of(group: Group, row: Row, steps: Mapping[int, int], temperature: float) -> list[VerlEpisode]:
    """Return a group's episodes. `steps` has verl's step for each version of the weights."""
    episodes = []
    for turns in by_sample(group):
        if problem := _problem_with(turns, group.kind == "train", temperature):
            raise InputError(f"task {group.task_id!r} of batch {group.batch_id!r} cannot go to verl: {problem}")
        episodes.append(VerlEpisode(row, list(turns), [_output(turn, steps) for turn in turns]))
    return episodes


def _problem_with(turns: Sequence[Experience], is_trained: bool, temperature: float) -> str | None:
    if len({turn.reward for turn in turns}) > 1:
        return "the experiences of one sample have different rewards, and verl gives them all the last one's"
    for turn in turns:
        if turn.media:
            return "it has images"
        if not len(turn.response_ids):
            return "it has an experience with no response"
        if turn.reward is not None and not math.isfinite(turn.reward):
            return f"its reward is {turn.reward}. The operator `invalid_reward` drops such groups"
        if is_trained and turn.constrained.any():
            return "it was sampled under a constraint, which verl's logprobs would not have"
        if is_trained and turn.sampling.temperature != temperature:
            return f"it was sampled at temperature {turn.sampling.temperature}, and verl's is {temperature}"
    return None


def _output(experience: Experience, steps: Mapping[int, int]) -> Any:
    sampled_at = [steps[version] for _, _, version in experience.spans] or [max(steps.values())]
    extra: dict[str, Any] = {"min_global_steps": min(sampled_at), "max_global_steps": max(sampled_at)}
    if experience.reward is not None:
        extra["reward_extra_info"] = dict(experience.metrics)
    return AgentLoopOutput(
        prompt_ids=experience.prompt_ids.tolist(),
        response_ids=experience.response_ids.tolist(),
        response_mask=experience.action_mask.astype(int).tolist(),
        response_logprobs=experience.logprobs.tolist(),
        reward_score=experience.reward,
        # verl counts the prompt, each reply, and each run of messages between two replies.
        num_turns=2 * max(1, sum(message["role"] == "assistant" for message in experience.messages)),
        metrics=AgentLoopMetrics(),
        extra_fields=extra,
    )


class EpisodeWriter:
    """Stands in for verl's agent loop manager, and does only what its workers do after generating."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._loop = worker, asyncio.new_event_loop()

    @classmethod
    def create(cls, **arguments: Any) -> Self:
        """Make the writer from the arguments that verl gives an agent loop manager. It starts no actor."""
        return cls(AgentLoopWorkerTQ.__ray_actor_class__(**arguments))

    def score(self, episodes: Sequence[VerlEpisode]) -> list[VerlEpisode]:
        """Have verl's reward workers score the episodes that have no reward, and return those that then have one.

        As under verl, an episode whose reward function raises is logged and left out. If all do, that is an error.
        """

        async def score(episode: VerlEpisode) -> None:
            # verl's reward managers read only the last output, and misjudge its length in a batch with the others.
            await self._worker._compute_score(episode.outputs[-1:], episode.columns)
            if not math.isfinite(reward := episode.value("reward")):
                raise ValueError(f"the reward is {reward}")
            for experience in episode.experiences:
                experience.reward = reward

        errors = self._gather([score(episode) for episode in episodes])
        if failed := [error for error in errors if error]:
            if len(failed) == len(episodes):
                raise RollstreamError(f"verl's reward failed on every sample: {describe(failed[0])}") from failed[0]
            log.error("verl's reward failed on %d samples, which are left out", len(failed), exc_info=failed[0])
        return [episode for episode, error in zip(episodes, errors, strict=True) if not error]

    def write(self, episodes: Sequence[VerlEpisode], uids: Sequence[str], step: int, *, validation: bool) -> None:
        """Put the episodes where verl's replay buffer takes them from. Any of `uids` with none counts as failed."""
        put = self._worker._agent_loop_postprocess
        writes = [put(one.outputs, validation, **one.columns | {"global_steps": step}) for one in episodes]
        if error := next(filter(None, self._gather(writes)), None):
            raise error
        finished = {episode.row["uid"] for episode in episodes}
        statuses = ["finished" if uid in finished else "failure" for uid in uids]
        tags = [{"is_prompt": True, "status": status, "global_steps": step} for status in statuses]
        tq.kv_batch_put(keys=list(uids), partition_id="val" if validation else "train", tags=tags)

    def _gather(self, calls: Sequence[Any]) -> list[BaseException | None]:
        async def gather() -> list[BaseException | None]:
            return list(await asyncio.gather(*calls, return_exceptions=True))

        return self._loop.run_until_complete(gather())
