"""Reading tool calls from whatever a model writes."""

import pytest

from rollstream.rendering.tool_calls import parse

PROPERTIES = {"code": {"type": "string"}, "times": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"properties": PROPERTIES}}}]
RUN = '{"name": "run", "arguments": {"times": 2}}'
TWICE = ("run", {"times": 2})
TAGS = "<function=run>\n<parameter=code>\n1\n</parameter>\n<parameter=times>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{RUN}\n</tool_call>", "Let me see.", [TWICE]),
        (f"<tool_call>{RUN}</tool_call>\n<tool_call>{RUN}", "", [TWICE, TWICE]),
        (f"<tool_call>[{RUN}, {RUN}]</tool_call>", "", [TWICE, TWICE]),
        ('{"name": "run", "parameters": {"times": 2}}', "", [TWICE]),
        ('<tool_call>{"name": "run", "arguments": "{\\"times\\": 2}"}</tool_call>', "", [TWICE]),
        (f"<tool_call>\n{TAGS}\n</tool_call>", "", [("run", {"code": "1", "times": 2})]),
        (f"<think>hm</think>\n<tool_call>{RUN}</tool_call>", "<think>hm</think>", [TWICE]),
        ('{"name": "run", "arguments": {"times": 1' + "0" * 30 + "}}", "", [("run", {"times": 1e30})]),
    ],
)
def test_calls_are_read(text, content, calls):
    assert parse(text, TOOLS) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        " The answer is 4. ",
        '{"name": "Ada", "age": 36}',
        '<tool_call>{"name": "run", "arguments": {"times": </tool_call>',
        '<tool_call>{"name": "run", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"times": NaN}}</tool_call>',
        pytest.param("<tool_call>" + "[" * 100_000, id="deep"),
        pytest.param('{"name": "run", "arguments": {"code": ' + "[" * 500 + "]" * 500 + "}}", id="deep and whole"),
        f"<think>I could write <tool_call>{RUN}</tool_call></think>No need.",
        f"<think>I could write <tool_call>{RUN}</tool_call> and",
    ],
)
def test_anything_else_stays_text(text):
    assert parse(text, TOOLS) == (text, [])
