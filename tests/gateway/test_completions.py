"""Neutral calls under real chat templates, with no service: deltas, continuations, and the limits on tool calls."""

import asyncio
import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.config.engine import EngineConfig
from rollstream.engines.constraints import Grammars
from rollstream.episodes import completions
from rollstream.episodes.completions import complete
from rollstream.episodes.experiences import experiences
from rollstream.episodes.recorder import Recorder, same_message
from rollstream.errors import PermanentError
from rollstream.protocols import openai_chat
from rollstream.protocols.calls import Delta, ModelCall, Refusal
from rollstream.rendering.conversation import Prompt
from rollstream.rendering.renderer import load_renderer
from rollstream.wire import Sampling
from tests.rendering.test_templates import TOOLS, family_of
from tests.support.templates import ScriptedModel, source_of

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "Scale them."}
FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gemma4", "deepseekv3"),
    *("gptoss", "muse_glimmer", "inkling"),
]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"$ref": "#/$defs/Name"}},
    "required": ["name"],
    "$defs": {"Name": {"type": "string"}},
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def load(name, all_special):
        family, folder = family_of(name), tmp_path_factory.mktemp(name)
        markers = " ".join(map(str, vars(family).values()))
        return ScriptedModel(folder, source_of(name), markers=markers, eos=family.eos, all_special=all_special)

    def fresh(name, all_special=False):
        model = load(name, all_special)
        model.recorder, model.chunk_sizes = Recorder(model), [1] * 1000
        return model

    return fresh


async def ask(model, *pieces, reason="stop", messages=(QUESTION,), **fields):
    """Return the answer to a streamed call, and what its deltas had of the reasoning and the content."""
    sent = {"reasoning": "", "content": ""}

    async def on_delta(piece):
        if isinstance(piece, Delta):
            assert piece.part == "content" or not sent["content"]
            sent[piece.part] += piece.text

    model.will_say(*pieces, reason=reason)
    reply, _ = await complete(ModelCall(messages=list(messages), **fields), model.recorder, Sampling(), on_delta)
    return reply, *sent.values()


def calls_of(family, *amounts):
    return family.calls.replace("CALLS", (family.between or "").join(family.call.replace("N", n) for n in amounts))


def thought_of(model, family, text):
    """Return a thought, without the opening that the prompt has."""
    thought, opening = family.thought.replace("THOUGHT", text), family.thought.partition("THOUGHT")[0]
    opened = model.renderer.render([QUESTION]).rstrip().endswith(opening.strip())
    return thought.removeprefix(opening) if opened else thought


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
async def test_a_thought_and_an_answer_come_before_the_reply_ends(model_of, name, tools):
    model, family = model_of(name), family_of(name)
    written = thought_of(model, family, "Hm, 好.") if model.renderer.template.thought_markers else ""
    answer = family.answer.replace("ANSWER", "It is < 9 😀")
    reply, reasoning, content = await ask(model, written + answer, family.answer_end, tools=tools)
    assert (reasoning, content) == (reply.reasoning, reply.content) == ("Hm, 好." if written else "", "It is < 9 😀")
    assert reply.reasoning_tokens == len(model.tokenizer.encode(written))


