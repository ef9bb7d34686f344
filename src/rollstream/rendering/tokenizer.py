"""The tokenizer interface that runners need, with its Hugging Face and byte implementations."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from rollstream.errors import PermanentError
from rollstream.wire import Ids, Message

Tools = Sequence[dict[str, Any]] | None


class Tokenizer(Hashable, Protocol):
    """Renders a conversation as text, encodes text, and decodes token ids."""

    def render(self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None) -> str:
        """Render messages in the model's chat template. `open_reply` appends the generation prompt."""

    def encode(self, text: str) -> Ids: ...

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        """Decode token ids. Special tokens, such as the end of a turn, are omitted unless `special` is set."""


class ByteTokenizer:
    """The `sim` engine's tokenizer: one token per UTF-8 byte. Bytes 2 and 3 mark the start and the end of a turn."""

    END = 3

    def render(self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None) -> str:
        turns = [(message["role"], message.get("content") or "") for message in messages]
        return "".join(f"\x02{role}\n{text}\x03\n" for role, text in turns) + ("\x02assistant\n" if open_reply else "")

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        data = ids.astype(np.uint8).tobytes()
        return (data if special else data.translate(None, b"\x02\x03")).decode(errors="replace")


class HuggingFaceTokenizer:
    """A `Tokenizer` backed by transformers' `AutoTokenizer`."""

    def __init__(self, name: str, trust_remote_code: bool = False, revision: str | None = None) -> None:
        from transformers import AutoTokenizer

        self._name = name
        self._inner = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)

    def render(self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None) -> str:
        if not self._inner.chat_template:
            # A base model continues plain text.
            return str(self._inner.bos_token or "") + "".join(message.get("content") or "" for message in messages)
        try:
            text: str = self._inner.apply_chat_template(
                list(messages), tools=tools, tokenize=False, add_generation_prompt=open_reply
            )
        except Exception as error:
            raise PermanentError(f"the chat template of {self._name} refuses these messages: {error}") from error
        return text

    def encode(self, text: str) -> Ids:
        return np.array(self._inner.encode(text, add_special_tokens=False), np.int32)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        return str(self._inner.decode(ids.tolist(), skip_special_tokens=not special))


def load_tokenizer(name: str | None, trust_remote_code: bool = False, revision: str | None = None) -> Tokenizer:
    """Load the tokenizer of a Hugging Face model or a folder, or with None that of the `sim` engine."""
    return HuggingFaceTokenizer(name, trust_remote_code, revision) if name else ByteTokenizer()
