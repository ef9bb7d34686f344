"""Runs a chat template, with each message's content in the form that the template reads, and checks its variables."""

import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError, describe
from rollstream.rendering.formats.protocol import ReplyFormat
from rollstream.rendering.formats.registry import CHANNEL_FORMATS, THINK, THOUGHT_MARKERS
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.rendering.tool_calls import Tools
from rollstream.util.loading import suggest
from rollstream.util.text import read_lines
from rollstream.wire import Message

if TYPE_CHECKING:
    from jinja2 import nodes

    from rollstream.rendering.template_reach import Reach

log = logging.getLogger(__name__)

RAW = "raw"
"""The `engine.chat_template` that gives a base model the messages' plain text."""
_SECRET = secrets.token_hex(8)
_RESERVED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "namespace", "range"}
_THINKING_SWITCHES = {"enable_thinking", "thinking"}
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


def placeholder(label: object) -> str:
    """Return a word that no message contains and no template alters, by which to find a place in the rendered text."""
    return f"{label}x{_SECRET}x{label}"


IMAGE = placeholder("image")
"""What stands for an image in a message's text, until the template gets a part for it."""
QUESTION: Message = {"role": "user", "content": placeholder("question")}
ANSWER: Message = {"role": "assistant", "content": placeholder("answer"), "reasoning_content": placeholder("thought")}


