"""The token recorder, which keeps the ids that the model sampled and never encodes its replies again.

Each request gives the whole conversation as messages. If those extend a recorded turn, the prompt is that turn's ids
followed by the ids of only the new messages. Otherwise a new sequence starts. So the turns form trees.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from rollstream.engines.protocol import Completion, Constraint, Request
from rollstream.episodes import call_limits
from rollstream.errors import ContextFullError, PermanentError
from rollstream.rendering.conversation import Conversation, Prompt, checked
from rollstream.rendering.formats.protocol import ParsedReply
from rollstream.rendering.renderer import Renderer
from rollstream.rendering.stops import before_stop, cut_at_stop
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids, Message, Sampling
from rollstream.wire.experience import CONSTRAINED
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in
from rollstream.wire.sharing.arrays import common_length

OnTokens = Callable[[Ids], Awaitable[None]]
"""Takes the next tokens of a reply in progress, which no crash can change any more. It never gets the last ones."""


class PolicySampler(Protocol):
    """The model that is being trained, as one sample sees it."""

    @property
    def renderer(self) -> Renderer: ...

    def first_prompt(self, conversation: Conversation) -> Prompt:
        """Render and encode a conversation that extends no turn."""

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        """Return a reply. This sets the request's seed, and cuts its `max_tokens` to fit the context."""


@dataclass(eq=False, slots=True)
class Turn:
    """One reply of the model, with the ids that led to it."""

    parent: "Turn | None"
    """The turn whose token sequence this one extends."""
    messages: list[Message]
    """The whole conversation, of which this turn's reply is the last message. Turns share equal messages."""
    tools: Tools
    template_kwargs: Mapping[str, Any]
    bridge_ids: Ids
    """The ids between the parent's reply and this one, or the whole prompt if there is no parent."""
    completion: Completion
    sampling: Sampling
    text: str
    """The reply as written, with any thought and tool calls in it."""
    parsed: ParsedReply
    overflow: bool = False
    """Whether the messages after this turn filled the context, so that no further reply fit."""
    id: str = ""
    """The id by which an agent knows the reply, if it came through an API."""
    system: str | None = None
    """The system prompt that the agent sent apart from its messages, and that the first message starts with."""

    def path(self) -> list["Turn"]:
        """Return the turns from the root to this one."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def pieces(self) -> list[Ids]:
        """Return each turn's bridge ids and reply ids, from the start of the conversation to the end of this reply."""
        return [ids for turn in self.path() for ids in (turn.bridge_ids, turn.completion.ids)]


@dataclass(slots=True)
class TurnPlan:
    """A turn that has its prompt, and has yet to be sampled."""

    conversation: Conversation
    extended: Turn | None
    """The turn whose messages this one extends. It is also the `parent`, unless the template has no bridge."""
    parent: Turn | None
    prompt: Prompt
    ids: Ids
    """The whole prompt: the parent's sequence, and then `prompt`."""
    media: tuple[Media, ...]
    constraint: Constraint | None
    read_calls: bool
    parallel_calls: bool


class _Tip(NamedTuple):
    """The turn with the longest conversation, and all that led to it. Extending it takes no pass over the turns."""

    turn: Turn
    prompt_ids: Ids
    media: tuple[Media, ...]


