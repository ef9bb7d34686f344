"""Finds the eval prompts that are also trained on, as they are or with other instructions around them."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

from rollstream.check.findings import Finding, quoted
from rollstream.check.task_sets import TaskSet, bare_answers, identity_of, is_plain, question_of
from rollstream.config import Config
from rollstream.wire import Task

_REMEDY = "Remove them from one of the two sets. Until then the eval rewards memorizing."


def leaks(config: Config, tasksets: Sequence[TaskSet]) -> Iterator[Finding]:
    """Yield a finding for each eval set, if there is a training set to compare it with."""
    training = [taskset for taskset in tasksets if taskset.kind == "train"]
    if not training or len(training) == len(tasksets):
        return
    trained = {identity_of(config, task): task for taskset in training for task in reversed(taskset.tasks)}
    by_own_words = {words: task for taskset in training for task, words in _own_words(taskset)}
    for taskset in (taskset for taskset in tasksets if taskset.kind == "eval"):
        same = [(task, twin) for task in taskset.tasks if (twin := trained.get(identity_of(config, task)))]
        # The words that a set's prompts share may be what they ask, so a twin without them needs the same answer too.
        alike = [
            (task, twin)
            for task, words in _own_words(taskset)
            if (twin := by_own_words.get(words)) and bare_answers(task) == bare_answers(twin)
            if task.reference is not None or is_plain(config, task)
        ]
        if leaked := same or alike:
            task, twin = leaked[0]
            message = f"{taskset.some(len(leaked))} are also trained on"
            message += "" if same else ", but for their other columns or the words that all of a set's prompts share"
            example = f"{quoted(question_of(task))} is also row {twin.row} of task set {twin.taskset!r}"
            finding = Finding("error" if same else "warning", "eval_leak", taskset.subject, message)
            yield finding.at(task, example, _REMEDY, len(leaked))
        else:
            part = "" if all(taskset.whole for taskset in training) else ", as far as they were read"
            yield Finding("ok", "eval_leak", taskset.subject, f"none of its prompts is in the training sets{part}")


def _own_words(taskset: TaskSet) -> Iterator[tuple[Task, str]]:
    """Yield each task with its question, less the words that all the set's start and end with, such as a template's."""
    questions = [f" {' '.join(question_of(task).split())} " for task in taskset.tasks]
    start, end = (commonprefix([q[::step] for q in questions]).rfind(" ") for step in (1, -1))  # noqa: RUF071
    for task, question in zip(taskset.tasks, questions, strict=True):
        if words := question[start : len(question) - end].strip():
            yield task, words
