"""Reading thoughts and tool calls from whatever a model writes."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.errors import InputError, PermanentError
from rollstream.rendering.formats import channels, registry
from rollstream.rendering.tool_calls import ToolCall
from rollstream.workflows.tool_schemas import schema_of


def run(
    code: str = "",
    times: int = 1,
    note: str | None = None,
    limit: int | None = None,
    dry: bool = False,
    tags: list[str] = (),
    either: int | str = 0,
    anything=None,
): ...


TOOLS = [schema_of(run)]
RUN = '{"name": "run", "arguments": {"times": 2}}'
TWICE = ("run", {"times": 2})
TAGS = "<function=run>\n<parameter=code>\n1\n</parameter>\n<parameter=times>\n2\n</parameter>\n</function>"


def parse(text, name="hermes", tools=TOOLS):
    return registry.named(name, registry.THINK, Path()).parse(text, tools)


def calls_in(*args):
    return [(call.name, call.arguments) for call in parse(*args).calls]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{RUN}\n</tool_call>", "Let me see.", [TWICE]),
        (f"<tool_call>{RUN}</tool_call>\n<tool_call>{RUN}", "", [TWICE, TWICE]),
        (f"<tool_call>[{RUN}, {RUN}]</tool_call>", "", [TWICE, TWICE]),
        ('{"name": "run", "parameters": {"times": 2}}', "", [TWICE]),
        ('<tool_call>{"name": "run", "arguments": "{\\"times\\": 2}"}</tool_call>', "", [TWICE]),
        (f"<tool_call>\n{TAGS}\n</tool_call>", "", [("run", {"code": "1", "times": 2})]),
        (f"<think>hm</think>\n<tool_call>{RUN}</tool_call>", "", [TWICE]),
        (f"<think>hm</think>\n{RUN}", "", [TWICE]),
        ('{"name": "run", "arguments": {"times": 1' + "0" * 30 + "}}", "", [("run", {"times": str(10**30)})]),
        ('{"name": "run", "arguments": {"times": 1234567890123456789}}', "", [("run", {"times": 1234567890123456789})]),
        ('{"name": "run", "arguments": {"code": 3.10, "tags": [1]}}', "", [("run", {"code": "3.10", "tags": ["1"]})]),
        (
            '<tool_call>{"name": "run", "arguments": {"code": "</think></tool_call><think>"}}</tool_call>',
            "",
            [("run", {"code": "</think></tool_call><think>"})],
        ),
    ],
)
def test_the_common_forms_are_read(text, content, calls):
    reply = parse(text)
    assert (reply.content.strip(), calls_in(text), reply.malformed_calls) == (content, calls, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", '<|python_tag|>{"name": "run", "parameters": {"times": 2}}'),
        ("pythonic", "[run(times=2)]"),
        ("pythonic", "<|python_start|>[run(times = 2,)]<|python_end|>"),
        ("mistral", f"[TOOL_CALLS] [{RUN}]"),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{"times": 2}'),
        ("minimax_m2", '<minimax:tool_call>\n<invoke name="run"><parameter name="times">2</parameter></invoke>'),
        ("glm45", "<tool_call>run\n<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"),
        ("harmony", ' to=functions.run<|channel|>commentary json<|message|>{"times": 2}'),
        ("harmony", '<|channel|>analysis to=run<|message|>{"times": 2}'),
    ],
)
def test_other_spellings_of_a_family_are_read(name, text):
    assert (calls_in(text, name), parse(text, name).content) == ([TWICE], "")


TEXT = st.text(st.sampled_from("ab 1\n\"'\\{}[]<>,:=/é\U0001f600"), max_size=12)


@pytest.mark.parametrize("syntax", registry.SYNTAXES, ids=lambda syntax: syntax.name)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(code=TEXT, times=st.integers(-(2**63), 2**63), tags=st.lists(TEXT, max_size=2), dry=st.booleans())
def test_a_call_is_read_as_it_was_written(syntax, code, times, tags, dry):
    arguments = {"code": code, "times": times, "tags": tags, "dry": dry, "limit": None, "anything": {"k": [1.5]}}
    assert calls_in(syntax.write(ToolCall("", "run", arguments)), syntax.name) == [("run", arguments)]


@pytest.mark.parametrize("syntax", registry.SYNTAXES, ids=lambda syntax: syntax.name)
def test_a_call_that_is_cut_off_never_runs_with_some_of_its_arguments(syntax):
    arguments = {"code": "print(1)", "times": 25}
    text = syntax.write(ToolCall("", "run", arguments))
    assert all(calls_in(text[:end], syntax.name) in ([], [("run", arguments)]) for end in range(len(text)))
    assert parse(text[: text.index("25")], syntax.name).malformed_calls == 1


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("note", "3.10", "3.10"),
        ("note", "null", None),
        ("note", "True", "True"),
        ("limit", "null", None),
        ("limit", "None", None),
        ("limit", "many", "many"),
        ("dry", "False", False),
        ("code", "null", "null"),
        ("code", '"quoted"', '"quoted"'),
        ("code", "  indented\n", "  indented\n"),
        ("tags", "['a', 'b']", ["a", "b"]),
        ("either", "7", 7),
        ("either", "[7]", "[7]"),
        ("anything", '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_without_quotes_is_typed_by_the_schema(key, text, value):
    ((_, arguments),) = calls_in(f"<tool_call><function=run><parameter={key}>\n{text}\n</parameter></function>")
    assert arguments == {key: value} and type(arguments[key]) is type(value)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "run", "arguments": {"times": </tool_call>',
        '<tool_call>{"name": "run", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "run", "times": 2}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"times": NaN}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"times": 1e999}}</tool_call>',
        "<tool_call><function=run><parameter=times>2</function></tool_call>",
        f"I will call {RUN} now.",
        f"[TOOL_CALLS][{RUN}]",
        "<|tool_call>call:run{times:2}<tool_call|>",
        pytest.param("<tool_call>" + "[" * 100_000, id="deep"),
        pytest.param('{"name": "run", "arguments": {"code": ' + "[" * 500 + "]" * 500 + "}}", id="deep and whole"),
    ],
)
def test_a_bad_call_stays_text_and_is_counted(text):
    reply = parse(text)
    assert (reply.content, reply.calls, reply.malformed_calls) == (text, [], 1)


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "closed"),
    [
        (" The answer is 4. ", "", " The answer is 4. ", None),
        ('{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', None),
        (f"<think>Or <tool_call>{RUN}</tool_call></think>No.", f"Or <tool_call>{RUN}</tool_call>", "No.", True),
        (f"Or <tool_call>{RUN}</tool_call></think>No.", f"Or <tool_call>{RUN}</tool_call>", "No.", True),
        (f"<think>Or <tool_call>{RUN}</tool_call> and", f"Or <tool_call>{RUN}</tool_call> and", "", False),
        ("<think>a</think>b<think>c", "a\n\nc", "b", False),
        ("<think>a</think>It ends with </think>.", "a", "It ends with </think>.", True),
        ('text.split("</think>")[-1]', "", 'text.split("</think>")[-1]', None),
        ("<think>a</think>re.sub(r'<think>.*</think>', '', s)", "a", "re.sub(r'<think>.*</think>', '', s)", True),
        ('It\'s "4"</think>It\'s "5"', 'It\'s "4"', 'It\'s "5"', True),
    ],
)
def test_an_answer_or_a_thought_is_no_call(text, reasoning, content, closed):
    reply = parse(text)
    assert (reply.reasoning, reply.content, reply.thought_closed) == (reasoning, content, closed)
    assert (reply.without_calls, reply.calls, reply.malformed_calls) == (text, [], 0)


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "closed"),
    [
        ("<|channel|>analysis<|message|>5?<|end|><|start|>assistant<|channel|>final<|message|>4", "5?", "4", True),
        ("<|channel|>analysis<|message|>5?<|end|><|start|>assistant<|channel|>fin", "5?", "", True),
        ("<|channel|>analysis<|message|>It is 5", "It is 5", "", False),
    ],
)
def test_channels_are_told_apart(text, reasoning, content, closed):
    reply = parse(text, "harmony", None)
    assert (reply.reasoning, reply.content, reply.thought_closed) == (reasoning, content, closed)


def test_an_id_that_the_model_wrote_is_kept():
    kimi = (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.run:3<|tool_call_argument_begin|>{}<|tool_call_end|>"
    )
    assert parse(kimi, "kimi_k2").calls == [ToolCall("functions.run:3", "run", {})]
    assert parse("[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{}", "mistral").calls == [ToolCall("abcdefghi", "run", {})]


def test_a_users_format_reads_the_answer_after_the_thought(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def read(text, tools):\n"
        "    content, found, times = text.partition('RUN ')\n"
        "    return content, [('run', {'times': int(times)})] if found else []\n"
        "def broken(text, tools): return None\n"
    )
    layout = registry.named("mine.py:read", registry.THINK, tmp_path)
    reply = layout.parse("<think>RUN 1</think>So. RUN 2", TOOLS)
    assert (reply.reasoning, reply.content, reply.calls) == ("RUN 1", "So. ", [ToolCall("", *TWICE)])
    assert layout.parse("RUN often", TOOLS).malformed_calls == 1
    with pytest.raises(PermanentError, match=r"mine\.py:broken returned None"):
        registry.named("mine.py:broken", registry.THINK, tmp_path).parse("x", TOOLS)
    with pytest.raises(InputError, match="did you mean 'hermes'"):
        registry.named("hermez", registry.THINK, tmp_path)


def test_kimi_k3s_nested_tags_are_read():
    def tag(name, body, attributes=""):
        return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"

    arguments = tag("argument", "2", ' key="a" type="number"') + tag("argument", "3", ' key="b" type="string"')
    calls = tag("tools", tag("call", arguments, ' tool="add" index="1"') * 2)
    text = tag("think", "hm") + tag("response", "Adding.") + calls + "<|close|>message<|sep|>"
    reply = channels.KIMI_K3.parse(text, [{"type": "function", "function": {"name": "add"}}])
    assert (reply.reasoning, reply.content) == ("hm", "Adding.")
    assert [(call.name, call.arguments) for call in reply.calls] == [("add", {"a": 2, "b": "3"})] * 2
