"""A group's samples as conversations, and those as preference pairs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, takewhile

import msgspec

from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.wire import Experience, Group, Message
from rollstream.wire.experience import messages_of, peek_messages
from rollstream.wire.sharing.arrays import for_digest


def conversations(group: Group, sample: Sequence[Experience]) -> Iterator[tuple[Experience, list[Message]]]:
    """Yield the last experience and the messages of each conversation of a sample that no later turn continues."""
    chats = [messages_of(turn, group.task) for turn in sample]
    for index, (turn, chat) in enumerate(zip(sample, chats, strict=True)):
        if not (peek_messages(turn) or turn.response) and len(turn.response_ids) > 8:
            raise InputError(f"task {group.task_id!r} was stored without text: chats need `pipeline.keep_text`")
        if not any(later[: len(chat)] == chat for later in chats[index + 1 :]):
            yield turn, chat


@dataclass(frozen=True, eq=False)
class ScoredChat:
    messages: list[Message]
    reward: float


@dataclass(frozen=True)
class PreferencePair:
    """Two conversations that are the same up to a reply of the model, the first with the higher reward."""

    chosen: ScoredChat
    rejected: ScoredChat
    shared: int
    """The number of messages that both begin with."""


def pairs_of(group: Group, most: int, min_reward: float | None, unpaired: Counter[str]) -> list[PreferencePair]:
    """Return up to `most` pairs for each prompt of a group. If there is none, count the group under the reason."""
    prompts = _by_prompt(group)
    pairs: list[PreferencePair] = []
    reason = "with tied rewards" if any(len(chats) > 1 for chats in prompts) else "without two rewards for one prompt"
    for chats in prompts:
        unequal = [(high, low) for high, low in permutations(chats, 2) if high.reward > low.reward]
        allowed = [(high, low) for high, low in unequal if min_reward is None or high.reward >= min_reward]
        if unequal:
            reason = "whose conversations do not first differ in a reply" if allowed else "below --min-reward"
        used: set[ScoredChat] = set()
        for high, low in sorted(allowed, key=lambda pair: pair[1].reward - pair[0].reward):
            if used.isdisjoint((high, low)) and (shared := _shared_prompt(high.messages, low.messages)):
                pairs.append(PreferencePair(high, low, shared))
                used |= {high, low}
                if len(used) == 2 * most:
                    break
    if not pairs:
        unpaired[reason] += 1
    return pairs


def _by_prompt(group: Group) -> list[list[ScoredChat]]:
    """Return a group's conversations that have a reward, apart for each opening, such as each player's in self-play."""
    found: dict[bytes, list[ScoredChat]] = {}
    for sample in by_sample(group):
        chats = list(conversations(group, sample))
        for turn, messages in chats:
            reward = turn.reward if len(chats) > 1 and turn.reward is not None else reward_of(sample)
            if reward is not None and math.isfinite(reward):
                opening = list(takewhile(lambda message: message["role"] != "assistant", messages))
                key = msgspec.msgpack.encode(opening, order="deterministic", enc_hook=for_digest)
                found.setdefault(key, []).append(ScoredChat(messages, reward))
    return list(found.values())


def _shared_prompt(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Return the number of messages before two conversations differ, or 0 unless they then differ in a reply.

    Where they first differ in what a tool or a user said, the rewards do not tell which reply is better.
    """
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index if one["role"] == other["role"] == "assistant" else 0
    return 0
