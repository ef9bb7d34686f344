"""Finds the answer that a reply commits to, and any rivals with which the reply hedges it.

Only one answer is ever read, so listing candidates never raises the chance of a reward. The rules for hedges and
negations, whose words are English, take the reward from a reply whose last candidate happens to be right.
"""

import re
from typing import NamedTuple

from rollstream.rewards import numbers
from rollstream.rewards.numbers import DIGITS, NUMBER_WORDS, UNITS, VALUE_WORDS

_CONTEXT = 400
"""The characters on each side of an answer that are read with it. That keeps the work on a long reply small."""


def _braces(depth: int) -> str:
    """Return a pattern for text whose braces are balanced, and nested no deeper than `depth`."""
    inner = rf"|\{{{_braces(depth - 1)}\}}" if depth else ""
    return rf"(?:[^{{}}\\]|\\.{inner}){{0,{numbers.MAX_LENGTH}}}+"


_OPENING = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])(?! ?\{\s*+\})|<answer>(?!\s*+</answer>)")
_BOX = re.compile(rf"\\(?:boxed|fbox) ?(?:\{{(?P<box>{_braces(8)})\}}|(?P<bare>-?\d++(?:\.\d++)?))", re.DOTALL)
_STATEMENTS = [
    # Markdown headings start with #### too, so neither a word nor an item's number may follow.
    re.compile(r"####(?!#)\s*+(?![*_]*+[^\W\d]{2}|[*_]*+\d++\. \S)"),
    re.compile(r"(?m)^A:"),
    re.compile(
        r"(?i)\banswer\**+(?: is(?!n)| (?:should|must|would|will) be|:| ?=)|答案\**+(?:[是为]|[:\uff1a])\uff1a?"
    ),
]
"""The markers that announce an answer, most reliable first."""
_REVISION = re.compile(r"(?i)\b(?:final|correct|actually|wait|no,)[^.\n]{0,30}?\banswer\**+(?: is|:)[\s:*$\\(\[]*+-?\d")
_FORMULA = re.compile(r"[\s:*]*+(?:\$\$?+([^$\n]{1,400}+)\$(?!\d)|\\[(\[](.{1,400}?)\\[)\]])", re.DOTALL)
_MARKER = re.compile(r"(?im)####|^A:|(?:\b(?:the|my|final) )*\banswer(?: is|:)|</?answer>")

_ATOM = (
    r"(?:\\begin\{\wmatrix\}.*?\\end\{\wmatrix\}|\\\{.*?\\\}"
    rf"|{DIGITS}(?:(?:{UNITS})\b)?|\\(?!boxed|fbox)[a-zA-Z]++ ?|\\[{{}}]|(?<![^\W\d])[^\W\d_](?![^\W\d_]|'\w)"
    r"|[{}√π∞²³½⅓¼¾%°_|]|(?<=\d)[^\W\d_]++|(?<=[\d)])!(?!\s*$|\s++[A-Z])|(?<=\d):(?=\d))"
)
_VARIABLE = r"(?!x [-(]?\d|r ?\d)[b-z](?!['.]\w)"
_OPERATOR = (
    r"(?: ?(?:[<>!]=|\*\*|[-+*/^=<>≈≠≤≥±\u00d7÷·]|\\(?:times|cdot|div|pm|[lg]eq?|neq?|[lg]t)(?![a-zA-Z])) ?"
    r"| (?:x|plus|minus|times|divided by|to the power of|mod) (?=[-(]?\d))"
)


def _expression(depth: int) -> str:
    """Return a pattern for operands that are joined by operators, in brackets no deeper than `depth`."""
    group = rf"|[(\[] ?{_expression(depth - 1)}(?:[,;] ?{_expression(0)})*+ ?[)\]]" if depth else ""
    operand = rf"(?:{_ATOM}{group}| (?=[\\}}%°]|\d++/\d)|(?<=\{{) |(?<=\d) (?:{VALUE_WORDS}|{_VARIABLE})\b)"
    return rf"(?:[-+±<>≠≤≥] ?)?(?! )(?:{operand}|(?<=[^\s]){_OPERATOR}-?(?=[\w\\({{\[.√])|(?<=\{{)-)++"


