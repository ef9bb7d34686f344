"""What an agent may ask of a reply's tool calls: that it answer in a schema unless it calls, and that it call once."""

import re
from bisect import bisect_left
from collections.abc import Iterator

import msgspec

from rollstream.engines.protocol import Completion, Constraint
from rollstream.errors import PermanentError
from rollstream.rendering.conversation import Prompt
from rollstream.rendering.formats.json_calls import LLAMA3
from rollstream.rendering.renderer import Renderer
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids

_LOCAL_REFERENCE = re.compile(r'("\$ref":\s*"#)(?=[/"])')


def answer_or_call(renderer: Renderer, schema: str, tools: Tools) -> Constraint:
    """Return the constraint under which a reply is an answer in the schema, or else starts as a call does.

    The rest of such a call is free, as that of a forced call is. Raises PermanentError if the two start alike.
    """
    if renderer.call_layout.name == LLAMA3.name:
        # These calls are bare JSON, so they are a further branch of the schema.
        names = [tool["function"]["name"] for tool in tools or ()]
        properties = {"name": {"enum": names}, "parameters": {"type": "object"}}
        call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        moved = _LOCAL_REFERENCE.sub(r"\1/anyOf/1", schema)
        return Constraint(schema=f'{{"anyOf": [{msgspec.json.encode(call).decode()}, {moved}]}}')
    try:
        opening = list(_lark(renderer, renderer.call_opening))
    except PermanentError:
        opening = []
    if not opening or opening[0].startswith(('"[', '"{')):
        raise PermanentError(
            "a schema (`response_format`, `text.format`, `output_config.format`) cannot be used beside `tools`, since"
            f" under {renderer.template.name} no marker tells a call from an answer: set `tool_choice` to none"
        )
    answer = " ".join([*_lark(renderer, renderer.call_layout.answer_markers[0]), "json"])
    return Constraint(grammar=f"start: {answer} | {' '.join(opening)} <[*]>*\njson: %json {schema}")


def _lark(renderer: Renderer, text: str) -> Iterator[str]:
    """Yield the terms of a grammar that match a text. An added token is matched by its id, never by its spelling."""
    added = renderer.tokenizer.added_tokens
    found = sorted((token for token in added if token.strip() and token in text), key=len, reverse=True)
    for piece in filter(None, re.split(f"({'|'.join(map(re.escape, found)) or '(?!)'})", text)):
        yield f"<[{added[piece]}]>" if piece in found else msgspec.json.encode(piece).decode()


def starts_call(renderer: Renderer, ids: Ids) -> bool:
    """Return whether a reply under `answer_or_call` may be a call. A marker inside an answer's JSON opens none."""
    written = renderer.tokenizer.decode(ids, special=True)
    return "".join(written.split()).startswith("".join(renderer.call_opening.split()))


def cut_after_first_call(
    renderer: Renderer, prompt: Prompt, completion: Completion, tools: Tools, streamed: bool
) -> Completion:
    """End a reply of several calls with the token that closes the first. Raises PermanentError if none does."""

    def closed_calls(length: int) -> int:
        # A call at the very end is read without its closing marker, so something must follow it.
        text = prompt.markers + prompt.prefill + renderer.tokenizer.decode(completion.ids[:length], special=True)
        return len(renderer.call_layout.parse(text + "\0", tools, streamed).calls)

    length = bisect_left(range(len(completion)), 1, key=closed_calls)
    if not renderer.calls_stand_alone or closed_calls(length) != 1:
        raise PermanentError(
            "one call at a time (`parallel_tool_calls: false`, `disable_parallel_tool_use`) cannot be honoured for this"
            " reply, since the model wrote several calls in one block: ask again, or allow parallel calls"
        )
    cut = completion[:length]
    cut.finish_reason = "stop"
    return cut
