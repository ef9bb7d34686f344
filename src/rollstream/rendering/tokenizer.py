"""The tokenizer interface that the renderer needs, with its Hugging Face and byte implementations."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rollstream.errors import InputError, describe
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids, Message


class Tokenizer(Protocol):
    """Encodes text, decodes token ids, and runs the chat template."""

    template: str | None
    """The source of the chat template, or None if there is none."""
    added_tokens: Mapping[str, int]
    """The tokens that are never split or merged, such as a template's markers."""
    special_tokens: Mapping[int, str]
    """The added tokens that decoding omits by default."""
    bos: str
    eos: str

    def render(
        self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None, kwargs: Mapping[str, Any] = {}
    ) -> str:
        """Run the chat template on the messages as they are. `open_reply` appends the generation prompt."""

    def encode(self, text: str) -> Ids: ...

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        """Decode token ids. Special tokens, such as the end of a turn, are omitted unless `special` is set."""


class ByteTokenizer:
    """The `sim` engine's tokenizer: one token per UTF-8 byte. Bytes 2 and 3 mark the start and the end of a turn."""

    END = 3
    template: str | None = ""
    added_tokens: Mapping[str, int] = {}
    special_tokens: Mapping[int, str] = {2: "\x02", END: "\x03"}
    bos, eos = "", "\x03"

    def render(
        self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None, kwargs: Mapping[str, Any] = {}
    ) -> str:
        turns = [(message["role"], message.get("content") or "") for message in messages]
        return "".join(f"\x02{role}\n{text}\x03\n" for role, text in turns) + ("\x02assistant\n" if open_reply else "")

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        data = ids.astype(np.uint8).tobytes()
        return (data if special else data.translate(None, b"\x02\x03")).decode(errors="replace")


class HuggingFaceTokenizer:
    """A `Tokenizer` backed by transformers' `AutoTokenizer`."""

    def __init__(
        self, name: str, trust_remote_code: bool = False, revision: str | None = None, template: str | None = None
    ) -> None:
        """`template` is the source of a chat template that replaces the tokenizer's own."""
        try:
            from transformers import AutoTokenizer

            inner = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
        except Exception as error:
            raise InputError(f"the tokenizer of {name} did not load: {describe(error)}") from error
        self.inner: Any = inner
        """The transformers tokenizer, for libraries that take one."""
        if not template and "image" not in str(inner.chat_template):
            template = _vision_template(name, revision)
        own = inner.chat_template = template or inner.chat_template
        # Some tokenizers have several templates, such as one more for tools.
        self.template: str | None = "\n".join(own.values()) if isinstance(own, dict) else own or None
        added = inner.added_tokens_decoder
        self.added_tokens: Mapping[str, int] = {token.content: index for index, token in added.items()}
        self.special_tokens: Mapping[int, str] = {index: str(token) for index, token in added.items() if token.special}
        self.bos, self.eos = str(inner.bos_token or ""), str(inner.eos_token or "")

    def render(
        self, messages: Sequence[Message], *, open_reply: bool, tools: Tools = None, kwargs: Mapping[str, Any] = {}
    ) -> str:
        text: str = self.inner.apply_chat_template(
            list(messages), tools=tools, tokenize=False, add_generation_prompt=open_reply, **kwargs
        )
        return text

    def encode(self, text: str) -> Ids:
        return np.array(self.inner.encode(text, add_special_tokens=False), np.int32)

    def decode(self, ids: Ids, *, special: bool = False) -> str:
        return str(self.inner.decode(ids.tolist(), skip_special_tokens=not special))


def _vision_template(name: str, revision: str | None) -> str | None:
    """Return the template that a vision model keeps for its processor. Its tokenizer may have none, or one for text."""
    from transformers import utils

    with suppress(OSError):
        if path := utils.cached_file(name, "chat_template.json", revision=revision):
            return str(json.loads(Path(path).read_bytes())["chat_template"])
    return None


def load_tokenizer(
    name: str | None, trust_remote_code: bool = False, revision: str | None = None, template: str | None = None
) -> Tokenizer:
    """Load the tokenizer of a Hugging Face model or a folder, or with None that of the `sim` engine."""
    return HuggingFaceTokenizer(name, trust_remote_code, revision, template) if name else ByteTokenizer()
