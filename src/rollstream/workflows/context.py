"""What a workflow is given beside its task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollstream.config.engine import SamplingConfig
from rollstream.config.root import POLICY
from rollstream.engines.pool import Affinity, EnginePool
from rollstream.engines.protocol import Completion, Request
from rollstream.errors import PermanentError
from rollstream.wire import Ids, Message, Sampling
from rollstream.workflows.chat import Chat
from rollstream.workflows.seeds import derive


@dataclass
class Setting:
    """What the samples of one attempt share."""

    models: Mapping[str, EnginePool]
    sampling: Sampling
    attempt_id: str
    affinity: Affinity = field(default_factory=Affinity)
    _prompt: tuple[list[Message], Ids] | None = None

    def prompt_ids(self, messages: list[Message]) -> Ids:
        """The samples of a task mostly open with the same messages, which are then tokenized once."""
        if not self._prompt or self._prompt[0] != messages:
            tokenizer = self.models[POLICY].tokenizer
            self._prompt = list(messages), tokenizer.encode(tokenizer.render(messages, open_reply=True))
        return self._prompt[1]


class Context:
    """One sample's view of the run."""

    def __init__(self, setting: Setting, sample: int, seed: int, time_left: Callable[[], float]) -> None:
        self._setting, self._time_left, self._calls = setting, time_left, 0
        self.sample = sample
        """Which of the task's `n` samples this is, from 0."""
        self.seed = seed
        """This sample's own, the same on every attempt."""
        self.published: dict[str, Any] = {}
        """Keys set here show in the runner's live state."""

    @property
    def attempt_id(self) -> str:
        """Unique to this attempt at this sample: a name for a sandbox, say."""
        return f"{self._setting.attempt_id}-{self.sample}"

    @property
    def time_left(self) -> float:
        """Seconds until this attempt is cancelled."""
        return self._time_left()

    def chat(self, messages: Sequence[Message]) -> Chat:
        """Start a conversation with the model that is being trained."""
        pool = self._setting.models[POLICY]
        return Chat(list(messages), pool.tokenizer, self._setting.prompt_ids, self._generate)

    async def _generate(self, prompt: Ids, overrides: Mapping[str, Any]) -> tuple[Completion, Sampling]:
        pool = self._setting.models[POLICY]
        sampling = with_overrides(self._setting.sampling, overrides)
        room = pool.info.max_length - len(prompt)
        if room < 1:
            limit = pool.info.max_length
            raise PermanentError(f"the prompt has {len(prompt)} tokens, and prompt and reply may have {limit} together")
        fitted = sampling if sampling.max_tokens <= room else msgspec.structs.replace(sampling, max_tokens=room)
        seed = derive(self.seed, self._calls) if self._calls else self.seed
        self._calls += 1
        return await pool.generate(Request(prompt, fitted, seed), self._setting.affinity), sampling


def with_overrides(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    if not overrides:
        return sampling
    try:
        return Sampling(**SamplingConfig(**msgspec.structs.asdict(sampling) | dict(overrides)).model_dump())
    except ValueError as error:
        raise PermanentError(f"bad sampling settings {dict(overrides)!r}: {error}") from None
