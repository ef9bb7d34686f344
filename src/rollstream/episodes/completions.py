"""Answers an agent's call, in whichever API it came, by sampling and recording a turn."""

import secrets
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

import msgspec

from rollstream.engines.protocol import Constraint
from rollstream.episodes.recorder import OnTokens, Recorder, Turn, TurnPlan, same_message
from rollstream.errors import ContextFullError, PermanentError
from rollstream.protocols.calls import Delta, ModelCall, ModelReply, OnDelta, Refusal, ReplyStart
from rollstream.rendering.renderer import Renderer
from rollstream.rendering.stops import first_stop
from rollstream.rendering.template import ChatTemplate
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids, Message, Sampling

_SYSTEM_GAP = "\n\n"


async def complete(
    call: ModelCall, recorder: Recorder, sampling: Sampling, on_delta: OnDelta | None = None, reply_id: str = ""
) -> tuple[ModelReply | Refusal, Turn | None]:
    """Return the answer to a call, and its recorded turn. A call that is refused or only counted records none.

    `on_delta` gets the start of the reply's text as its tokens become durable. The rest is only in the answer. The
    reply's id is random unless `reply_id` gives it.
    """
    reply_id, template = reply_id or secrets.token_hex(16), recorder.renderer.template
    previous = next((turn for turn in recorder.turns if turn.id == call.previous), None) if call.previous else None
    if call.previous is not None and not previous:
        why = f"this sample has no reply {call.previous!r:.80}: name one of its own, or send the whole conversation"
        return Refusal(400, "previous_response_not_found", why), None
    messages, system, tools = _conversation(call, previous)
    if call.force_call and not any(call.force_call in (True, tool["function"]["name"]) for tool in tools or ()):
        asked = "a tool" if call.force_call is True else repr(call.force_call)
        return Refusal(400, "invalid_request", f"tool_choice asks for {asked}, which is not among the tools"), None
    # The history of `previous` has the recorded replies already, which an equal reply of a sibling must not replace.
    known = len(messages) - len(call.messages) if previous else 0
    end = len(messages) - bool(call.prefill)
    messages = [*_with_recorded_replies(messages[:end], known, recorder.turns, template), *messages[end:]]
    hints = {name: value for name, value in call.template_hints.items() if template.reads(name)}
    limit, stop = min(call.max_tokens or sampling.max_tokens, sampling.max_tokens), tuple(filter(None, call.stop))
    try:
        plan = await recorder.plan(
            messages,
            tools,
            template_kwargs=hints | call.template_kwargs,
            constraint=None if call.schema is None else Constraint(schema=msgspec.json.encode(call.schema).decode()),
            read_calls=call.read_calls,
            force_call=call.force_call,
            parallel_calls=call.parallel_calls,
            after=previous,
            prefill=call.prefill,
        )
        if call.count_only:
            return ModelReply(id=reply_id, prompt_tokens=len(plan.ids)), None
        sampling = msgspec.structs.replace(sampling, max_tokens=limit, stop=(*sampling.stop, *stop))
        on_tokens = on_delta and _streaming(recorder.renderer, plan, sampling, reply_id, on_delta)
        turn = await recorder.sample(plan, sampling, on_tokens)
    except ContextFullError as error:
        return Refusal(400, "context_length_exceeded", str(error)), None
    except PermanentError as error:
        return Refusal(400, "invalid_request", str(error)), None
    turn.id, turn.system = reply_id, system
    return _reply_of(turn, recorder.renderer, len(plan.ids), stop), turn


def _streaming(renderer: Renderer, plan: TurnPlan, sampling: Sampling, reply_id: str, on_delta: OnDelta) -> OnTokens:
    """Return a function that turns a reply's tokens into the deltas of what `_as_sent` will return for it."""
    stream = renderer.stream(plan.prompt, plan.conversation.tools if plan.read_calls else None, sampling.stop)
    unsent = [ReplyStart(reply_id, len(plan.ids))]

    async def on_tokens(ids: Ids) -> None:
        if unsent:
            await on_delta(unsent.pop())
        for part, text in stream.add(ids):
            if part == "content" or renderer.template.thought_markers:
                await on_delta(Delta(part, text))

    return on_tokens


