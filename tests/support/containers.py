"""Helpers for tests on a real Docker engine. BASE_IMAGE, REDIS_IMAGE and WHEELS are as in docker/compose.yaml."""

import os
import secrets
import socket
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from rollstream.engines.sim import expected
from tests.support.missing import missing

DOCKER = Path(__file__).resolve().parents[2] / "docker"
REDIS_IMAGE = os.environ.get("REDIS_IMAGE", "redis:7.4")
SECRETS = ("REDIS_PASSWORD", "RAY_AUTH_TOKEN", "ROLLSTREAM_GATEWAY_KEY")
TIMEOUT = 400
"""The seconds that a test waits for a container, which allows for a busy machine."""


def docker(*words, expect=0, **options):
    done = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == expect, f"docker {words}: exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


@cache
def _engine_problem():
    try:
        done = subprocess.run(["docker", "info"], capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        return "docker is not installed"
    return done.stderr.strip()[-200:] if done.returncode else None


def need_engine():
    if (problem := _engine_problem()) is not None:
        missing(f"no Docker engine: {problem}")


def new_secrets():
    return {name: secrets.token_hex(16) for name in SECRETS}


@cache
def image():
    """Build the image once, as a user's `docker compose up` would, and return its name."""
    need_engine()
    environment = os.environ | new_secrets() | {"IMAGE": "rollstream:test"}
    docker("compose", "-f", DOCKER / "compose.yaml", "build", env=environment)
    return "rollstream:test"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def readable(folder):
    """Make a folder readable by everyone, since containers run as another user."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


def assert_each_once_and_intact(groups, task_ids, n):
    assert sorted(group.task_id for group in groups) == sorted(task_ids)
    for group in groups:
        assert [experience.sample for experience in group.experiences] == list(range(n))
        for experience in group.experiences:
            ids, logprobs = expected(experience.prompt_ids, experience.seed, 8)
            assert np.array_equal(experience.response_ids, ids) and np.array_equal(experience.logprobs, logprobs)
