"""`eval`: a run of its own, with no training tasks, that is given each checkpoint in turn as a new version."""

import asyncio
import dataclasses
import json
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NoReturn

from rollstream.cli.progress import Pace, progress
from rollstream.client.evals import evaluations
from rollstream.client.run import AsyncRun
from rollstream.config import Config, load_config
from rollstream.config.address import resolve
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError, RollstreamError, UnavailableError
from rollstream.logs import printable
from rollstream.metrics.scores import Evaluation
from rollstream.metrics.status import status
from rollstream.metrics.words import one_line
from rollstream.producers.formats.sources import natural
from rollstream.stack.stack import Stack, running
from rollstream.stack.visit import visit
from rollstream.tasking import race

_FAILED, _SOME_DEAD = 1, 3


def main(config_file: Path, words: Sequence[str], *, past: bool, as_json: bool) -> int:
    models = [word for word in words if "=" not in word or Path(word).is_dir()]
    if len(models) > (0 if past else 1):
        raise InputError("give one model or folder at most, and none with --past")
    config = load_config(config_file, [word for word in words if word not in models])
    if past:
        return asyncio.run(_past(config, as_json))
    model, checkpoints = _targets(models[0]) if models else (None, [])
    return asyncio.run(_evaluate(_own_run(config, model, bool(checkpoints)), checkpoints, as_json))


def _targets(given: str) -> tuple[str | None, list[Path]]:
    """A model to load in place of the config's, or else checkpoints of the config's."""
    folder = Path(given).expanduser()
    if not folder.is_dir():
        if folder.exists() or given.startswith((".", "/", "~")):
            raise InputError(f"{given} is not a folder")
        return given, []
    found = {file.parent for file in folder.rglob("*.safetensors")}
    if not found:
        raise InputError(f"{given} has no checkpoint: no folder in it has .safetensors files")
    if found == {folder} and (folder / "config.json").exists() and any(folder.glob("tokenizer*")):
        return str(folder.resolve()), []
    # A trainer saves its last model in the folder itself, beside the numbered ones.
    return None, sorted(found, key=lambda checkpoint: (checkpoint == folder, natural(checkpoint)))


def _own_run(config: Config, model: str | None, has_checkpoints: bool) -> Config:
    if not (sources := config.eval.tasks if config.eval else config.sources):
        raise InputError("nothing to score: the config has no `eval` and no `tasks` (try eval.tasks=FILE)")
    raw, stamp = config.model_dump(), f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    plan: dict[str, Any] = raw["eval"] or {"at_start": True}
    plan["tasks"] = [source.model_dump(include=set(SourceConfig.model_fields)) for source in sources]
    plan |= {"every": 1, "at_start": plan["at_start"] or not has_checkpoints, "at_end": False}
    raw |= {"name": f"{config.name[:70]}-eval-{stamp}", "dir": config.dir / "evals" / stamp, "eval": plan}
    raw |= {"tasks": [], "stages": [], "steps": None, "training": None}
    raw["engine"] |= {"model": model or config.engine.model, "colocate": False}
    if config.ray == "local":  # Leave no keys behind in a server that is shared.
        raw["redis"] = "embedded"
    return load_config(raw)


async def _evaluate(config: Config, checkpoints: Sequence[Path], as_json: bool) -> int:
    assert config.eval is not None
    refused, shown = False, 0
    async with running(config) as stack:
        run, pace = (
            AsyncRun(stack.store, config.dir, resolve(config), AsyncExitStack()),
            Pace(await stack.store.ledger()),
        )

        async def score(step: int, checkpoint: Path | None) -> list[Evaluation] | RollstreamError:
            try:
                if checkpoint:
                    await run.publish_weights(checkpoint, step=step)
            except UnavailableError:
                raise
            except RollstreamError as error:
                return error
            return await run.evaluations()

        for step, checkpoint in enumerate([None] * config.eval.at_start + [*checkpoints]):
            label = str(checkpoint or config.engine.model or config.engine.kind)
            result = await race(score(step, checkpoint), _watch(stack, pace))
            if isinstance(result, RollstreamError):
                refused = True
                print(printable(f"error: {label}: {result}"), file=sys.stderr)
            else:
                _show(result[shown:], label, as_json)
                shown = len(result)
        if dead := await stack.store.batches.dead():
            print(printable(f"First dead: task {dead[0].task_id!r}: {one_line(dead[0].reason)}"), file=sys.stderr)
    print(printable(f"The samples are in {config.dir}"), file=sys.stderr)
    return _FAILED if refused else _SOME_DEAD if dead else 0


async def _watch(stack: Stack, pace: Pace) -> NoReturn:
    with progress(pace) as show:
        while True:
            stack.supervisor.check()
            if (account := await status(stack.store))["error"]:
                raise RollstreamError(account["error"])
            pace.update(account)
            show(account)
            await asyncio.sleep(0.5)


async def _past(config: Config, as_json: bool) -> int:
    async with visit(config) as run:
        found = await evaluations(config, run.store, run.history, wait=False)
    if not found:
        print(f"Run {config.name} has made no evals.", file=sys.stderr)
    _show(found, None, as_json)
    return 0


def _show(found: Sequence[Evaluation], model: str | None, as_json: bool) -> None:
    for evaluation in found:
        if as_json:
            print(json.dumps(({"model": model} if model else {}) | dataclasses.asdict(evaluation)), flush=True)
        else:
            lines = [f"{model}: {evaluation.heading()}" if model else evaluation.heading()]
            lines += [f"  {name:<10}{score}" for name, score in evaluation.scores.items()]
            print(printable("\n".join(lines)), flush=True)
