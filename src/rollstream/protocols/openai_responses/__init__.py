"""OpenAI's Responses API: `/v1/responses`."""

from rollstream.errors import InputError
from rollstream.protocols.calls import Api, Exchange, Json, Refusal
from rollstream.protocols.fields import read_fields
from rollstream.protocols.openai_chat import API as CHAT_API
from rollstream.protocols.openai_responses.request import ResponsesRequest
from rollstream.protocols.openai_responses.response import ResponsesExchange


class _ResponsesApi(Api):
    """The translation of `/v1/responses`, whose errors have the form of chat completions'."""

    def read(self, body: bytes) -> Exchange:
        try:
            return ResponsesExchange(read_fields(body, ResponsesRequest))
        except (ValueError, RecursionError) as error:
            raise InputError(f"bad Responses request: {error}") from None

    def error(self, refusal: Refusal) -> Json:
        return CHAT_API.error(refusal)


API: Api = _ResponsesApi()
