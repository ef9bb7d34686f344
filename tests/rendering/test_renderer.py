"""Prompts under real and made-up chat templates, and the settings that choose and vary them."""

import enum
import re

import pydantic
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.conversation import Conversation
from rollstream.rendering.renderer import check_settings
from rollstream.workflows.tool_schemas import schema_of
from tests.support.templates import TEMPLATES, ScriptedModel, source_of

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "2+2?"}
SYSTEM = {"role": "system", "content": "Be brief."}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}]
WITHOUT_TOOLS = [
    path.stem
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if not re.search("training|tool|function", path.stem + path.read_text())
]


def own_template(call, result="{{ m.content }}"):
    """Return a template that lists tools, and renders each call `c` and each result `m` as given."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|open|>{{ m.role }}\n"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}<|close|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    )


SHOUTING = own_template("CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }}")


@pytest.fixture
def renderer_of(tmp_path):
    return lambda template, **engine: ScriptedModel(tmp_path, source_of(template), **engine).renderer


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", *WITHOUT_TOOLS])
def test_text_is_in_the_prompt_whether_or_not_it_comes_in_parts(renderer_of, template):
    renderer = renderer_of(template)
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    prompt = renderer.render([{"role": "user", "content": parts}])
    assert "2+2?" in prompt and "'text'" not in prompt and prompt == renderer.render([QUESTION])
    assert "an experience of its own" not in renderer.check(None) + renderer.check(TOOLS)


@pytest.mark.parametrize(
    "part", [{"type": "image_url", "image_url": {"url": "x.png"}}, {"type": "image"}, {"image": "x"}]
)
def test_a_part_that_only_names_an_image_is_refused(renderer_of, part):
    with pytest.raises(PermanentError, match="message 2 has an image that cannot be used"):
        renderer_of("qwen3_vl").render([SYSTEM, {"role": "user", "content": [part, "What is it?"]}])


def test_variables_reach_the_template_and_the_most_specific_wins(renderer_of):
    renderer = renderer_of("qwen3", chat_template_kwargs={"enable_thinking": False})
    assert renderer.render([QUESTION]).endswith("<think>\n\n</think>\n\n")
    assert renderer.render([QUESTION], None, {"enable_thinking": True}).endswith("assistant\n")


def test_a_variable_that_the_template_never_reads_is_refused(renderer_of):
    renderer = renderer_of("deepseekv3_v5")
    with pytest.raises(PermanentError, match=r"no variable 'enable_thinking'.*did you mean 'thinking'"):
        renderer.render([QUESTION], None, {"enable_thinking": True})
    with pytest.raises(PermanentError, match="no variable 'tokenize'"):
        renderer.render([QUESTION], None, {"tokenize": True})
    assert renderer.render([QUESTION], None, {"enable_thinking": True, "thinking": True}).endswith("<think>")
    assert "2+2?" in renderer_of("qwen2_5").render([QUESTION], None, {"enable_thinking": False})


async def test_raw_gives_a_base_model_the_plain_text(tmp_path):
    model = ScriptedModel(tmp_path, source_of("qwen2_5_base"), chat_template="raw")
    turn = await model.says([{"role": "user", "content": "Q: 2+2? A: <think>"}], "hm</think> 4</s>")
    assert (model.prompt, turn.parsed.reasoning, turn.parsed.content) == ("<s>Q: 2+2? A: <think>", "hm", "4")


def test_a_template_file_replaces_the_tokenizers(renderer_of, tmp_path):
    (tmp_path / "my.jinja").write_text("{% for m in messages %}é {{ m.content }}\r\n{% endfor %}", "utf-8-sig")
    assert renderer_of("qwen3", chat_template="my.jinja").render([QUESTION]) == "é 2+2?\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "must be a Jinja file or `raw`"),
        ("\n{% for %}", "my.jinja, line 2"),
        ("chatml", "never reads `messages`"),
    ],
)
def test_a_bad_template_file_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "my.jinja").write_text(content)
    with pytest.raises(InputError, match=cause):
        check_settings(EngineConfig(model="some/model", chat_template="my.jinja"), tmp_path)


def test_a_template_that_drops_the_system_message_is_refused(tmp_path):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with pytest.raises(PermanentError, match="leaves out message 1, whose role is 'system'"):
        ScriptedModel(tmp_path, source).renderer.render([SYSTEM, QUESTION])


def test_tools_under_a_template_whose_calls_cannot_be_read_are_refused(tmp_path):
    renderer = ScriptedModel(tmp_path, SHOUTING).renderer
    assert "2+2?" in renderer.render([QUESTION])
    with pytest.raises(PermanentError, match=r"template of .* writes a call as .CALL tool WITH.*engine\.tool_format"):
        renderer.render([QUESTION], TOOLS)


def test_a_tool_format_that_does_not_fit_the_template_is_refused(renderer_of):
    with pytest.raises(PermanentError, match="cannot be read back by the tool format mistral"):
        renderer_of("glm5", tool_format="mistral").check(TOOLS)


def test_a_tool_whose_name_the_format_cannot_hold_is_refused(renderer_of):
    with pytest.raises(PermanentError, match="a call of the tool 'add up' cannot be read back"):
        renderer_of("glm5").check([{"type": "function", "function": TOOLS[0]["function"] | {"name": "add up"}}])


async def episode(model, call, end):
    first = await model.says([QUESTION], call, end, tools=TOOLS)
    assert [(call.name, call.arguments) for call in first.parsed.calls] == [("add", {"a": 2})]
    last = await model.says([*first.messages, {"role": "tool", "content": "5"}], "Done.", tools=TOOLS)
    assert last.parent is first
    return model.text(last.bridge_ids)


async def test_a_users_own_format_serves_such_a_template(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import json, re\n"
        "def read(text, tools):\n"
        "    calls = [(name, json.loads(data)) for name, data in re.findall(r'CALL (\\w+) WITH (\\{.*?\\})', text)]\n"
        "    return text.partition('CALL')[0], calls\n"
    )
    model = ScriptedModel(tmp_path, SHOUTING, tool_format="mine.py:read")
    assert await episode(model, 'CALL add WITH {"a": 2}', "<|close|>") == "<|open|>tool\n5<|close|><|open|>assistant\n"
    assert model.stops == {"<|close|>"}


async def test_a_named_format_serves_a_template_that_shows_no_calls(tmp_path):
    model = ScriptedModel(tmp_path, source_of("lfm2"), tool_format="lfm2")
    bridge = await episode(model, "<|tool_call_start|>[add(a=2)]<|tool_call_end|>", "<|im_end|>")
    assert bridge.startswith("\n<|im_start|>tool\n<|tool_response_start|>5")


@pytest.mark.parametrize(
    ("template", "call", "result"),
    [
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            "{{ c.function.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>",
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.add:7<|tool_call_argument_begin|>{"a": 2}'
            "<|tool_call_end|><|tool_calls_section_end|>",
            "functions.add:7=5",
        ),
        (
            '[TOOL_CALLS][{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}]',
            '[TOOL_CALLS][{"name": "add", "arguments": {"a": 2}, "id": "abcdefghi"}]',
            "abcdefghi=5",
        ),
    ],
)
async def test_a_result_repeats_the_id_that_the_model_gave_its_call(tmp_path, template, call, result):
    model = ScriptedModel(tmp_path, own_template(template, "{{ m.tool_call_id }}={{ m.content }}"))
    assert await episode(model, call, "<|close|>") == f"<|open|>tool\n{result}<|close|><|open|>assistant\n"


async def test_the_thought_markers_of_an_unknown_family_are_learned_from_its_template(tmp_path):
    source = SHOUTING.replace("{% else %}", "{% else %}{% if m.thinking %}<|mull|>{{ m.thinking }}<|done|>{% endif %}")
    turn = await ScriptedModel(tmp_path, source).says([QUESTION], "<|mull|>5?<|done|>4<|close|>")
    assert (turn.parsed.reasoning, turn.parsed.content) == ("5?", "4")


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "deepseekv3", "gemma4", "gptoss"])
def test_calls_in_a_prompts_history_are_rendered(renderer_of, template):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 271}'}}
    history = [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "314"},
    ]
    prompt = renderer_of(template).render(history, TOOLS)
    assert "271" in prompt and "314" in prompt and "unknown" not in prompt and '\\"a' not in prompt


def test_parallel_calls_in_a_history_are_refused_where_the_template_would_drop_one(renderer_of):
    calls = [{"function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
    with pytest.raises(PermanentError, match="takes one tool call in a message, not 2"):
        renderer_of("gptoss").render([QUESTION, {"role": "assistant", "tool_calls": calls}, QUESTION], TOOLS)


@pytest.mark.parametrize("result", ["", "{{ raise_exception('no') }}"])
def test_a_template_that_lists_tools_and_loses_their_results_is_refused(tmp_path, result):
    source = own_template("<tool_call>{{ c.function | tojson }}</tool_call>", result)
    with pytest.raises(PermanentError, match="fails on a tool's result or leaves it out"):
        ScriptedModel(tmp_path, source).renderer.render([QUESTION], TOOLS)


async def test_a_template_that_names_only_the_tool_role_renders_results_its_own_way(tmp_path):
    source = own_template("", "got {{ m.content }}").replace("{{ tools | tojson if tools }}", "")
    call = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
    assert (await episode(ScriptedModel(tmp_path, source), call, "<|close|>")).startswith("<|open|>tool\ngot 5<")


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_a_call_that_starts_as_an_answer_does_is_forced_only_by_name(renderer_of, name):
    renderer = renderer_of(name)
    assert "add" in renderer.prompt(Conversation([QUESTION], TOOLS, force="call", forced_tool="add")).prefill
    with pytest.raises(PermanentError, match="forced only by its name"):
        renderer.prompt(Conversation([QUESTION], TOOLS, force="call"))
    assert "to=" in renderer_of("gptoss").prompt(Conversation([QUESTION], TOOLS, force="call")).prefill


def test_thoughts_that_cannot_be_read_are_reported(tmp_path, caplog):
    source = SHOUTING.replace("{% else %}", "{% else %}{% if m.thinking %}I think {{ m.thinking }}, so {% endif %}")
    assert "thoughts" not in ScriptedModel(tmp_path, source).renderer.check(None)
    assert "marks thoughts in a way that cannot be read" in caplog.text


@pytest.mark.parametrize("template", ["qwen3", "gemma4", "gptoss"])
def test_the_model_sees_the_members_of_a_parameters_enum_and_model(renderer_of, template):
    class Colour(enum.Enum):
        RED = "crimson"

    class Shape(pydantic.BaseModel):
        corners: int
        parts: list["Shape"]

    def draw(shape: Shape, colour: Colour | None = None):
        """Draw."""

    prompt = renderer_of(template).render([QUESTION], [schema_of(draw)])
    assert "corners" in prompt and "crimson" in prompt


def test_a_template_that_always_thinks_takes_only_the_switch_that_agrees(renderer_of):
    renderer = renderer_of("qwen3_thinking_2507")
    assert renderer.render([QUESTION], None, {"enable_thinking": True}).endswith("<think>\n")
    with pytest.raises(PermanentError, match="no variable 'enable_thinking'"):
        renderer.render([QUESTION], None, {"enable_thinking": False})
