"""Parses a search, and tests a group's text against it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample
from rollstream.wire import Experience, Group, Message
from rollstream.wire.experience import peek_messages
from rollstream.wire.media import Media
from rollstream.wire.messages import pieces_of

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
    """Return a message's content without its images, or a call's arguments, as text."""
    if content is None or isinstance(content, str | Media):
        return content if isinstance(content, str) else ""
    if isinstance(content, list | tuple):
        return "".join(map(text_of, pieces_of(content)))
    return json.dumps(content, ensure_ascii=False, default=str)


def calls_of(message: Message) -> Iterator[dict[str, object]]:
    """Yield the `id`, `name` and `arguments` of each tool call of a message."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list | tuple) else ():
        fields = call if isinstance(call, Mapping) else {"arguments": call}
        function = inner if isinstance(inner := fields.get("function"), Mapping) else fields
        yield {"id": fields.get("id"), "name": function.get("name"), "arguments": function.get("arguments")}


def _all_text(messages: Iterable[Message]) -> str:
    parts: list[object] = []
    for message in messages:
        parts += message.get("reasoning_content"), message.get("content")
        for call in calls_of(message):
            # The arguments are found both as the page shows them, which is as JSON, and as the tool got them.
            arguments = call["arguments"]
            parts += call["name"], arguments, *(arguments.values() if isinstance(arguments, Mapping) else ())
    return "\n".join(text_of(part) for part in parts if part)