class Recorder:
    """Samples turns from the policy, and records each with its exact token ids."""

    def __init__(self, policy: PolicySampler, template_kwargs: Mapping[str, Any] = {}) -> None:
        """`template_kwargs` are the chat template's variables for every turn."""
        self._policy, self._template_kwargs = policy, template_kwargs
        self.renderer = policy.renderer
        self.turns: list[Turn] = []
        self._nested: list[Turn] = []
        """The latest turns with no parent, as long as each one's prompt is the start of the next one's."""
        self._tip: _Tip | None = None
        self._longest = 0
        """The most messages that any turn has."""

    async def plan(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        *,
        template_kwargs: Mapping[str, Any] = {},
        constraint: Constraint | None = None,
        read_calls: bool = True,
        force_call: bool | str = False,
        parallel_calls: bool = True,
        after: Turn | None = None,
        prefill: bool | None = None,
    ) -> TurnPlan:
        """Build the prompt of the next turn, which records nothing.

        If the last message is an assistant message that the model did not write, the reply continues it as a prefill.
        `prefill` overrides that either way.
        Tool calls are parsed from the reply if there are `tools` and `read_calls` is set. `force_call` starts the reply
        with a call: of the tool that it names, or of any. Of several turns with the same messages, `after` is extended.
        Where calls are read, a `constraint` is a schema, which binds the reply unless that is a call.
        """
        renderer, tip = self.renderer, self._tip
        kwargs = {**self._template_kwargs, **template_kwargs} if template_kwargs else self._template_kwargs
        parent: Turn | None
        if tip and after in (None, tip.turn) and _extends(messages, tip.turn, tools, kwargs):
            parent, new = tip.turn, checked(messages, len(tip.turn.messages))
            messages, media = parent.messages + new, tip.media + images_in(new)
        else:
            messages = checked(messages)
            media = images_in(messages)
            parent = self._find_parent(messages[:-1] if prefill else messages, tools, kwargs, after)
            if self.turns:
                _reuse_equal(messages, (parent or self.turns[-1]).messages)
        if media:
            await renderer.prepare(media)
        conversation = Conversation(messages, tools, kwargs)
        if prefill is None:
            prefill = messages[-1]["role"] == "assistant" and len(messages) > len(parent.messages if parent else ())
        if prefill:
            conversation.prefill = _pop_prefill(messages)
        read_calls = read_calls and bool(tools)
        if force_call:
            conversation.force, constraint = "call", None
            conversation.forced_tool = force_call if isinstance(force_call, str) else None
        elif constraint:
            conversation.force = "either" if read_calls else "answer"
            if read_calls:
                assert constraint.schema is not None
                constraint = call_limits.answer_or_call(renderer, constraint.schema, tools)
        extended = parent
        parent, prompt = self._prompt(parent, conversation)
        ids = prompt.ids
        if parent:
            before = [tip.prompt_ids, parent.completion.ids] if tip and tip.turn is parent else parent.pieces()
            ids = np.concatenate([*before, ids])
        return TurnPlan(conversation, extended, parent, prompt, ids, media, constraint, read_calls, parallel_calls)

    async def reply(self, messages: Sequence[Message], sampling: Sampling, tools: Tools = None, **options: Any) -> Turn:
        """Sample and record the next turn. `options` are those of `plan`. A constrained reply calls no tool."""
        options.setdefault("read_calls", not options.get("constraint"))
        return await self.sample(await self.plan(messages, tools, **options), sampling)

    async def sample(self, plan: TurnPlan, sampling: Sampling, on_tokens: OnTokens | None = None) -> Turn:
        """Sample and record a planned turn."""
        parent, prompt, ids, constraint = plan.parent, plan.prompt, plan.ids, plan.constraint
        messages, tools, kwargs = plan.conversation.messages, plan.conversation.tools, plan.conversation.kwargs
        # The parent's last token is the first that the model has yet to read.
        input_start = len(ids) - len(prompt.ids) - 1 if parent else 0
        stop_ids = self.renderer.stop_ids(tools)
        request = Request(ids, sampling, 0, stop_ids, constraint, plan.media, input_start=input_start)
        try:
            completion = await self._policy.sample(request, on_tokens)
        except ContextFullError:
            if self.turns:
                (plan.extended or self.turns[-1]).overflow = True
            raise
        if constraint:
            arrays = completion.arrays | {CONSTRAINED: np.ones(len(completion), np.bool_)}
            completion = msgspec.structs.replace(completion, arrays=arrays)
        read_calls = plan.read_calls and (not constraint or call_limits.starts_call(self.renderer, completion.ids))
        streamed = on_tokens is not None
        completion, text, parsed, reply = self._read(prompt, completion, request, tools, read_calls, streamed)
        if len(parsed.calls) > 1 and not plan.parallel_calls:
            completion = call_limits.cut_after_first_call(self.renderer, prompt, completion, tools, streamed)
            completion, text, parsed, reply = self._read(prompt, completion, request, tools, read_calls, streamed)
        turn = Turn(parent, [*messages, reply], tools, kwargs, prompt.ids, completion, sampling, text, parsed)
        self.turns.append(turn)
        if not parent:
            self._share_prompts(turn)
        if len(turn.messages) >= self._longest:
            self._longest, self._tip = len(turn.messages), _Tip(turn, ids, plan.media)
        return turn

    def restore(self, turns: Iterable[Turn]) -> None:
        """Start from the turns that an earlier attempt recorded."""
        self.turns, self._tip = list(turns), None
        self._longest = max((len(turn.messages) for turn in self.turns), default=0)

    def _share_prompts(self, latest: Turn) -> None:
        """Make earlier whole prompts views of this turn's, if it starts with them, as when a history is rewritten."""
        nested, ids = self._nested, latest.bridge_ids
        if nested and common_length(nested[-1].bridge_ids, ids) == len(nested[-1].bridge_ids):
            ids = latest.bridge_ids = ids.view()
            ids.flags.writeable = False
            for turn in nested:
                turn.bridge_ids = ids[: len(turn.bridge_ids)]
        else:
            nested.clear()
        nested.append(latest)

    def _find_parent(
        self, messages: list[Message], tools: Tools, kwargs: Mapping[str, Any], after: Turn | None
    ) -> Turn | None:
        """Return the turn with the longest conversation that these messages start with: `after`, or else the latest."""
        for turn in (
            sorted(self.turns, key=lambda turn: (len(turn.messages), turn is after))[::-1] if self.turns else ()
        ):
            alike = len(turn.messages) <= len(messages) and turn.tools == tools and turn.template_kwargs == kwargs
            if alike and all(map(same_message, turn.messages, messages)):
                return turn
        return None

    def _prompt(self, parent: Turn | None, conversation: Conversation) -> tuple[Turn | None, Prompt]:
        """Return the bridge from the parent's reply, or no parent and a whole prompt if the template has no bridge."""
        if not parent:
            return None, self._policy.first_prompt(conversation)
        last, known = parent.completion, len(parent.messages)
        end_token = self.renderer.end_token(last.ids, last.finish_reason, parent.tools, parent.sampling.stop)
        if bridge := self.renderer.bridge(conversation, known - 1, end_token):
            return parent, bridge
        return None, self.renderer.prompt(conversation, known)

    def _read(
        self, prompt: Prompt, completion: Completion, request: Request, tools: Tools, read_calls: bool, streamed: bool
    ) -> tuple[Completion, str, ParsedReply, Message]:
        """Return a reply's tokens up to any stop string, its text before that string, its parts and its message."""
        renderer, stop, seed = self.renderer, request.sampling.stop, request.seed
        if stop:
            completion = cut_at_stop(renderer.tokenizer, completion, stop)
        whole = renderer.tokenizer.decode(completion.ids)
        if prompt.prefill:
            prompt = replace(prompt, prefill=prompt.prefill + _dropped_space(renderer, prompt.ids, completion.ids))
        end_token = renderer.end_token(completion.ids, completion.finish_reason, tools, stop)
        # The stop string is parsed with the rest, since it may be the marker that closes a thought or a call.
        parsed = renderer.parse(prompt, completion.ids, whole, end_token, tools if read_calls else None, seed, streamed)
        text = before_stop(whole, stop) if stop else whole
        if rest := whole[len(text) :]:
            parsed.content, parsed.without_calls = _without(parsed.content, rest), _without(parsed.without_calls, rest)
            parsed.reasoning = parsed.reasoning if parsed.thought_closed else _without(parsed.reasoning, rest)
        text = prompt.prefill + text
        # An end token that is not special is in the text, and the template would put a second after the message.
        return completion, text, parsed, _message_of(text.removesuffix(end_token), parsed, renderer.thought_is_text)