_ITEM = re.compile(rf"{_BOX.pattern}|(?<![^\W_])(?P<plain>{_expression(2)})", re.DOTALL)
# The text before a box is read by itself, so an item of a list may start at its end.
_BULLET = re.compile(r"(?<=\n) ?[-*•] (?!\s)")
_COMPOUND_HYPHEN = re.compile(r"(?<=\d)-(?=[a-z]{3,}+(?![(\d]))")  # As in "a 7-day week".
_ITEM_NUMBER = re.compile(r"(?m)^ ?(\d{1,2})[.)] (?!\s)")
_UNIT_POWER = re.compile(
    r"(?<=\d)( ?(?:[cdkm]m|ft|in|yd|mi|inch(?:es)?|feet|[a-z]*?met(?:er|re)s?|units?|c?m/s)| m(?= ))"
    r" ?\^(?:[23]|\{[23]\})(?!\d)"
)
_LAYOUT = re.compile(r"\\(?:begin|end)\{(?:align(?:ed)?|equation|gather(?:ed)?|split)\*?\}")
_JSON_END = re.compile(r'(?<=":)( ?-?[\d.]++) ?\}')
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*+>>")
_SENTENCE_END = re.compile(r"[.;!?](?:\s|$)|\n")
_RESULT_WORD = re.compile(r"(?i)(?:\b(?:is|are|be|was|equals?|gives|gets?)|[=:])(?: about| approximately| exactly)? ?$")

_HEDGE_WORDS = {"or", "and", "to", "maybe", "perhaps", "possibly", "could", "might", "may", "alternatively", "either"}
_FILLER_WORDS = {
    "it",
    "be",
    "is",
    "also",
    "else",
    "even",
    "but",
    "the",
    "answer",
    "well",
    "just",
    "as",
    "probably",
    "s",
}
_NEGATION = (
    r"(?:(?:\bnot|n't|\bnever|\bcannot|\bno longer)(?: (?:be|equal|equals|to|exactly|simply|just|even|really|quite))*+"
    r"|\b(?:neither|nor|except|anything but|other than|rather than|instead of)|≠|!=|\\neq?"
    r"|(?:(?:\bnot|n't) (?:think|believe|sure|certain|true|say|know)|\bdoubt|\bfalse that|\bunlikely that)\b"
    r"(?:(?!\b(?:but|so)\b)[^.,;\n]){0,40})"
)
_NEGATED = re.compile(rf"(?i){_NEGATION}[ :]*+$")
_BOUNDED = re.compile(
    r"(?i)(?:\b(?:more|less|fewer|greater|smaller|larger|bigger) than(?: or equal to)?|\b(?:at least|at most)"
    r"|\b(?:is|be) (?:over|under|above|below)|\b(?:root|square|cube|factorial|log|half|reciprocal) of"
    r"|\b(?:sqrt|log|ln|sin|cos|tan|exp|negative|minus) ?\(?|[<>≤≥^√/]) ?$"
)
_DEMAND = re.compile(r"(?i)\b(?:needs?|must|requires?|can|ha(?:s|ve) to)(?: (?!be\b)\w++){0,3}? at (?:least|most) $")
"""A bound that is the answer to "how many does she need?" or "how many can she buy?"."""
_QUALIFIED = re.compile(
    r"(?i)[ ,(]*+(?:[^\W\d]++ )?\(?(?:(?:is|would be|was) (?:wrong|incorrect|not (?:the|right|correct|it))"
    rf"|isn't (?:the|right|correct|it)|or (?:maybe |perhaps )?(?:more|less|fewer|so|not|something|{NUMBER_WORDS})"
    r"|and (?:a|one) (?:half|third|quarter))\b|\?"
)
_VAGUE = re.compile(r"(?i)\d \(?or (?:more|less|fewer|so)\b|^ ?(?:not|at least|at most|more than|less than) -?\d")
_REMAINDER = re.compile(r"(?i)[ ,(]*+(?:(?:with|and) )?(?:a )?(?:remainder(?: of)?|r) ?")
_MIXED_UNITS = re.compile(
    r" (?:(?:hours?|minutes?|years?|f[eo]{2}t|pounds?|dollars?),?(?: and)?) (?P<rest>\d++)"
    r" (?:minutes?|seconds?|months?|inch(?:es)?|ounces?|cents?)\b"
)


