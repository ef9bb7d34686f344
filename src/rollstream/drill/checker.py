"""Compares what was submitted with what the reader received. It uses none of the service's own counters."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rollstream.drill import workload
from rollstream.drill.event_log import Announced, Publishing, Reading, Resumed, SampleDigest, Saved, Taken, checksum
from rollstream.drill.replies import expected_reply
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.wire import Task

_tokenizer = ByteTokenizer()


@dataclass
class Findings:
    """The ids of the tasks that the faults harmed."""

    lost: set[str] = field(default_factory=set)
    """Tasks that were never trained on. The drill lets none be dropped, so one that is dropped as stale is lost."""
    duplicated: set[str] = field(default_factory=set)
    """Tasks that were trained on twice, as a whole or in any sample."""
    corrupt: set[str] = field(default_factory=set)
    """Tasks with a missing sample or a wrong token, logprob, array, reward or version, or whose step has changed."""
    stale: set[str] = field(default_factory=set)
    """Tasks that were delivered with a token from older weights than the bound allows."""


@dataclass
class Coverage:
    """How much the reader did that the checks depend on. A check that had nothing to judge shows here as 0."""

    publications: int
    restores: int
    """The times that the reader went back to an earlier step."""
    large_groups: int
    staleness_max: int
    """The most steps trained between any token's weights and the step that it was delivered in."""


def check(
    tasks: Sequence[Task],
    readings: Sequence[Reading],
    max_staleness: int = workload.MAX_STALENESS,
    is_intact: Callable[[Task, list[SampleDigest]], bool] | None = None,
) -> Findings:
    """Find the submitted tasks that the reader's event log shows to be lost, duplicated, corrupt or too stale.

    `is_intact` judges the content of a task's samples, which by default must be what their seeds imply.
    """
    is_intact = is_intact or _follows_from_seeds
    submitted, found = {task.id: task for task in tasks}, Findings()
    trained, changed, _ = trained_steps(readings)
    times = Counter(task_id for step in trained for task_id, _ in step.groups)
    found.lost = submitted.keys() - times.keys()
    found.duplicated = {task_id for task_id, count in times.items() if count > 1}
    found.corrupt = changed | (times.keys() - submitted.keys())
    for task_id, samples in (group for step in trained for group in step.groups):
        if len({sample.number for sample in samples}) < len(samples):
            found.duplicated.add(task_id)
        if (task := submitted.get(task_id)) and not (is_intact(task, samples) and _is_complete(task, samples)):
            found.corrupt.add(task_id)
    for task_id, staleness in _stalenesses(readings):
        if staleness is None:
            found.corrupt.add(task_id)
        elif staleness > max_staleness:
            found.stale.add(task_id)
    return found


def coverage(tasks: Sequence[Task], readings: Sequence[Reading]) -> Coverage:
    trained, _, restores = trained_steps(readings)
    large = {task.id for task in tasks if "megabytes" in task.data}
    return Coverage(
        publications=sum(isinstance(entry, Announced) for entry in readings),
        restores=restores,
        large_groups=sum(task_id in large for step in trained for task_id, _ in step.groups),
        staleness_max=max([0, *(staleness or 0 for _, staleness in _stalenesses(readings))]),
    )


def trained_steps(readings: Sequence[Reading]) -> tuple[list[Taken], set[str], int]:
    """Return the steps that the final model is trained on, the tasks of any that changed, and the restores."""
    trained: list[Taken] = []
    first: dict[int, Taken] = {}
    changed: set[str] = set()
    checkpoints, restores = [0], 0
    for entry in readings:
        if isinstance(entry, Saved):
            checkpoints.append(len(trained))
        elif isinstance(entry, Resumed):
            del checkpoints[len(checkpoints) - entry.discarded :]
            restores += checkpoints[-1] < len(trained)
            del trained[checkpoints[-1] :]
        elif isinstance(entry, Taken):
            trained.append(entry)
            if (before := first.setdefault(entry.step, entry)).groups != entry.groups:
                changed |= {task_id for task_id, _ in before.groups + entry.groups}
    return trained, changed, restores


def _stalenesses(readings: Sequence[Reading]) -> list[tuple[str, int | None]]:
    """List the task and the staleness of each version in each delivery. It is None if the version was not published.

    Deliveries that a restore undid count too, since the trainer trained on them.
    """
    found: list[tuple[str, int | None]] = []
    steps, latest = {0: 0}, 0
    unconfirmed: list[int] = []
    for entry in readings:
        if isinstance(entry, Publishing):
            unconfirmed.append(entry.step)
        elif isinstance(entry, Announced):
            steps[entry.version] = unconfirmed.pop()
            # Skipped numbers went to publications during which the reader was killed, in their order. Where it is
            # unknown to which of them, a number counts as the latest step that it can be.
            skipped = range(latest + 1, entry.version)
            if (spare := len(unconfirmed) - len(skipped)) >= 0:
                steps |= {version: max(unconfirmed[i : i + spare + 1]) for i, version in enumerate(skipped)}
            latest, unconfirmed = entry.version, []
        elif isinstance(entry, Taken):
            for task_id, samples in entry.groups:
                for version in {version for sample in samples for version in sample.versions}:
                    found.append((task_id, entry.step - 1 - steps[version] if version in steps else None))
    return found


def _is_complete(task: Task, samples: list[SampleDigest]) -> bool:
    """Return whether a task has all its samples, each with a seed of its own."""
    return {sample.number for sample in samples} == set(range(task.n)) and len({s.seed for s in samples}) >= task.n


def _follows_from_seeds(task: Task, samples: list[SampleDigest]) -> bool:
    """Return whether each of a task's samples has the tokens, arrays and reward that its seed implies."""
    prompt = _tokenizer.encode(_tokenizer.render(task.messages, open_reply=True))
    for sample in samples:
        ids, logprobs = expected_reply(prompt, sample.seed, workload.TOKENS, sample.offsets)
        reward = workload.expected_reward(_tokenizer.decode(ids), task)
        arrays = prompt, ids, logprobs, *workload.expected_arrays(task, sample.seed).values()
        if (sample.checksum, sample.reward) != (checksum(arrays), reward):
            return False
    return True
