"""Joins a prompt with the other parts of its layout: context, input, options, tests and earlier turns."""

import builtins
import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from rollstream.producers.sources.columns import Cell, as_text, find_column, parse_list, value_at
from rollstream.producers.sources.layouts.conversations import earlier_turns
from rollstream.producers.sources.layouts.known import FIRST_OPTION
from rollstream.producers.sources.layouts.options import AnswerKey, Options, listing, parse_options
from rollstream.producers.sources.table import normalize_name
from rollstream.wire import Message


class PromptParts:
    """Adds the parts of one source's rows to their prompts."""

    def __init__(self) -> None:
        self._answer_key = AnswerKey()

    def add(
        self, messages: list[Message], found: Mapping[str, Cell], columns: Mapping[Any, Any]
    ) -> tuple[Any, dict[str, str]]:
        """Add the parts among `found` to `messages`, in place.

        Returns the reference, as a label if there are options, and by role the columns that the prompt now shows.
        """
        reference = found["reference"].value if "reference" in found else None
        used: dict[str, str] = {}
        if "history" in found:
            messages[:0] = earlier_turns(found["history"].value)
            used["history"] = found["history"].name
        if "system" in found and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": as_text(found["system"].value)})
            used["system"] = found["system"].name
        if (asked := next((message for message in reversed(messages) if message["role"] == "user"), None)) is None:
            return reference, used

        question = asked["content"]
        # A context that is not text, such as a list of documents to search, is the workflow's.
        if (cell := found.get("context")) and isinstance(cell.value, str):
            used["context"] = cell.name
            if cell.value.strip() not in question:
                asked["content"] = f"{cell.value}\n\n{question}"
        after = []
        if cell := found.get("input"):
            used["input"] = cell.name
            after.append(as_text(cell.value))
        if cell := found.get("options"):
            options, names = _options(cell, columns, reference)
            if options:
                used |= names
                after.append(listing(options, question))
                reference = self._label(reference, options, cell.value)
        if (cell := found.get("tests")) and (tests := _tests_to_show(cell, found["prompt"])):
            used["tests"] = cell.name
            after.append(f"The code must pass these tests:\n{tests}")
        asked["content"] = "\n\n".join([asked["content"], *filter(None, after)])
        return reference, used

    def _label(self, reference: Any, options: Options | str, written: Any) -> Any:
        if isinstance(reference, list):
            return [self._answer_key.label(item, options) for item in reference]
        is_typed = type(reference) is int and isinstance(written, list) and all(isinstance(o, str) for o in written)
        return None if reference is None else self._answer_key.label(reference, options, is_typed=is_typed)


def _options(cell: Cell, columns: Mapping[Any, Any], reference: Any) -> tuple[Options | str, dict[str, str]]:
    """Return a row's options, which are in `cell` or start with it, and their columns by role."""
    if (first := normalize_name(cell.name)) not in FIRST_OPTION:
        return parse_options(cell.value), {"options": cell.name}
    options, names = {}, {}
    for letter in ascii_uppercase:
        if not (path := find_column(tuple(columns), first[:-1] + letter)):
            break
        if (value := value_at(columns, path)) is not None:
            options[letter], names[f"option {letter}"] = as_text(value), path[0]
    # Columns `a` and `b` may as well be a sum's operands, so they are options only where the answer is such a letter.
    is_choice = first != "a" or as_text(reference).strip().upper() in options
    return options if is_choice and len(options) > 1 else {}, names


def _tests_to_show(cell: Cell, prompt: Cell) -> str:
    """Return the tests as lines. They stay hidden if a column named `prompt` has every function that they call."""
    tests = parse_list(cell.value)
    lines = "\n".join(test for test in (tests if isinstance(tests, list) else [tests]) if isinstance(test, str))
    needed = _called(lines) - vars(builtins).keys()
    is_whole = normalize_name(prompt.name) == "prompt" and needed and needed <= _called(as_text(prompt.value))
    return "" if is_whole else lines


def _called(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])(\w++)\(", text))
