"""The recorder on a real tokenizer, with the chat templates of real models. The replies are scripted."""

import pytest

from rollstream.engines.protocol import Constraint
from rollstream.episodes.experiences import experiences
from rollstream.episodes.turn_records import decode_turns, encode_turn
from rollstream.errors import PermanentError
from tests.support.scripted import CALL
from tests.support.templates import ScriptedModel, source_of

pytestmark = pytest.mark.slow

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Say hello."}
IM = "<|im_end|>"
ENDS = {
    "smollm2": IM,
    "qwen2_5": IM,
    "qwen3": IM,
    "qwen3_coder": IM,
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi4": IM,
}


@pytest.fixture
def model_of(tmp_path):
    return lambda template, **options: ScriptedModel(tmp_path, source_of(template), **options)


@pytest.mark.parametrize(("template", "end"), ENDS.items())
async def test_sampled_ids_are_kept_and_a_tool_turn_follows_as_the_template_has_it(model_of, template, end):
    model = model_of(template)
    first = await model.says([QUESTION], "he", "llo", CALL, end, tools=TOOLS)
    messages = [*first.messages, {"role": "tool", "tool_call_id": first.parsed.calls[0].id, "content": "5"}]
    last = await model.says(messages, "Done.", end, tools=TOOLS)
    (experience,) = experiences(model.recorder.turns)

    assert len(model.tokenizer.encode("hello")) == 1
    assert [model.text(experience.response_ids[at : at + 1]) for at in (0, 1)] == ["he", "llo"]
    assert model.text(experience.response_ids[experience.action_mask]) == f"hello{CALL}{end}Done.{end}"
    bridge = model.text(last.bridge_ids)
    assert "5" in bridge and model.renderer.render(messages, TOOLS).endswith(end + bridge)
    assert "add" in model.text(experience.prompt_ids)


async def test_the_newline_after_the_end_of_a_turn_is_there_and_masked(model_of):
    model = model_of("qwen2_5")
    messages = [*(await model.says([QUESTION], "Hi.", IM)).messages, QUESTION]
    await model.says(messages, "Bye.", IM)
    (experience,) = experiences(model.recorder.turns)

    masked = model.text(experience.response_ids[~experience.action_mask])
    assert masked == "\n<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    assert model.text(experience.tokens) == model.tokenizer.render(messages, open_reply=True) + "Bye.<|im_end|>"


async def test_ids_are_appended_where_the_template_drops_earlier_thoughts(model_of):
    model, thought = model_of("qwen3"), "<think>\nhm\n</think>\n\nHi."
    messages = [*(await model.says([QUESTION], thought, IM)).messages, QUESTION]
    await model.says(messages, "Bye.", IM)
    (experience,) = experiences(model.recorder.turns)

    assert "<think>" not in model.tokenizer.render(messages, open_reply=True)
    assert model.text(experience.response_ids) == (
        f"{thought}<|im_end|>\n<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\nBye.<|im_end|>"
    )


async def test_a_new_experience_starts_where_the_template_drops_earlier_replies_whole(tmp_path):
    model = ScriptedModel(tmp_path, "{{ messages[-1].content }}:")
    await model.says([*(await model.says([QUESTION], "Hi.</s>")).messages, QUESTION], "Bye.</s>")
    texts = [model.text(experience.tokens) for experience in experiences(model.recorder.turns)]
    assert texts == ["Say hello.:Hi.</s>", "Say hello.:Bye.</s>"]


