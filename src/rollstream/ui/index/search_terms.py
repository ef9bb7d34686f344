"""Parses a search, and tests a group's text against it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollstream.errors import InputError
from rollstream.wire import Group, Message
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


def matches(terms: Sequence[Term], label: str, group: Group) -> bool:
    """Return whether every term is in the group's text, or in its `label`, which holds its ids."""
    prompt = _all_text(group.task.messages)
    replies, others = [one.response for one in group.experiences], [group.task.reference or ""]
    replies += [one.reasoning for one in group.experiences if one.reasoning]
    # The experiences of an episode share their messages, so each is read once.
    later = {id(m): m for one in group.experiences for m in peek_messages(one)[len(group.task.messages) :]}
    for message in later.values():
        (replies if message.get("role") == "assistant" else others).append(_all_text([message]))
    others += [_all_text(peek_messages(one)[: len(group.task.messages)]) for one in group.experiences[:1]]
    texts = {"prompt": "\n".join([prompt, *others]).casefold(), "reply": "\n".join(replies).casefold()}
    return all(
        text in texts[scope] if scope else text in label or text in texts["prompt"] or text in texts["reply"]
        for scope, text in terms
    )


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
