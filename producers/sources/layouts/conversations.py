"""Turns a prompt's column into messages: text, OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstream.producers.sources.columns import parse_cell, without_nulls
from rollstream.wire import Message
from rollstream.wire.media import Media
from rollstream.wire.messages import IMAGE_KEYS, images_in, normalize

_OPENAI = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")
_SHAREGPT = re.compile(r"""\[\s*\{\s*["'](from|value)["']""")
_FROM_USER = re.compile(r"""["']from["']\s*:\s*["'](human|user)["']""", re.I)
_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
}


def as_written(prompt: Any) -> list[Message]:
    """Return a prompt as messages. It may be text, a list of messages, or such a list written as text."""
    if isinstance(prompt, str):
        if not _OPENAI.match(prompt):
            return [{"role": "user", "content": prompt}]
        prompt = _parse(prompt)
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"a prompt is text or a list of messages, not {prompt!r:.40}")
    for index, message in enumerate(prompt, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise ValueError(f"message {index} has no `role`")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f"message {index} has no `content`")
    # Parquet gives every message the keys of all the others, with nulls.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]


def text_only(messages: Sequence[Message]) -> list[str]:
    """Check messages, and return the content of each. Raises ValueError for an image, as reading 2 does."""
    # Reading 2 did not look at what is beside a message's content.
    normal = normalize([message | dict.fromkeys(IMAGE_KEYS) for message in messages], lambda _: Media("image", b""))
    if images_in(normal):
        raise ValueError("a message has an image, which needs `reading: 3`")
    return [message["content"] for message in normal]


def as_text_messages(prompt: Any, texts: Callable[[list[Message]], list[str]], *, columnar: bool) -> list[Message]:
    """Return a prompt as checked messages, whose content is the text that `texts` gives. ShareGPT's are understood too.

    In a `columnar` file, each tool call has the arguments of all the others, with nulls, so those are dropped.
    """
    if isinstance(prompt, str):
        text = prompt.strip()
        if not (_OPENAI.match(text) or (_SHAREGPT.match(text) and _FROM_USER.search(text))):
            return [{"role": "user", "content": prompt}]
        prompt = _parse(text)
    elif columnar:
        prompt = without_nulls(prompt)
    if isinstance(prompt, list):
        prompt = [_from_sharegpt(turn, index) for index, turn in enumerate(prompt, 1)]
    messages = as_written(prompt)
    # Tool calls stay in the form that the file has, which is where workflows look for them.
    for message, content in zip(messages, texts(messages), strict=True):
        if "content" in message:
            message["content"] = content
    return messages


def earlier_turns(history: Any) -> list[Message]:
    """Return the messages of Alpaca's `history`."""
    pairs = parse_cell(history)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs):
        raise ValueError(f"`history` is a list of pairs of a message and its reply, not {history!r:.40}")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def last_user_message(messages: list[Message]) -> Message:
    """Return the last user message. If there is none, an empty one is appended."""
    if not any(message["role"] == "user" for message in messages):
        messages.append({"role": "user", "content": ""})
    return next(message for message in reversed(messages) if message["role"] == "user")


def _parse(text: str) -> Any:
    if isinstance(prompt := parse_cell(text), str):
        raise ValueError("the prompt looks like a list of messages, but is not valid JSON")
    return prompt


def _from_sharegpt(turn: Any, index: int) -> Any:
    if not isinstance(turn, Mapping) or turn.get("role") is not None or "from" not in turn:
        return turn
    if (speaker := str(turn["from"]).strip().lower()) not in _SPEAKERS:
        raise ValueError(f"message {index} is from {turn['from']!r:.40}, which is none of {', '.join(_SPEAKERS)}")
    if turn.get("value") is None:
        raise ValueError(f"message {index} has no `value`")
    if speaker != "function_call":
        return {"role": _SPEAKERS[speaker], "content": turn["value"]}
    calls = calls if isinstance(calls := parse_cell(turn["value"]), list) else [calls]
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}
