"""Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`."""

from rollstream.errors import InputError
from rollstream.protocols.anthropic_messages.request import MessagesRequest
from rollstream.protocols.anthropic_messages.response import MessagesExchange, error_body
from rollstream.protocols.calls import Api, Exchange, Json, Refusal
from rollstream.protocols.fields import read_fields


class _MessagesApi(Api):
    """The translation of either route, since both take the same request."""

    def __init__(self, count_only: bool) -> None:
        self._count_only = count_only

    def read(self, body: bytes) -> Exchange:
        try:
            return MessagesExchange(read_fields(body, MessagesRequest), self._count_only)
        except (ValueError, RecursionError) as error:
            raise InputError(f"bad Messages request: {error}") from None

    def error(self, refusal: Refusal) -> Json:
        return error_body(refusal)


API: Api = _MessagesApi(count_only=False)
COUNT_TOKENS: Api = _MessagesApi(count_only=True)