# Replies are built from these, and from the family's own call and the markers of its thought and its answer.
_FRAGMENTS = ["a", "hello", " ", "\n", "\n\n", "é", "😀", "<", "<|", "{", "[", '"', "ST", "OP", "<s>", "s>", "\ufdd0"]
_FRAGMENTS += ["<tool_call>", "</tool_call>", "<tool", "CALL", '{"name": "scale", "parameters": {}}', "to="]
_FRAGMENTS += ["OPEN", "CLOSE", "ANSWER"] * 2
_TEXTS = st.lists(st.sampled_from(_FRAGMENTS), max_size=6)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_deltas_are_always_the_start_of_the_reply(model_of, name, data):
    model, family = model_of(name, name == "qwen3" and data.draw(st.booleans())), family_of(name)
    opening, _, closing = family.thought.partition("THOUGHT")
    own = {"CALL": calls_of(family, "2"), "OPEN": opening, "CLOSE": closing}
    own["ANSWER"], pieces = family.answer.partition("ANSWER")[0], []
    for form in (
        (thought_of(model, family, "@") if data.draw(st.booleans()) else ""),
        family.answer.replace("ANSWER", "@") if data.draw(st.integers(0, 3)) else "@",
    ):
        if form:
            before, _, after = form.partition("@")
            pieces += [before, *(own.get(fragment, fragment) for fragment in data.draw(_TEXTS)), after]
    ids = np.concatenate([model.tokenizer.encode(piece) for piece in [*pieces, family.answer_end]])
    length = min(len(ids), data.draw(st.integers(1, 3 * len(ids))))
    model.chunk_sizes = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4)) * len(ids)
    fields = {
        "tools": data.draw(st.sampled_from([None, TOOLS])),
        "stop": data.draw(st.sampled_from([[], [], ["STOP"], ["\n\n", "a "], ["<s>"], ["aa", "</think>"]])),
        "messages": [QUESTION, {"role": "assistant", "content": "So"}][: data.draw(st.sampled_from([1, 1, 1, 2]))],
    }
    if len(fields["messages"]) > 1 and pieces[0].strip():
        fields["messages"].pop()
    reason = "stop" if length == len(ids) else "length"
    reply, reasoning, content = asyncio.run(ask(model, ids[:length], reason=reason, **fields))
    assert reply.content.startswith(content) and reply.reasoning.startswith(reasoning)
    assert not content or reasoning == reply.reasoning


@pytest.mark.parametrize(
    ("name", "written", "streamed", "whole"),
    [
        ("qwen3", "6.</think>5", ("", "6.</think>5"), ("6.", "5")),
        ("qwen3", "<think>a</think>b<think>CALL</think>d", ("a", "b<think>CALL</think>d"), ("a\n\nCALL", "bd")),
        ("gptoss", "<|channel|>final<|message|>a<|end|><|channel|>analysis<|message|>b", ("", "a\n\nb"), ("b", "a")),
        ("gptoss", "So, <|channel|>final<|message|>a", ("", "So, \n\na"), ("", "a")),
    ],
)
async def test_a_thought_after_the_start_of_a_streamed_answer_is_content(model_of, name, written, streamed, whole):
    model, call = model_of(name), calls_of(family_of(name), "2")
    reply, _, sent = await ask(model, written.replace("CALL", call), reason="length", tools=TOOLS)
    model.will_say(written.replace("CALL", call), reason="length")
    unstreamed, _ = await complete(ModelCall(messages=[QUESTION], tools=TOOLS), model.recorder, Sampling())
    for each, parts in (reply, streamed), (unstreamed, whole):
        assert [each.reasoning, each.content, *each.calls] == [part.replace("CALL", call) for part in parts]
    assert sent and reply.content.startswith(sent)


async def test_other_servers_switches_for_thinking_reach_a_template_that_reads_them(model_of):
    for name, fields, shown in (
        ("qwen3", {"thinking": {"type": "disabled"}}, "</think>"),
        ("qwen3", {"reasoning": {"enabled": False}}, "</think>"),
        ("gptoss", {"reasoning": {"effort": "low"}}, "Reasoning: low"),
    ):
        model, call = model_of(name), openai_chat.API.read(json.dumps({"messages": [QUESTION]} | fields).encode()).call
        await ask(model, "9", reason="length", template_hints=call.template_hints)
        assert shown in model.prompt


async def test_a_marker_that_is_spelled_out_does_not_end_a_streamed_thought(model_of):
    model = model_of("qwen3", all_special=True)
    reply, reasoning, content = await ask(model, "<think>a </", "think> b c", "</think>", "d", "<|im_end|>")
    assert (reply.reasoning, reply.content, reasoning, content) == ("a </think> b c", "d", "a", "")