@pytest.mark.parametrize(
    ("template", "reply", "follows"),
    [
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {}}<|eom_id|>', "<|start_header_id|>ipython"),
        ("gptoss", "<|channel|>final<|message|>4<|return|>", "<|start|>user"),
        ("cohere2", "4<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>"),
        ("glm5", "hm</think>4<|user|>", "Say hello."),
        ("glm5", "hm</think>4<|endoftext|>", "<|user|>Say hello."),
        ("glm5", "hm</think><tool_call>add</tool_call><|user|>", "<|observation|>"),
    ],
)
async def test_a_turn_has_one_end_token_and_the_next_message_its_header(model_of, template, reply, follows):
    model = model_of(template, markers=reply, eos="<|END_OF_TURN_TOKEN|>" if template == "cohere2" else "</s>")
    first = await model.says([QUESTION], reply, tools=TOOLS)
    new = {"role": "tool", "content": "5"} if first.parsed.calls else QUESTION
    await model.says([*first.messages, new], "ok", tools=TOOLS)
    assert model.prompt.partition(reply)[2].startswith(follows)


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen3", "<think>\nMaybe 5.\n</think>\n\n4<|im_end|>"),
        ("qwen3_5_think", "Maybe 5.\n</think>\n\n4<|im_end|>"),
        ("mistral_medium_3_5", "[THINK]Maybe 5.[/THINK]4</s>"),
        ("gemma4", "<|channel>thought\nMaybe 5.\n<channel|>4<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Maybe 5.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ),
    ],
)
async def test_a_thought_is_read_where_its_markers_are_special_tokens(model_of, template, reply):
    model = model_of(template, all_special=True)
    turn = await model.says([QUESTION], reply)
    (experience,) = experiences([turn])
    assert (experience.reasoning, experience.content, experience.metrics) == ("Maybe 5.", "4", {"unclosed_thoughts": 0})
    assert experience.response == model.tokenizer.decode(experience.response_ids)
    assert turn.messages[-1] == {"role": "assistant", "content": "4", "reasoning_content": "Maybe 5."}


async def test_a_special_token_that_the_model_spelled_out_is_text(model_of):
    model = model_of("qwen3", all_special=True)
    turn = await model.says(
        [QUESTION], "<think>Use <", "/think> or", "</think><tool", f"{CALL[5:-1]}", ">", IM, tools=TOOLS
    )
    assert (turn.parsed.reasoning, turn.parsed.content, turn.parsed.calls) == ("Use </think> or", CALL, [])
    assert len((await model.says([QUESTION], CALL, IM, tools=TOOLS)).parsed.calls) == 1


async def test_a_call_in_a_thought_that_the_template_opened_and_the_model_never_closed_is_text(model_of):
    turn = await model_of("qwen3_thinking_2507").says([QUESTION], f"I could {CALL}", IM, tools=TOOLS)
    (experience,) = experiences([turn])
    assert (turn.parsed.calls, experience.content, experience.reasoning) == ([], "", f"I could {CALL}")
    assert experience.metrics == {"malformed_tool_calls": 0, "unclosed_thoughts": 1}


@pytest.mark.parametrize(
    ("template", "tool", "start", "rest"),
    [
        ("qwen3_5_think", True, "<think>\n\n</think>\n\n<tool_call>\n<function=", "add>\n</function>\n</tool_call>"),
        ("qwen3_5_nothink", "add", "</think>\n\n<tool_call>\n<function=add>\n", "</function>\n</tool_call>"),
        ("qwen2_5", "add", 'assistant\n<tool_call>\n{"name": "add", "arguments":', " {}}\n</tool_call>"),
        ("llama3_1", True, '\n\n{"name": "', 'add", "parameters": {}}'),
        ("glm5", "add", "<think></think><tool_call>add", "</tool_call>"),
        ("gemma4", True, "model\n<|tool_call>call:", "add{}<tool_call|>"),
        ("gptoss", True, "<|start|>assistant to=functions.", "add<|channel|>commentary json<|message|>{}"),
        ("smollm2", True, 'assistant\n<tool_call>{"name": "', 'add"}</tool_call>'),
    ],
)
async def test_a_forced_call_starts_in_the_familys_form_after_the_thought(model_of, template, tool, start, rest):
    model = model_of(template)
    turn = await model.says([QUESTION], rest, "</s>", tools=TOOLS, force_call=tool)
    assert model.prompt.endswith(start)
    assert ([call.name for call in turn.parsed.calls], turn.parsed.content, turn.parsed.reasoning) == (["add"], "", "")


@pytest.mark.parametrize(
    ("template", "start"), [("qwen3_5_think", "</think>\n\n"), ("gptoss", "assistant<|channel|>final<|message|>")]
)
async def test_a_constrained_reply_is_the_answer_and_its_tokens_are_marked(model_of, template, start):
    model = model_of(template)
    first = await model.says([QUESTION], "Hi.</s>")
    last = await model.says([*first.messages, QUESTION], "yes</s>", constraint=Constraint(choices=("yes", "no")))
    stored = decode_turns({1: encode_turn(first, 0), 2: encode_turn(last, 1)})
    for turns in [first, last], list(stored.values()):
        (experience,) = experiences(turns)
        assert model.prompt.endswith(start) and (experience.response, experience.content) == ("yes", "yes")
        assert model.text(experience.response_ids[experience.constrained]) == "yes</s>"


