"""Learns a template's family by a round trip: it renders a reply, parses it back, and finds where the turn ends."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from rollstream.errors import PermanentError
from rollstream.rendering.formats import json_calls, registry
from rollstream.rendering.formats.channels import ChannelFormat
from rollstream.rendering.formats.protocol import ReplyFormat
from rollstream.rendering.template import ANSWER, ChatTemplate, placeholder
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.rendering.tool_calls import ToolCall, Tools
from rollstream.rendering.tool_support import PROBE_RESULT, PROBE_TOOLS, ToolSupport, probe_call
from rollstream.wire import Message

_FOLLOW_UP: Message = {"role": "user", "content": placeholder("next")}


@dataclass(frozen=True)
class TurnEnd:
    """How a template ends a reply."""

    closing: str = ""
    """What the model writes between the reply's last value and the end token."""
    token: str = ""
    """The end token, or nothing if the template has only plain text there."""
    opens_next: bool = False
    """Whether the token is also the header of the next message, as GLM's `<|user|>` is."""


@dataclass(frozen=True)
class CallFormat:
    """How a model calls tools under its template."""

    layout: ReplyFormat
    end: TurnEnd | None
    """How a reply with calls ends, or None if the template renders no calls."""
    native_results: bool = True
    """Whether the template has a form for a tool's result. If not, results are given in a user's message."""


def plain_format(template: ChatTemplate) -> ReplyFormat:
    """Return the format that separates a thought from an answer. It reads calls only in the common forms."""
    return template.channels or registry.tagged(json_calls.HERMES, template.thought_markers or registry.THINK)


def answer_end(template: ChatTemplate, layout: ReplyFormat) -> TurnEnd:
    """Find how the template ends an answer that a user's message follows."""
    tokenizer, closing = template.tokenizer, layout.answer_markers[1]
    gap = template.probe_reply([ANSWER, _FOLLOW_UP]).partition(ANSWER["content"])[2].partition(_FOLLOW_UP["content"])[0]
    if tokenizer.eos and tokenizer.eos in gap.removeprefix(closing):
        start = gap.index(tokenizer.eos, len(closing) if gap.startswith(closing) else 0)
    else:
        start = len(gap) - len(gap.removeprefix(closing).lstrip())
    if not (token := _token_at(tokenizer, gap, start)):
        return TurnEnd()
    before, _, after = template.probe([_FOLLOW_UP]).partition(_FOLLOW_UP["content"])
    return TurnEnd(gap[:start], token, opens_next=token in before and token not in after and token != tokenizer.eos)


def answer_stops(template: ChatTemplate, layout: ReplyFormat, end: TurnEnd) -> set[str]:
    """Return the tokens with which the model ends an answer. A conversation's last may have its own, as in gpt-oss."""
    inside, _, after = template.probe_reply([ANSWER], open_reply=False).partition(ANSWER["content"])
    last = _token_at(template.tokenizer, after.removeprefix(end.closing).lstrip(), 0)
    # A token that also closes a thought, as gpt-oss's `<|end|>` does, must not stop the engine.
    return {token for token in (end.token, last) if token and token not in inside + "".join(layout.thought_markers)}


def call_format(support: ToolSupport, chosen: ReplyFormat | None, after_answer: TurnEnd) -> CallFormat:
    """Return the format of the template's calls: `chosen`, or else the one that reads them back.

    Raises PermanentError if the template has tools and its calls cannot be read.
    """
    template = support.template
    markers = template.thought_markers or registry.THINK
    if support.lists_tools and not support.renders_results:
        raise PermanentError(
            f"{template.name} lists tools, but fails on a tool's result or leaves it out: give another"
            " `engine.chat_template`"
        )
    if not support.renders_calls:
        mentioned = next((s for s in registry.SYNTAXES if s.signature and s.signature in template.source), None)
        if chosen or mentioned:
            return CallFormat(chosen or registry.tagged(mentioned or json_calls.HERMES, markers), None)
        if support.lists_tools:
            raise _unreadable(template, "lists tools, but does not show how the model calls them")
        # Many templates render any role, but a model was trained only on those that its template names.
        return CallFormat(plain_format(template), None, bool(re.search("[\"']tool[\"']", template.source)))
    call = probe_call(template)
    reply = support.probe_reply(call).partition(PROBE_RESULT)[0]
    for strict, layout in [(chosen, chosen)] if chosen else _candidates(markers):
        if (end := _call_end(template.tokenizer, strict, reply, call)) is not None:
            opens_next = after_answer.opens_next or end.token != after_answer.token
            return CallFormat(layout, replace(end, opens_next=opens_next))
    sample = re.sub(placeholder(r"(\w+?)").removesuffix(r"(\w+?)") + r"\1", r"\1", reply)
    reader = f"the tool format {chosen.name}" if chosen else "any built-in format"
    raise _unreadable(template, f"writes a call as {sample!r:.300}, which cannot be read back by {reader}")


