"""Describes one group for the page: each experience as a conversation, and token by token."""

import io
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from rollstream.rendering.tokenizer import Tokenizer
from rollstream.ui.conversation import ShownMessage, conversation, shown_message, turns
from rollstream.util.formatting import with_runs_counted
from rollstream.wire import Experience, Group, Ids
from rollstream.wire.experience import peek_messages
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in

_MAX_TOKENS_PER_CHARACTER = 4
_TOKENS_PER_PAGE = 40_000
_EXPERIENCES_PER_PAGE = 64
_COMPARED_CHARACTERS = 12
_BROWSERS_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp")


def group_detail(group: Group, tokenizer: Tokenizer | None, skip: int | None = None) -> dict[str, Any]:
    """Describe a group. With `skip`, describe only one page of its experiences, from that index on.

    Without a tokenizer, the page shows ids beside the stored text.
    """
    task, chosen = group.task, group.experiences
    if skip is not None:
        chosen = chosen[skip : skip + _EXPERIENCES_PER_PAGE]
        tokens = np.cumsum([len(one.prompt_ids) + len(one.response_ids) for one in chosen])
        chosen = chosen[: max(1, int(np.count_nonzero(tokens <= _TOKENS_PER_PAGE)))]
    prompt = [shown_message(message) for message in task.messages]
    return {
        "messages": prompt,
        "reference": task.reference,
        "experience_count": len(group.experiences),
        "experiences": [_experience(one, prompt, conversation(task, one), tokenizer) for one in chosen],
    }


def _experience(
    experience: Experience, prompt: list[ShownMessage], messages: list[ShownMessage], tokenizer: Tokenizer | None
) -> dict[str, Any]:
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, messages, strict=False)))
    text = tokenizer.decode(experience.prompt_ids, special=True) if tokenizer else None
    return {
        "sample": experience.sample,
        "turn": experience.turn,
        "reward": experience.reward,
        "advantage": experience.advantage,
        "finish_reason": experience.finish_reason,
        "metrics": experience.metrics,
        "response": experience.response,
        # The page shows the task's messages once, so they are left out here unless the workflow has changed them.
        "conversation": messages[shared:] if shared == len(prompt) else messages,
        "turns": turns(experience, messages),
        "prompt_length": experience.prompt_length,
        "prompt": with_runs_counted(text) if text and experience.media else text,
        "images": [one.digest for one in experience.media],
        "ids": experience.response_ids.tolist(),
        "pieces": pieces(tokenizer, experience.tokens, experience.prompt_length) if tokenizer else None,
        "logprobs": experience.logprobs.tolist(),
        "mask": experience.action_mask.tolist(),
        "versions": experience.versions.tolist(),
    }


def images_of(group: Group) -> dict[str, Media]:
    """Return every image that a group's description can name, by digest."""
    messages = [*group.task.messages, *(message for one in group.experiences for message in peek_messages(one))]
    found = [*images_in(messages), *(media for one in group.experiences for media in one.media)]
    return {media.digest: media for media in set(found)}


def for_browser(media: Media) -> tuple[bytes, str]:
    """Return an image's file and its type, which is found from its content. One that browsers lack becomes a PNG."""
    if (kind := media.mime_type) in _BROWSERS_TYPES:
        return media.data, kind
    media.to_pil().save(file := io.BytesIO(), "PNG")
    return file.getvalue(), "image/png"


def fits(tokenizer: Tokenizer, group: Group) -> bool:
    """Return whether decoding a group's first experience gives back some of its stored text."""
    if not group.experiences:
        return True
    first = group.experiences[0]
    texts = [first.response, *(shown_message(message)["content"] for message in group.task.messages)]
    try:
        decoded = tokenizer.decode(first.tokens)
    except Exception:  # Tokenizers raise errors of many types at an id beyond their vocabulary.
        return False
    return any(text.strip()[:_COMPARED_CHARACTERS] in decoded for text in texts if text.strip())


def pieces(tokenizer: Tokenizer, tokens: Ids, first: int) -> list[str]:
    """Return the text of each token from `first` on. A character split over several tokens goes to the last of them."""
    ids = tuple(tokens.tolist())

    @cache
    def decode(window_ids: tuple[int, ...]) -> str:
        return tokenizer.decode(np.array(window_ids, np.int32), special=True)

    # Each piece is decoded together with the one before, since some tokenizers drop a space at the start of a text.
    texts, start, shown = [], max(0, first - 1), first
    for end in range(first + 1, len(ids) + 1):
        before, after = decode(ids[start:shown]), decode(ids[start:end])
        if after.endswith("\ufffd") and end - shown < _MAX_TOKENS_PER_CHARACTER and end < len(ids):
            texts.append("")
        else:
            texts.append(after[len(before) :] if after.startswith(before) else decode(ids[shown:end]))
            start, shown = shown, end
    return texts
