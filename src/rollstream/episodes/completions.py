"""Answers an OpenAI chat completion request by sampling and recording a turn."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rollstream.engines.protocol import Constraint
from rollstream.episodes.recorder import Recorder, Turn, same_message
from rollstream.errors import ContextFullError, PermanentError
from rollstream.protocols.openai_chat import ChatRequest, HttpAnswer, error_response, response
from rollstream.rendering.template import ChatTemplate
from rollstream.wire import Message, Sampling


async def complete(request: ChatRequest, recorder: Recorder, sampling: Sampling) -> tuple[HttpAnswer, Turn | None]:
    """Return the response and the recorded turn. A request that the model cannot take is refused and records none."""
    (messages, tools), template = request.conversation, recorder.renderer.template
    limit = min(request.max_completion_tokens or request.max_tokens or sampling.max_tokens, sampling.max_tokens)
    stop = filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or ())
    try:
        turn = await recorder.reply(
            _with_recorded_replies(messages, recorder.turns, template),
            msgspec.structs.replace(sampling, max_tokens=limit, stop=(*sampling.stop, *stop)),
            tools,
            template_kwargs=_template_kwargs(request, template),
            constraint=Constraint(schema=msgspec.json.encode(request.schema).decode()) if request.schema else None,
            read_calls=request.tool_choice != "none",
            force_call=request.forced_call,
        )
    except ContextFullError as error:
        return error_response(400, "context_length_exceeded", str(error)), None
    except PermanentError as error:
        return error_response(400, "invalid_request", str(error)), None
    completion, total = turn.completion, sum(map(len, turn.pieces()))
    content, reasoning = _as_sent(turn, template)
    body = response(request, content, reasoning, turn.parsed.calls, completion.finish_reason, total, len(completion))
    return HttpAnswer(200, body), turn


def _template_kwargs(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    kwargs: dict[str, Any] = {} if request.enable_thinking is None else {"enable_thinking": request.enable_thinking}
    # Many agents send this field to every model, so it is no error where the template has no such setting.
    if request.reasoning_effort and template.reads("reasoning_effort"):
        kwargs["reasoning_effort"] = request.reasoning_effort
    return kwargs | (request.chat_template_kwargs or {})


def _as_sent(turn: Turn, template: ChatTemplate) -> tuple[str, str]:
    """Return the content and reasoning that the client gets.

    Under a template that knows no thoughts, tags such as `<think>` are the agent's own convention, and stay in place.
    """
    if template.thought_markers:
        return turn.parsed.content, turn.parsed.reasoning
    return turn.messages[-1]["content"], ""


def _with_recorded_replies(messages: list[Message], turns: Sequence[Turn], template: ChatTemplate) -> list[Message]:
    """Put back each recorded reply in place of the client's copy, which has its thought apart or not at all."""
    if not template.thought_markers:
        return messages
    restored, latest_first = list(messages), turns[::-1]
    for turn in sorted(latest_first, key=lambda turn: len(turn.messages)):
        *history, reply = turn.messages
        if (index := len(history)) < len(messages) and restored[index] is messages[index]:
            given, (content, reasoning) = dict(messages[index]), _as_sent(turn, template)
            sent = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}
            is_copy = given.pop("reasoning_content", reasoning).strip() == reasoning and same_message(sent, given)
            if is_copy and all(map(same_message, history, restored)):
                restored[index] = reply
    return restored
