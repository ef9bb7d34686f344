"""The executor holds the config's workflows, tools and rewards, loaded: all that it takes to run one sample."""

import asyncio
from collections.abc import Mapping
from itertools import repeat
from typing import Any

from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.config.root import workflows_of
from rollstream.engines.client import EngineClient
from rollstream.engines.models import with_overrides
from rollstream.episodes.grader import Graders
from rollstream.episodes.journal.steps import require_scope
from rollstream.episodes.sampler import AttemptContext
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.images import processor_spec
from rollstream.runners.adapters import Adapter, InstancePool, adapt
from rollstream.runners.agent_session import outside
from rollstream.runners.cleanup import CleanupTracker, load_hooks
from rollstream.store import Store
from rollstream.store.episodes.agent_sessions import NAMED_GROUP_PREFIX, AgentSessions
from rollstream.util.aio import race
from rollstream.util.loading import load, suggest
from rollstream.wire import Experience, Sampling, Task
from rollstream.wire.experience import peek_messages
from rollstream.wire.leases import Lease
from rollstream.workflows.configured_tools import ConfiguredTools
from rollstream.workflows.context import Context

BUILT_IN = {
    "chat": "rollstream.workflows.built_in:chat",
    "tools": "rollstream.workflows.built_in:tools",
    "outside": "rollstream.runners.agent_session:outside",
    "env": "rollstream.integrations.environments.workflow:for_config",
}


class Executor:
    """Runs samples with the user's code, on a runner or for `rollstream debug`."""

    def __init__(self, config: Config, store: Store | None = None, runner: ActorId | None = None) -> None:
        """Import the user's code, or raise InputError. Only a runner passes `store` and its own id."""
        specs = workflows_of(config)
        if not specs:
            raise InputError("the config lists no workflow")
        self._adapters = {name: adapt(spec, load_workflow(config, spec)) for name, spec in specs.items()}
        self._built_in = {name for name, spec in specs.items() if spec in BUILT_IN}
        self._outside_adapter = adapt("outside", outside)
        self._tools = ConfiguredTools(config)
        self.tool_schemas = self._tools.schemas
        if "tools" in specs.values() and not self.tool_schemas:
            raise InputError("the `tools` workflow needs functions under the config's `tools`, or `mcp_servers`")
        self._graders = Graders(config)
        self._sampling = Sampling(**config.sampling.model_dump())
        self._processor = processor_spec(config.engine)
        self._sessions = AgentSessions(store.client) if store else None
        self.hooks = hooks = load_hooks(config)
        self._cleanups = (
            CleanupTracker(hooks, config.scheduler.timeout, store, runner) if any(hooks) and store and runner else None
        )
        if runner:
            require_scope()
        self.concurrency = config.concurrency

    def attempt_context(
        self, task: Task, models: Mapping[str, EngineClient], lease: Lease | None = None
    ) -> AttemptContext:
        """Return what the samples of one attempt at this task share."""
        sampling = with_overrides(self._sampling, task.sampling)
        return AttemptContext(
            models, sampling, self._tools.functions, lease, self._sessions, task.tools, task.chat_template_kwargs
        )

    def never_mutates(self, task: Task) -> bool:
        """Return whether the task's workflow is known not to change the task, so that samples can share it."""
        return (task.workflow or next(iter(self._adapters))) in self._built_in

    async def run_background_tasks(self) -> None:
        """Follow agent sessions and adopt orphaned clean-ups, for as long as the runner lives."""
        assert self._sessions is not None
        await race(self._sessions.follow(), *([self._cleanups.run()] if self._cleanups else []))

    async def close(self) -> None:
        await asyncio.gather(
            *(adapter.close() for adapter in self._adapters.values() if isinstance(adapter, InstancePool))
        )
        if self._tools.servers:
            await self._tools.servers.close()

    async def run(self, task: Task, ctx: Context) -> list[Experience]:
        """Run one sample: its workflow, then any inline reward, then any clean-up hook."""
        try:
            if (lease := ctx._attempt.lease) and lease.attempt > 1:
                await ctx._journal.open()
            if not self._cleanups:
                return await self._run(task, ctx)
            async with self._cleanups.track(ctx):
                return await self._run(task, ctx)
        finally:
            ctx._bridge.close()  # A thread that the workflow left behind must not go on generating.

    async def _run(self, task: Task, ctx: Context) -> list[Experience]:
        name, adapter = self._choose(task, ctx._attempt.lease)
        grader = self._graders.of(task)
        prompt = task.messages if name in self._built_in else list(map(dict, task.messages))
        if servers := self._tools.servers:
            async with servers.episode(ctx) as served:
                ctx._tools = self._tools.functions | served
                result = await adapter(task, ctx, task.workflow_args)
        else:
            result = await adapter(task, ctx, task.workflow_args)
        experiences = list(result) if isinstance(result, list | tuple) else [result]
        if not experiences or not all(map(isinstance, experiences, repeat(Experience))):
            raise PermanentError(f"workflow {name!r} returned {result!r:.80}, not an experience or a list of them")
        for turn, experience in enumerate(experiences):
            experience.sample, experience.turn, experience.seed = ctx.sample, turn, ctx.seed
            if experience.media and not experience.processor:
                experience.processor = self._processor
            if grader and experience.reward is None and "reward_from" not in experience.info:
                await grader.grade(experience, task, ctx.models if grader.needs_models else None)
            # Messages that are only the prompt and the response are not stored, since they follow from those.
            if (messages := peek_messages(experience)) and messages == [*prompt, _reply(experience)]:
                experience.messages = []
        if ctx._journal.loaded or ctx._journal.resumed:
            counts = {f"{name}:sum": float(count) for name, count in (await ctx._journal.finish()).items() if count}
            experiences[-1].metrics = experiences[-1].metrics | counts
        return experiences

    def _choose(self, task: Task, lease: Lease | None) -> tuple[str, Adapter]:
        """Return the name and adapter of a task's workflow. A named group may use `outside` even if it is unlisted."""
        name = next(iter(self._adapters)) if task.workflow is None else task.workflow
        if name == "outside" and lease and lease.batch.startswith(NAMED_GROUP_PREFIX):
            return name, self._outside_adapter
        if name not in self._adapters:
            raise PermanentError(f"the config lists no workflow {name!r}: {suggest(name, self._adapters)}")
        return name, self._adapters[name]


def load_workflow(config: Config, spec: str) -> Any:
    """Import a workflow. `env` is made from the config, which names its environments. Raises InputError."""
    code = load("workflow", spec, BUILT_IN, config.base)
    return code(config) if spec == "env" else code


def _reply(experience: Experience) -> dict[str, str]:
    return {"role": "assistant", "content": experience.response}
