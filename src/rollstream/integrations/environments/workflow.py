"""The `env` workflow: an episode of replies and steps, and the experiences that it gives."""

import asyncio
import logging
import math
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from itertools import accumulate
from typing import Any, NamedTuple

from rollstream.config import Config
from rollstream.config.environment import EnvironmentConfig
from rollstream.episodes.experiences import Reward
from rollstream.errors import PermanentError
from rollstream.integrations.environments.environment import Environment
from rollstream.integrations.environments.observations import Parts, joined
from rollstream.integrations.environments.session import GymSession, InvalidActionError, ServerFullError, Transition
from rollstream.producers.sources.columns import parse_cell
from rollstream.util.loading import suggest
from rollstream.util.seeds import derive
from rollstream.wire import Experience, Kind, Task
from rollstream.workflows.chat import Chat
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)

_SEED_LIMIT = 2**32
"""numpy's global generator, which gem-llm seeds, takes no larger seed."""
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 5.0
"""The seconds between tries at a server that has no session free."""


class EpisodeSpec(NamedTuple):
    """What a task asks for, which is the same for all its samples and attempts."""

    environment: Environment
    seed: int
    reset: dict[str, Any]
    max_turns: int | None


class EnvWorkflow:
    """The workflow of a config, with its environments loaded."""

    def __init__(self, config: Config) -> None:
        self._environments = {name: Environment(one, config.base) for name, one in config.environment.items()}
        self._seed = config.seed
        self._last_start: tuple[object, Parts] = None, []
        """The task of the latest episode, and its first observation."""
        self._unseeded: set[Environment] = set()

    async def run(
        self, task: Task, ctx: Context, environment: str | None = None, max_turns: int | None = None
    ) -> list[Experience]:
        """Play one episode.

        Args:
            task: The task. Its messages come before the first observation, and its data may have `seed` and `reset`.
            ctx: The sample's context.
            environment: A name under the config's `environment`. By default, the first.
            max_turns: The most replies, instead of the environment's own setting.
        """
        lease = ctx._attempt.lease
        batch = lease.batch if lease else ""
        spec = self.spec(task, lease.kind if lease else "train", batch, environment, max_turns)
        async with spec.environment.open(spec.seed) as session:
            first = await spec.environment.show(session, await _reset(session, spec.reset, ctx))
            self._compare_starts(spec.environment, (batch, task.id), first)
            chat = ctx.chat(task.messages)
            _add_observation(chat, first)
            return await _play(spec, session, chat)

    def _compare_starts(self, environment: Environment, task: object, first: Parts) -> None:
        """Warn, once for an environment, if two samples of a task that follow each other start differently."""
        (previous, theirs), self._last_start = self._last_start, (task, first)
        if previous == task and theirs != first and environment not in self._unseeded:
            self._unseeded.add(environment)
            log.warning(
                "environment %r gave two samples of one task different starts, so their advantages may compare "
                "different problems: have its `reset` use its `seed`. `rollstream check` shows the difference",
                environment.settings.use,
            )

    def spec(
        self, task: Task, kind: Kind, batch: str, environment: str | None = None, max_turns: int | None = None
    ) -> EpisodeSpec:
        """Read what a task asks for. Raises PermanentError if it cannot be played."""
        name = next(iter(self._environments)) if environment is None else str(environment)
        if name not in self._environments:
            raise PermanentError(f"the config lists no environment {name!r}: {suggest(name, self._environments)}")
        settings = self._environments[name].settings
        if max_turns is not None and (type(max_turns) is not int or max_turns < 1):
            raise PermanentError(f"max_turns must be a whole number of at least 1, not {max_turns!r:.40}")
        if task.tools:
            raise PermanentError("the task has `tools`, and the `env` workflow runs none")
        if (task.reward or task.reward_args) and settings.rewards != "config":
            raise PermanentError("the task sets its `reward`, which counts only under `environment.rewards: config`")
        reset = parse_cell(task.data.get("reset")) or {}
        if not isinstance(reset, Mapping) or "seed" in reset:
            raise PermanentError(f"`reset` must be a map of arguments other than `seed`, not {reset!r:.80}")
        # A Parquet file gives each row the keys of all the others, with nulls.
        reset = settings.reset | {key: value for key, value in reset.items() if value is not None}
        seed = self._seed_of(task, kind, batch)
        return EpisodeSpec(self._environments[name], seed, deepcopy(reset), max_turns or settings.max_turns)

    def _seed_of(self, task: Task, kind: Kind, batch: str) -> int:
        if (given := task.data.get("seed")) is None or given == "":
            # A set's row is the same problem in every epoch. The ids of submitted tasks repeat from batch to batch.
            identity = (task.taskset, task.row) if task.taskset and task.row is not None else (batch, task.id)
            # An eval set may have a training set's name, as two splits of one data set do.
            return derive(self._seed, "environment", kind, *identity) % _SEED_LIMIT
        if not (whole := re.fullmatch(r"(\d{1,19})(\.0*)?", str(given).strip())):
            raise PermanentError(f"`seed` must be a whole number of at least 0, not {given!r:.40}")
        return int(whole[1])


