"""The `rollstream` command, run as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

COMMAND = [sys.executable, "-P", "-m", "rollstream"]
SHARED = Path(__file__).resolve().parents[3] / "shared"
"""The folder of data beside the checkout, which some tests use if it exists."""


def rollstream(*words, expect=0, **options):
    """Run the command to its end, and assert that its exit status is `expect`."""
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=550, **options)
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def in_background(*words, log):
    with open(log, "ab") as output:
        return subprocess.Popen([*COMMAND, *map(str, words)], stdout=output, stderr=output, start_new_session=True)


def write_config(folder, **settings):
    """Write `run.yaml`, by default with one runner and the `sim` engine, and return its path."""
    path = folder / "run.yaml"
    path.write_text(yaml.safe_dump({"engine": {"kind": "sim"}, "runners": {"count": 1}} | settings))
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]
