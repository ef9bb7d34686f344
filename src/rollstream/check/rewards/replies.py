"""Writes a task's reference as a model might, for a reward whose expected format is unknown."""

import json
import re

from rollstream.rewards.references import text_of
from rollstream.wire import Task

_FORMS = (
    "{}",
    "The answer is {}.",
    "\\boxed{{{}}}",
    "#### {}",
    "Answer: {}",
    "Final answer: {}",
    "<answer>{}</answer>",
    "<think>\nLet me see.\n</think>\n<answer>{}</answer>",
    "<think>\nLet me see.\n</think>\n\\boxed{{{}}}",
    "```python\n{}\n```",
)
_TAG = re.compile(r"</(\w{1,30})>")
_MARKER = re.compile(r"\b[A-Z][A-Z ]{2,20}:")


def ways_to_write(answer: str, task: Task) -> dict[str, str]:
    """Return an answer in each usual form, and in those that the task's prompt seems to ask for, by form."""
    prompt = " ".join(map(text_of, task.messages))
    tags, markers = (list(dict.fromkeys(pattern.findall(prompt)))[-3:] for pattern in (_TAG, _MARKER))
    forms = [*_FORMS, *(f"<{tag}>{{}}</{tag}>" for tag in tags), *(f"{marker} {{}}" for marker in markers)]
    if len(tags) > 1:
        forms.append("\n".join(f"<{tag}>{'{}' if tag == tags[-1] else 'Let me see.'}</{tag}>" for tag in tags))
    return {form: form.format(answer) for form in forms} | {"json": json.dumps({"answer": answer})}
