"""Lists the built-in formats, and builds the one that a config or a chat template calls for."""

from pathlib import Path

from rollstream.errors import InputError
from rollstream.rendering.formats import channels, json_calls, literal_calls, xml_calls
from rollstream.rendering.formats.protocol import ReplyFormat
from rollstream.rendering.formats.syntax import CallSyntax
from rollstream.rendering.formats.tagged import FunctionFormat, TaggedFormat
from rollstream.util.loading import load, suggest

AUTO = "auto"
THINK = ("<think>", "</think>")
THOUGHT_MARKERS = (
    THINK,
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
)

# Where one syntax's signature also occurs in the templates of another, it comes after that one.
SYNTAXES = (
    xml_calls.SEED_OSS,
    xml_calls.QWEN3_CODER,
    xml_calls.GLM,
    xml_calls.MINIMAX,
    xml_calls.DEEPSEEK_V32,
    xml_calls.DEEPSEEK_V4,
    xml_calls.DEEPSEEK_V41,
    json_calls.DEEPSEEK_V3,
    json_calls.DEEPSEEK_V31,
    json_calls.KIMI,
    json_calls.MISTRAL,
    json_calls.HERMES,
    json_calls.LLAMA3,
    literal_calls.GEMMA4,
    literal_calls.LFM2,
    literal_calls.OLMO3,
    literal_calls.PYTHONIC,
)
CHANNEL_FORMATS = (channels.HARMONY, channels.MUSE, channels.INKLING, channels.KIMI_K3)
NAMES = sorted([syntax.name for syntax in SYNTAXES] + [layout.name for layout in CHANNEL_FORMATS])

# Users' own prompts ask for these forms under any template, so they are read beside the family's.
_COMMON = (json_calls.HERMES, xml_calls.QWEN3_CODER, json_calls.LLAMA3)


def tagged(syntax: CallSyntax, thought_markers: tuple[str, str], *, only: bool = False) -> ReplyFormat:
    """Return the format whose calls have this syntax, or unless `only` is set, one of the common ones."""
    others = [] if only else [common for common in _COMMON if common is not syntax]
    return TaggedFormat(syntax.name, thought_markers, [syntax, *others])


def named(name: str, thought_markers: tuple[str, str], base: Path) -> ReplyFormat:
    """Return the format that `engine.tool_format` names. Raises InputError if there is none."""
    for layout in CHANNEL_FORMATS:
        if layout.name == name:
            return layout
    for syntax in SYNTAXES:
        if syntax.name == name:
            return tagged(syntax, thought_markers)
    if ":" not in name:
        raise InputError(f"unknown tool format {name!r}: {suggest(name, [AUTO, *NAMES])} (your own is file.py:name)")
    if not callable(function := load("tool format", name, {}, base)):
        raise InputError(f"tool format {name!r} is not a function")
    return FunctionFormat(name, thought_markers, function)