def for_config(config: Config) -> Callable[..., Awaitable[list[Experience]]]:
    """Return the workflow that plays a config's environments. Raises InputError."""
    return EnvWorkflow(config).run


async def _play(spec: EpisodeSpec, session: GymSession, chat: Chat) -> list[Experience]:
    """Play from the first observation, which the chat has, to the episode's end."""
    environment, settings = spec.environment, spec.environment.settings
    rewards: list[Any] = []
    invalid: set[int] = set()
    while len((reply := await chat.generate()).ids):  # A reply has no ids once the context is full.
        shown: Parts | None = None
        try:
            transition = await environment.step(session, reply.content)
        except InvalidActionError as error:
            await session.check_action()  # The fault may be the config's and not the model's.
            if settings.invalid_action_reward is None:
                raise PermanentError(
                    f"the reply {reply.content!r:.80} is no valid action ({error}): to go on after such replies, set "
                    "`environment.invalid_action_reward`"
                ) from error
            # The environment has not stepped, so it gives nothing, and a running score stays as it was.
            unchanged = rewards[-1] if rewards and settings.rewards == "last" else 0.0
            transition, shown = Transition(None, reward=unchanged), [f"Error: {error}"]
            invalid.add(len(rewards))
        rewards.append(transition.reward)
        if transition.terminated or transition.truncated or len(rewards) == spec.max_turns:
            break
        _add_observation(chat, shown or await environment.show(session, transition))
    if session.rewards_only_at_end and not transition.terminated:
        rewards[-1] = None
    experiences = _experiences(chat, settings, rewards, invalid, spec.seed)
    if not transition.terminated:
        experiences[-1].finish_reason = "length"
    return experiences


async def _reset(session: GymSession, args: Mapping[str, Any], ctx: Context) -> Transition:
    """Reset the environment. A full server is waited for with the deadline stopped, since the task is not at fault."""
    wait = _FIRST_WAIT
    while True:
        try:
            transition = await session.reset(args)
            break
        except ServerFullError as error:
            ctx.published["waiting_for"] = str(error)
        ctx._deadline.suspend()
        await asyncio.sleep(wait * random.SystemRandom().uniform(0.5, 1))
        ctx._deadline.restart()
        wait = min(2 * wait, _LONGEST_WAIT)
    ctx.published.pop("waiting_for", None)
    if transition.terminated:
        raise PermanentError("the environment is done as soon as it is reset")
    return transition


def _add_observation(chat: Chat, parts: Parts) -> None:
    """Add a user message. It joins the task's own last one, since some templates demand that the roles alternate."""
    messages = chat._messages  # After `chat.messages`, every turn would search the whole conversation for edits.
    if messages and messages[-1]["role"] == "user":
        prompt = messages.pop()["content"]
        parts = [f"{prompt}\n", *parts] if isinstance(prompt, str) else [*prompt, "\n", *parts]
    chat.add("user", joined(parts))


def _experiences(
    chat: Chat, settings: EnvironmentConfig, given: list[Any], invalid: set[int], seed: int
) -> list[Experience]:
    """Return the episode's experiences, with the rewards that `settings.rewards` makes of those of its steps.

    `invalid` has the indices of the turns whose replies were no actions.
    """
    rewards = [settings.missing_reward if one is None else _number(one, turn) for turn, one in enumerate(given, 1)]
    needed = {"last": rewards[-1:], "config": []}.get(settings.rewards, rewards)
    if None in needed:
        turn = len(rewards) - len(needed) + needed.index(None) + 1
        raise PermanentError(
            f"the environment gave no reward for turn {turn} of {len(rewards)}: set `environment.missing_reward` to "
            "what such a turn or an unfinished game is worth"
            + (", or `rewards: last` if only the last counts" if turn < len(rewards) else "")
        )
    metrics, penalty = {"turns": float(len(rewards))}, settings.invalid_action_reward or 0.0
    if settings.invalid_action_reward is not None:
        metrics["invalid_actions"] = len(invalid)
    last = (rewards[-1] or 0.0) + penalty * len(invalid)
    rewards = [one + penalty if one is not None and turn in invalid else one for turn, one in enumerate(rewards)]
    numbers = [one for one in rewards if one is not None]
    if len(numbers) == len(rewards):
        metrics["env_reward"] = sum(numbers)
    to_go = list(accumulate(numbers[::-1]))[::-1]
    by_mode: dict[str, Reward] = {"sum": sum(numbers), "last": last, "per_turn": numbers, "to_go": to_go}
    experiences = chat.experiences(by_mode.get(settings.rewards), metrics=metrics, info={"env_seed": seed})
    experiences[-1].info["env_rewards"] = rewards
    return experiences


def _number(reward: Any, turn: int) -> float:
    try:
        if not isinstance(reward, str | bytes) and math.isfinite(number := float(reward)):
            return number
    except (TypeError, ValueError):
        pass
    raise PermanentError(f"the environment's reward for turn {turn} is {reward!r:.80}, not a finite number")
