"""Answers an OpenAI chat completion request by sampling and recording a turn."""

import msgspec

from rollstream.episodes.recorder import Recorder, Turn
from rollstream.errors import ContextFullError, PermanentError
from rollstream.protocols.openai_chat import ChatRequest, HttpAnswer, conversation, error_response, response
from rollstream.wire import Sampling


async def complete(request: ChatRequest, recorder: Recorder, sampling: Sampling) -> tuple[HttpAnswer, Turn | None]:
    """Return the response and the recorded turn. A request that the model cannot take is refused and records none."""
    messages, tools = conversation(request)
    if (limit := request.max_completion_tokens or request.max_tokens) and limit < sampling.max_tokens:
        sampling = msgspec.structs.replace(sampling, max_tokens=limit)
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or ()
    try:
        turn = await recorder.reply(messages, sampling, tools, stop, read_calls=request.tool_choice != "none")
    except ContextFullError as error:
        return error_response(400, "context_length_exceeded", str(error)), None
    except PermanentError as error:
        return error_response(400, "invalid_request", str(error)), None
    completion, total = turn.completion, sum(map(len, turn.pieces()))
    body = response(
        request, turn.messages[-1]["content"], turn.calls, completion.finish_reason, total, len(completion.ids)
    )
    return HttpAnswer(200, body), turn