def test_under_byte_fallback_a_character_waits_for_the_end_of_its_run_of_bytes(tmp_path):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    pieces = ["</s>", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(tmp_path)
    renderer = load_renderer(EngineConfig(model=str(tmp_path), chat_template="raw"), tmp_path)
    accent = renderer.tokenizer.encode("é")
    ids = np.concatenate([[1, 1], accent, [1], accent, accent[:1]])
    stream = renderer.stream(Prompt(ids[:0]), None, ())
    sent = "".join(text for token in ids for _, text in stream.add(np.array([token])))
    assert (sent, renderer.tokenizer.decode(ids)) == ("a aé a", "a aé a" + "\ufffd" * 3)


async def test_a_long_reply_is_decoded_a_bounded_number_of_times(model_of, monkeypatch):
    model, decoded = model_of("qwen3"), []
    decode, model.chunk_sizes = model.tokenizer.decode, [16] * 2048
    monkeypatch.setattr(model.tokenizer, "decode", lambda ids, **how: decoded.append(len(ids)) or decode(ids, **how))
    reply, reasoning, content = await ask(model, "<think>", "é b " * 3200, "</think>", "c d\n" * 4000, "<|im_end|>")
    assert len(reasoning) + len(content) > 28_700 and sum(decoded) < 10 * reply.sampled_tokens


async def test_a_continuation_has_the_system_prompt_and_tools_that_its_api_gives_it(model_of):
    model, more = model_of("qwen2_5"), [{"role": "user", "content": "Sure?"}]
    opening = [{"role": "system", "content": "Be brief."}, QUESTION]
    first, *_ = await ask(model, "he", "llo", "<|im_end|>", messages=opening, system="Be kind.", tools=TOOLS)
    await ask(model, "hello", "<|im_end|>", messages=opening, system="Be kind.", tools=TOOLS)
    assert "Be kind.\n\nBe brief." in model.prompt
    count, *_ = await ask(model, messages=more, previous=first.id, inherit=True, count_only=True)
    assert len(model.recorder.turns) == 2
    for fields in {"inherit": True}, {"system": "Be kind.", "tools": TOOLS}:
        reply, *_ = await ask(model, "Yes.<|im_end|>", messages=more, previous=first.id, **fields)
        assert model.recorder.turns[-1].parent is model.recorder.turns[0]
        assert reply.prompt_tokens == count.prompt_tokens == len(model.request.prompt)
    await ask(model, "Yes.<|im_end|>", messages=more, previous=first.id)
    assert [text in model.prompt for text in ("Be kind", "Scale an amount", "Be brief", "hello")] == [0, 0, 1, 1]
    for unknown in "abc", "":
        assert (await ask(model, messages=more, previous=unknown))[0].code == "previous_response_not_found"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("strip", [str, str.strip, str.rstrip, str.lstrip])
async def test_a_reply_is_recognised_though_it_is_stripped(model_of, name, strip):
    model = model_of(name)
    reply, *_ = await ask(model, " It is 9.\n<|im_end|>")
    messages = [QUESTION, {"role": "assistant", "content": strip(reply.content)}, QUESTION]
    await ask(model, "Yes.<|im_end|>", messages=messages)
    assert len(experiences(model.recorder.turns)) == 1


async def test_of_replies_that_differ_only_in_their_thoughts_the_latest_is_continued(model_of):
    model = model_of("qwen3")
    await ask(model, "It is 9.<|im_end|>")
    await ask(model, "<think>Hm.</think>It is 9.<|im_end|>")
    await ask(model, "Yes.<|im_end|>", messages=[QUESTION, {"role": "assistant", "content": "It is 9."}, QUESTION])
    _, latest, continued = model.recorder.turns
    assert continued.parent is latest


async def test_a_call_compares_each_message_of_its_history_a_bounded_number_of_times(model_of, monkeypatch):
    model, messages, compared = model_of("qwen2_5"), [QUESTION], []
    monkeypatch.setattr(completions, "same_message", lambda *pair: compared.append(pair) or same_message(*pair))
    for _ in range(12):
        compared.clear()
        reply, *_ = await ask(model, " 9<|im_end|>", messages=messages)
        messages += [{"role": "assistant", "content": reply.content.strip()}, QUESTION]
    assert len(experiences(model.recorder.turns)) == 1 and len(compared) < len(messages)


@pytest.mark.parametrize("name", FAMILIES)
async def test_one_call_at_a_time_is_honoured_or_refused_by_name(model_of, name):
    model, family = model_of(name), family_of(name)
    written = calls_of(family, "2") if family.between is None else calls_of(family, "2", "3")
    thought = thought_of(model, family, "Hm.") if model.renderer.template.thought_markers else ""
    reply, *_ = await ask(model, thought + written, family.call_end, tools=TOOLS, parallel_calls=False)
    if name in ("deepseekv3", "muse_glimmer", "inkling"):
        assert "parallel_tool_calls" in reply.message and not model.recorder.turns
        reply, *_ = await ask(
            model, thought + calls_of(family, "2"), family.call_end, tools=TOOLS, parallel_calls=False
        )
        assert len(reply.calls) == 1
        return
    (call,) = reply.calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "4"}
    await ask(model, "4", family.answer_end, messages=[result], previous=reply.id, inherit=True)
    cut_prompt, (first, second) = model.prompt, model.recorder.turns
    assert second.parent is first and call.arguments["amount"] == 2
    assert model.text(first.completion.ids).removesuffix(family.call_end) == thought + calls_of(family, "2")

    model = model_of(name)
    reply, *_ = await ask(model, thought + calls_of(family, "2"), family.call_end, tools=TOOLS)
    await ask(model, "4", family.answer_end, messages=[result], previous=reply.id, inherit=True)
    assert cut_prompt == model.prompt


