"""Fixtures for the pipeline tests: a file of user code, and a faster takeover between workers."""

import textwrap

import pytest

from rollstream.pipeline import worker


@pytest.fixture
def user_code(tmp_path):
    """Return a function that writes `mine.py` beside the config.

    In that file, `HERE` is its folder, and `calls(name)` counts calls across processes.
    """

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
def fast_takeover(monkeypatch):
    """Make workers notice the loss of another worker sooner."""
    monkeypatch.setattr(worker, "ABANDONED_AFTER", 0.2)
