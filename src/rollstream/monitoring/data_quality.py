"""Warns when a run's data has gone bad, judging by the outcomes of its latest tasks."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollstream.store import Store
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.util.formatting import counted, one_line
from rollstream.util.logs import redact
from rollstream.wire.journal import Outcome, Summary

log = logging.getLogger(__name__)

_REPLY_WARNINGS = {
    "truncated": (
        "{mean:.0%} of the samples of {tasks} were truncated: raise sampling.max_tokens, "
        "or engine.max_length or the workflow's max_turns if that is the limit"
    ),
    "unparsed": (
        "{mean:.0%} of the samples of {tasks} were unparsed, with no answer in a form that the reward looks for: "
        "read some in `rollstream ui`, and ask for that form in the task set's `system` or `template`"
    ),
    "unclosed_thoughts": (
        "{mean:.1f} thoughts per sample were never closed in {tasks} that had any, so those replies have no "
        "answer: raise sampling.max_tokens, or turn thinking off in engine.chat_template_kwargs"
    ),
    "malformed_tool_calls": (
        "{mean:.1f} tool calls per sample could not be parsed in {tasks} that had tools: "
        "read some in `rollstream ui`, and see whether engine.tool_format fits the model"
    ),
}
"""The message for each metric that is a warning of its own name once its mean is over 0.5."""
KINDS = ("dead", *_REPLY_WARNINGS, "tool_errors", "same_reward")

_WINDOW = 64
"""How many of the latest tasks are judged."""
_MIN_SAMPLES = 8
"""The fewest samples, or dead tasks, that a warning rests on."""
_MIN_TASKS_WITH_SAME_REWARD = 32
"""In a sound run, a task's samples often all get one reward, and so do the few short tasks that finish first."""
_ALWAYS = 0.9
"""The error rate from which a tool counts as always failing. A model's bad arguments explain a lower one."""
_TOOL_ERROR_RATE = "tool_error_rate/"
_LOG_INTERVAL = 600.0


class DataWarning(NamedTuple):
    """One way in which the latest data is bad."""

    kind: str
    """One of KINDS."""
    message: str
    """What was seen, and what to do."""


async def data_warnings(store: Store) -> list[DataWarning]:
    """Return the warnings that hold now. The cost does not grow with the run."""
    outcomes = await store.log.recent_outcomes(_WINDOW)
    summaries = [outcome.summary for outcome in outcomes if outcome.summary.samples]
    found = [*_deaths(outcomes), *_replies(summaries), *_tools(summaries), *_rewards(summaries)]
    if any(warning.kind == "truncated" for warning in found) and await _length_is_fixed(store):
        return [warning for warning in found if warning.kind != "truncated"]
    return found


async def _length_is_fixed(store: Store) -> bool:
    """Return whether the run's settings mean every reply to end at `max_tokens`."""
    sampling = (await Checkpoint(store.client, None, "config").read_hash() or {}).get("sampling", {})
    return bool(sampling.get("ignore_eos") or sampling.get("max_tokens") == 1)


def _mean(summaries: Sequence[Summary], metric: str) -> tuple[float, str]:
    """Return a metric's mean over the groups that have it, or 0 if they are too few, and a phrase that counts them."""
    groups = [summary for summary in summaries if metric in summary.metrics]
    samples = sum(group.samples for group in groups)
    total = sum(group.metrics[metric] * group.samples for group in groups)
    return total / samples if samples >= _MIN_SAMPLES else 0, f"the last {counted(len(groups), 'task')}"


def _deaths(outcomes: Sequence[Outcome]) -> Iterator[DataWarning]:
    dead = [outcome for outcome in outcomes if outcome.outcome == "dead"]
    if len(dead) >= _MIN_SAMPLES and 2 * len(dead) > len(outcomes):
        cause = one_line(redact(dead[0].reason), 300)
        yield DataWarning("dead", f"{len(dead)} of the last {len(outcomes)} tasks died, the latest of: {cause}")


def _replies(summaries: Sequence[Summary]) -> Iterator[DataWarning]:
    for metric, message in _REPLY_WARNINGS.items():
        mean, tasks = _mean(summaries, metric)
        if mean > 0.5:
            yield DataWarning(metric, message.format(mean=mean, tasks=tasks))


def _tools(summaries: Sequence[Summary]) -> Iterator[DataWarning]:
    rate, tasks = _mean(summaries, "invalid_tool_call_rate")
    if rate >= _ALWAYS:
        yield DataWarning(
            "tool_errors",
            f"{rate:.0%} of the tool calls in {tasks} that had any named an unknown tool or had invalid arguments: "
            "see in `rollstream ui` whether the prompt describes other tools than those offered",
        )
    for metric in sorted({name for summary in summaries for name in summary.metrics}):
        if metric.startswith(_TOOL_ERROR_RATE):
            rate, tasks = _mean(summaries, metric)
            if rate >= _ALWAYS:
                yield DataWarning(
                    "tool_errors",
                    f"tool {metric.removeprefix(_TOOL_ERROR_RATE)!r} raised in {rate:.0%} of its calls in {tasks} "
                    "that used it: `rollstream ui` shows the errors that the model got",
                )


def _rewards(summaries: Sequence[Summary]) -> Iterator[DataWarning]:
    groups = [summary.rewards for summary in summaries if summary.rewards]
    rewards = [reward for group in groups for reward in group]
    if len(groups) >= _MIN_TASKS_WITH_SAME_REWARD and min(rewards) == max(rewards):
        yield DataWarning(
            "same_reward",
            f"every sample of the last {len(groups)} tasks got the reward {rewards[0]:g}, which teaches nothing: "
            "test the reward with `rollstream check`, and see whether the tasks are too hard or too easy",
        )


class WarningLog:
    """Logs each kind of warning when it first holds, and again every ten minutes while it does."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._logged_at: dict[str, float] = {}

    async def update(self) -> None:
        """Log the warnings that are due. It never waits for a restore, so the archiver may call it."""
        found, now = await data_warnings(self._store), time.monotonic()
        due = {kind for kind, _ in found if now - self._logged_at.get(kind, -math.inf) >= _LOG_INTERVAL}
        for kind, message in found:
            if kind in due:
                self._logged_at[kind] = now
                log.warning("%s", message)