async def test_a_call_that_is_quoted_in_an_answers_json_is_none(model_of):
    pieces = '{"name": "<tool', "_call><function=scale></function></tool", '_call>"}'
    reply, *_ = await ask(model_of("qwen2_5"), *pieces, "<|im_end|>", tools=TOOLS, schema=SCHEMA)
    assert (reply.content, reply.calls) == ("".join(pieces), [])


@pytest.mark.parametrize("name", FAMILIES)
async def test_beside_tools_a_schema_allows_a_call_or_an_answer_in_it_and_nothing_else(model_of, name):
    model, family = model_of(name), family_of(name)
    answer = json.dumps({"name": "Ada"})
    call = calls_of(family, "2")
    if name == "gptoss":  # The template writes the recipient first.
        call = ' to=functions.scale<|channel|>commentary json<|message|>{"amount": 2}'
    reply, *_ = await ask(model, call, family.call_end, tools=TOOLS, schema=SCHEMA)
    if name in ("muse_glimmer", "inkling"):
        assert isinstance(reply, Refusal) and "`response_format`" in reply.message
        return
    assert [call.name for call in reply.calls] == ["scale"]
    reply, *_ = await ask(model, family.answer.replace("ANSWER", answer), family.answer_end, tools=TOOLS, schema=SCHEMA)
    assert (reply.content, reply.reasoning, reply.calls) == (answer, "", [])
    assert all(one.constrained.all() for one in experiences(model.recorder.turns))

    grammars = Grammars(lambda: model.inner)

    async def allows(text):
        matcher = await grammars.matcher(model.request)
        try:
            for token in model.tokenizer.encode(text).tolist():
                if not matcher.allowed()[token]:
                    return False
                matcher.advance(token)
        except PermanentError:
            return False
        return True

    answers = [family.answer.replace("ANSWER", text) + family.eos for text in (answer, "It is 9.", '{"name": 9}')]
    assert [await allows(text) for text in (call + family.eos, *answers)] == [True, True, False, False]
