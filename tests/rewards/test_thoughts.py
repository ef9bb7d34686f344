"""The built-in rewards on replies that the renderer parsed, under real chat templates. The replies are scripted."""

import pytest

import rollstream as rs
from rollstream.episodes.experiences import experiences
from tests.support.templates import ScriptedModel, source_of

pytestmark = pytest.mark.slow

HARMONY = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>")
FAMILIES = {
    # The template, whether think tags are special tokens, and what the model writes to open, to close and to end.
    "the model opens": ("qwen3", False, "<think>\n", "\n</think>\n\n", "<|im_end|>"),
    "the template opens": ("qwen3_5_think", False, "", "\n</think>\n\n", "<|im_end|>"),
    "the template opens, with special tokens": ("qwen3_5_think", True, "", "\n</think>\n\n", "<|im_end|>"),
    "gemma": ("gemma4", False, "<|channel>thought\n", "<channel|>", "<turn|>"),
    "gpt-oss": ("gptoss", False, *HARMONY),
}
PROGRAM = "```python\nseven = 7\n```"


@pytest.mark.parametrize("family", FAMILIES)
async def test_only_what_follows_a_closed_thought_is_rewarded(tmp_path, family):
    template, all_special, opening, closing, end = FAMILIES[family]
    model = ScriptedModel(tmp_path, source_of(template), markers=closing + end, all_special=all_special)
    task = rs.Task(prompt="3+4?", reference="7", data={"tests": "assert seven == 7"})

    async def scores(names, thought, answer=None):
        ending = [] if answer is None else [closing, answer, end]
        await model.says(task.messages, opening + thought, *ending, reason="stop" if ending else "length")
        (experience,) = experiences(model.recorder.turns[-1:])
        return [getattr(rs.rewards, name)(experience.response, task, experience) for name in names]

    names = ("math", "exact", "format")
    assert await scores(names, r"\boxed{8}", "7") == [1, 1, 1]
    assert await scores(names, r"\boxed{7}", "8") == [0, 0, 1]
    assert await scores(names, "7", "") == [0, 0, 0]
    assert await scores(names, "7") == [0, 0, 0]
    assert await scores(["code"], "Easy.", PROGRAM) + await scores(["code"], PROGRAM) == [1, 0]