class FinalAnswer(NamedTuple):
    """What a reply gives as its answer."""

    text: str
    """The answer, as a piece of plain text or LaTeX."""
    marked: bool
    """Whether a box, a tag or a statement such as "the answer is" marks it. Otherwise it is the last number."""
    whole: bool
    """Whether its extent is certain: it fills a box or a tag, or is the number or formula right after its marker."""
    rivals: tuple[str, ...]
    """The different answers that the reply lists with it."""
    withdrawn: bool
    """Whether the reply negates it, or gives it only as a bound or as part of a value."""


class _Item(NamedTuple):
    """A box or a mathematical expression, with its position."""

    text: str
    start: int
    end: int
    boxed: bool


def final_answer(reply: str) -> FinalAnswer | None:
    """Return a reply's answer: its last box or answer tag, else its last stated answer, else its last number."""
    if (opening := _last(_OPENING, reply)) and not _REVISION.search(reply, opening.end()):
        return _in_tag(reply, opening) if opening[0] == "<answer>" else _in_box(reply, opening.start())
    for pattern in _STATEMENTS[-1:] if opening else _STATEMENTS:
        if (marker := _last(pattern, reply)) and (answer := _stated(reply, marker.end())):
            return answer
    digits = re.search(r"\d", reply[::-1])
    if not digits:
        return None
    before, after = _around(reply, len(reply) - digits.start())
    return _last_number(before + after)


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)


def _around(reply: str, position: int) -> tuple[str, str]:
    """Return the text before a position and that after it. Neither begins or ends within a word or a number."""
    before, after = reply[max(0, position - _CONTEXT) : position], reply[position : position + _CONTEXT]
    if position > _CONTEXT:
        before = re.sub(r"^\S*+", "", before)
    if position + _CONTEXT < len(reply):
        after = re.sub(r"^\S*+", "", after[::-1])[::-1]
    return before, after


def _prose(text: str) -> str:
    text = _CALCULATOR_NOTE.sub("", text).replace("\u2019", "'").replace("and/or", "or")
    text = _LAYOUT.sub("", _JSON_END.sub(r"\1", _COMPOUND_HYPHEN.sub(" ", text)))
    text = _UNIT_POWER.sub(r"\1", _BULLET.sub("", numbers.unwrap_text(numbers.normalize(text))))
    # "18. That is all" starts with an answer. Only consecutive numbers mark the items of a list.
    marks = set(map(int, _ITEM_NUMBER.findall(text)))
    return _ITEM_NUMBER.sub(lambda mark: "" if {int(mark[1]) - 1, int(mark[1]) + 1} & marks else mark[0], text)


def _items(prose: str, offset: int = 0) -> list[_Item]:
    return [
        _Item(text.strip(), match.start() + offset, match.end() + offset, match["plain"] is None)
        for match in _ITEM.finditer(prose)
        if (text := match["box"] or match["bare"] or match["plain"]) and (not match["plain"] or re.search(r"\d", text))
    ]


def _in_box(reply: str, start: int) -> FinalAnswer | None:
    if not (box := _BOX.match(reply, start)):
        return None  # The reply was cut off in its answer.
    return _enclosed(reply, box["box"] or box["bare"], start, box.end())


