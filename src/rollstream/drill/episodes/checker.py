"""Compares the episodes that were delivered with the engines' log and the sandboxes. It uses no service counter."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rollstream.drill import event_log, workload
from rollstream.drill.checker import Findings, check, trained_steps
from rollstream.drill.episodes import sandbox
from rollstream.drill.episodes.workload import reply_lengths
from rollstream.drill.event_log import Generation, Reading, Requested, SampleDigest, Transcript
from rollstream.drill.faults import Fault
from rollstream.drill.replies import matching_length
from rollstream.drill.report import EpisodeFigures
from rollstream.engines.sim import expected
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.wire import Floats, Ids, Message, Task

_tokenizer = ByteTokenizer()


def check_episodes(
    tasks: Sequence[Task], readings: Sequence[Reading], folder: Path, faults: Sequence[Fault] = ()
) -> tuple[Findings, EpisodeFigures]:
    """Find the tasks that were harmed, and count the tokens and effects, from the evidence in `folder`."""
    engines, sandboxes = _EngineLog(event_log.generations(folder).read_new()), sandbox.contents(folder)
    audit = _Audit(engines, sandboxes)
    findings = check(tasks, readings, is_intact=audit.is_intact)
    findings.duplicated |= audit.duplicated
    samples = (sample for step in trained_steps(readings)[0] for _, group in step.groups for sample in group)
    delivered = sum(sum(sample.transcript.mask) for sample in samples if sample.transcript)
    generated = engines.generated.total()
    unused = sandboxes.keys() - audit.sandboxes_used
    abandoned = [sandboxes[name] for name in unused if name.startswith(sandbox.EPISODE)]
    return findings, EpisodeFigures(
        tokens_generated=generated,
        tokens_delivered=delivered,
        share_generated_again=max(0, generated - delivered) / max(1, generated),
        tokens_again_by_fault=engines.undelivered_by_fault(faults),
        effects_applied_twice=audit.repeated,
        effects_not_in_episode=audit.foreign,
        sandboxes_left=len(sandbox.remaining(folder)),
        once_effects=audit.once_effects,
        replies_resumed=audit.resumed,
        episodes_restarted=len(abandoned),
        turns_restarted=sum(map(len, abandoned)),
    )


class _EngineLog:
    """The requests that the engines ran, each known by its seed, with how much of each was generated and delivered."""

    def __init__(self, events: Sequence[Generation]) -> None:
        self._by_prompt: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._began: dict[int, float] = {}
        self.generated, self.delivered = Counter[int](), Counter[int]()
        for event in events:
            if isinstance(event, Requested):
                self._by_prompt[event.prompt_length, event.prompt_checksum].append(event.seed)
                self._began[event.seed] = event.time
            else:
                self.generated[event.seed] = event.tokens

    def source_of(self, prompt: Ids, reply: tuple[Ids, Floats]) -> tuple[int, int]:
        """Return how much of a reply's start any request for exactly this prompt generated, and that request's seed."""
        seeds = self._by_prompt[len(prompt), event_log.checksum([prompt])]
        matches = ((matching_length(reply, expected(prompt, seed, self.generated[seed])), seed) for seed in seeds)
        return max(matches, default=(0, 0))

    def undelivered_by_fault(self, faults: Sequence[Fault]) -> dict[str, int]:
        """Count the undelivered tokens by kind of fault. A request's belong to the first fault after it began."""
        injected = [(fault.injected_at, fault.kind.name) for fault in faults if fault.injected_at]
        counts = {name: 0 for _, name in sorted(injected, key=lambda each: each[1])}
        for seed, tokens in (self.generated - self.delivered).items() if injected else ():
            index = bisect_left(injected, (self._began[seed], ""))
            counts[injected[min(index, len(injected) - 1)][1]] += tokens
        return counts


class _Audit:
    """Checks delivered samples one by one, and keeps count of what it finds."""

    def __init__(self, engines: _EngineLog, sandboxes: dict[str, list[str]]) -> None:
        self._engines, self._sandboxes = engines, sandboxes
        self.duplicated: set[str] = set()
        """The tasks with a sample whose tokens another sample has too."""
        self.sandboxes_used: set[str] = set()
        self.repeated = self.foreign = self.once_effects = self.resumed = 0

    def is_intact(self, task: Task, samples: list[SampleDigest]) -> bool:
        # Every sample's tokens and effects are counted, also after one has failed.
        verdicts = [self._is_sample_intact(task, sample) for sample in samples]
        return all(verdicts)

    def _is_sample_intact(self, task: Task, sample: SampleDigest) -> bool:
        if not (transcript := sample.transcript):
            return False
        ids, logprobs, mask = transcript.arrays()
        bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
        replies = [_tokenizer.decode(ids[start:end]) for start, end in bounds]
        effects = [sandbox.effect_of(turn, reply) for turn, reply in enumerate(replies)]
        sampled = [self._was_sampled(task, ids[:end], logprobs[:end], start) for start, end in bounds]
        has_effects = task.workflow == "long_reply" or self._has_effects(task, transcript, effects)
        return (
            all(sampled)
            and has_effects
            and [end - start for start, end in bounds] == reply_lengths(task)
            and np.array_equal(ids, _conversation(task, replies, effects))
            and not logprobs[~mask].any()
            and sample.reward == workload.expected_reward(replies[-1], task)
        )

    def _was_sampled(self, task: Task, ids: Ids, logprobs: Floats, start: int) -> bool:
        """Return whether each token from `start` on came, with its logprob, from a request for the tokens before it."""
        pieces = 0
        while start < len(ids):
            length, seed = self._engines.source_of(ids[:start], (ids[start:], logprobs[start:]))
            if not length:
                return False
            if self._engines.delivered[seed]:
                self.duplicated.add(task.id)
            self._engines.delivered[seed] = length
            start, pieces = start + length, pieces + 1
        self.resumed += pieces > 1
        return True

    def _has_effects(self, task: Task, transcript: Transcript, effects: list[str]) -> bool:
        """Count the surplus effects in a sample's sandbox, and return whether it has all the sample's own."""
        self.sandboxes_used.add(transcript.sandbox)
        applied, own = Counter(self._sandboxes.get(transcript.sandbox, ())), Counter(effects)
        for effect, surplus in (applied - own).items():
            if effect in own:
                self.repeated += surplus
            else:
                self.foreign += surplus
        self.once_effects += len(effects) if task.workflow == "recorded" else 0
        return own <= applied


def _conversation(task: Task, replies: list[str], effects: list[str]) -> Ids:
    """Return the tokens of a sample with these replies, whose sandbox had only their effects."""
    messages: list[Message] = list(task.messages)
    for turn, reply in enumerate(replies[:-1]):
        observed = sandbox.observation(effects[: turn + 1])
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": observed}]
    return _tokenizer.encode(_tokenizer.render(messages, open_reply=True) + replies[-1])
