"""Describes an experience as a conversation, and divides its tokens among the turns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rollstream.rendering.formats.registry import THOUGHT_MARKERS
from rollstream.ui.index.search_terms import calls_of, text_of
from rollstream.wire import Experience, Message, Task
from rollstream.wire.experience import messages_of, peek_messages
from rollstream.wire.media import Media
from rollstream.wire.messages import pieces_of

ShownMessage = dict[str, Any]


def shown_message(message: Message) -> ShownMessage:
    """Return a message as text: its `role` and `content`, and any `reasoning`, `calls` and `call_id`.

    If it has images, `parts` has their digests among its texts.
    """
    pieces = pieces_of(message.get("content"))
    role, content = str(message.get("role")), text_of(message.get("content"))
    reasoning = text_of(message.get("reasoning_content"))
    if role == "assistant" and not reasoning:
        reasoning, content = _split_thought(content)
    extras = {
        "parts": any(isinstance(piece, Media) for piece in pieces)
        and [{"image": piece.digest} if isinstance(piece, Media) else text_of(piece) for piece in pieces],
        "reasoning": reasoning,
        "calls": [{name: text_of(value) for name, value in call.items()} for call in calls_of(message)],
        "call_id": text_of(message.get("tool_call_id")),
    }
    return {"role": role, "content": content} | {name: value for name, value in extras.items() if value}


def _split_thought(text: str) -> tuple[str, str]:
    """Return the thought that a reply begins with, whose opening marker may have been in the prompt, and the rest."""
    for opening, closing in THOUGHT_MARKERS:
        thought, closed, rest = text.lstrip().partition(closing)
        if thought.startswith(opening) or (closed and opening not in thought):
            return thought.removeprefix(opening).strip(), rest.lstrip()
    return "", text


def conversation(task: Task, experience: Experience) -> list[ShownMessage]:
    """Return an experience's messages, from the first one on. It is empty if the run kept no text."""
    if not peek_messages(experience) and not experience.response and not experience.reasoning:
        return []
    shown = [shown_message(message) for message in messages_of(experience, task)]
    if experience.reasoning and shown[-1]["role"] == "assistant":
        # The renderer has parsed the last reply from its ids, which is surer than any search for markers.
        shown[-1] |= {"reasoning": experience.reasoning, "content": experience.content}
    return shown


def turns(experience: Experience, messages: Sequence[ShownMessage]) -> list[dict[str, Any]]:
    """Split the response tokens into the replies and what lies between them, each with `start`, `end` and `roles`.

    The split follows the versions and not the mask, since an operator may mask a reply as well.
    """
    if not len(experience.response_ids):
        return []
    sampled = experience.versions >= 0 if experience.spans else experience.action_mask
    edges = [0, *(np.flatnonzero(np.diff(sampled)) + 1).tolist(), len(sampled)]
    roles, found = [message["role"] for message in messages], []
    # The walk is backwards, since the prompt may hold any number of messages, and earlier replies among them.
    for start, end in reversed(list(pairwise(edges))):
        between: list[str] = []
        while roles and roles[-1] != "assistant":
            between.insert(0, roles.pop())
        if sampled[start]:
            del roles[-1:]
        named = ["assistant"] if sampled[start] else list(dict.fromkeys(between))
        found.append({"start": start, "end": end, "sampled": bool(sampled[start]), "roles": named})
    return found[::-1]
