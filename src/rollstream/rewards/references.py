"""Reads what a task asks and what it accepts: its questions, its reference, and the numbers that this states."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache

from rollstream.errors import PermanentError
from rollstream.rewards import numbers
from rollstream.rewards.final_answer import final_answer
from rollstream.rewards.thoughts import content_of
from rollstream.wire import Message, Task

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_SENTENCE = re.compile(r"(?<![\\\w{])[^\W\d]{2,} [^\W\d]{2,}\b|\b(?:is|are) ")


def questions_of(task: Task) -> list[str]:
    """Return the text of each of the task's user messages."""
    return [text_of(message) for message in task.messages if message.get("role") == "user"]


def text_of(message: Message) -> str:
    """Return the text of a message, whose content may be a list of parts."""
    return _text_of(message.get("content") or "")


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    return str(content.get("text") or "") if isinstance(content, dict) else str(content)


def reference_of(task: Task) -> str:
    """Return the task's reference as text. Raises PermanentError if it has none."""
    reference = json.dumps(task.reference) if isinstance(task.reference, list) else task.reference
    if reference is None or str(reference).strip() in ("", "[]"):
        raise PermanentError(
            f"task {task.id!r} has no reference to compare with: give its row an `answer`, or name the column that "
            "holds it as the task set's `reference`"
        )
    return str(reference)


def _parse_list(text: str) -> object:
    """Parse a list in JSON, or as pandas or numpy prints it. numpy's has no commas, and Python would join its items."""
    with suppress(ValueError):
        return json.loads(text)
    if re.fullmatch(rf"\[(?:(?:{_QUOTED})[\s,]*+)++\]", text):
        return list(map(ast.literal_eval, re.findall(_QUOTED, text)))
    return ast.literal_eval(text) if text.startswith("['") else None


def _listed(reference: str) -> list[str | int | float]:
    """Return the accepted answers of a reference that is a list of them, or else []."""
    try:
        items = _parse_list(reference) if reference.startswith("[") else []
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    if not isinstance(items, list) or not all(type(item) in (str, int, float) for item in items):
        return []
    # A task file's list is written with a space after each comma, so `[2,5]` is the row's own text: an interval.
    return items if any(isinstance(item, str) for item in items) or json.dumps(items) == reference else []


def accepted_answers(reference: str) -> list[str]:
    """Return each answer of a reference that lists several, or else the reference. Thoughts are left out."""
    return [content_of(str(answer)).strip() for answer in _listed(reference) or [reference]]


def accepted_texts(task: Task) -> list[str]:
    """Return the replies that `exact` accepts. A list of numbers alone, such as the result of sorting, is one."""
    reference = reference_of(task)
    is_several = _has_answers_column(task) or any(isinstance(answer, str) for answer in _listed(reference))
    return [*(accepted_answers(reference) if is_several else ()), content_of(reference).strip()]


def accepted_expressions(task: Task) -> list[str]:
    """Return the answers that `symbolic` accepts. Two rising numbers in square brackets are one: an interval."""
    match _listed(reference := reference_of(task)):
        case [int() | float() as low, int() | float() as high] if low < high and not _has_answers_column(task):
            return [reference]
    return accepted_answers(reference)


def _has_answers_column(task: Task) -> bool:
    """Return whether the reference is from a column such as `answers`, whose name says that a list is not one value."""
    forms = (reference := reference_of(task), _listed(reference))
    return any(str(column).lower().endswith("answers") and cell in forms for column, cell in task.data.items())


def is_delimited(reference: str) -> bool:
    """Return whether a reference marks where its LaTeX is. Otherwise all of it is one expression."""
    return any(mark in reference.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\["))


def expected_numbers(task: Task) -> tuple[numbers.Number, ...]:
    """Return the numbers that the task accepts. Raises PermanentError unless its reference states one for certain."""
    reference = reference_of(task)
    if expected := _numbers_in(reference):
        return expected
    shown = reference if len(reference) <= 80 else f"…{reference[-80:]}"
    raise PermanentError(
        f"the reference of task {task.id!r} is not one plain number: {shown!r}. `math` never guesses: use the "
        "`symbolic` reward for expressions, lists and words, and write a decimal with a point"
    )


@lru_cache(maxsize=256)  # A reference is read for each of its task's samples.
def _numbers_in(reference: str) -> tuple[numbers.Number, ...]:
    """Return the number of each accepted answer. One in words, as in `["4", "four"]`, is passed over."""
    answers = accepted_answers(reference)
    found = [_number_in(answer) for answer in answers if not re.fullmatch(r"[a-zA-Z' -]{3,}", answer)]
    return tuple(filter(None, found)) if all(found) else ()


def _number_in(reference: str) -> numbers.Number | None:
    """Return the number that a reference is, or that a worked solution ends in."""
    if number := numbers.read_reference(reference):
        return number
    answer = final_answer(reference)
    if not answer or answer.rivals or answer.withdrawn:
        return None
    if answer.marked:
        return numbers.read_reference(answer.text)
    # With no marker, only a sentence can have its answer as a last number. `2 hours 30 minutes` is one value.
    return numbers.read_reference(answer.text) if _SENTENCE.search(reference) and "\\" not in reference else None