def _in_tag(reply: str, opening: re.Match[str]) -> FinalAnswer | None:
    # A stop string removes the closing tag, so the reply's end closes the answer too.
    inside = reply[opening.end() :].partition("</answer>")[0]
    end = opening.end() + len(inside) + len("</answer>")
    answer = _enclosed(reply, inside.strip(), opening.start(), end)
    if numbers.read_answer(inside) or not re.search(r"(?<![\\\w])[^\W\d]{2,} ", inside):
        return answer
    sentence = final_answer(inside)
    return sentence and sentence._replace(
        rivals=sentence.rivals + answer.rivals, withdrawn=sentence.withdrawn or answer.withdrawn
    )


def _enclosed(reply: str, text: str, start: int, end: int) -> FinalAnswer:
    """Return the answer `text`, which the reply has in a box or a tag from `start` to `end`."""
    before, after = _prose(_around(reply, start)[0]), _prose(_around(reply, end)[1])
    earlier, box = _items(before), _Item(text, len(before), len(before), True)
    answer = _in_context(before + after, [*earlier, box, *_items(after, len(before))], len(earlier), marked=True)
    return answer._replace(withdrawn=answer.withdrawn or bool(_VAGUE.search(_prose(text[: numbers.MAX_LENGTH]))))


def _stated(reply: str, position: int) -> FinalAnswer | None:
    """Return the answer in the sentence that follows a marker, or None if it has no number."""
    before, after = map(_prose, _around(reply, position))
    prose, earlier, later = before + after, _items(before), _items(after, len(before))
    start = len(prose) - len(after.lstrip(" \n:"))
    end = found.start() if (found := _SENTENCE_END.search(prose, start)) else len(prose)
    sentence = [item for item in later if item.start < end]
    whole = bool(sentence and sentence[0].start <= start and numbers.read_answer(sentence[0].text))
    # In "the answer is the sum of 3 and 4, which is 7", the first number is not the result.
    results = [i for i, item in enumerate(sentence) if item.start > start and _is_result(prose, item)]
    if not (whole or results) and (formula := _FORMULA.match(reply, position)):
        return _enclosed(reply, formula[1] or formula[2], position, formula.end())
    if not sentence:
        return None
    index = results[-1] if results and not whole else 0
    answer = _in_context(prose, earlier + later, len(earlier) + index, marked=True)
    # "The answer is not 8" announces nothing, and the reply may go on to give one.
    return None if _NEGATED.search(prose, start, sentence[index].start) else answer._replace(whole=whole)


def _last_number(text: str) -> FinalAnswer | None:
    items = _items(prose := _prose(text))
    if not items:
        return None
    index = len(items) - 1
    # In "7, not 8" and "3 with a remainder of 0", the last number only comments on the one before it.
    if index and (
        re.fullmatch(r"(?: \w++)?(?:,| and| but|, and) not | ?\(not ", _gap(prose, items, index))
        or _REMAINDER.fullmatch(_gap(prose, items, index))
    ):
        index -= 1
    return _in_context(prose, items, index, marked=False)


def _is_result(prose: str, item: _Item) -> bool:
    return "=" in item.text or bool(_RESULT_WORD.search(prose, max(0, item.start - 30), item.start))


def _gap(prose: str, items: list[_Item], index: int) -> str:
    """Return the text between an item and the one before it."""
    return prose[items[index - 1].end : items[index].start]


