"""Implements `rollstream fork`: writes the new config and its run's folder, and says what the fork starts with."""

import asyncio
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollstream.config import Config, load_config
from rollstream.config.derive import derive
from rollstream.errors import InputError
from rollstream.stack.fork import Fork, fork, parent_in
from rollstream.store.recovery.resume import MOVE_PLAN
from rollstream.util.files import atomic
from rollstream.util.formatting import counted, size
from rollstream.util.logs import printable


def main(source: Path, target: Path, step: int, changes: Sequence[str], parent_folder: Path | None) -> None:
    if "=" in target.name and target.suffix not in (".yaml", ".yml"):
        raise InputError(f"name the new config before the settings: rollstream fork CONFIG NEW.yaml {target}")
    parent = load_config(source)
    if parent_folder:
        parent = parent_in(parent_folder, parent)
    # A fork of a run that was set aside must outlive the folder of such runs, which is there to be deleted.
    is_set_aside = parent.dir.parent.name == MOVE_PLAN.parts[0]
    child, text = derive(source, changes, target, parent.dir.parent.parent if is_set_aside else parent.dir)
    try:
        with atomic(target, overwrite=False) as file:
            file.write(f"# Forked from run {parent.name} after step {step}.\n{text}".encode())
    except FileExistsError:
        raise InputError(f"{target} exists already: give the fork's config a new name") from None
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    try:
        if (loaded := load_config(target)).name != child.name or loaded.dir != child.dir:
            raise InputError("ROLLSTREAM_OVERRIDES would change the fork's `name` or `dir`: unset it, and use --from")
        made = asyncio.run(fork(parent, loaded, step))
    except BaseException:
        target.unlink()
        raise
    for line in _report(parent, loaded, step, made, target):
        print(printable(line))


def _report(parent: Config, child: Config, step: int, made: Fork, target: Path) -> Iterator[str]:
    yield f"Forked {parent.name!r} after step {step} as {child.name!r}, in {child.dir}"
    yield f"  archive: {size(made.linked)} shared with the parent, {size(made.copied)} copied"
    for one in made.sets:
        line = f"  task set {one.name}: {one.used:,} of {counted(one.rows, 'task')} used in epoch {one.epoch + 1}"
        if one.unmatched:
            line += f"; {counted(one.unmatched, 'used task')} not found in it, so any edited one counts as new"
        yield line
    if child.training and made.weights_step is None:
        yield f"  weights: nothing is generated until the trainer publishes those of step {step}"
    elif child.training and made.weights_step:
        yield f"  weights: the parent's of step {made.weights_step}"
    else:
        yield "  weights: the model's own"
    command = f"rollstream {'up' if child.training or not child.plan else 'run'} {shlex.quote(str(target))}"
    trainer = f", and the trainer from its checkpoint of step {step}" if child.training and step else ""
    yield f"Start it with `{command}`{trainer}."
