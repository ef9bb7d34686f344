"""Separates a reply's content from its reasoning, which no built-in reward reads."""

import re

from rollstream.wire import Experience

_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
"""Each model family's opening marker of a thought, with its closing one."""

_MARKER = re.compile(f"({'|'.join(map(re.escape, [*_MARKERS, *_MARKERS.values()]))})")


def recorded(response: str, experience: Experience | None) -> Experience | None:
    """Return the experience if `response` is its last reply. A caller may have passed some other text with it."""
    return experience if experience is not None and experience.response == response else None


def content_of(response: str, experience: Experience | None = None) -> str:
    """Return a response without its thoughts.

    The experience's content is preferred, since only the renderer sees a thought that has no markers in the text.
    """
    experience = recorded(response, experience)
    first, *rest = _MARKER.split(experience.content if experience else response)
    kept, closing = [first], None
    for marker, text in zip(rest[::2], rest[1::2], strict=True):
        if closing is None and marker in _MARKERS:
            closing = _MARKERS[marker]
        elif closing is None:
            kept = [text]  # The thought was opened by the chat template, so all text before this marker is in it.
        elif marker == closing:
            kept.append(text)
            closing = None
    return "\n".join(filter(None, kept))
