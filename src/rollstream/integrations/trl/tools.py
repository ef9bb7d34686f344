"""TRL's `tools`: its loop of replies and tool calls for one sample, and what its reward functions and its log get.

The tools run in the trainer's process, since they may be closures, have state, or belong to a script that no runner can
import. The replies are sampled by the run, whose workflow is `outside`.
"""

import asyncio
import copy
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.utils import get_json_schema
from trl.chat_template_utils import parse_response
from trl.trainer.utils import is_async_callable

from rollstream.client.run import Run
from rollstream.errors import InputError, RollstreamError, describe, storable
from rollstream.integrations.trl.agent import BackgroundAgent, Complete
from rollstream.integrations.trl.rewards import as_trl_messages
from rollstream.integrations.trl.rollouts import Rollout, Rollouts, experiences_in
from rollstream.protocols.calls import Refusal
from rollstream.protocols.openai_chat import with_image_urls
from rollstream.store.episodes.agent_sessions import AgentVerdict
from rollstream.wire import Message, Task
from rollstream.wire.messages import Content, normal_content, normalize

log = logging.getLogger(__name__)

_CALLS, _FAILURES = "tool_calls", "tool_failures"
_THREAD_ERRORS = ("signal only works in main thread", "can only be used in that same thread")
"""What `signal` and `sqlite3` say to a tool that would work on the main thread, where TRL runs it."""
_THREAD_REMEDY = (
    "sync tools run on one thread of their own, and not on the main thread: time a call out without signals, and open "
    "a database in the tool or with check_same_thread=False"
)


@dataclass
class _ToolOutcome:
    """What came of one call: the tool's value, or what it raised."""

    value: object = None
    error: BaseException | None = None


