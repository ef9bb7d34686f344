"""Separates a reply's content from its reasoning, which no built-in reward reads."""

import re

from rollstream.rendering.formats.channels import HARMONY
from rollstream.rendering.formats.registry import THOUGHT_MARKERS
from rollstream.rendering.formats.tagged import is_quoted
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

_MARKER = re.compile("|".join(map(re.escape, [*_MARKERS, *_MARKERS.values()])))


def recorded(response: str, experience: Experience | None) -> Experience | None:
    """Return the experience if `response` is its last reply. A caller may have passed some other text with it."""
    return experience if experience is not None and experience.response == response else None


def content_of(response: str, experience: Experience | None = None) -> str:
    """Return a response without its thoughts.

    The experience's content is preferred, since only the renderer sees a thought that has no markers in the text.
    """
    experience = recorded(response, experience)
    text = experience.content if experience else response
    kept, start, closing = list[str](), 0, None
    for marker in _MARKER.finditer(text):
        if closing is None and not is_quoted(marker):
            closing = _MARKERS.get(marker[0])
            # A lone closing marker ends a thought that the chat template opened, so all text before it is in that.
            kept, start = [*kept, text[start : marker.start()]] if closing else [], marker.end()
        elif marker[0] == closing:
            start, closing = marker.end(), None
    return "\n".join(filter(None, kept if closing else [*kept, text[start:]]))
