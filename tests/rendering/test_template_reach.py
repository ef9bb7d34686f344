"""A bridge that is rendered from part of a conversation is the one that the whole conversation gives."""

import pytest

from rollstream.rendering.conversation import Conversation
from rollstream.rendering.template_reach import Reach
from rollstream.rendering.tool_calls import ToolCall
from rollstream.rendering.tool_support import PROBE_TOOLS, calling
from tests.support.templates import ScriptedModel, source_of

pytestmark = pytest.mark.slow


def exchanges(steps):
    """Yield a reply and what follows it for each step: the number of its calls, negative for calls with no ids."""
    for turn, count in enumerate(steps):
        reply = calling(*(ToolCall(f"call{turn:04}{index}", f"f{turn}", {}) for index in range(abs(count))))
        if count < 0:
            reply["tool_calls"] = [{key: call[key] for key in ("type", "function")} for call in reply["tool_calls"]]
        results = [{"role": "tool", "content": f"result {turn} {index}"} for index in range(abs(count))]
        answered = [{"role": "assistant", "content": f"answer {turn}"}, {"role": "user", "content": f"text {turn}"}]
        yield [reply, *results] if count else answered


def compare_bridges(renderer, steps, tools=None):
    """Assert that every bridge is the whole conversation's, and return how many messages the last one leaves out."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    reach = renderer.template.reach
    for exchange in exchanges(steps):
        replied, messages, bridges = len(messages), messages + exchange, []
        for renderer.template.reach in None, reach:
            bridges.append(renderer.bridge(Conversation(messages, tools), replied, "").ids.tolist())
        assert bridges[0] == bridges[1]
    return len(reach.unread(messages, replied)) if reach else 0


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "qwen3_coder"])
def test_real_templates_bridge_a_long_episode_from_a_few_messages(tmp_path, name):
    renderer, most = ScriptedModel(tmp_path, source_of(name)).renderer, 1 if name == "llama3_1" else 3
    assert compare_bridges(renderer, [most, 0, 1, 0, 0, most, most, -1, 0, 0, 1], PROBE_TOOLS) > 12
    assert compare_bridges(renderer, [0] * 8) > 8


def looping(before="", inside="", after="", over="messages"):
    return f"{before}{{% for m in {over} %}}{{{{ m.role }}}}:{{{{ m.content }}}}</s>{inside}{{% endfor %}}{after}reply:"


@pytest.mark.parametrize(
    ("source", "shortened"),
    [
        (looping(after="{{ messages[5].content if messages[5] }}"), True),
        (looping("{% set rest = messages[1:] %}", after="{{ rest[2].content }}", over="rest[1:]"), True),
        (looping(inside="{{ loop.previtem.content if m.role == 'assistant' }}"), True),
        (looping(inside="{% for letter in m.role %}{{ loop.index }}{% endfor %}"), True),
        (looping(inside="{{ loop.index }}"), False),
        (looping(inside="{{ loop.cycle('a', 'b', 'c') }}"), False),
        (looping(inside="{% if loop.index0 == 9 %}Hurry.{% endif %}"), False),
        (looping(inside="{% for n in range(loop.index) %}.{% endfor %}"), False),
        (looping(inside="{{ messages[loop.index0 - 3].content if messages[loop.index0 - 3] }}"), False),
        (looping("{% set all = messages %}", after="{{ all | length }}"), False),
        (looping(after="{% if messages | length > 9 %}Hurry.{% endif %}"), False),
        (looping(after="{% for m in messages %}.{% endfor %}"), False),
        (looping("{% set ns = namespace(n=0) %}", "{% set ns.n = ns.n + 1 %}", "{{ ns.n }}"), False),
        (looping("{% set c = cycler(1, 2, 3) %}", "{{ c.next() }}"), False),
        (looping("{% set numbers = range(99) | map('string') %}", "{{ numbers | first }}"), False),
        (looping(after="{{ messages | selectattr('content', 'eq', 'text 2') | list }}"), False),
    ],
)
def test_a_template_gets_every_message_that_it_may_read(tmp_path, source, shortened):
    assert bool(compare_bridges(ScriptedModel(tmp_path, source).renderer, [0] * 7)) == shortened


def test_a_result_that_comes_after_a_further_reply_keeps_its_call():
    (call, result), (answer, question) = exchanges([1, 0])
    messages = [question, answer, question, call, answer, result, call, result]
    assert Reach(first=1, previous=0).unread(messages, 6) == range(1, 6)
    assert not Reach(first=1, previous=2).unread(messages, 6)