class ChatTemplate:
    """A model's chat template with the config's variables, or plain text for a model that has none."""

    def __init__(self, tokenizer: Tokenizer, name: str, kwargs: Mapping[str, Any] = {}, raw: bool = False) -> None:
        """`name` is what messages call the template, such as "the chat template of Qwen/Qwen3-8B"."""
        self.tokenizer, self.name, self._kwargs = tokenizer, name, kwargs
        self.is_raw = raw or tokenizer.template is None
        self.source = "" if raw else tokenizer.template or ""
        # The templates of vision models read only a list of parts, and render a string as nothing.
        self._takes_parts = False
        if QUESTION["content"] not in self.probe([QUESTION]):
            self._takes_parts = True
            self._takes_parts = QUESTION["content"] in self.probe([QUESTION])

    def render(self, messages: Sequence[Message], tools: Tools = None, kwargs: Mapping[str, Any] = {}) -> str:
        """Render normalized messages and the generation prompt. Raises PermanentError if the template refuses."""
        self.check_variables(kwargs)
        kwargs = {**self._kwargs, **kwargs}
        try:
            return self._run(list(map(self._with_thought, messages)), tools, kwargs, open_reply=True)
        except Exception as error:
            raise PermanentError(f"{self.name} refuses these messages: {describe(error)}") from error

    def probe(self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True) -> str:
        """Render a made-up conversation to see how the template treats it. Returns nothing if the template refuses."""
        try:
            return self._run(messages, tools, self._kwargs, open_reply)
        except Exception:
            return ""

    def probe_reply(self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True) -> str:
        """Render `QUESTION` and the messages that follow it, and return the text from where the reply starts."""
        prompt = self.probe([QUESTION], tools).partition(QUESTION["content"])[2]
        text = self.probe([QUESTION, *messages], tools, open_reply=open_reply).partition(QUESTION["content"])[2]
        # The marker of a thought or an answer that the generation prompt ends with is the start of the reply.
        openings = [*(self.thought_markers or THINK), *(self.channels.answer_markers[:1] if self.channels else ())]
        markers = "|".join(map(re.escape, openings))
        header = re.sub(rf"(?:(?:{markers})\s*)+\Z", "", prompt)
        same = next((index for index, pair in enumerate(zip(header, text, strict=False)) if len(set(pair)) > 1), None)
        return text[len(header) if same is None else same :]

    def reads(self, variable: str) -> bool:
        return variable in self._variables

    @cached_property
    def reach(self) -> "Reach | None":
        """The earlier messages that can affect the text after a reply, or None if any might."""
        if not self.source:
            return None
        from jinja2 import TemplateSyntaxError

        from rollstream.rendering.template_reach import reach_of

        try:
            return reach_of(_parse(self.source))
        except TemplateSyntaxError:  # A tokenizer with code of its own may know further tags.
            return None

    @cached_property
    def channels(self) -> ReplyFormat | None:
        """The template's format, if its thought, answer and calls are separate messages."""
        return next((layout for layout in CHANNEL_FORMATS if layout.signature in self.source), None)

    @cached_property
    def thought_markers(self) -> tuple[str, str] | None:
        """The text that opens a thought and the text that closes one, or None if the template knows no thoughts."""
        if self.channels:
            return self.channels.thought_markers
        for markers in THOUGHT_MARKERS:
            if any(marker in self.source for marker in markers):
                return markers
        # The markers of a family that is not listed are the tags that its template puts around a message's reasoning.
        text = self.probe([QUESTION, ANSWER], open_reply=False)
        thought, answer = ANSWER["reasoning_content"], ANSWER["content"]
        found = re.search(rf"({_TAG})\s*{thought}\s*({_TAG})(?:\s*(?:{_TAG}))*\s*{answer}", text)
        if not found and thought in text:
            log.warning("%s marks thoughts in a way that cannot be read, so a reply's content has them too", self.name)
        return (found[1], found[2]) if found else None

    @cached_property
    def _renders_reasoning(self) -> bool:
        return ANSWER["reasoning_content"] in self.probe([QUESTION, ANSWER], open_reply=False)

    def _with_thought(self, message: Message) -> Message:
        """Give the template a thought that is in a reply's content as it takes one: apart, or between both markers.

        A reply lacks the opening marker if its prompt had that, and few templates look for a thought in the content.
        """
        if message["role"] != "assistant" or message.get("reasoning_content") or not self.thought_markers:
            return message
        opening, closing = self.thought_markers
        thought, closed, answer = message["content"].partition(closing)
        if not closed or opening in (thought := thought.lstrip().removeprefix(opening)):
            return message
        if self._renders_reasoning:
            return message | {"reasoning_content": thought.strip("\n"), "content": answer.lstrip("\n")}
        return message if opening in message["content"] else message | {"content": opening + message["content"]}

    def _run(self, messages: Sequence[Message], tools: Tools, kwargs: Mapping[str, Any], open_reply: bool) -> str:
        if self.is_raw:
            start = str(kwargs.get("bos_token", self.tokenizer.bos))
            return start + "".join(message["content"] for message in messages)
        return self.tokenizer.render(
            list(map(self._adapt, messages)), open_reply=open_reply, tools=tools, kwargs=kwargs
        )

    def _adapt(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = {"thinking": message["reasoning_content"]} | message  # This is gpt-oss's name for it.
        if IMAGE in (text := message["content"]):
            pieces = filter(None, re.split(f"({IMAGE})", text))
            parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
            return message | {"content": parts}
        return message | {"content": [{"type": "text", "text": text}]} if self._takes_parts else message

    def check_variables(self, kwargs: Mapping[str, Any]) -> None:
        """Refuse a variable that the template never reads, since the setting would be lost without a word."""
        kwargs = {**self._kwargs, **kwargs}
        for name, value in kwargs.items():
            if self.reads(name):
                continue
            # A template with no switch may be in that state anyway, and portable agents set the switch of every family.
            if name in _THINKING_SWITCHES:
                is_set = any(self.reads(other) and kwargs.get(other) == value for other in _THINKING_SWITCHES)
                if is_set or (self._always_thinks if value else not self.thought_markers):
                    continue
            raise PermanentError(
                f"{self.name} has no variable {name!r:.60} for chat_template_kwargs: {suggest(name, self._variables)}"
            )

    @cached_property
    def _always_thinks(self) -> bool:
        opened = self.thought_markers and self.probe([QUESTION]).rstrip().endswith(self.thought_markers[0])
        return bool(opened) and not any(map(self.reads, _THINKING_SWITCHES))

    @cached_property
    def _variables(self) -> set[str]:
        return _variables_of(self.source) - _RESERVED if self.source else {"bos_token"} if self.is_raw else set()


def read_template(config: EngineConfig, base: Path) -> str | None:
    """Return the source of the config's `chat_template` file, if it names one. Raises InputError."""
    if config.chat_template is None or config.chat_template == RAW:
        return None
    if not config.tokenizer_source[0]:
        raise InputError(f"engine.chat_template needs an `engine.tokenizer`, since the {config.kind} engine has none")
    from jinja2 import TemplateSyntaxError

    path = base / Path(config.chat_template).expanduser()
    try:
        with path.open("rb") as file:
            source = "".join(read_lines(file, file.peek(), str(path)))
        variables = _variables_of(source)
    except TemplateSyntaxError as error:
        raise InputError(f"engine.chat_template: {path}, line {error.lineno}: {error.message}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"engine.chat_template must be a Jinja file or `raw`: {describe(error):.300}") from None
    if "messages" not in variables:
        raise InputError(f"engine.chat_template: {path} is no Jinja chat template, since it never reads `messages`")
    return source


def _variables_of(source: str) -> set[str]:
    """Return the variables that a template reads from its caller."""
    from jinja2 import meta

    return meta.find_undeclared_variables(_parse(source))


def _parse(source: str) -> "nodes.Template":
    from jinja2 import Environment

    # The `generation` tag is transformers' own, and changes no text.
    source = re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source)
    return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
