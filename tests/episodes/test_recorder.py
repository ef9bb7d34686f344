"""The recorder on a real tokenizer, with the chat templates of real models (as TRL ships them)."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rollstream.engines.protocol import Completion
from rollstream.episodes.experiences import experiences
from rollstream.episodes.recorder import Recorder
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import HuggingFaceTokenizer
from rollstream.wire import Sampling
from tests.support.scripted import CALL

pytestmark = pytest.mark.slow

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Say hello."}
ENDS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi4": "<|im_end|>",
}


def tokenizer_with(template, folder):
    """Build a tokenizer with this chat template and a token for each byte, and for `he`, `llo` and `hello`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<s>", ENDS[template]])
    source = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja").read_text()
    PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=source, bos_token="<s>", eos_token=ENDS[template]
    ).save_pretrained(folder)
    return HuggingFaceTokenizer(str(folder))


class Scripted:
    """A policy that replies with the given pieces of text, each encoded separately."""

    def __init__(self, template, folder):
        self.tokenizer, self.end, self.recorder = tokenizer_with(template, folder), ENDS[template], Recorder(self)

    def first_prompt_ids(self, messages, tools, prefill):
        return self.tokenizer.encode(tool_calls.render(self.tokenizer, messages, tools) + prefill)

    async def sample(self, prompt, sampling):
        ids = np.concatenate([self.tokenizer.encode(piece) for piece in [*self.pieces, self.end]])
        return Completion(ids, np.full(len(ids), -1, np.float32), "stop", [(0, len(ids), 0)])

    async def says(self, messages, *pieces, tools=None):
        self.pieces = pieces
        return await self.recorder.reply(messages, Sampling(), tools)

    def text(self, ids):
        return self.tokenizer.decode(ids, special=True)


@pytest.mark.parametrize("template", ENDS)
async def test_sampled_ids_are_kept_and_a_tool_turn_follows_as_the_template_has_it(template, tmp_path):
    model = Scripted(template, tmp_path)
    first = await model.says([QUESTION], "he", "llo", CALL, tools=TOOLS)
    messages = [*first.messages, {"role": "tool", "tool_call_id": first.calls[0].id, "content": "5"}]
    last = await model.says(messages, "Done.", tools=TOOLS)
    (experience,) = experiences(model.recorder.turns)

    assert len(model.tokenizer.encode("hello")) == 1
    assert [model.text(experience.response_ids[at : at + 1]) for at in (0, 1)] == ["he", "llo"]
    assert model.text(experience.response_ids[experience.action_mask]) == f"hello{CALL}{model.end}Done.{model.end}"
    bridge = model.text(last.bridge_ids)
    assert "5" in bridge and tool_calls.render(model.tokenizer, messages, TOOLS).endswith(model.end + bridge)
    assert "add" in model.text(experience.prompt_ids)


async def test_the_newline_after_the_end_of_a_turn_is_there_and_masked(tmp_path):
    model = Scripted("qwen2_5", tmp_path)
    messages = [*(await model.says([QUESTION], "Hi.")).messages, QUESTION]
    await model.says(messages, "Bye.")
    (experience,) = experiences(model.recorder.turns)

    masked = model.text(experience.response_ids[~experience.action_mask])
    assert masked == "\n<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    assert model.text(experience.tokens) == model.tokenizer.render(messages, open_reply=True) + "Bye.<|im_end|>"


async def test_ids_are_appended_where_the_template_drops_earlier_thoughts(tmp_path):
    model, thought = Scripted("qwen3", tmp_path), "<think>\nhm\n</think>\n\nHi."
    messages = [*(await model.says([QUESTION], thought)).messages, QUESTION]
    await model.says(messages, "Bye.")
    (experience,) = experiences(model.recorder.turns)

    assert "<think>" not in model.tokenizer.render(messages, open_reply=True)
    assert model.text(experience.response_ids) == (
        f"{thought}<|im_end|>\n<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\nBye.<|im_end|>"
    )


async def test_a_new_experience_starts_where_the_template_drops_earlier_replies_whole(tmp_path):
    model = Scripted("qwen3", tmp_path)
    model.tokenizer._inner.chat_template = "{{ messages[-1].content }}:"
    await model.says([*(await model.says([QUESTION], "Hi.")).messages, QUESTION], "Bye.")
    texts = [model.text(experience.tokens) for experience in experiences(model.recorder.turns)]
    assert texts == ["Say hello.:Hi.<|im_end|>", "Say hello.:Bye.<|im_end|>"]
