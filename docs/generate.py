"""Writes api.md, cli.md and config.md from the code. Run it with `make docs`."""

from pathlib import Path

from generators.api import api_page
from generators.cli import cli_page
from generators.config import config_page

PAGES = {"api.md": api_page, "cli.md": cli_page, "config.md": config_page}


def page(name: str) -> str:
    """Return the text of one of the `PAGES`."""
    return "\n\n".join(paragraph.strip() for paragraph in PAGES[name]()) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        Path(__file__).with_name(name).write_text(page(name), "utf-8")
