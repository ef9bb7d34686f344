"""Real chat templates, as TRL ships them, on a byte-level tokenizer that has each template's markers as tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.episodes.recorder import Recorder
from rollstream.rendering.renderer import load_renderer
from rollstream.wire import Sampling
from rollstream.wire.tokens import Tokens

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
BAR = "\uff5c"
_MARKER = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{BAR}[\w\u2581]+{BAR}>|\[/?[A-Z_]{{4,}}\]|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|assistant|arg_key|arg_value|function_calls)>"
)
# Most families keep these in a reply's text.
_VISIBLE = re.compile(r"</?(?:think|tool_call|tool_response|assistant|arg_key|arg_value|function_calls)>")


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def save_tokenizer(folder, source, *, markers="", eos="</s>", all_special=False):
    """Save a tokenizer with a token for each byte, for `he`, `llo` and `hello`, and for the markers in the texts."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for marker in sorted({"<s>", eos, *_MARKER.findall((source or "") + markers)}):
        special = all_special or not _VISIBLE.fullmatch(marker)
        inner.add_tokens([AddedToken(marker, special=special, normalized=False)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=source, bos_token="<s>", eos_token=eos)
    wrapped.save_pretrained(folder)
    return wrapped


class ScriptedModel:
    """A policy in a local folder that replies with the given pieces of text, each encoded separately."""

    chunk_sizes = ()
    """The sizes of a streamed reply's chunks, but for the last."""

    def __init__(self, folder, source, *, markers="", eos="</s>", all_special=False, **engine):
        self.inner = save_tokenizer(folder, source, markers=markers, eos=eos, all_special=all_special)
        self.renderer = load_renderer(EngineConfig(model=str(folder), **engine), folder)
        self.tokenizer, self.first_prompt = self.renderer.tokenizer, self.renderer.prompt
        self.recorder = Recorder(self)

    async def sample(self, request, on_tokens=None):
        self.prompt, self.stops = self.text(request.prompt), {self.text([token]) for token in request.stop_ids}
        pieces = [self.tokenizer.encode(piece) if isinstance(piece, str) else piece for piece in self._pieces]
        ids, request.seed = np.concatenate(pieces), len(self.recorder.turns)
        self.request, ends = request, np.cumsum(self.chunk_sizes, dtype=int)
        for chunk in np.split(ids, ends[ends < len(ids)])[:-1] if on_tokens else ():
            await on_tokens(chunk)
        return Tokens(ids, np.full(len(ids), -1, np.float32), self._reason, [(0, len(ids), 0)])

    def will_say(self, *pieces, reason="stop"):
        self._pieces, self._reason = pieces, reason

    async def says(self, messages, *pieces, tools=None, reason="stop", stop=(), **options):
        self.will_say(*pieces, reason=reason)
        return await self.recorder.reply(messages, Sampling(stop=stop), tools, **options)

    def text(self, ids):
        return self.tokenizer.decode(np.asarray(ids, np.int32), special=True)