def _in_context(prose: str, items: list[_Item], index: int, *, marked: bool) -> FinalAnswer:
    """Return the item at `index` as the answer, with what the text around it says about it."""
    item = items[index]
    before = prose[max(0, item.start - 80) : item.start]
    has_remainder = items[index + 1 :] and _REMAINDER.fullmatch(_gap(prose, items, index + 1))
    withdrawn = (
        _NEGATED.search(re.sub(r"\b[a-zA-Z] ?= ?$", "", before))
        or (not item.boxed and _BOUNDED.search(before) and not _DEMAND.search(before))
        or _QUALIFIED.match(prose, item.end)
        or (has_remainder and items[index + 1].text != "0")
        or (not item.boxed and _is_in_mixed_units(prose, items, index))
    )
    first = last = index
    while first and _are_listed(prose, items, first, marked):
        first -= 1
    while last + 1 < len(items) and _are_listed(prose, items, last + 1, marked):
        last += 1
    rivals = tuple(other.text for other in items[first : last + 1] if not _same(other.text, item.text))
    return FinalAnswer(item.text, marked, item.boxed, rivals, bool(withdrawn))


def _is_in_mixed_units(prose: str, items: list[_Item], index: int) -> bool:
    """Return whether an item is one part of a value such as "2 hours and 18 minutes"."""
    values = [_MIXED_UNITS.match(prose, item.end) for item in items[max(0, index - 1) : index + 1]]
    return any(value and value["rest"].strip("0") for value in values)


def _are_listed(prose: str, items: list[_Item], index: int, marked: bool) -> bool:
    """Return whether an item and the one before it are offered side by side, as alternatives or in a list."""
    left, right, gap = items[index - 1], items[index], _gap(prose, items, index)
    if left.boxed and right.boxed and re.fullmatch(r"\W*+or [a-zA-Z] ?= ?", gap):
        return True
    names = [item.text.rpartition("=")[0].strip() for item in (left, right) if not item.boxed]
    # A step of the working is no rival. But `x = 7` may go on as `or x = 8`, or as `or 8`.
    goes_on = len(names) == 2 and (names[0] == names[1] or (len(names[0]) == 1 and not names[1] and "\n" not in gap))
    if any(names) and not goes_on:
        return False
    words = re.findall(r"[^\W\d]++", _MARKER.sub(" ", gap).lower())
    following = re.match(r" ([^\W\d]++)", prose[right.end : right.end + 40])
    unit = following[1].lower() if following and following[1].lower() not in _HEDGE_WORDS | _FILLER_WORDS else None
    if words[:1] == [unit] or (words[1:2] == ["or"] and not unit):
        words = words[1:] if "or" in words or not words[1:] else words
        unit = None
    if not set(words) <= _HEDGE_WORDS | _FILLER_WORDS or re.search(r"[=+*/^:&]", _MARKER.sub("", gap).strip(" \n:")):
        return False
    if _is_marked(prose, left) and _is_marked(prose, right):
        # A box after an equals sign is a step of the working, which a final answer may follow.
        return bool(_HEDGE_WORDS.intersection(words)) or not prose[: left.start].rstrip().endswith("=")
    if _HEDGE_WORDS.intersection(words):
        # "And" and "to" also join the steps of a solution, as in "add 3 to \boxed{7}".
        return bool(_HEDGE_WORDS.intersection(words) - {"and", "to"}) or not (right.boxed or _MARKER.search(gap))
    if right.text.startswith("(") and not re.search(r"[^\W\d]", right.text) and not numbers.read_answer(right.text):
        return False  # This is the calculation of the answer before it, as in "18 (9 * 2)".
    if words or "." in gap or _is_marked(prose, right) or (left.boxed and "," not in gap):
        return False
    # In "after day 3, 7 eggs remain", the comma ends a clause.
    return not unit or (not marked and index > 1 and not _gap(prose, items, index - 1).strip(" ,;\n"))


def _is_marked(prose: str, item: _Item) -> bool:
    before = prose[max(0, item.start - 30) : item.start].rstrip(" \n:")
    return item.boxed or before.lower().endswith(("####", "\na", "answer", "answer is", "<answer>"))


def _same(one: str, other: str) -> bool:
    values = numbers.read_answer(other)
    return one.replace(" ", "") == other.replace(" ", "") or any(
        a.equals(b) for a in numbers.read_answer(one) for b in values
    )
