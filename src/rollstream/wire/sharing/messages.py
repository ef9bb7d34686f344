"""Stores the conversations of a group's experiences as one tree, and each distinct message once.

In memory, an experience has its own copy of each message, to change as it likes. But copies grow with the square of an
episode's length, so the experiences of a sample that has many share read-only ones until their `messages` are read.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rollstream.wire.experience import Experience, peek_messages
from rollstream.wire.sharing.read_only import editable, read_only
from rollstream.wire.task import Message

MOST_WITH_COPIES = 32
"""The most experiences that a sample can have with a copy of its messages in each from the start."""
_LEAST_HISTORY_BYTES = 1024


class MessageTree(msgspec.Struct, array_like=True):
    """The conversations of a group. Its nodes are numbered from 1, and node 0 is the empty conversation."""

    messages: list[Message]
    nodes: list[tuple[int, int]]
    """Each node's parent, and the index of the message that it adds."""
    ends: list[int]
    """The node that is each experience's conversation."""


def take_messages(experiences: Sequence[Experience], encode: Callable[[Any], bytes]) -> MessageTree | None:
    """Move the experiences' messages into a tree, or return None if they have too little to share."""
    conversations = list(filter(None, map(peek_messages, experiences)))
    if len(conversations) < 2 or len(encode([*max(conversations, key=len)][:-1])) < _LEAST_HISTORY_BYTES:
        return None
    by_content: dict[bytes, int] = {}
    by_id: dict[int, int] = {}
    nodes: dict[tuple[int, int], int] = {}
    ends = []
    for experience in experiences:
        node = 0
        for message in peek_messages(experience):
            if (index := by_id.get(id(message))) is None:
                index = by_id[id(message)] = by_content.setdefault(encode(message), len(by_content))
            node = nodes.setdefault((node, index), len(nodes) + 1)
        ends.append(node)
    for experience in experiences:
        experience.messages = []
    encoded: list[Any] = list(map(msgspec.Raw, by_content))
    return MessageTree(encoded, list(nodes), ends)


def give_messages(tree: MessageTree, experiences: Sequence[Experience]) -> None:
    """Set each experience's messages from the tree. Raises ValueError or IndexError if it is not one."""
    if not all(0 <= parent <= number for number, (parent, _) in enumerate(tree.nodes)):
        raise ValueError("its messages do not form a tree")
    for experience, node in zip(experiences, tree.ends, strict=True):
        messages = experience.messages = []
        while node:
            node, index = tree.nodes[node - 1]
            messages.append(tree.messages[index])
        messages.reverse()
    isolate_messages(experiences)


def isolate_messages(experiences: Sequence[Experience]) -> None:
    """Replace the experiences' messages, so that a change to those of one cannot reach anything else."""
    counts = Counter([experience.sample for experience in experiences])
    shared: dict[int, tuple[Message, Message]] = {}
    """Each message's read-only copy by its `id`. The message is kept so that no other gets that id."""

    def share(message: Message) -> Message:
        if not (found := shared.get(id(message))):
            found = shared[id(message)] = read_only(message), message
        return found[0]

    for experience in experiences:
        replace = share if counts[experience.sample] > MOST_WITH_COPIES else editable
        experience.messages = list(map(replace, peek_messages(experience)))
