"""A conversation kept as token ids. What the model sampled is appended as it came and never encoded again."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstream.engines.protocol import Completion
from rollstream.engines.tokenizer import Tokenizer
from rollstream.errors import PermanentError
from rollstream.wire import Experience, Ids, Message, Sampling, Span

_STAND_IN = "\ue000reply\ue000"


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    ids: Ids
    finish_reason: str


class Chat:
    def __init__(
        self,
        messages: list[Message],
        tokenizer: Tokenizer,
        prompt_ids: Callable[[list[Message]], Ids],
        generate: Callable[[Ids, Mapping[str, Any]], Awaitable[tuple[Completion, Sampling]]],
    ) -> None:
        self.messages = messages
        self._tokenizer, self._prompt_ids, self._generate = tokenizer, prompt_ids, generate
        self._turns: list[tuple[Ids, Completion]] = []
        """Each reply, behind the ids that came between it and the one before."""
        self._last_reply = 0
        self._sampling = Sampling()

    def add(self, role: str, content: str) -> None:
        """Add a message that the model did not write. Its tokens are masked out."""
        self.messages.append({"role": role, "content": content})

    async def generate(self, **sampling: Any) -> Reply:
        """The model's next turn, with any overrides of the sampling settings."""
        if not self.messages:
            raise PermanentError("there are no messages to reply to: the task has no prompt")
        between = self._bridge() if self._turns else self._prompt_ids(self.messages)
        earlier = [ids for before, completion in self._turns for ids in (before, completion.ids)]
        completion, self._sampling = await self._generate(
            np.concatenate([*earlier, between]) if earlier else between, sampling
        )
        self._turns.append((between, completion))
        self._last_reply = len(self.messages)
        text = self._tokenizer.decode(completion.ids)
        self.add("assistant", text)
        return Reply(text, completion.ids, completion.finish_reason)

    def _bridge(self) -> Ids:
        """What the template puts between the last reply and the next."""
        messages = list(self.messages)
        messages[self._last_reply] = {"role": "assistant", "content": _STAND_IN}
        text = self._tokenizer.render(messages, open_reply=True).rpartition(_STAND_IN)[2]
        last = self._turns[-1][1]
        if last.finish_reason == "stop":
            text = text.removeprefix(self._tokenizer.decode(last.ids[-1:], special=True))
        return self._tokenizer.encode(text)

    def experience(
        self, reward: float | None = None, *, metrics: Mapping[str, float] = {}, info: Mapping[str, Any] = {}
    ) -> Experience:
        """The conversation up to the last reply, as one sequence. Without a reward, the config's scores it."""
        if not self._turns:
            raise PermanentError("chat.experience() was called before chat.generate()")
        (prompt, first), last = self._turns[0], self._turns[-1][1]
        ids, logprobs, mask, spans = first.ids, first.logprobs, None, list[Span](first.spans)
        for between, completion in self._turns[1:]:
            start = len(ids) + len(between)
            spans += [(start + begin, start + end, version) for begin, end, version in completion.spans]
            ids = np.concatenate([ids, between, completion.ids])
            logprobs = np.concatenate([logprobs, np.zeros(len(between), np.float32), completion.logprobs])
            mask = np.zeros(len(ids), np.bool_)
            for begin, end, _ in spans:
                mask[begin:end] = True
        return Experience(
            prompt_ids=prompt,
            response_ids=ids,
            logprobs=logprobs,
            mask=mask,
            spans=spans,
            reward=None if reward is None else float(reward),
            sampling=self._sampling,
            finish_reason=last.finish_reason,
            response=self.messages[self._last_reply]["content"],
            messages=self.messages[: self._last_reply + 1],
            metrics={name: float(value) for name, value in metrics.items()},
            info=dict(info),
        )
