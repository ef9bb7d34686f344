"""The table of the APIs that are served, wherever an agent gets a base URL."""

from rollstream.protocols import anthropic_messages, openai_chat, openai_responses
from rollstream.protocols.calls import Api, Json

ROUTES: dict[str, Api] = {
    "/v1/chat/completions": openai_chat.API,
    "/v1/responses": openai_responses.API,
    "/v1/messages": anthropic_messages.API,
    "/v1/messages/count_tokens": anthropic_messages.COUNT_TOKENS,
}
"""The API of each path that takes a POST."""
MODELS = "/v1/models"


def api_of(path: str, is_anthropic: bool = False) -> Api:
    """Return the API in whose form an error is given: that of the route which the path has, or else the client's."""
    served = next((api for route, api in ROUTES.items() if route in path), None)
    return served or ROUTES.get("/v1/messages" if is_anthropic else "", openai_chat.API)


def model_list(name: str) -> Json:
    """Return the body of `MODELS`, with the fields of both OpenAI's and Anthropic's form."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rollstream"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
