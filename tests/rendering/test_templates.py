"""A tool episode under every chat template in TRL's wheel that knows tools. The replies are scripted.

`python -m tests.rendering.test_templates` writes the results into docs/models.md.
"""

import asyncio
import json
import re
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest

from rollstream.episodes.experiences import experiences
from rollstream.errors import PermanentError
from rollstream.workflows.tool_schemas import schema_of
from tests.support.templates import BAR, TEMPLATES, ScriptedModel, source_of

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"\| Templates \| Format \|.*?\n\n", re.DOTALL)
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if re.search("tool|function", path.read_text()))


def scale(amount: int, unit: str | None = None):
    """Scale an amount.

    Args:
        amount: The amount.
        unit: Its unit.
    """


TOOLS = [schema_of(scale)]


def ds(name):
    return f"<{BAR}{name.replace(' ', chr(0x2581))}{BAR}>"


@dataclass
class Family:
    """What a family's models write. `N` stands for a call's amount, `THOUGHT` for the reasoning."""

    call: str
    call_end: str
    answer_end: str
    calls: str = "CALLS"
    between: str | None = ""
    """The text between parallel calls, or None if there are none."""
    thought: str = "<think>THOUGHT</think>"
    answer: str = "ANSWER"
    eos: str = "</s>"


ARGS = '{"amount": N, "unit": "3.10"}'
PYTHON = 'scale(amount=N, unit="3.10")'
HERMES = f'<tool_call>\n{{"name": "scale", "arguments": {ARGS}}}\n</tool_call>'
XML = "<tool_call>\n<function=scale>\n<parameter=amount>\nN\n</parameter>\n<parameter=unit>\n3.10\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<tool_call>scale<arg_key>amount</arg_key><arg_value>N</arg_value><arg_key>unit</arg_key><arg_value>3.10</arg_value></tool_call>"  # noqa: E501
INVOKE = '<@invoke name="scale">\n<@parameter name="amount"#>N</@parameter>\n<@parameter name="unit"$>3.10</@parameter>\n</@invoke>'  # noqa: E501
DSML = INVOKE.replace("@", f"{BAR}DSML{BAR} ").replace("#", ' string="false"').replace("$", ' string="true"')
ATEM = INVOKE.replace("@", "atem:").replace("#", "").replace("$", "")
GEMMA = '<|tool_call>call:scale{amount:N,unit:<|"|>3.10<|"|>}<tool_call|>'
IM, EOS = "<|im_end|>", ds("end of sentence")
DEEPSEEK = {
    "call_end": EOS,
    "answer_end": EOS,
    "eos": EOS,
    "calls": f"{ds('tool calls begin')}CALLS{ds('tool calls end')}",
}
GEMMA_THOUGHT = "<|channel>thought\nTHOUGHT\n<channel|>"

