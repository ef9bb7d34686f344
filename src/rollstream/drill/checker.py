"""Compares what was submitted with what the reader was given. It reads nothing of the service's own accounts."""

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
    """Task ids."""

    lost: set[str] = field(default_factory=set)
    """Never trained on."""
    duplicated: set[str] = field(default_factory=set)
    """Trained on twice, whole or in any sample."""
    corrupt: set[str] = field(default_factory=set)
    """With a sample missing, a wrong token, logprob or reward, or in a step that came back changed after a restore."""


def check(tasks: Iterable[Task], readings: Iterable[Reading]) -> Findings:
    submitted, found = {task.id: task for task in tasks}, Findings()
    trained, changed = _trained(readings)
    times = Counter(task_id for step in trained for task_id, _ in step.groups)
    found.lost = submitted.keys() - times.keys()
    found.duplicated = {task_id for task_id, count in times.items() if count > 1}
    found.corrupt = changed | (times.keys() - submitted.keys())
    for task_id, samples in (group for step in trained for group in step.groups):
        if len({sample.number for sample in samples}) < len(samples):
            found.duplicated.add(task_id)
        if task_id in submitted and not _intact(submitted[task_id], samples):
            found.corrupt.add(task_id)
    return found


def _trained(readings: Iterable[Reading]) -> tuple[list[Taken], set[str]]:
    """The steps that the reader's model would have in it at the end, and the tasks of any step that changed."""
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


def _intact(task: Task, samples: list[SampleDigest]) -> bool:
    if {sample.number for sample in samples} != set(range(task.n)) or len({s.seed for s in samples}) < task.n:
        return False
    prompt = _tokenizer.encode(_tokenizer.render(task.messages, open_reply=True))
    for sample in samples:
        ids, logprobs = expected(prompt, sample.seed, workload.TOKENS)
        if (sample.checksum, sample.reward) != (
            checksum(prompt, ids, logprobs),
            workload.right_reward(_tokenizer.decode(ids), task),
        ):
            return False
    return True
