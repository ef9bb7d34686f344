"""The commands with their arguments and flags, from `--help`, and the exit statuses of those that need no run."""

import re

from tests.compat import cli
from tests.compat.surface.compare import REQUIRED
from tests.support.command import write_config


def describe(*command):
    text = cli.output(*command, "--help")
    if names := [entry.split()[0] for entry in _entries(text, "Commands")]:
        return {key: value for name in names for key, value in describe(*command, name).items()}
    return {" ".join(command): _arguments(text) | _flags(text)}


def exit_statuses(folder):
    config = write_config(folder)
    cases = {
        "done": ["init", folder / "new"],
        "the run is not up": ["join", config, "--timeout", 0],
        "an unknown command": ["no-such-command"],
        "an unknown flag": ["status", config, "--no-such-flag"],
        "an unknown config key": ["run", config, "no_such_key=1"],
        "a missing config": ["run", folder / "absent.yaml"],
        "a missing task file": ["tasks", folder / "absent.jsonl"],
        "a run that was never started": ["status", config],
    }
    return {case: cli.attempt(*words).status for case, words in cases.items()}


def _entries(text, heading):
    """The entries under a heading, each on one line."""
    section = re.search(rf"(?m)^{heading}:\n((?:  .*\n)+)", text)
    return (
        [re.sub(r"\n\s+", " ", entry) for entry in re.findall(r"  (\S.*(?:\n   .*)*)", section[1])] if section else []
    )


def _arguments(text):
    facts = {}
    for position, entry in enumerate(_entries(text, "Arguments"), 1):
        # Only the name: the help also shows each argument's type, which may be widened.
        facts[position] = re.sub(r"[\[\]]", "", re.split(r"  | <", entry)[0]).upper()
        facts[facts[position]] = _default(entry)
    return facts


def _flags(text):
    facts = {}
    for entry in _entries(text, "Options"):
        words = re.split(r"[ ,/]+", entry.partition("  ")[0])
        takes_value = any(not word.startswith("-") for word in words)
        for flag in (word for word in words if word.startswith("-") and word != "--help"):
            facts[flag] = _default(entry) if takes_value else "a switch"
    return facts


def _default(entry):
    if re.search(r"[\[ ]required\]$", entry):
        return REQUIRED
    default = re.search(r"\[default: ([^;\]]*)", entry)
    return f"default {default[1]}" if default else "optional"
