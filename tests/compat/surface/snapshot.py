"""The snapshot of the public surface: its sections, and its file."""

import yaml

from tests.compat.surface import commands, config_keys, debug_run, live_run, python_api

WITHOUT_A_STACK = {
    "Python API": lambda _: python_api.describe(),
    "objects handed to a workflow": debug_run.workflow_objects,
    "config keys": lambda _: config_keys.describe(),
    "config sections": lambda _: config_keys.section_classes(),
    "engine.args": debug_run.engine_arguments,
    "built-in rewards": debug_run.rewards,
    "commands": lambda _: commands.describe(),
    "exit statuses": commands.exit_statuses,
}
"""Each takes an empty folder. The other sections come from `live_run`, but for `CONFIG_VALUES`."""

CONFIG_VALUES = "config values"

_HEADING = "# The public surface of one release, written by tests/compat/record.py. Never edit it.\n"


def write(path, scratch, ray_address):
    sections = {}
    for number, (name, describe) in enumerate(WITHOUT_A_STACK.items()):
        (folder := scratch / str(number)).mkdir(parents=True)
        sections[name] = describe(folder)
    sections[CONFIG_VALUES] = config_keys.accepted_values()
    sections |= live_run.describe(scratch / "live", ray_address)
    path.write_text(_HEADING + yaml.safe_dump(sections, sort_keys=False, default_flow_style=None, width=110))


def read(path):
    return yaml.safe_load(path.read_text())