@pytest.mark.parametrize("all_special", [False, True])
async def test_a_stop_string_may_be_the_marker_that_closes_a_call(model_of, all_special):
    model, call = model_of("glm5", all_special=all_special), "hm</think><tool_call>add</tool_call>"
    first = await model.says([QUESTION], call, "and on", tools=TOOLS, stop=("</tool_call>",), reason="length")
    await model.says([*first.messages, {"role": "tool", "content": "5"}], "ok", tools=TOOLS)
    assert (len(first.parsed.calls), first.completion.finish_reason) == (1, "stop")
    assert f"{call}<|observation|><tool_response>5" in model.prompt


async def test_the_content_ends_before_a_stop_string(model_of):
    turn = await model_of("qwen3").says([QUESTION], "<think>a</think> <s1>b </s1>\nc", stop=("</s1>\n",))
    assert (turn.text, turn.parsed.content) == ("<think>a</think> <s1>b ", "<s1>b ")


async def test_a_message_that_no_prompt_would_hold_is_an_error(model_of):
    model = model_of("olmo3_think")
    first = await model.says([QUESTION], "hm</think>Hi.", IM)
    with pytest.raises(
        PermanentError, match=r"template of .* leaves out message 3, whose role is 'tool'.*chat_template"
    ):
        await model.says([*first.messages, {"role": "tool", "content": "user"}], "Bye.")


async def test_a_message_that_the_template_moves_to_the_start_begins_a_new_experience(model_of):
    model = model_of("deepseekv3")
    first = await model.says([QUESTION], "hm</think>Hi.</s>")
    last = await model.says([*first.messages, {"role": "system", "content": "Be brief."}, QUESTION], "Bye.")
    assert last.parent is None and model.prompt.startswith("<s>Be brief.")


@pytest.mark.parametrize(
    ("template", "reply", "rendered"),
    [
        ("qwen3_8", f"Hm.\n</think>\n\nHi.{IM}", f"assistant\n<think>\nHm.\n</think>\n\nHi.{IM}"),
        ("nemotron_3_nano", f"Hm.\n</think>\nHi.{IM}", f"assistant\n<think></think>\nHi.{IM}"),
        ("olmo3_think", f"Hm.</think>Hi.{IM}", f"assistant\n<think>Hm.</think>Hi.{IM}"),
        ("laguna", "Hi.\n</assistant>", "Hi.\n</assistant>\n<user>"),
    ],
)
async def test_a_reply_that_is_rendered_again_has_each_marker_once(model_of, template, reply, rendered):
    model = model_of(template)
    first = await model.says([QUESTION], reply)
    edited = await model.says([QUESTION | {"content": "Greet me."}, first.messages[-1], QUESTION], "Bye.")
    assert edited.parent is None and rendered in model.prompt


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
async def test_a_prefill_that_opens_the_thought_does_not_open_it_twice(model_of, template):
    model = model_of(template)
    turn = await model.says([QUESTION, {"role": "assistant", "content": "<think>\nOkay"}], ", so.</think>Hi.", IM)
    assert model.prompt.endswith("assistant\n<think>\nOkay")
    assert (turn.parsed.reasoning, turn.parsed.content) == ("Okay, so.", "Hi.")


async def test_a_reply_keeps_its_space_after_a_prefill_where_decoding_drops_a_first_one(model_of):
    from tokenizers import decoders

    model = model_of("mistral")
    # SentencePiece tokenizers, such as Mistral's, decode like this.
    stripping = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    model.tokenizer.inner.backend_tokenizer.decoder = stripping
    turn = await model.says([QUESTION, {"role": "assistant", "content": "Count: 1"}], " 2</s>")
    assert turn.text == turn.parsed.content == "Count: 1 2"


async def test_a_message_that_is_added_to_a_recorded_conversation_is_checked_under_its_own_number(model_of):
    model = model_of("qwen2_5")
    first = await model.says([QUESTION], "Hi.", IM)
    with pytest.raises(PermanentError, match="message 4 has no `role`"):
        await model.says([*first.messages, QUESTION, {"content": "?"}], "Bye.")


async def test_the_longest_conversation_is_extended_though_a_restored_recorder_made_a_shorter_one_since(model_of):
    model = model_of("qwen2_5")
    first = await model.says([QUESTION], "Hi.", IM)
    second = await model.says([*first.messages, QUESTION], "Again.", IM)
    model.recorder.restore([first, second])
    await model.says([QUESTION], "Hi.", IM)
    assert (await model.says([*second.messages, QUESTION], "Bye.", IM)).parent is second