def _conversation(call: ModelCall, previous: Turn | None) -> tuple[list[Message], str | None, Tools]:
    """Return a call's whole conversation, the system prompt that was put at its start, and its tools."""
    messages, system, tools = call.messages, call.system, call.tools
    if previous:
        messages = [*_without_system(previous.messages, previous.system), *messages]
        if call.inherit:
            system = previous.system if system is None else system
            tools = list(previous.tools or ()) if tools is None else tools
    return _with_system(_in_call_order(messages) if call.sort_results else messages, system), system, tools or None


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Put results in the order of their calls, since most templates show no ids and only the order pairs them."""
    if "tool" not in map(itemgetter("role"), messages):
        return messages
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if are_results and ordered and len(group) > 1:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            if all(result.get("tool_call_id") in ids for result in group):
                group.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += group
    return ordered


def _with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Put a system prompt first. It joins a system message that is there, since many templates take only one."""
    if not system:
        return messages
    if messages and messages[0]["role"] == "system" and isinstance(content := messages[0]["content"], str):
        return [messages[0] | {"content": system + _SYSTEM_GAP + content}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


def _without_system(messages: list[Message], system: str | None) -> list[Message]:
    if not system:
        return messages
    first, *rest = messages
    content = first["content"]
    return rest if content == system else [first | {"content": content.removeprefix(system + _SYSTEM_GAP)}, *rest]


def _reply_of(turn: Turn, renderer: Renderer, prompt_tokens: int, stop: Sequence[str]) -> ModelReply:
    completion, (content, reasoning) = turn.completion, _as_sent(turn, renderer.template)
    return ModelReply(
        id=turn.id,
        content=content,
        reasoning=reasoning,
        calls=list(turn.parsed.calls),
        finish_reason="length" if completion.finish_reason == "length" else "stop",
        stop_string=first_stop(renderer.tokenizer, completion.ids, stop),
        prompt_tokens=prompt_tokens,
        sampled_tokens=len(completion),
        reasoning_tokens=renderer.thought_length(completion.ids, turn.parsed) if reasoning else 0,
    )


def _as_sent(turn: Turn, template: ChatTemplate) -> tuple[str, str]:
    """Return the content and reasoning that the client gets.

    Under a template that knows no thoughts, tags such as `<think>` are the agent's own convention, and stay in place.
    """
    if template.thought_markers:
        return turn.parsed.content, turn.parsed.reasoning
    return turn.messages[-1]["content"], ""


def _with_recorded_replies(
    messages: list[Message], first: int, turns: Sequence[Turn], template: ChatTemplate
) -> list[Message]:
    """From index `first` on, put each recorded reply in place of the client's copy, whose thought is apart or gone."""
    restored, latest_first, matched = list(messages), turns[::-1], set[Turn]()
    longest: list[Message] = max((turn.messages for turn in latest_first), key=len, default=[])
    if messages[: len(longest)] == longest:
        return longest + messages[len(longest) :]
    for turn in sorted(latest_first, key=lambda turn: len(turn.messages)):
        reply, index = turn.messages[-1], len(turn.messages) - 1
        if first <= index < len(messages) and restored[index] is messages[index]:
            given, (content, reasoning) = dict(messages[index]), _as_sent(turn, template)
            sent = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}
            same_thought = (given.pop("reasoning_content", "") or reasoning).strip() == reasoning.strip()
            is_copy = same_message(sent, given) or same_message(*(_with_defaults(m, turn.tools) for m in (sent, given)))
            # The history up to a parent that has matched is not compared again, or each call would take quadratic time.
            start = len(turn.parent.messages) if turn.parent and turn.parent in matched else 0
            if same_thought and is_copy and all(map(same_message, turn.messages[start:index], restored[start:index])):
                restored[index] = reply
                matched.add(turn)
    return restored


def _with_defaults(message: Message, tools: Tools) -> Message:
    """Return a message whose calls have their tools' default arguments, which some agents add to their copy."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}

    def filled(call: Message) -> Message:
        called = call["function"]
        schema = schemas.get(called["name"])
        if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
            return call
        defaults = {name: p["default"] for name, p in properties.items() if isinstance(p, dict) and "default" in p}
        return call | {"function": called | {"arguments": defaults | called["arguments"]}}

    return message | {"tool_calls": list(map(filled, message.get("tool_calls", ())))}
