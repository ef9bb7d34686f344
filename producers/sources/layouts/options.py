"""Labels the options of a multiple-choice question, and turns its reference into the right option's label."""

import re
from collections.abc import Mapping
from itertools import product
from string import ascii_uppercase
from typing import Any

from rollstream.producers.sources.columns import as_text, parse_list

_LETTERS = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
_LABEL = re.compile(r"[A-Za-z]|\d{1,3}")
_LABELLED = re.compile(r"\s*+\(?([A-Za-z]) ?[.):]\s*+(.*)", re.S)
_REMEDY = "write the references as the options' letters, or lay the prompt out yourself with `template`"

Options = dict[str, str]
"""Each option's text under its label, in order."""


def parse_options(value: Any) -> Options | str:
    """Return a column's options, its text if that is no list, or nothing if it holds something else, such as settings.

    Options keep the labels that the file gives them, and otherwise get letters.
    """
    if isinstance(value := parse_list(value), str):
        return value
    if isinstance(value, Mapping) and isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
        if len(value["text"]) != len(value["label"]):
            raise ValueError(f"there are {len(value['text'])} options and {len(value['label'])} labels")
        return _labelled(list(zip(value["label"], value["text"], strict=True)))
    if isinstance(value, Mapping):
        return _labelled(list(value.items())) if all(_LABEL.fullmatch(str(key)) for key in value) else {}
    if not isinstance(value, list):
        return {}
    if any(isinstance(item, Mapping) for item in value):
        if not all(isinstance(item, Mapping) and "text" in item for item in value):
            return {}
        pairs = zip(_LETTERS, value, strict=False)
        return _labelled([(item.get("label", letter), item["text"]) for letter, item in pairs])
    if len(value) > len(_LETTERS):
        raise ValueError(f"there are {len(value):,} options; the limit is {len(_LETTERS)}")
    matches = [match for item in value if isinstance(item, str) and (match := _LABELLED.fullmatch(item))]
    if [match[1].upper() for match in matches] == _LETTERS[: len(value)]:
        return _labelled([(match[1], match[2]) for match in matches])
    return _labelled(list(zip(_LETTERS, value, strict=False)))


def _labelled(pairs: list[tuple[Any, Any]]) -> Options:
    # Parquet gives a row with few options the labels of the other rows, with nulls.
    given = [(str(label), as_text(text)) for label, text in pairs if text is not None]
    if len(options := dict(given)) < len(given):
        raise ValueError("two options have the same label")
    return options


def listing(options: Options | str, question: str) -> str:
    """Return the lines that show the options, or nothing if the question has them already."""
    if isinstance(options, str):
        return "" if options in question else options
    words = " ".join(re.sub(r"[.:()]", " ", question).split())
    if all(" ".join(re.sub(r"[.:()]", " ", f"{label} {text}").split()) in words for label, text in options.items()):
        return ""
    return "\n".join(f"{label}. {text}" for label, text in options.items())


class AnswerKey:
    """Finds the option that each reference of one source means.

    A reference is an option's `label`, its `text`, or its `index` from 0. One such as `2`, among options that are
    numbers, may be two of those, and is then read in the way that the earlier rows were.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def label(self, reference: Any, options: Options | str, *, is_typed: bool = False) -> Any:
        """Return the label of the option that `reference` means. Text that names no option stays as it is.

        `is_typed` says that the file has the reference as an integer and the options as strings, as MMLU does.
        """
        text = as_text(reference).strip()
        # pandas writes the whole numbers of a column that has gaps as `2.0`.
        number = re.fullmatch(r"(-?\d{1,9})(?:\.0+)?", text)
        if isinstance(options, str):
            if number and number[1] not in options:
                raise ValueError(f"the reference is {text}, but the options are not a list: write them as a JSON list")
            return reference
        meanings = _meanings(text, int(number[1]) if number else None, options)
        if not meanings:
            if number:
                raise ValueError(
                    f"the reference {text} is none of the {len(options)} options' indexes from 0: {_REMEDY}"
                )
            return reference
        if len(set(meanings.values())) == 1 and len(meanings) > 1:
            return meanings.popitem()[1]
        way = self._choose(text, meanings, is_typed=is_typed)
        if (way == "index" and "text" in self._seen) or (way == "text" and number and "index" in self._seen):
            other = "text" if way == "index" else "index"
            raise ValueError(
                f"the reference {text} is an option's {way}, but an earlier row's is its {other}: {_REMEDY}"
            )
        self._seen.add(way)
        return meanings[way]

    def _choose(self, text: str, meanings: Mapping[str, str], *, is_typed: bool) -> str:
        """Return the way in which a reference is meant, or raise ValueError if there is no telling."""
        ways = [way for way in meanings if way in self._seen] or list(meanings)
        if len(ways) == 1 or ways[0] == "label":
            return ways[0]
        if is_typed and not self._seen & {"text", "index"}:
            return "index"
        raise ValueError(
            f"the reference {text} may be the text of option {meanings['text']} or the index of option "
            f"{meanings['index']}: {_REMEDY}"
        )


def _meanings(text: str, number: int | None, options: Options) -> dict[str, str]:
    """Return the label of the option that a reference means, for each way in which it can be read."""
    labels = list(options)
    written = _LABELLED.fullmatch(text)
    found = {
        "label": [
            label
            for label in labels
            if label.upper() == text.strip("(.)").upper()
            or (written and (written[1], written[2]) == (label, options[label].strip()))
        ],
        "text": [label for label in labels if options[label].strip() == text]
        or [label for label in labels if options[label].strip().casefold() == text.casefold()],
        "index": [labels[number]] if number is not None and 0 <= number < len(labels) else [],
    }
    if any(label.isdigit() for label in labels):
        del found["index"]  # Options that the file has numbered are known by those numbers.
    return {way: matches[0] for way, matches in found.items() if matches}
