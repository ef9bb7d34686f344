"""Implements `rollstream eval`: starts a run with no training tasks, and publishes each checkpoint to it in order."""

import asyncio
import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from rollstream.cli import exits
from rollstream.cli.display.pace import Pace
from rollstream.cli.display.tracking import track
from rollstream.cli.handlers.dead import describe_briefly
from rollstream.cli.handlers.eval_plan import eval_config, find_models, step_of
from rollstream.client.evals import evaluations
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import resolve
from rollstream.config import Config, load_config
from rollstream.errors import InputError, RollstreamError, UnavailableError
from rollstream.monitoring.scores import Evaluation
from rollstream.stack.open_run import open_run
from rollstream.stack.stack import running
from rollstream.util.aio import race
from rollstream.util.logs import printable


def main(config_file: Path, arguments: Sequence[str], *, past: bool, as_json: bool) -> int:
    """Run the command, and return its exit status. `arguments` are at most one model or folder, and any overrides."""
    models = [argument for argument in arguments if "=" not in argument or Path(argument).is_dir()]
    if len(models) > (0 if past else 1):
        raise InputError("give one model or folder at most, and none with --past")
    config = load_config(config_file, [argument for argument in arguments if argument not in models])
    if past:
        return asyncio.run(_past(config, as_json))
    model, checkpoints = find_models(models[0]) if models else (None, [])
    return asyncio.run(_evaluate(eval_config(config, model, bool(checkpoints)), checkpoints, as_json))


async def _evaluate(config: Config, checkpoints: Sequence[Path], as_json: bool) -> int:
    assert config.eval is not None
    refused, shown = False, 0
    async with running(config) as stack:
        run = AsyncRun(stack.store, config.dir, resolve(config), AsyncExitStack())
        pace = Pace(await stack.store.ledger())

        async def score(step: int, checkpoint: Path | None) -> list[Evaluation] | RollstreamError:
            """Load a checkpoint and return all evals so far, or the error if the checkpoint cannot be loaded."""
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
            result = await race(score(step, checkpoint), stack.failed(), track(stack.store, pace))
            assert result is not None  # The other two awaitables end only by raising.
            if isinstance(result, RollstreamError):
                refused = True
                print(printable(f"error: {label}: {result}"), file=sys.stderr)
            else:
                # Checkpoints are published under their place in the list, which is not their trainer's step.
                trained = step_of(checkpoint) if checkpoint else 0
                _show([dataclasses.replace(e, step=trained, last_step=trained) for e in result[shown:]], label, as_json)
                shown = len(result)
        if dead := await stack.store.batches.dead():
            print(printable(f"First dead: {describe_briefly(dead[0])}"), file=sys.stderr)
    print(printable(f"The samples are in {config.dir}"), file=sys.stderr)
    return exits.FAILED if refused else exits.SOME_DEAD if dead else exits.DONE


async def _past(config: Config, as_json: bool) -> int:
    async with open_run(config) as run:
        found = await evaluations(config, run.store, run.history, wait=False)
    if not found:
        print(f"Run {config.name} has made no evals.", file=sys.stderr)
    _show(found, None, as_json)
    return exits.DONE


def _show(found: Sequence[Evaluation], model: str | None, as_json: bool) -> None:
    for evaluation in found:
        if as_json:
            print(json.dumps(({"model": model} if model else {}) | dataclasses.asdict(evaluation)), flush=True)
        else:
            lines = [f"{model}: {evaluation.heading()}" if model else evaluation.heading()]
            lines += [f"  {name:<10}{score}" for name, score in evaluation.scores.items()]
            print(printable("\n".join(lines)), flush=True)
