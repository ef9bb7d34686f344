"""Implements `rollstream fork`: writes the new config and its run's folder, and says what the fork starts with."""

import asyncio
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollstream.config import Config, load_config
from rollstream.config.derive import derive
from rollstream.errors import InputError
from rollstream.producers.curriculum.rewinding import SetProgress
from rollstream.stack.fork import Fork, fork, parent_in
from rollstream.store.recovery.resume import EARLIER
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
    is_set_aside = parent.dir.parent.name == EARLIER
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
    for change in made.changes:
        yield f"  changed: {change}"
    if child.stages:
        yield f"  stage: {made.stage + 1} of {len(child.stages)} {child.stages[made.stage].name}".rstrip()
    for one in made.sets:
        yield f"  task set {one.name}: {'; '.join(_progress(one))}"
    if made.submitted is not None:
        used = counted(made.submitted, "used task")
        yield f"  batches: submit them again. The {used} are skipped only under the same batch and task ids"
    if made.weights_step is None:
        yield f"  weights: nothing is generated until the trainer publishes those of step {step}"
    else:
        yield (
            f"  weights: the parent's of step {made.weights_step}"
            if made.weights_step
            else "  weights: the model's own"
        )
    if made.trained is not None and made.trained < step:
        yield f"  warning: the parent's trainer has only reached step {made.trained}, yet the later ones count as used"
    command = f"rollstream {'up' if child.training or not child.plan else 'run'} {shlex.quote(str(target))}"
    trainer = f", and the trainer from its checkpoint of step {step}" if child.training and step else ""
    yield f"Start it with `{command}`{trainer}."


def _progress(one: SetProgress) -> Iterator[str]:
    yield f"{one.used:,} of {counted(one.rows, 'task')} used in epoch {one.epoch + 1}"
    if one.edited:
        yield f"{one.edited:,} matched only by id or prompt"
    if one.unmatched:
        yield f"{counted(one.unmatched, 'used task')} not found in it, so any edited one counts as new"
    if one.is_finished:
        yield "nothing is left to run without more `epochs`"