# The first pattern that matches a template's name gives its family.
FAMILIES = {
    "deepseekv4": Family(DSML, EOS, EOS, f"\n\n<{BAR}DSML{BAR} calls>\nCALLS\n</{BAR}DSML{BAR} calls>", "\n", eos=EOS),
    "deepseekv3_v[56]": Family(f"{ds('tool call begin')}scale{ds('tool sep')}{ARGS}{ds('tool call end')}", **DEEPSEEK),
    "deepseek": Family(
        f"{ds('tool call begin')}function{ds('tool sep')}scale\n```json\n{ARGS}\n```{ds('tool call end')}",
        between="\n",
        **DEEPSEEK,
    ),
    "gemma4_v[26]": Family(GEMMA, "<turn|>", "<turn|>", thought=GEMMA_THOUGHT),
    "gemma4|diffusion_gemma": Family(GEMMA, "<|tool_response>", "<turn|>", thought=GEMMA_THOUGHT),
    "glm": Family(GLM, "<|observation|>", "<|user|>"),
    "gptoss": Family(
        f"<|channel|>commentary to=functions.scale <|constrain|>json<|message|>{ARGS}",
        "<|call|>",
        "<|return|>",
        between=None,
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>ANSWER",
    ),
    "inkling": Family(
        f'scale<|content_invoke_tool_json|>{{"name":"scale","args":{ARGS}}}<|end_message|>',
        "<|content_model_end_sampling|>",
        "<|content_model_end_sampling|>",
        between="<|message_model|>",
        thought="<|content_thinking|>THOUGHT<|end_message|><|message_model|>",
        answer="<|content_text|>ANSWER<|end_message|>",
    ),
    "laguna": Family(GLM, "</assistant>", "</assistant>"),
    "lfm2": Family(PYTHON, IM, IM, "<|tool_call_start|>[CALLS]<|tool_call_end|>", ", "),
    "llama3": Family(f'{{"name": "scale", "parameters": {ARGS}}}', "<|eot_id|>", "<|eot_id|>", between=None),
    "mistral_v2": Family(HERMES, "</s>", "</s>", between="\n"),
    "mistral": Family(f"[TOOL_CALLS]scale[ARGS]{ARGS}", "</s>", "</s>", thought="[THINK]THOUGHT[/THINK]"),
    "muse": Family(
        f" to=scale<|message|><atem:function_calls>\n{ATEM}\n</atem:function_calls>",
        "<|eot|>",
        "<|eot|>",
        between="<|eom|><|start|>assistant",
        thought=" to=self<|message|>THOUGHT<|eom|><|start|>assistant",
        answer=" to=user<|message|>ANSWER",
    ),
    "olmo3": Family(PYTHON, IM, IM, "<function_calls>CALLS</function_calls>", "\n"),
    "phi4_mini": Family(HERMES, "<|end|>", "<|end|>", between="\n"),
    "nemotron|qwen3_(coder|[568])": Family(XML, IM, IM, between="\n"),
    "qwen": Family(HERMES, IM, IM, between="\n"),
}
REFUSED = {"lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"}
# These templates have no role for a tool's result, which comes in a user's message instead.
TEXT_RESULTS = "mistral_v2|olmo3_think|phi4_mini"


def family_of(name):
    return next(family for pattern, family in FAMILIES.items() if re.match(pattern, name))


def as_the_template_has_it(model, name, messages):
    """Render a conversation with transformers alone, in the form that this template takes."""
    given = []
    for is_result, run in groupby(json.loads(json.dumps(messages)), lambda message: message["role"] == "tool"):
        if is_result and re.match(TEXT_RESULTS, name):
            run = [
                {"role": "user", "content": "\n".join(f"<tool_response>{m['content']}</tool_response>" for m in run)}
            ]
        given += run
    if name == "mistral_v2":  # It shows no calls, and refuses an empty message.
        given = [message | {"content": message["content"] or "."} for message in given]
    for call in (call["function"] for message in given for call in message.get("tool_calls", ())):
        if name.startswith("deepseekv3") and "training" not in name:
            call["arguments"] = json.dumps(call["arguments"])
    return model.inner.apply_chat_template(given, tools=TOOLS, tokenize=False, add_generation_prompt=True)


