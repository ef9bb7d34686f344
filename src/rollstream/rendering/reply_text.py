"""Decodes a reply for parsing, so that a special token is a marker only where the model sampled its id."""

import re
from itertools import groupby
from typing import Any

import numpy as np

from rollstream.rendering.conversation import Prompt
from rollstream.rendering.formats.protocol import ParsedReply, ReplyFormat
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.rendering.tool_calls import ToolCall, Tools
from rollstream.wire import Ids

# This noncharacter breaks up a special token that the model spelled with ordinary ones, until the reply is parsed.
ESCAPE = "\ufdd0"


class ReplyDecoder:
    """Parses replies with their special tokens in place, and then takes those out of the text."""

    def __init__(self, tokenizer: Tokenizer, plain: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        spellings = sorted(tokenizer.special_tokens.values(), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        """Matches the spelling of any special token."""
        self._thoughts = plain.thought_markers
        self.markers_are_text = not self.special.search("".join(plain.thought_markers)) and not any(
            plain.answer_markers
        )

    def parse(
        self, layout: ReplyFormat, prompt: Prompt, ids: Ids, text: str, end_token: str, tools: Tools, streamed: bool
    ) -> ParsedReply:
        """Parse a reply whose `ids` decode to `text`, with the start of it that is in the prompt."""
        markers, prefill = prompt.markers, prompt.prefill
        if self.markers_are_text and not (tools or markers or prefill):
            opening, closing = self._thoughts
            if opening not in text and closing not in text and not (end_token and text.endswith(end_token)):
                return ParsedReply(text, text)
        reply = layout.parse(markers + prefill + self._decode(ids[:-1] if end_token else ids, text), tools, streamed)
        reply.reasoning, reply.content = self._plain(reply.reasoning), self._plain(reply.content)
        reply.without_calls = self._plain(reply.without_calls.removeprefix(markers))
        if reply.calls or reply.thought_closed is not None:
            reply.content = reply.content.strip()
        if reply.calls:
            reply.without_calls = reply.without_calls.strip()
            reply.calls = [ToolCall(call.id, _unescape(call.name), _unescape(call.arguments)) for call in reply.calls]
        return reply

    def _decode(self, ids: Ids, text: str) -> str:
        decode, special = self._tokenizer.decode, self._tokenizer.special_tokens
        if not self.special.search(text):
            return decode(ids, special=True)
        pieces = []
        for is_special, run in groupby(ids.tolist(), special.__contains__):
            piece = decode(np.array(list(run), np.int32), special=True)
            pieces.append(piece if is_special else self.special.sub(lambda m: m[0][0] + ESCAPE + m[0][1:], piece))
        return "".join(pieces)

    def _plain(self, text: str) -> str:
        return self.special.sub("", text).replace(ESCAPE, "")


def _unescape(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unescape(key): _unescape(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescape, value))
    return value.replace(ESCAPE, "") if isinstance(value, str) else value