def _extends(messages: Sequence[Message], turn: Turn, tools: Tools, kwargs: Mapping[str, Any]) -> bool:
    """Return whether messages that are not yet normalized are exactly a turn's, followed by more."""
    known = turn.messages
    try:
        alike = len(messages) > len(known) and turn.tools == tools and turn.template_kwargs == kwargs
        return alike and messages[: len(known)] == known
    except (ValueError, RuntimeError):  # An image that is an array or a tensor does not compare as a bool.
        return False


def _reuse_equal(messages: list[Message], earlier: list[Message]) -> None:
    """Replace messages by the equal ones of an earlier turn, so that an episode holds each once."""
    for index, (message, known) in enumerate(zip(messages, earlier, strict=False)):
        if message == known:
            messages[index] = known


def _dropped_space(renderer: Renderer, before: Ids, reply: Ids) -> str:
    """Return the space that a reply starts with, if decoding drops it at the start of a text, as SentencePiece does."""
    last, first = before[-1:], reply[:1]
    left, right, both = (renderer.tokenizer.decode(ids, special=True) for ids in (last, first, np.append(last, first)))
    return " " if both == f"{left} {right}" else ""


def _without(text: str, end: str) -> str:
    return text.removesuffix(end if text.endswith(end) else end.rstrip())


def _pop_prefill(messages: list[Message]) -> str:
    """Take the last message off a conversation, and return its text for the model to continue."""
    last = messages.pop()
    if not messages:
        raise PermanentError("there are no messages to reply to, only the start of a reply")
    if last.get("tool_calls") or last.get("reasoning_content"):
        raise PermanentError(
            "the last message is an assistant's with `tool_calls` or `reasoning_content`, and only text can be"
            " continued: add the results of its calls, or write the start of the reply into its `content`"
        )
    prefill: str = last["content"]
    return prefill


def _message_of(text: str, parsed: ParsedReply, thought_is_text: bool) -> Message:
    """Return a reply as an assistant message. Its thought stays in the content, unless the text lacks its markers."""
    message: Message = {"role": "assistant", "content": parsed.without_calls if parsed.calls else text}
    if not thought_is_text:
        message["content"] = parsed.content
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
    if parsed.calls:
        message["tool_calls"] = [call.as_dict() for call in parsed.calls]
    return message


def same_message(recorded: Message, given: Message) -> bool:
    """Return whether a given message is the recorded one. Many clients strip a reply before they send it back."""
    if recorded == given:
        return True
    if not recorded["role"] == given["role"] == "assistant":
        return False
    content = recorded["content"]
    stripped = given["content"] in (content.strip(), content.lstrip(), content.rstrip())
    return stripped and recorded | {"content": given["content"]} == given