async def play(name, folder):
    """Play calls, a call, an answer, and an answer to a further question. Return the template's row in the docs."""
    family = family_of(name)
    model = ScriptedModel(folder, source_of(name), markers=" ".join(map(str, vars(family).values())), eos=family.eos)
    messages, written = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Scale them."}], []
    plain = list(messages)
    for amounts in [2, 3] if family.between is not None else [2], [4], [], []:
        calls = (family.between or "").join(family.call.replace("N", str(amount)) for amount in amounts)
        body = family.calls.replace("CALLS", calls) if amounts else family.answer.replace("ANSWER", "It is 9.")
        end = family.call_end if amounts else family.answer_end
        thought, opening = family.thought.replace("THOUGHT", "Hm."), family.thought.partition("THOUGHT")[0]
        if model.renderer.render(messages, TOOLS).rstrip().endswith(opening.strip()):
            thought = thought.removeprefix(opening)
        turn = await model.says(messages, thought + body, end, tools=TOOLS)

        assert end in model.stops
        assert (turn.parsed.reasoning, turn.parsed.content) == ("Hm.", "" if amounts else "It is 9.")
        made = [(call.name, call.arguments) for call in turn.parsed.calls]
        assert made == [("scale", {"amount": amount, "unit": "3.10"}) for amount in amounts]
        if written:
            check_bridge(name, family, model.text(turn.bridge_ids), as_the_template_has_it(model, name, plain), written)
        else:
            assert all(text in model.prompt for text in ("Be brief.", "Scale them.", "Scale an amount.", "unit"))
        written.append((thought + body, end))
        results = [
            {"role": "tool", "tool_call_id": call.id, "name": "scale", "content": f"result {amount}"}
            for call, amount in zip(turn.parsed.calls, amounts, strict=True)
        ]
        new = results or [{"role": "user", "content": "Sure?"}]
        messages = [*turn.messages, *({key: value for key, value in m.items() if key != "name"} for m in new)]
        reply = {key: value for key, value in turn.messages[-1].items() if key != "reasoning_content"}
        plain += [reply | {"content": turn.parsed.content}, *new]

    (experience,) = experiences(model.recorder.turns)
    assert model.text(experience.response_ids[experience.action_mask]) == "".join(map("".join, written))
    masked = model.text(experience.response_ids[~experience.action_mask])
    assert all(text in masked for text in ("result 2", "result 4", "Sure?"))
    assert (experience.content, experience.metrics["malformed_tool_calls"]) == ("It is 9.", 0)
    described = model.renderer.check(TOOLS)
    notes = [] if family.between is not None else ["one call at a time"]
    notes += ["the tools are described in the system message"] if "described" in described else []
    notes += ["results come in a user's message"] if re.match(TEXT_RESULTS, name) else []
    return f"`{re.search(r'in the (.*) format', described)[1]}`", "; ".join(notes)


def check_bridge(name, family, bridge, rendered, written):
    """Assert that the template's own text ends with the reply's end, one end token and the bridge."""
    reply, end = written[-1]
    end = "<|end|>" if end == "<|return|>" else end  # gpt-oss's template writes that for every answer but the last.
    assert rendered.endswith(end + bridge)
    before = rendered.removesuffix(end + bridge).rstrip()
    drops_calls = re.match(f"deepseek_r1_distill|deepseekv3_v3|{TEXT_RESULTS}", name) and "It is 9." not in reply
    assert drops_calls or before.endswith(reply[-6:])


@cache
def outcome(name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return asyncio.run(play(name, Path(folder)))
        except PermanentError as error:
            assert f"the chat template of {folder}" in str(error) and "engine.tool_format" in str(error)
            return "refused", "they do not show how a call is written; set `tool_format: lfm2`"


@pytest.mark.parametrize("name", NAMES)
def test_an_episode_is_one_experience_or_the_template_is_refused(name):
    assert (outcome(name)[0] == "refused") == (name in REFUSED)


def table():
    rows = {}
    for name in NAMES:
        rows.setdefault(outcome(name), set()).add(name.replace("_training", ""))
    lines = (f"| {', '.join(sorted(names))} | {form} | {notes} |\n" for (form, notes), names in rows.items())
    counts = f"{len(NAMES) - len(REFUSED)} pass and {len(REFUSED)} are refused"
    return f"| Templates | Format | Notes |\n|---|---|---|\n{''.join(lines)}| all {len(NAMES)} | | {counts} |\n\n"


def test_the_docs_list_the_templates():
    assert TABLE.search(DOCS.read_text())[0] == table(), "run python -m tests.rendering.test_templates"


if __name__ == "__main__":
    DOCS.write_text(TABLE.sub(lambda match: table(), DOCS.read_text()))
