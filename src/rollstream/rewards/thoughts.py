"""Separates a reply's content from its reasoning, which no built-in reward reads."""

import re

from rollstream.rendering.formats.channels import HARMONY
from rollstream.rendering.formats.registry import THOUGHT_MARKERS
from rollstream.wire import Experience

_MARKERS = dict(THOUGHT_MARKERS) | {
    # In gpt-oss's text, the header of the answer is no part of the content.
    HARMONY.thought_markers[0]: "<|channel|>final<|message|>",
    # The renderer finds these only in a template that has them, but a prompt may ask for them under any.
    "<thinking>": "</thinking>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
"""Each opening marker of a thought, with its closing one. With only text, the model's family is unknown."""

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
