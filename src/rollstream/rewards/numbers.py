"""Reads a short piece of plain text or LaTeX as one exact number, or as none. It never picks a number out of more."""

import re
from fractions import Fraction
from typing import NamedTuple

MAX_LENGTH = 1000
"""The most characters in an answer. A longer one is no number."""

CURRENCY = r"(?:US|[ACR])?\\?\$|[€£¥₹]"
DIGITS = (
    r"(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)(?:\.\d++)?"
    r"|[1-9]\d{0,2}(?:\.\d{3})++,\d++"
    r"|[1-9]\d{0,2}(?: \d{3})++(?!\d)(?:[.,]\d++)?"
    r"|\d++(?:\.\d++|,\d++)?(?:[eE][-+]?\d{1,3}(?!\d))?"
    r"|\.\d++)"
)
"""A pattern for an unsigned decimal, with any usual separators."""

UNITS = "[cdkmn]m|[km]g|m[lL]|ms|mph|kph|kWh?|k?cal|k?Hz|[KMGT]B|ft|in|yds?|mi|lbs?|oz|hrs?|mins?|secs?|st|nd|rd|th"
"""A pattern for the units that may touch their number. Any other letters there are variables, as in `2ab`."""

NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8, "億": 10**8}
VALUE_WORDS = (
    f"{'|'.join(_SCALES)}|squared|cubed|factorial|pi|sqrt|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred)ths"
    "|percent(?:age)?|per cent|pct"
)
"""A pattern for the words that change the value of the number before them, and so are no units."""

_UNSPACED = r"[\u0e01-\u0e4e\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
"""A pattern for the letters of Thai, Japanese, Chinese and Korean, whose words touch a number and are no variables."""

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r" ?\{, ?\}|,\\! ?", ","),
        (r"(?<=\d)(?:\\[, ;]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:left|right|displaystyle|q?quad)(?![a-zA-Z])|(?<!\\)\\[,;:! ]|~(?!\d)|[\u00a0\u2009\u202f]", " "),
        (r"\\[cdt]frac", r"\\frac"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"\\%|\uff05", "%"),
        (r"\u3002", ". "),
        (r"[\uff0c\u3001]", ", "),
        (r"(?<=\d) ?([万亿億])", r" \1 "),
        (rf"(?<={_UNSPACED})(?=[-\d\\$])|(?<=\d)(?={_UNSPACED})", " "),
        (r"(?<=\d)!(?= ?(?:\$|\\[)\]]))", " factorial"),  # Without its delimiter, `$7!$` would be an exclamation.
        (r"[\u2212\u2013]", "-"),
        (r"\\approx(?![a-zA-Z])", "≈"),
        (r"\\(?:text[a-z]{0,6}|mbox|math(?:rm|bf|it)|bf|boldsymbol)\{([-\d.,/ %$\\]*+)\}", r"\1"),
        (r"(?<!\d)\*\*|\*\*(?!\d)|`", ""),
        (rf"{CURRENCY}|\\[()\[\]]", ""),
        (r"[ \t\r]++", " "),
    ]
]
_TEXT = re.compile(r"\\(?:text[a-z]{0,6}|mbox|mathrm|operatorname) ?\{([^{}]*+)\}")
_NUMBER = re.compile(
    rf"""(?:(?:about|approximately|exactly|USD|EUR|Rs\.?)\ |~)?(?P<sign>[-+]?)\ ?(?:
        (?:(?P<whole>\d++)\ ?)?\\frac\ ?(?:\{{\ ?(?P<top>-?{DIGITS})\ ?\}}|(?P<top_digit>\d))
            \ ?(?:\{{\ ?(?P<bottom>-?{DIGITS})\ ?\}}|(?P<bottom_digit>\d))
        | (?:(?P<plain_whole>\d++)\ )?(?P<plain_top>{DIGITS})\ ?/\ ?(?P<plain_bottom>{DIGITS})
        | (?P<decimal>{DIGITS})
            (?:\ ?(?:\\times|\\cdot|[x*\u00d7])\ ?10\^(?:\{{(?P<power>[-+]?\d{{1,3}})\}}|(?P<bare_power>-?\d{{1,3}})))?
    )""".replace("(?: \\d", "(?:\\ \\d"),
    re.VERBOSE | re.ASCII,
)
_UNIT = re.compile(
    rf"(?:(?:°[CF]?|¢|{UNITS}| (?![a-z](?!\w))(?=\w)| [ghlms])|$)"
    r"(?:[^\W\d_]++|(?<=[^\W\d]) ?\^(?:-?[123]|\{-?[123]\})|[ .'/-])*+"
)
_OPTION_LABEL = re.compile(r"^\([A-E]\) ?")
_PERCENT = re.compile(r" ?(?:%|(?:percent(?:age)?|per cent|pct)\b)")
_SCALE = re.compile(rf" ({'|'.join(_SCALES)})\b")
_NO_UNIT = re.compile(
    rf"(?i)\b(?:{VALUE_WORDS}|{NUMBER_WORDS}|or|and|not|maybe|perhaps|plus|minus|least|most|wrong|incorrect)\b"
)
_NAME = re.compile(r"(?:\\?[^\W\d_]++(?:_\w|_\{\w++\})?(?:\([\w, ]*+\))?|[| '])++")
_INDEX = re.compile(r"_\w|_\{\w++\}|\([\w, ]*+\)|\\[a-zA-Z]++")
_RELATION = re.compile(r"[<>≠≤≥;]|!=|, |\\(?:[lg]eq?|neq?|[lg]t|in|not)(?![a-zA-Z])|\b(?:or|and|not)\b")