def check_tools(support: ToolSupport, layout: ReplyFormat, tools: Tools) -> None:
    """Raise PermanentError if a call of one of these tools, with all its parameters, is not read back as such."""
    for tool in tools or ():
        function = tool["function"]
        parameters = function.get("parameters")
        names = parameters.get("properties") or () if isinstance(parameters, dict) else ()
        call = probe_call(support.template, function["name"], dict.fromkeys(names, "value"))
        if (reply := written_call(support, layout, call, tools)) is not None and not _reads(layout, reply, call, tools):
            raise PermanentError(
                f"under {support.template.name}, a call of the tool {call.name!r} cannot be read back: use only"
                " letters, digits and underscores in the names of the tool and its parameters"
            )


def written_call(support: ToolSupport, layout: ReplyFormat, call: ToolCall, tools: Tools = PROBE_TOOLS) -> str | None:
    """Return a call as the template renders it after any thought, or as the format writes it, or else None."""
    if not support.renders_calls:
        return layout.write(call)
    reply = support.probe_reply(call, tools=tools).partition(PROBE_RESULT)[0]
    _, closed, rest = reply.partition(layout.thought_markers[1])
    reply = rest.lstrip("\n") if closed else reply
    ends = (end for end in range(len(reply), 0, -1) if _reads(layout, reply[:end], call, tools))
    return reply[: next(ends, len(reply))]


def call_prefill(support: ToolSupport, layout: ReplyFormat, name: str | None) -> str:
    """Return the tokens that every call of this tool starts with, or with None every call of any tool."""
    template, tokenizer = support.template, support.template.tokenizer
    pair = [(name, {}), (name, {"a": 1})] if name else [("a", {}), ("b", {})]
    texts = [written_call(support, layout, probe_call(template, *call)) for call in pair]
    if None in texts:
        raise PermanentError(f"a call cannot be forced, since {template.name} does not show how one starts")
    first, second = (tokenizer.encode(text or "") for text in texts)
    shared = [ours for ours, _ in takewhile(lambda ids: ids[0] == ids[1], zip(first, second, strict=False))]
    text = tokenizer.decode(np.array(shared, np.int32), special=True)
    # Tokenizers join an opening bracket to what follows it, so the model is left to write that itself.
    trimmed = text.rstrip("{< ")
    opening = layout.answer_markers[0]
    continued = (layout.parse(trimmed + opening[skipped:] + ".", PROBE_TOOLS) for skipped in range(len(opening)))
    if not name and any(reply.content == "." and not reply.malformed_calls for reply in continued):
        raise PermanentError(f"under {template.name} a call starts as an answer does, so it is forced only by its name")
    return text if name and trimmed.endswith(name) else trimmed


def calls_stand_alone(support: ToolSupport, layout: ReplyFormat) -> bool:
    """Return whether the first of two calls is written whole before the second, and not in one block with it."""
    if isinstance(layout, ChannelFormat):
        return not layout.parallel
    call = probe_call(support.template)
    if (alone := written_call(support, layout, call)) is None:
        return False
    if not (support.renders_calls and support.parallel_calls):
        return True
    return alone.strip() in support.probe_reply(call, replace(call, arguments={})).partition(PROBE_RESULT)[0]


def _candidates(markers: tuple[str, str]) -> Iterator[tuple[ReplyFormat, ReplyFormat]]:
    """Yield each built-in format twice: reading only its own syntax, and as it is used."""
    yield from ((layout, layout) for layout in registry.CHANNEL_FORMATS)
    for syntax in registry.SYNTAXES:
        yield registry.tagged(syntax, markers, only=True), registry.tagged(syntax, markers)


def _call_end(tokenizer: Tokenizer, layout: ReplyFormat, reply: str, call: ToolCall) -> TurnEnd | None:
    """Find the end of a rendered call: the longest start of `reply` that parses as that call and nothing else."""
    first = reply.rfind(placeholder("argument")) + len(placeholder("argument"))
    for end in range(len(reply), first - 1, -1):
        if _reads(layout, reply[:end], call, PROBE_TOOLS):
            token = _token_at(tokenizer, reply, end)
            return TurnEnd(reply[first:end] if token else reply[first:end].rstrip(), token)
    return None


def _reads(layout: ReplyFormat, text: str, call: ToolCall, tools: Tools) -> bool:
    parsed = layout.parse(text, tools)
    found = [(read.name, read.arguments) for read in parsed.calls]
    return found == [(call.name, call.arguments)] and not parsed.content.strip()


def _token_at(tokenizer: Tokenizer, text: str, position: int) -> str:
    """Return the added token that starts at a position of a text, or nothing."""
    found = (token for token in tokenizer.added_tokens if text.startswith(token, position) and token.strip())
    return max(found, key=len, default="")


def _unreadable(template: ChatTemplate, why: str) -> PermanentError:
    return PermanentError(
        f"{template.name} {why}: set `engine.tool_format` to the model's format or to your own file.py:name, or give"
        " another `engine.chat_template`"
    )
