"""Implements `rollstream debug`: runs one task with the real workflow, engine, reward and operators."""

import secrets
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import groupby

import numpy as np

from rollstream.cluster.devices import confine_process
from rollstream.cluster.handles import Handle
from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.cluster.local import LocalActors
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.client import EngineClient
from rollstream.engines.clock import SampleClock
from rollstream.engines.models import Models
from rollstream.engines.protocol import EngineApi
from rollstream.episodes.grader import Grader, Graders, fill_messages
from rollstream.episodes.journal.journal import Journal
from rollstream.episodes.sampler import Deadline
from rollstream.errors import InputError, RollstreamError, describe
from rollstream.pipeline.operators.chain import Chain
from rollstream.pipeline.scoring.rewards import share_rewards
from rollstream.producers.sources.reader import TaskReader
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.runners.executor import Executor
from rollstream.stack.actors import build
from rollstream.util import user_code
from rollstream.util.formatting import with_runs_counted
from rollstream.util.logs import printable
from rollstream.util.private_random import redirect_global_functions
from rollstream.util.seeds import derive
from rollstream.wire import Experience, Group, Task, decode_group, encode_group
from rollstream.wire.failure import FailureError
from rollstream.workflows.context import Context


def pick_task(config: Config, task_id: str | None, prompt: str | None, reference: str | None) -> Task:
    """Return a task made from `prompt`, or else the config's task with this id, or else the config's first task."""
    if prompt is not None:
        return Task(id="prompt", prompt=prompt, reference=reference)
    for taskset in config.tasks:
        for task in TaskReader(taskset, config):
            if task_id in (None, task.id):
                return task
    raise InputError(f"the config's files have no task {task_id!r}" if task_id else "no tasks: give --prompt")


async def run_here(config: Config, task: Task) -> None:
    """Run and score each sample of a task in this process, print its experiences, and apply the operators."""
    confine_process(config)
    if config.environment:
        redirect_global_functions()
    executor, has_gpu = Executor(config), _has_gpu(config)
    actors = LocalActors(partial(build, config, has_gpu=has_gpu))
    clients = {model: EngineClient("debug", actors, config, model) for model in config.engines}
    group = Group(batch_id="debug", task=task, experiences=[])
    try:
        chain = Chain(config, Models(clients))
        for model, client in clients.items():
            engine: Handle[EngineApi] = await actors.spawn(ActorId(ReplicaId.engine(model, 0), 1))
            try:
                await engine.remote.start()
            except Exception as error:
                raise RollstreamError(f"the {model} engine could not start: {describe(error)}") from error
            await client.use([engine.id])
        attempt, graders = executor.attempt_context(task, clients), Graders(config)
        for sample in range(task.n):
            journal = Journal(SampleClock(), secrets.token_hex(8), sample)
            context = Context(attempt, sample, derive(config.seed, "debug", task.id, sample), Deadline(), journal)
            try:
                experiences = await executor.run(deepcopy(task), context)
            finally:
                for hook, name in zip(executor.hooks, (context.attempt_id, context.episode_id), strict=True):
                    if hook:
                        await user_code.call(partial(hook, name))
            for experience in experiences:
                if experience.reward is None and "reward_from" not in experience.info and (grader := graders.of(task)):
                    fill_messages(experience, task)
                    await _score(grader, experience, task, Models(clients))
                print(printable(_format_experience(task, experience, clients[POLICY].renderer.tokenizer)))
            group.experiences += experiences
        share_rewards(group)
        print(printable(await _apply_operators(chain, group)))
    finally:
        await executor.close()
        for client in clients.values():
            client.close()
        await actors.close()


async def _score(grader: Grader, experience: Experience, task: Task, models: Models) -> None:
    """Score an experience in this process, including the parts that the pipeline or a scorer would run."""
    try:
        await grader.score(experience, task, models)
    except RollstreamError as error:
        raise RollstreamError(f"reward {grader.name!r} failed: {error}") from error


async def _apply_operators(chain: Chain, group: Group) -> str:
    """Run the operators and the advantages on a scored group, and describe what a trainer would get."""
    heading = f"task {group.task_id}, after the operators:"
    try:
        # The operators get what they would in the pipeline, where a group has been stored and its arrays are read-only.
        result = await chain.apply(decode_group(encode_group(group)))
    except FailureError as error:
        raise RollstreamError(f"the group would be dead: {error}") from error
    if isinstance(result, str):
        return f"{heading} filtered by {result}, so a trainer would not get this group"
    after = {(experience.sample, experience.turn): experience for experience in result.experiences}
    has_turns, lines = any(experience.turn for experience in group.experiences), [f"{heading} delivered"]
    for before in group.experiences:
        name = f"sample {before.sample}{f', turn {before.turn}' * has_turns}"
        lines.append(f"  {name}: {_format_change(before, after.get((before.sample, before.turn)))}")
    return "\n".join(lines)


def _format_change(before: Experience, after: Experience | None) -> str:
    """Format an experience's reward before and after the operators, its advantage, and any tokens that they masked."""
    if after is None:
        return f"reward before {_number(before.reward)}, filtered"
    parts = [f"reward before {_number(before.reward)}", f"reward after {_number(after.reward)}"]
    parts.append(f"advantage {_number(after.advantage)}")
    if (trained := int(after.action_mask.sum())) != (sampled := int(before.action_mask.sum())):
        parts.append(f"{trained} of {sampled} tokens trained")
    return ", ".join(parts)


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _has_gpu(config: Config) -> bool:
    """Return whether there is a GPU, without importing torch unless an engine's `kind: auto` depends on the answer."""
    if all(engine.kind != "auto" for engine in config.engines.values()) or not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def _format_experience(task: Task, experience: Experience, tokenizer: Tokenizer) -> str:
    """Format an experience as its reward, its spans of trained and masked tokens, and its metrics."""
    reward = "as the last turn's" if "reward_from" in experience.info else experience.reward
    lines = [f"task {task.id}, sample {experience.sample}: reward {reward}, {experience.finish_reason}"]
    trained = np.concatenate([np.zeros(experience.prompt_length, np.bool_), experience.action_mask])
    tokens, start = experience.tokens, 0
    for is_trained, run in groupby(trained):
        end = start + len(list(run))
        text = tokenizer.decode(tokens[start:end], special=True)
        text = with_runs_counted(text) if experience.media and not is_trained else text
        lines.append(f"  {'trained' if is_trained else 'masked':<8}{end - start:>5} tokens  {text!r}")
        start = end
    return "\n".join([*lines, *(f"  {name} = {value:g}" for name, value in experience.metrics.items())])
