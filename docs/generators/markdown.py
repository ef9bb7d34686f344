"""The pieces of Markdown that the generated pages share."""

from collections.abc import Iterable

NOTICE = "<!-- Written by `make docs` from the code. Edit the docstrings there, not this page. -->"


def link(heading: str) -> str:
    """Return a link to a heading of the same page."""
    return f"[`{heading}`](#{heading.replace('.', '').replace(' ', '-').lower()})"


def flat(text: str) -> str:
    """Join text into one line."""
    return " ".join(text.split())


def table(headings: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(flat(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])
