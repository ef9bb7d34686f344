"""What a test does when this machine lacks a program that it needs."""

import os

import pytest


def missing(reason):
    """Skip the test, or fail it in CI, where a skip would pass for a success."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
