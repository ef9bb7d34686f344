"""Parses a search, and tests a group's text against it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample
from rollstream.wire import Experience, Group, Message
from rollstream.wire.experience import peek_messages

_TERM = re.compile(r'(?:(prompt|reply):)?(?:"([^"]+)"|(\S+))')
_MAX_TERMS = 64


class Term(NamedTuple):
    """A case-folded word or quoted phrase. Its `scope` is `prompt`, `reply`, or empty for anywhere."""

    scope: str
    text: str


def terms_of(search: str) -> list[Term]:
    terms = [Term(scope, (phrase or word).casefold()) for scope, phrase, word in _TERM.findall(search)]
    if len(terms) > _MAX_TERMS:
        raise InputError(f"a search has at most {_MAX_TERMS} words: put a longer text in double quotes")
    return terms


def share_matching(terms: Sequence[Term], label: str, group: Group) -> float:
    """Return the share of a group's samples that have every term, in their text or in `label`, which holds the ids."""
    task = group.task
    prompt = f"{_all_text(task.messages)}\n{task.reference or ''}".casefold()
    left = [term for term in terms if term.scope == "reply" or term.text not in prompt]
    left = [term for term in left if term.scope or term.text not in label]
    if not left:
        return 1
    samples = by_sample(group)
    return sum(_has_all(left, experiences, len(task.messages)) for experiences in samples) / max(1, len(samples))


def _has_all(terms: Sequence[Term], experiences: Sequence[Experience], prompt_messages: int) -> bool:
    replies, given = [f"{one.reasoning}\n{one.response}" for one in experiences], list[str]()
    # The experiences of an episode share their messages, so each is read once.
    messages = {id(m): (index, m) for one in experiences for index, m in enumerate(peek_messages(one))}
    for index, message in messages.values():
        is_reply = index >= prompt_messages and message.get("role") == "assistant"
        (replies if is_reply else given).append(_all_text([message]))
    reply, prompt = "\n".join(replies).casefold(), "\n".join(given).casefold()
    return all((scope != "prompt" and text in reply) or (scope != "reply" and text in prompt) for scope, text in terms)


def text_of(content: object) -> str:
    """Return a message's content, or a call's arguments, as text."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple):
        texts = (part.get("text") if isinstance(part, dict) else None for part in content)
        return "".join(
            text if isinstance(text, str) else text_of(part) for text, part in zip(texts, content, strict=True)
        )
    return json.dumps(content, ensure_ascii=False, default=str)


def _all_text(messages: Iterable[Message]) -> str:
    keys = ("reasoning_content", "content", "tool_calls")
    return "\n".join(text_of(message[key]) for message in messages for key in keys if message.get(key))
