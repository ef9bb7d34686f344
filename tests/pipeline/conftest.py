import textwrap

import pytest

from rollstream.pipeline import worker


@pytest.fixture
def user_code(tmp_path):
    """Writes `mine.py` beside the config. In it, `HERE` is that folder, and `calls(name)` counts across processes."""

    def write(source):
        head = f"""
            import asyncio, os, pathlib, signal, sys, time
            HERE = pathlib.Path({str(tmp_path)!r})
            def calls(name):
                with open(HERE / name, "a") as file:
                    file.write("x")
                return (HERE / name).stat().st_size
        """
        (tmp_path / "mine.py").write_text(textwrap.dedent(head) + textwrap.dedent(source))

    return write


@pytest.fixture
def impatient(monkeypatch):
    """A worker's loss is noticed sooner."""
    monkeypatch.setattr(worker, "ABANDONED_AFTER", 0.2)
