"""Reads a reply while it is being sampled, and gives out the text that its final parse is sure to start with.

It follows the usual reply: an optional thought, and then the answer up to the first marker or special token. Whatever
comes after that is left to the parse of the whole reply. Each token is read a bounded number of times.

No reader can know in time that the start of an answer is a thought whose opening marker the model left out, or that
another thought will follow. So the whole reply must be parsed as `streamed`, which leaves those in the content.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from rollstream.rendering.conversation import Prompt
from rollstream.rendering.formats.protocol import Part, ReplyFormat
from rollstream.rendering.reply_text import ESCAPE
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids

_MAX_HELD = 1024
"""The most tokens or characters that are read again with each chunk. Beyond it, the rest waits for the reply's end."""
_CHARACTER_BYTES = 4


class _Detokenizer:
    """Decodes a growing sequence, with its special tokens, up to the last character that no later token can change."""

    def __init__(self, tokenizer: Tokenizer, context: Ids) -> None:
        """`context` are the tokens before the sequence, since a decoder may drop a space at the start of its text."""
        self._tokenizer, self._context = tokenizer, context
        self.held: Ids = context[:0]
        # Under byte fallback, one bad byte garbles all the bytes of its run. This one shows whether a run is open.
        self._stray_byte = tokenizer.encode("\U0010fffd")[-1:]

    def add(self, ids: Ids) -> tuple[Ids, str]:
        """Return the tokens that these complete, and their text."""
        held = self.held = np.concatenate([self.held, ids])
        before = self._decode()
        for end in range(len(held), max(len(held) - _CHARACTER_BYTES, 0), -1):
            text = self._decode(held[:end])
            is_whole = text.startswith(before) and not text.endswith("\ufffd")
            if is_whole and self._decode(held[:end], self._stray_byte).startswith(text):
                self._context, self.held = held[:end], held[end:]
                return held[:end], text[len(before) :]
        return held[:0], ""

    def _decode(self, *ids: Ids) -> str:
        return self._tokenizer.decode(np.concatenate([self._context, *ids]), special=True)


class ReplyStream:
    """The state of one reply's reading."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: re.Pattern[str],
        layout: ReplyFormat,
        prompt: Prompt,
        tools: Tools,
        stop: Sequence[str],
        thought_in_content: bool,
    ) -> None:
        """`special` matches the special tokens' spellings. Under `thought_in_content` there is no reasoning."""
        self._special_ids, self._special, self._layout, self._tools = tokenizer.special_tokens, special, layout, tools
        self._stop, self._thought_in_content = stop, thought_in_content
        self._detokenizer = _Detokenizer(tokenizer, prompt.ids[-1:] if prompt.prefill else prompt.ids[:0])
        self._text = prompt.markers + prompt.prefill
        """The text that has been neither given out nor passed over."""
        self._specials = len(special.findall(self._text))
        """How many special tokens are in `_text`. Any further spelling is ordinary text, and so is no marker."""
        self._part: Part | None = None
        self._strips = False
        """Whether the white space that comes next is the start of a part which is stripped."""
        self._ended = False

    def add(self, ids: Ids) -> list[tuple[Part, str]]:
        """Take the next tokens, which are not the reply's last. Returns the further text of each part."""
        if self._ended:
            return []
        decoded, text = self._detokenizer.add(ids)
        self._text += text
        self._specials += sum(token in self._special_ids for token in decoded.tolist())
        if len(self._special.findall(self._text)) != self._specials:
            self._ended = True
            return []
        pieces = [(part, piece) for part, piece in self._read() if piece]
        self._ended |= max(len(self._text), len(self._detokenizer.held)) > _MAX_HELD
        return pieces

    def _read(self) -> Iterator[tuple[Part, str]]:
        if not self._part and not self._begin_part(0):
            return
        while part := self._part:
            if self._strips:
                known = self._before_stop()
                self._pass(len(known) - len(known.lstrip()))
            known, markers = self._before_stop(), self._layout.markers(part, self._tools)
            if self._thought_in_content:
                # With tools, an unmarked call may follow the thought.
                markers = [m for m in markers if m != self._layout.thought_markers[0]] if self._tools else []
            special = self._special.search(known)
            end = min(_first(known, [*markers, ESCAPE]), special.start() if special else len(known))
            if part == "reasoning" and self._begin_part(end):
                yield part, known[:end].rstrip()
                continue
            # A stop string also counts if a special token is in the middle of it.
            piece = known[: _first(known[:end], self._stop)].rstrip()
            self._strips &= not piece
            self._pass(len(piece))
            yield part, piece
            return

    def _begin_part(self, start: int) -> bool:
        """Move to the body of the part whose header is at `start`, if that is certain by now."""
        text, after_thought = self._before_stop()[start:], self._part is not None
        if not (found := self._layout.next_body(text, self._tools, after_thought)):
            return False
        part, offset = found
        if self._thought_in_content:
            part, offset = "content", 0
        if part == "reasoning" and after_thought:
            return False
        strips = part == "reasoning" or after_thought
        # An answer's leading white space is stripped if a call follows, which only the whole reply shows.
        if self._tools and not strips and not text[offset : offset + 1].strip():
            return False
        self._part, self._strips = part, strips
        self._pass(start + offset)
        return True

    def _before_stop(self) -> str:
        return self._text[: _first(self._text, self._stop)]

    def _pass(self, length: int) -> None:
        self._specials -= len(self._special.findall(self._text, 0, length))
        self._text = self._text[length:]


def _first(text: str, strings: Sequence[str]) -> int:
    """Return where the first of these strings is in the text, or may be once the text goes on, or else its length."""
    first = len(text)
    for string in strings:
        if (found := text.find(string)) < 0:
            starts = range(max(len(text) - len(string) + 1, 0), first)
            found = next((start for start in starts if string.startswith(text[start:])), first)
        first = min(first, found)
    return first
