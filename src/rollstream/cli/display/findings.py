"""Prints what `rollstream check` found, under a heading for each thing that was checked."""

import sys
import textwrap
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from rollstream.check.findings import Finding
from rollstream.util.formatting import counted
from rollstream.util.logs import for_stdout

_LABELS = {
    "ok": ("ok", "green"),
    "not_checked": ("not checked", "dim"),
    "warning": ("warning", "bold yellow"),
    "error": ("error", "bold red"),
}
_INDENT = 15
_MAX_WIDTH = 120
_PROMPT_CHARACTERS = 3000
"""The most characters of a prompt that are shown. `--json` has all of it."""


def print_findings(findings: Sequence[Finding]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    # Only a terminal gets wrapped lines, so that a log can be searched for a sentence.
    width = max(min(console.width, _MAX_WIDTH) - _INDENT, 40) if console.is_terminal else sys.maxsize
    for subject in dict.fromkeys(finding.subject for finding in findings):
        console.print(_text(subject[0].upper() + subject[1:], "bold"))
        for finding in sorted((f for f in findings if f.subject == subject), key=lambda f: f.is_problem):
            label, colour = _LABELS[finding.status]
            margin = _text(f"  {label}".ljust(_INDENT), colour)
            for line in _lines(finding, width):
                console.print(margin + line)
                margin = Text(" " * _INDENT)
        console.print()
    console.print(_verdict(findings))


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((for_stdout(text), style))


def _lines(finding: Finding, width: int) -> Iterator[Text]:
    yield from _wrapped("", finding.message, width)
    if finding.kind == "prompt":
        yield from (_text("| ", "dim") + _text(line, "cyan") for line in _prompt_lines(finding.example or "", width))
        return
    if finding.example:
        name = "" if finding.task == str(finding.row) else f" (task {finding.task!r})"
        yield from _wrapped(f"Row {finding.row}{name}: ", finding.example, width)
    if finding.remedy:
        yield from _wrapped("Remedy: ", finding.remedy, width)


def _wrapped(label: str, text: str, width: int) -> Iterator[Text]:
    for index, line in enumerate(textwrap.wrap(label + text, width, break_on_hyphens=False)):
        start = 0 if index else len(label)
        yield _text(line[:start], "dim") + _text(line[start:])


def _prompt_lines(prompt: str, width: int) -> Iterator[str]:
    if (excess := len(prompt) - _PROMPT_CHARACTERS) > 0:
        half = _PROMPT_CHARACTERS // 2
        prompt = f"{prompt[:half]}\n[... {counted(excess, 'character')} ...]\n{prompt[-half:]}"
    for line in prompt.split("\n"):
        yield from textwrap.wrap(line, width - 2, drop_whitespace=False, break_on_hyphens=False) or [""]


def _verdict(findings: Sequence[Finding]) -> Text:
    errors, warnings, unchecked = (sum(f.status == s for f in findings) for s in ("error", "warning", "not_checked"))
    counts = f" {counted(errors, 'error')}, {counted(warnings, 'warning')}"
    if unchecked:
        counts += f", {unchecked} not checked"
    return (_text("Not sound:", "bold red") if errors else _text("Sound:", "bold green")) + _text(f"{counts}.")
