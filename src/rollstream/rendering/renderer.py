"""The renderer, which owns all that depends on a model's family: prompts, bridges, stop tokens and parsing.

It relies on four invariants:

- No message is lost. Every shape of conversation is rendered once with placeholders, which must all be in the result.
- A reply is never encoded again. The bridge to the next turn is the text that the template puts after a stand-in for
  the reply, so it does not matter how the template rewrites earlier turns. Earlier messages are left out of that
  rendering only if the template's source shows that it cannot read them (`template_reach`).
- Tools are offered only if the calls that the template renders are parsed back exactly (`round_trip`).
- No image is lost. The template must write one placeholder for each, which is then expanded as the processor would.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError
from rollstream.rendering import round_trip
from rollstream.rendering.conversation import Conversation, Prompt, checked
from rollstream.rendering.formats import registry
from rollstream.rendering.formats.protocol import ParsedReply, ReplyFormat
from rollstream.rendering.images import ImageProcessor
from rollstream.rendering.reply_stream import ReplyStream
from rollstream.rendering.reply_text import ReplyDecoder
from rollstream.rendering.round_trip import CallFormat, TurnEnd
from rollstream.rendering.template import ANSWER, IMAGE, QUESTION, RAW, ChatTemplate, placeholder, read_template
from rollstream.rendering.tokenizer import load_tokenizer
from rollstream.rendering.tool_calls import ToolCall, Tools
from rollstream.rendering.tool_support import ToolSupport, calling, link_results, new_call_id, probe_call
from rollstream.util.formatting import counted
from rollstream.util.seeds import derive
from rollstream.wire import Ids, Message
from rollstream.wire.media import Media, ProcessorSpec
from rollstream.wire.messages import images_in, labelled_text

_MAX_SHAPES = 1024
_REPLY = placeholder("argument")


class Renderer:
    """Turns messages into token ids and a reply's ids into reasoning, content and tool calls, for one model."""

    def __init__(
        self,
        template: ChatTemplate,
        tool_format: str = registry.AUTO,
        base: Path = Path(),
        images: ImageProcessor | None = None,
    ) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.images = images or ImageProcessor(ProcessorSpec(""))
        markers = template.thought_markers or registry.THINK
        self._chosen = None if tool_format == registry.AUTO else registry.named(tool_format, markers, base)
        self._plain = round_trip.plain_format(template)
        self._answer_end = round_trip.answer_end(template, self._plain)
        self._answer_stops = self._token_ids(*round_trip.answer_stops(template, self._plain, self._answer_end))
        self._decoder = ReplyDecoder(self.tokenizer, self._plain)
        self._whole_shapes: set[object] = set()

    @cached_property
    def _support(self) -> ToolSupport:
        return ToolSupport.of(self.template)

    @cached_property
    def _calls(self) -> CallFormat:
        return round_trip.call_format(self._support, self._chosen, self._answer_end)

    @property
    def thought_is_text(self) -> bool:
        """Whether a thought's markers are in a reply's text, which they are not if they are special tokens."""
        return self._decoder.markers_are_text

    @property
    def call_layout(self) -> ReplyFormat:
        """The format of a reply that may call tools."""
        return self._calls.layout

    @cached_property
    def call_opening(self) -> str:
        """The text that every call starts with. Raises PermanentError if an answer may start with it too."""
        return round_trip.call_prefill(self._support, self._calls.layout, None)

    @cached_property
    def calls_stand_alone(self) -> bool:
        """Whether a reply of several calls starts with the whole reply of its first call alone."""
        return round_trip.calls_stand_alone(self._support, self._calls.layout)

    async def prepare(self, media: Sequence[Media]) -> None:
        """Process these images on a thread, so that a prompt which has them does not block the event loop."""
        if media and not self.images.is_prepared(media):
            await asyncio.to_thread(self._expansions, media)

    def render(self, messages: Sequence[Message], tools: Tools = None, kwargs: Mapping[str, Any] = {}) -> str:
        """Return the prompt as the model sees it. Raises PermanentError if any message would not be in it."""
        return self._render_whole(Conversation(checked(messages), tools, kwargs), 0)

    def prompt(self, conversation: Conversation, first_new: int = 0) -> Prompt:
        """Render and encode a whole conversation. The template may drop messages before the index `first_new`."""
        text = self._render_whole(conversation, first_new)
        return self._encode(self._expand_images(text, conversation.messages), conversation)

    def bridge(self, conversation: Conversation, replied: int, end_token: str) -> Prompt | None:
        """Return what follows the reply at index `replied` up to the next one, or None if that is not well defined.

        `end_token` is the token with which the model ended that reply, if it did.
        """
        if (reach := self.template.reach) and (unread := reach.unread(conversation.messages, replied)):
            messages = conversation.messages[: unread.start] + conversation.messages[unread.stop :]
            conversation, replied = replace(conversation, messages=messages), replied - len(unread)
        messages = self._as_text(conversation)
        call_end = self._calls.end if "tool_calls" in messages[replied] else None
        closing, end = self._closing(call_end, messages[replied]), call_end or self._answer_end
        for index, message in enumerate(messages[: replied + 1]):
            if message["role"] == "assistant":
                messages[index] = self._stand_in(message, _REPLY if index == replied else ".")

        def tail(messages: Sequence[Message]) -> str:
            return self._render(messages, conversation.tools, conversation.kwargs).partition(_REPLY)[2]

        text = tail(messages)
        if not text or not text.startswith(closing) or self._lost(messages, replied + 1, conversation, tail):
            return None
        text = self._expand_images(text, conversation.messages[replied + 1 :])
        if end_token and end_token in closing:
            text = text[closing.index(end_token) :]
        elif end_token or call_end:
            text = text.removeprefix(closing)
        if not end_token:
            return self._encode(text, conversation)
        # The model's own end token stands for the template's, so that a turn never has two.
        text = text.removeprefix(end_token if end.opens_next or text.startswith(end_token) else end.token)
        # The end token is encoded too and then dropped, since some tokenizers start a text with a space.
        prompt = self._encode(end_token + text, conversation)
        return replace(prompt, ids=prompt.ids[1:])

    def stop_ids(self, tools: Tools = None) -> tuple[int, ...]:
        """Return the tokens with which the template ends a reply, which a model's own settings may lack."""
        return self._call_stops if tools else self._answer_stops

    def end_token(self, ids: Ids, finish_reason: str, tools: Tools, stop: Sequence[str]) -> str:
        """Return the token with which the model ended its turn, or nothing if a limit or a stop string ended it."""
        if not len(ids):
            return ""
        if (last := int(ids[-1])) in self.stop_ids(tools):
            return self.tokenizer.special_tokens.get(last) or self.tokenizer.decode(ids[-1:], special=True)
        token = self.tokenizer.special_tokens.get(last, "") if finish_reason == "stop" else ""
        return "" if token and any(string in token or string.endswith(token) for string in stop) else token

    def parse(
        self,
        prompt: Prompt,
        ids: Ids,
        text: str,
        end_token: str,
        tools: Tools = None,
        seed: int = 0,
        streamed: bool = False,
    ) -> ParsedReply:
        """Split the reply to a prompt. `text` is its ids decoded, and without `tools` nothing in it is a call.

        The ids of calls derive from the reply's `seed`. They may enter later prompts, which a rerun must reproduce.
        A `streamed` reply is split so that it starts with all that `stream` can give out.
        """
        layout = self._calls.layout if tools else self._plain
        streamed = streamed and not self._streams_thought_as_content
        reply = self._decoder.parse(layout, prompt, ids, text, end_token, tools, streamed)
        if reply.calls:
            digits = [f"{derive(seed, index) >> 26:x}" for index in range(len(reply.calls))]
            reply.calls = [
                replace(call, id=call.id or new_call_id(self.template, call.name, index, digits[index]))
                for index, call in enumerate(reply.calls)
            ]
        return reply

    def stream(self, prompt: Prompt, tools: Tools, stop: Sequence[str]) -> ReplyStream:
        """Return a reader for a reply in progress."""
        layout, in_content = self._calls.layout if tools else self._plain, self._streams_thought_as_content
        return ReplyStream(self.tokenizer, self._decoder.special, layout, prompt, tools, stop, in_content)

    @property
    def _streams_thought_as_content(self) -> bool:
        """Whether the template knows no thoughts, so that their markers are only text to an agent."""
        return self.thought_is_text and not self.template.thought_markers

    def thought_length(self, ids: Ids, reply: ParsedReply) -> int:
        """Return how many of a reply's tokens are its thought's, with the markers."""
        if not reply.thought_closed:
            return len(ids)
        closing = self.tokenizer.encode(self._plain.thought_markers[1])
        for start in np.flatnonzero(ids == closing[0]).tolist():
            if np.array_equal(ids[start : start + len(closing)], closing):
                return int(start) + len(closing)
        # A marker that is plain text can be spelled with other tokens.
        return min(len(ids), len(self.tokenizer.encode(reply.reasoning)))

    def check(self, tools: Tools, kwargs: Mapping[str, Any] = {}) -> str:
        """Prove the template on a conversation of two turns, and describe its family. Raises PermanentError."""
        self.render([QUESTION], tools, kwargs)
        found = ["no chat template, so the model continues plain text"] if self.template.is_raw else []
        if markers := self.template.thought_markers:
            found.append(f"thoughts in {markers[0].strip()}")
        turns = [QUESTION, ANSWER, QUESTION]
        if tools:
            round_trip.check_tools(self._support, self._calls.layout, tools)
            call = probe_call(self.template, tools[0]["function"]["name"], {})
            turns = [QUESTION, calling(call), {"role": "tool", "content": placeholder("result")}]
            listed = "" if self._support.lists_tools else ", with the tools described in the prompt's text"
            found.append(f"tool calls in the {self._calls.layout.name} format{listed}")
        conversation = Conversation(turns, tools, kwargs)
        if not self.bridge(conversation, 1, ""):
            self.prompt(conversation, 2)
            found.append("each turn is an experience of its own, since the template rewrites the conversation")
        if stops := [self.tokenizer.decode(np.array([stop]), special=True) for stop in self.stop_ids(tools)]:
            found.append(f"replies end at {' or '.join(map(repr, stops))}")
        return "; ".join(found) or "plain chat"

    @cached_property
    def _call_stops(self) -> tuple[int, ...]:
        end = self._calls.end
        return tuple(sorted({*self._answer_stops, *self._token_ids(end.token if end else "")}))

    def _token_ids(self, *tokens: str) -> tuple[int, ...]:
        return tuple(sorted(self.tokenizer.added_tokens[token] for token in tokens if token))

    def _as_text(self, conversation: Conversation) -> list[Message]:
        """Return the messages with each result linked to its call, and with `IMAGE` in their text for each image."""
        return [
            message
            if type(content := message["content"]) is str
            else message | {"content": labelled_text(content, IMAGE)}
            for message in link_results(self.template, conversation.messages)
        ]

    def _expansions(self, media: Sequence[Media]) -> list[str]:
        try:
            return self.images.expansions(media)
        except InputError as error:
            raise PermanentError(str(error)) from None

    def _expand_images(self, text: str, messages: Sequence[Message]) -> str:
        """Expand the placeholders in the text that these messages were rendered to."""
        if not (media := images_in(messages)):
            return text
        expansions, mark = self._expansions(media), self.images.placeholder
        first, *rest = text.split(mark)
        if len(rest) > len(media):
            raise PermanentError(
                f"the messages have {counted(len(media), 'image')} and {len(rest)} placeholders: take {mark} out of "
                "their text, since the chat template writes it for each image"
            )
        if len(rest) < len(media):
            roles = " or ".join(sorted({repr(message["role"]) for message in messages if images_in([message])}))
            raise PermanentError(
                f"{self.template.name} writes {mark} for {len(rest)} of {counted(len(media), 'image')} in messages "
                f"with the role {roles}: use another role, or give another `engine.chat_template`"
            )
        return first + "".join(map(str.__add__, expansions, rest))

    def _render(self, messages: Sequence[Message], tools: Tools, kwargs: Mapping[str, Any]) -> str:
        if tools:
            calls = self._calls
            messages, tools = self._support.adapt(messages, tools, calls.layout, native_results=calls.native_results)
        elif any("tool_calls" in message for message in messages):
            layout = self._plain if self._support.renders_calls else self._calls.layout
            messages, tools = self._support.adapt(messages, None, layout, native_results=True)
        return self.template.render(messages, tools or None, kwargs)

    def _render_whole(self, conversation: Conversation, first_new: int) -> str:
        def render(messages: Sequence[Message]) -> str:
            return self._render(messages, conversation.tools, conversation.kwargs)

        messages = self._as_text(conversation)
        text = render(messages)
        if lost := self._lost(messages, first_new, conversation, render):
            raise PermanentError(
                f"{self.template.name} leaves out message {lost}, whose role is {messages[lost - 1]['role']!r}, so the"
                " model would never see it: use a role that the template knows, or give another `engine.chat_template`"
            )
        return text

    def _lost(
        self, messages: list[Message], first: int, conversation: Conversation, render: Callable[[list[Message]], str]
    ) -> int | None:
        """Return the number of a message from index `first` on that `render` drops, or None if it drops none."""
        roles = tuple(
            (message["role"], bool(message["content"]), len(message.get("tool_calls", ())), "name" in message)
            for message in messages[max(first - 1, 0) :]
        )
        shape = (render.__name__, first > 0, roles, bool(conversation.tools), repr(conversation.kwargs))
        if shape in self._whole_shapes:
            return None
        # Templates drop the text beside an earlier call by design, so only the other messages count.
        marks = {
            index: placeholder(f"message{index}")
            for index, message in enumerate(messages)
            if index >= first and message["content"] and "tool_calls" not in message
        }
        text = render([m | {"content": marks[index]} if index in marks else m for index, m in enumerate(messages)])
        lost = next((index + 1 for index, mark in marks.items() if mark not in text), None)
        if lost is None and len(self._whole_shapes) < _MAX_SHAPES:
            self._whole_shapes.add(shape)
        return lost

    def _stand_in(self, reply: Message, text: str) -> Message:
        """Return a reply that ends in `text`, and that the template closes as it would close `reply`."""
        if "tool_calls" not in reply or not self._support.renders_calls:
            return {"role": "assistant", "content": text, "reasoning_content": ""}
        *earlier, last = (ToolCall(call["id"], call["function"]["name"], {}) for call in reply["tool_calls"])
        return calling(*(earlier if self._support.parallel_calls else ()), replace(last, arguments={"text": text}))

    def _closing(self, call_end: TurnEnd | None, reply: Message) -> str:
        """Return the text between a stand-in's last value and its end token, where some templates put the call's id."""
        if not call_end:
            return self._answer_end.closing
        probe, last = probe_call(self.template), reply["tool_calls"][-1]
        return call_end.closing.replace(probe.id, last["id"]).replace(probe.name, last["function"]["name"])

    def _encode(self, text: str, conversation: Conversation) -> Prompt:
        """Encode the text up to a reply, followed by whatever the reply is made to start with."""
        layout, prefill, added = self._plain, conversation.prefill, ""
        opening, closing = layout.thought_markers
        opened = opening if text.rstrip().endswith(opening) else ""
        if opened and prefill.lstrip().startswith(opening):
            text, opened = text.rstrip().removesuffix(opening), ""
        if opened and conversation.force:
            added, opened = f"\n{closing}\n\n" if text.endswith("\n") else closing, ""
        if conversation.force == "call":
            prefill += round_trip.call_prefill(self._support, self._calls.layout, conversation.forced_tool)
        elif conversation.force == "either":
            text = text.removesuffix(layout.answer_markers[0])
        elif conversation.force or (prefill and not opened and not prefill.lstrip().startswith(("<|", "to="))):
            opened = layout.answer_markers[0]
            added += opened
        # A template may end its generation prompt with the opening of the answer, which must not come twice.
        if (answering := layout.answer_markers[0]) and (added + prefill).startswith(answering):
            text = text.removesuffix(answering)
        return Prompt(self.tokenizer.encode(text + added + prefill), opened, prefill)


def load_renderer(
    config: EngineConfig, base: Path, source: tuple[str | None, bool, str | None] | None = None
) -> Renderer:
    """Build a model's renderer, with no weights. Raises InputError if its settings cannot work.

    `source` is the tokenizer's name, whether to trust its code, and its revision, as a running engine reports them.
    """
    name, revision = config.tokenizer_source
    source, jinja = source or (name, bool(config.args.get("trust_remote_code")), revision), read_template(config, base)
    tokenizer = load_tokenizer(*source, jinja)
    label = "the chat template " + (config.chat_template or f"of {source[0] or f'the {config.kind} engine'}")
    template = ChatTemplate(tokenizer, label, config.chat_template_kwargs, raw=config.chat_template == RAW)
    return Renderer(template, config.tool_format, base, ImageProcessor.of(config))


def check_settings(config: EngineConfig, base: Path) -> None:
    """Raise InputError for a `chat_template` or a `tool_format` that cannot be loaded, without loading a tokenizer."""
    read_template(config, base)
    if config.tool_format != registry.AUTO:
        registry.named(config.tool_format, registry.THINK, base)