class Number(NamedTuple):
    """A number as it was written."""

    value: Fraction
    percent: bool = False

    def equals(self, other: "Number", tolerance: Fraction = Fraction(0)) -> bool:
        """Return whether two numbers agree. Beside a plain number, 25% agrees with both 25 and 0.25."""
        if abs(self.value - other.value) <= tolerance:
            return True
        share, plain = (self, other) if self.percent else (other, self)
        return self.percent != other.percent and share.value / 100 == plain.value


def normalize(text: str) -> str:
    """Remove what is only typesetting: math delimiters, spacing commands, emphasis and currency signs."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def unwrap_text(text: str) -> str:
    r"""Replace each `\text{...}` with its words."""
    return _TEXT.sub(lambda match: f" {match[1].strip()} ", text).replace("  ", " ")


def read_reference(text: str) -> Number | None:
    """Return the number that a reference states, such as `x = 5 cm`, or None if that would be a guess."""
    *names, value = _sides(text)
    if len(names) > 1 or not all(_NAME.fullmatch(name) or _is_arithmetic(name) for name in names):
        return None
    return _read(value, is_reply=False)


def read_answer(text: str) -> list[Number]:
    """Return the number that an answer states, which may end a calculation, or [] if it is anything else.

    `70/9 ≈ 7.78` states one number in two ways, and both are returned.
    """
    if is_unsolved(text):
        return []
    sides = _sides(text)
    exact, _, rounded = sides[-1].partition("≈")
    numbers = [number for side in (exact, rounded) if (number := _read(side, is_reply=True))]
    if len(numbers) == 2 and abs(numbers[0].value - numbers[1].value) > abs(numbers[0].value) / 20:
        return numbers[:1]
    if not numbers and len(sides) == 2 and _is_arithmetic(exact) and (result := _read(sides[0], is_reply=True)):
        return [result]  # The result comes before its calculation, as in `18 = 9 * 2`.
    return numbers


def is_unsolved(text: str) -> bool:
    """Return whether a text is an equation that is still to be solved, as `2x = 14` and `x^2 = 7` are."""
    if text.count("=") != 1:
        return False
    left = _INDEX.sub("", _sides(text)[0])
    return bool(re.search(r"\d", left) and re.search(r"(?<![a-zA-Z])[a-z](?![a-zA-Z])", left.replace(" x ", " ")))


def _sides(text: str) -> list[str]:
    """Split an equation at its equals signs. An inequality or a list of equations gives one empty side."""
    text = " ".join(unwrap_text(normalize(text)).split()) if len(text) <= MAX_LENGTH else ""
    sides = [side.strip() for side in text.split("=")]
    related = _RELATION.search(text.rpartition("=")[0] + "=" if sides[1:] else text.rpartition("≈")[0])
    return [""] if related or any(re.search(r",[^\d)]", side) for side in sides[:-1]) else sides


def _is_arithmetic(text: str) -> bool:
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\d]", re.sub(r"\\[a-zA-Z]++| x ", "", text))


def _read(text: str, *, is_reply: bool) -> Number | None:
    text, decimal_comma = text.strip().removesuffix(".").strip(), is_reply
    if is_reply:
        text = _OPTION_LABEL.sub("", text)
    if text[:1] + text[-1:] in ("()", "{}"):
        text = text[1:-1].strip()
        decimal_comma = False  # `(2,5)` is a pair.
    if not (match := _NUMBER.match(text)):
        return None
    try:
        value = _value(match, decimal_comma)
    except (ValueError, ZeroDivisionError):
        return None
    rest = text[match.end() :]
    if scale := _SCALE.match(rest):
        value, rest = value * _SCALES[scale[1]], rest[scale.end() :]
    if percent := _PERCENT.match(rest):
        rest = rest[percent.end() :]
    if is_reply and re.match(r"[ghlLms]\b|m[²³]", rest):
        rest = f" {rest}"  # In a reference, `2m` may be algebra.
    is_unit = _UNIT.fullmatch(rest.replace(" °", "°")) and not _NO_UNIT.search(rest)
    return Number(value, bool(percent)) if is_unit else None


def _value(match: re.Match[str], decimal_comma: bool) -> Fraction:
    top = match["top"] or match["top_digit"] or match["plain_top"] or match["decimal"]
    bottom = match["bottom"] or match["bottom_digit"] or match["plain_bottom"] or "1"
    value = _decimal(top, decimal_comma) / _decimal(bottom, decimal_comma)
    if whole := match["whole"] or match["plain_whole"]:
        if not 0 < value < 1:
            raise ValueError("this is a product, not a mixed number")
        value += int(whole)
    value *= Fraction(10) ** int(match["power"] or match["bare_power"] or 0)
    return -value if match["sign"] == "-" else value


def _decimal(digits: str, decimal_comma: bool) -> Fraction:
    """Return the value of a match of `DIGITS`. Raises ValueError for a lone comma, unless that is allowed."""
    digits = digits.replace(" ", "") if "," not in digits else digits
    if "," not in digits or re.fullmatch(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?", digits):
        return Fraction(digits.replace(",", ""))
    if not decimal_comma and not re.search(r"[. ]", digits):
        raise ValueError("the comma may be a decimal point, or separate a list")
    return Fraction(digits.replace(".", "").replace(" ", "").replace(",", "."))
