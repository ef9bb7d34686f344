"""Compares what was submitted with what the reader received. It uses none of the service's own counters."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollstream.drill import workload
from rollstream.drill.event_log import Reading, Resumed, SampleDigest, Saved, Taken, checksum
from rollstream.engines.sim import expected
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.wire import Task

_tokenizer = ByteTokenizer()


@dataclass
class Findings:
    """The ids of the tasks that the faults harmed."""

    lost: set[str] = field(default_factory=set)
    """Tasks that were never trained on."""
    duplicated: set[str] = field(default_factory=set)
    """Tasks that were trained on twice, as a whole or in any sample."""
    corrupt: set[str] = field(default_factory=set)
    """Tasks with a missing sample or a wrong token, logprob or reward, or whose step changed after a restore."""


def check(tasks: Iterable[Task], readings: Iterable[Reading]) -> Findings:
    """Find the submitted tasks that the reader's event log shows to be lost, duplicated or corrupt."""
    submitted, found = {task.id: task for task in tasks}, Findings()
    trained, changed = _trained_steps(readings)
    times = Counter(task_id for step in trained for task_id, _ in step.groups)
    found.lost = submitted.keys() - times.keys()
    found.duplicated = {task_id for task_id, count in times.items() if count > 1}
    found.corrupt = changed | (times.keys() - submitted.keys())
    for task_id, samples in (group for step in trained for group in step.groups):
        if len({sample.number for sample in samples}) < len(samples):
            found.duplicated.add(task_id)
        if task_id in submitted and not _is_intact(submitted[task_id], samples):
            found.corrupt.add(task_id)
    return found


def _trained_steps(readings: Iterable[Reading]) -> tuple[list[Taken], set[str]]:
    """Return the steps that the reader's final model would be trained on, and the tasks of any step that changed."""
    trained: list[Taken] = []
    first: dict[int, Taken] = {}
    changed: set[str] = set()
    saved = 0
    for entry in readings:
        if isinstance(entry, Saved):
            saved = len(trained)
        elif isinstance(entry, Resumed):
            del trained[saved:]
        else:
            trained.append(entry)
            if (before := first.setdefault(entry.step, entry)).groups != entry.groups:
                changed |= {task_id for task_id, _ in before.groups + entry.groups}
    return trained, changed


def _is_intact(task: Task, samples: list[SampleDigest]) -> bool:
    """Return whether a task has all its samples, each with the tokens, logprobs and reward that its seed implies."""
    if {sample.number for sample in samples} != set(range(task.n)) or len({s.seed for s in samples}) < task.n:
        return False
    prompt = _tokenizer.encode(_tokenizer.render(task.messages, open_reply=True))
    for sample in samples:
        ids, logprobs = expected(prompt, sample.seed, workload.TOKENS)
        reward = workload.expected_reward(_tokenizer.decode(ids), task)
        if (sample.checksum, sample.reward) != (checksum(prompt, ids, logprobs), reward):
            return False
    return True