class ToolLoop:
    """The tools of a trainer, and the episodes that it plays with them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.schemas: list[dict[str, Any]] = [get_json_schema(tool) for tool in trainer.tools]
        self._functions: dict[str, Callable[..., Any]] = {tool.__name__: tool for tool in trainer.tools}
        self._async = {name for name, tool in self._functions.items() if is_async_callable(tool)}
        self._thread = ThreadPoolExecutor(1, "rollstream-tools")
        self._has_warned = False
        # A tokenizer changes its own padding on each call, so the trainer's cannot be used from another thread.
        measurer = copy.copy(trainer)
        measurer.processing_class, measurer._tokenizer = copy.deepcopy((trainer.processing_class, trainer._tokenizer))
        self._suffix_ids = measurer._get_tool_suffix_ids

    @contextmanager
    def serving(self, run: Run) -> Iterator[None]:
        """Play the run's samples for the length of the block. Every rank calls this, and plays some."""
        agent = BackgroundAgent(run, self._play)
        if self._trainer.args.process_index == 0:
            agent.abandon_earlier()
        self._trainer.accelerator.wait_for_everyone()
        with agent.playing():
            yield

    async def _play(self, task: Task, complete: Complete) -> AgentVerdict:
        """Sample replies and answer their calls, until one has none or TRL would stop for a limit."""
        trainer, counts = self._trainer, Counter({_CALLS: 0, _FAILURES: 0})
        messages = with_image_urls(normalize(task.messages))
        request = {"messages": messages, "tools": task.tools or self.schemas}
        answer, iterations, prompt_length = await complete(request), 0, 0
        while not isinstance(answer, Refusal):
            reply, usage = answer["choices"][0]["message"], answer["usage"]
            prompt_length = prompt_length or usage["prompt_tokens"]
            if "tool_calls" not in reply or iterations >= trainer.max_tool_calling_iterations:
                return AgentVerdict(metrics=dict(counts))
            results, iterations = await self._results(reply["tool_calls"], counts), iterations + 1
            if trainer.max_completion_length:
                used = usage["total_tokens"] - prompt_length + await asyncio.to_thread(self._length_of, results)
                if used >= trainer.max_completion_length:
                    return AgentVerdict(metrics=dict(counts))
                request["max_tokens"] = trainer.max_completion_length - used
            messages += [reply, *with_image_urls(results)]
            answer = await complete(request)
        code, cause = answer.code, answer.message
        if code == "context_length_exceeded" and iterations:
            return AgentVerdict(metrics=dict(counts))
        if code == "invalid_request" and not iterations:
            raise InputError(f"the run cannot offer `tools` with the prompt of task {task.id!r}: {cause}")
        return AgentVerdict(error=cause)

    def _length_of(self, results: list[Message]) -> int:
        """Return the number of tokens that tool messages put between two replies."""
        return len(self._suffix_ids(as_trl_messages(results)))

    async def _results(self, calls: list[dict[str, Any]], counts: Counter[str]) -> list[Message]:
        """Run a reply's calls, and return their messages. As in TRL, those of async tools run last and come last."""
        later = [call for call in calls if call["function"]["name"] in self._async]
        first = [call for call in calls if call not in later]
        outcomes = [await asyncio.wrap_future(self._thread.submit(self._call, **call["function"])) for call in first]
        started = (
            asyncio.run_coroutine_threadsafe(self._call_async(**call["function"]), self._trainer.async_loop)
            for call in later
        )
        outcomes += await asyncio.gather(*map(asyncio.wrap_future, started))
        counts.update({_CALLS: len(calls), _FAILURES: sum(outcome.error is not None for outcome in outcomes)})
        return [
            {"role": "tool", "name": (name := call["function"]["name"]), "tool_call_id": call["id"]}
            | {"content": await asyncio.to_thread(self._content, name, outcome)}
            for call, outcome in zip(first + later, outcomes, strict=True)
        ]

    def _call(self, name: str, arguments: str) -> _ToolOutcome:
        if name not in self._functions:
            return _ToolOutcome(error=ValueError(f"Tool {name} not found."))
        try:
            return _ToolOutcome(self._functions[name](**json.loads(arguments)))
        except BaseException as error:  # A SystemExit would end the event loop that awaits the call.
            return _ToolOutcome(error=error)

    async def _call_async(self, name: str, arguments: str) -> _ToolOutcome:
        try:
            return _ToolOutcome(await self._functions[name](**json.loads(arguments)))
        except BaseException as error:
            return _ToolOutcome(error=error)

    def _content(self, name: str, outcome: _ToolOutcome) -> Content:
        """Return what the model is told of a call, or raise if it went wrong in a way that is not for the model."""
        value, error = outcome.value, outcome.error
        if error is not None and not isinstance(error, Exception):
            raise RollstreamError(f"the tool {name} raised {describe(error)}") from error
        if isinstance(value, list) and value and all(map(_is_part, value)):
            try:
                return normal_content(value)
            except ValueError as fault:
                raise InputError(f"the result of the tool {name} {fault}") from None
        text = storable(str(value if error is None else {"error": str(error)}))
        if any(mark in text for mark in _THREAD_ERRORS):
            if error is not None:
                raise InputError(f"the tool {name} raised {describe(error)}. Here {_THREAD_REMEDY}") from error
            if not self._has_warned:
                self._has_warned = True
                log.warning("the tool %s returned %.200s. Here %s", name, text, _THREAD_REMEDY)
        return text

    def completion(self, rollout: Rollout) -> list[Message]:
        """Return an episode's messages for reward functions, with each reply as TRL parses its ids."""
        replies, tokenizer = [], self._trainer._tokenizer
        for experience in rollout.experiences:
            ids, edges = experience.tokens.tolist(), np.flatnonzero(np.diff([False, *experience.action_mask, False]))
            for start, end in edges.reshape(-1, 2) + experience.prompt_length:
                replies.append(parse_response(tokenizer, ids[start:end], prefix=ids[:start], tools=self.schemas))
        messages = as_trl_messages(rollout.experiences[-1].messages[len(rollout.group.task.messages) :])
        if not messages:  # They are not stored for an episode of one plain reply.
            return replies
        return [replies.pop(0) if message["role"] == "assistant" else message for message in messages]

    def log_frequencies(self, rollouts: Rollouts, mode: str) -> None:
        """Add TRL's two metrics of tools, over all ranks' rows, to its next log entry. Every rank calls this."""
        accelerator, metrics = self._trainer.accelerator, self._trainer._metrics[mode]
        sums = [sum(one.metrics.get(name, 0) for one in experiences_in(rollouts)) for name in (_CALLS, _FAILURES)]
        own = torch.tensor([*sums, sum(map(bool, rollouts))], dtype=torch.float32, device=accelerator.device)
        calls, failures, rows = accelerator.reduce(own, "sum").tolist()
        metrics["tools/call_frequency"].append(calls / max(rows, 1))
        metrics["tools/failure_frequency"].append(failures / max(calls, 1))


def _is_part(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("type") in ("text", "image") and value["type"] in value
