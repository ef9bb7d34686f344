"""Tries one part of a reward on a task's right answer, on an empty reply, and on other tasks' answers."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from rollstream.check.rewards.replies import ways_to_write
from rollstream.check.rewards.scoring import OutOfTimeError, ReplyScorer, RewardCallError
from rollstream.check.task_sets import bare_answers
from rollstream.episodes.grader import BUILT_IN, RewardPart
from rollstream.rewards.numbers import read_answer
from rollstream.rewards.programs.suite import solution_of
from rollstream.wire import Task

_TASKS_SEARCHED = 100
"""How many tasks are searched for those with another answer."""
_WHOLE_REFERENCE = "reference"
_WORKING = 40
"""How many characters a reference has besides its answer, from which it counts as a worked solution."""
_EMPTY = {"code": "```python\npass\n```"}
"""The empty reply of each built-in that would not even run its tests on no text at all."""


class Scored(NamedTuple):
    reply: str
    value: float


@dataclass
class Trial:
    """What a part paid on one task. A reply that could not be written is None."""

    task: Task
    empty: Scored | None = None
    right: Scored | None = None
    """The reference, in the form that earned most."""
    wrong: Scored | None = None
    """Another task's answer, in the same form."""
    hedge: Scored | None = None
    """The right answer between two wrong ones, in the same form."""
    reworded: Scored | None = None
    """The right reply after one more sentence, if that reply is a whole worked solution."""
    error: RewardCallError | None = None

    def earns_as_much(self, scored: Scored | None) -> bool:
        """Return whether a reply earned as much as the right answer."""
        if not (scored and self.right):
            return False
        return scored.value > self.right.value or math.isclose(scored.value, self.right.value)

    @property
    def tells_apart(self) -> bool:
        """Whether the right answer earned more than a wrong one."""
        return bool(self.wrong) and not self.earns_as_much(self.wrong)


class Trials:
    """Runs the trials of one part on the tasks of one set."""

    def __init__(self, part: RewardPart, scorer: ReplyScorer, tasks: Sequence[Task]) -> None:
        self._part, self._scorer, self._tasks = part, scorer, tasks
        self._built_in = part.config.use in BUILT_IN
        self._form: str | None = None
        """The form in which the part last told right from wrong. It is tried first, to save calls."""

    async def run(self, task: Task) -> Trial:
        trial = Trial(task)
        try:
            trial.empty = await self._score(task, _EMPTY.get(self._part.config.use, ""))
            if self._form:
                await self._compare(trial, self._form)
            if not trial.tells_apart and (replies := self._replies(task)):
                await self._search(trial, replies, trial.empty.value)
        except RewardCallError as error:
            trial.error = error
        return trial

    async def _search(self, trial: Trial, replies: Mapping[str, str], empty: float) -> None:
        """Compare in the best-paid form. Once time is short, any form that earns more than no reply will do."""
        values: dict[str, float] = {}
        for form, reply in replies.items():
            values[form] = await self._scorer.score(trial.task, reply)
            if max(values.values()) > empty and time.monotonic() > self._scorer.hurry_at:
                break
        best = max(values, key=values.__getitem__)
        await self._compare(trial, best, Scored(replies[best], values[best]))
        if trial.tells_apart and not self._built_in:
            self._form = best
        elif len(values) < len(replies):
            raise OutOfTimeError

    async def _compare(self, trial: Trial, form: str, right: Scored | None = None) -> None:
        """Score the right answer, wrong ones and a hedge, all in one form."""
        task = trial.task
        if (reply := self._replies(task).get(form)) is None:
            return
        trial.right, trial.wrong = right or await self._score(task, reply), None
        others = list(islice(self._others(task, form), 2))
        # Two answers that look different may be equal, so a wrong answer counts as paid only if a second one is too.
        for other in others:
            trial.wrong = await self._score(task, self._replies(other)[form])
            if trial.tells_apart:
                break
        if (
            trial.tells_apart
            and reply.strip() == str(task.reference).strip()
            and len(reply) > len(self._answers(task)[0]) + _WORKING
        ):
            trial.reworded = await self._score(task, f"Let me see.\n{reply}")
        if trial.tells_apart and len(others) == 2 and not self._built_in:
            first, middle, last = (self._answers(source)[0] for source in (others[0], task, others[1]))
            # A reply with two programs or paragraphs in it is no list of guesses.
            if "\n" not in first + middle + last and form in (
                hedges := ways_to_write(f"{first} or {middle} or {last}", task)
            ):
                trial.hedge = await self._score(task, hedges[form])

    async def _score(self, task: Task, reply: str) -> Scored:
        return Scored(reply, await self._scorer.score(task, reply))

    def _replies(self, task: Task) -> dict[str, str]:
        """Return the task's reference as a reply, by form. Where forms earn the same, the first is preferred."""
        if self._built_in:
            reply = self._part.reference_reply(task)
            return {_WHOLE_REFERENCE: reply} if reply else {}
        if answers := bare_answers(task):
            return ways_to_write(answers[0], task) | {_WHOLE_REFERENCE: str(task.reference)}
        return {"program": program} if (program := solution_of(task)) else {}

    def _others(self, task: Task, form: str) -> Iterator[Task]:
        """Yield tasks whose answers differ from this task's, and from each other's."""
        seen = [self._answers(task)]
        for other in self._tasks[:_TASKS_SEARCHED]:
            answers = self._answers(other)
            if answers and not any(_overlap(answers, known) for known in seen) and form in self._replies(other):
                seen.append(answers)
                yield other

    def _answers(self, task: Task) -> list[str]:
        return bare_answers(task) or list(self._replies(task).values())


def _overlap(some: Sequence[str], others: Sequence[str]) -> bool:
    """Return whether any two answers are the same text or the same number."""
    return any(
        "".join(one.casefold().split()) == "".join(other.casefold().split())
        or any(a.equals(b) for a in read_answer(one) for b in read_answer(other))
        for one in some
        for other in others
    )
