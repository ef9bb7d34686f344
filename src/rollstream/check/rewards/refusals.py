"""Finds the tasks that their reward refuses before anything is generated, such as an expression under `math`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rollstream.check.findings import Finding, by_cause
from rollstream.check.task_sets import TaskSet
from rollstream.episodes.grader import Grader, Graders
from rollstream.errors import PermanentError
from rollstream.wire import Task


class Graded(NamedTuple):
    """A task with its reward, or with the reason why that refuses it."""

    task: Task
    grader: Grader | None
    refusal: str | None


def with_graders(graders: Graders, tasks: Iterable[Task]) -> Iterator[Graded]:
    for task in tasks:
        try:
            yield Graded(task, graders.of(task), None)
        except PermanentError as error:
            yield Graded(task, None, str(error))


def refused_tasks(taskset: TaskSet, examined: Sequence[Graded]) -> Iterator[Finding]:
    """Yield a finding for each cause for which some of the examined tasks are refused, or one that none is."""
    if not any(one.refusal for one in examined):
        message = f"the reward accepts {taskset.some(len(examined), len(examined))}"
        yield Finding("ok", "refused_tasks", taskset.subject, message)
    for task, reason, count in by_cause((one.task, one.refusal) for one in examined if one.refusal):
        message = f"{taskset.some(count, len(examined))} will die at once, since their reward cannot grade them"
        remedy = "Mend or remove those rows, or change the reward or its `args`."
        yield Finding("error", "refused_tasks", taskset.subject, message).at(task, reason, remedy, count)
