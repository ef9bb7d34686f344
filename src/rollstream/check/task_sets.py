"""Reads the start of each of a config's task sets, which is what every check draws its tasks from."""

import random
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeVar

from rollstream.config import Config
from rollstream.config.root import SELF_CONTAINED_WORKFLOWS, workflow_named
from rollstream.config.tasks import SourceConfig
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.submit import check_start
from rollstream.rewards.final_answer import final_answer
from rollstream.rewards.references import accepted_answers
from rollstream.wire import Kind, Task, decode_task
from rollstream.wire.messages import labelled_text

T = TypeVar("T")


@dataclass
class TaskSet:
    """The tasks at the start of one source. A file of usual size is read whole."""

    source: SourceConfig
    kind: Kind
    tasks: list[Task]
    whole: bool
    used: Mapping[str, str]
    """The column that each role was read from."""
    skipped: int

    @property
    def subject(self) -> str:
        return subject_of(self.source, self.kind)

    @cached_property
    def shuffled(self) -> list[Task]:
        """The tasks in a fixed random order, so that a check that stops early has seen a fair sample of them."""
        return random.Random(0).sample(self.tasks, len(self.tasks))

    def some(self, count: int, examined: int | None = None) -> str:
        """Return a phrase for `count` tasks out of those `examined`, which says if they are not the whole set."""
        if examined is not None and examined < len(self.tasks):
            return f"{count:,} of {examined:,} sampled tasks"
        return f"{count:,} of {'' if self.whole else 'the first '}{len(self.tasks):,} tasks"


def subject_of(source: SourceConfig, kind: Kind) -> str:
    return f"{'eval' if kind == 'eval' else 'task'} set {source.name!r}"


def sources_of(config: Config) -> list[tuple[SourceConfig, Kind]]:
    """List the config's task sets and eval sets."""
    training: list[tuple[SourceConfig, Kind]] = [(s, "train") for stage in config.plan for s in stage.tasks]
    return training + [(source, "eval") for source in (config.eval.tasks if config.eval else ())]


def read_start(config: Config, source: SourceConfig, kind: Kind, keep: int | None = None) -> TaskSet:
    """Read as much of a source as takes a moment, and keep up to `keep` tasks. Raises InputError for a bad row."""
    reader = TaskReader(source, config)
    payloads = check_start(reader)
    tasks = [decode_task(payload) for payload in islice(payloads, min(reader.count, keep or reader.count))]
    whole = next(payloads, None) is None
    return TaskSet(source, kind, tasks, whole, reader.mapper.used, reader.skipped)


def within(seconds: float, items: Iterable[T]) -> Iterator[T]:
    """Yield items until the time is up, and always the first."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


def workflow_of(config: Config, task: Task) -> str:
    """Return a task's workflow as the config writes it: a built-in's name, or the path of the user's own."""
    return workflow_named(config, task.workflow)


def is_plain(config: Config, task: Task) -> bool:
    """Return whether the task's messages are all that the model is shown, and the config's reward grades the reply."""
    return workflow_of(config, task) in SELF_CONTAINED_WORKFLOWS


def question_of(task: Task) -> str:
    """Return the text of all of a task's messages but the system prompt. Each image is a label with its digest."""
    return "\n".join(labelled_text(message.get("content")) for message in task.messages if message["role"] != "system")


def bare_answers(task: Task) -> list[str]:
    """Return the answers that a task's reference accepts, each without any working that leads to it."""
    reference = "" if task.reference is None else str(task.reference).strip()
    return [bare for answer in accepted_answers(reference) if (bare := _without_working(answer))]


def _without_working(answer: str) -> str:
    if "####" in answer:
        return answer.rpartition("####")[2].strip()
    if re.search(r"\\boxed|<answer>", answer) and (final := final_answer(answer)):
        return final.text
    return answer


def identity_of(config: Config, task: Task) -> str:
    """Return what makes a task the same as another. A user's workflow may build its prompt from any column."""
    question = " ".join(question_of(task).split())
    if is_plain(config, task):
        return f"{question}{task.tools or ''}"
    return repr((question, task.tools, task.reference, task.data, task.workflow_args))
