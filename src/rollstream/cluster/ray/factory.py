"""Makes runners and engines on Ray. Ray neither restarts nor retries them: the scheduler and the leases do."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rollstream.cluster.actors import Heartbeat, Supervised
from rollstream.cluster.direct import DirectListener
from rollstream.cluster.handles import Directory
from rollstream.cluster.ids import ActorId
from rollstream.cluster.ray import code_bundle
from rollstream.cluster.ray.connection import RayActor, RayDirectory, ray
from rollstream.cluster.ray.environment import ACTOR_HOME, is_loopback
from rollstream.cluster.ray.placer import Placement, Placer, ReportWait
from rollstream.cluster.ray.signals import on_sigterm
from rollstream.config import Config
from rollstream.errors import RollstreamError, describe
from rollstream.util import logs, rotation
from rollstream.util.gpus import VISIBLE_DEVICES, visible_gpus
from rollstream.util.tuning import tune_memory

Build = Callable[[Config, ActorId, Directory, bool], Supervised]
"""A function that makes the object inside an actor. Its last argument is whether the actor has a GPU."""


class _ActorWrapper:
    """The Ray actor around a runner or an engine."""

    def __init__(
        self,
        build: Build,
        config: Config,
        run_id: str,
        actor_id: ActorId,
        gpus: float,
        bundle: code_bundle.CodeBundle,
    ) -> None:
        if home := os.environ.get(ACTOR_HOME):
            os.environ["HOME"] = home
        if not gpus:
            os.environ[VISIBLE_DEVICES] = ""  # Ray would leave it all of the node's. `cluster.env` may override this.
        config = bundle.unpack(config)
        logs.configure(str(actor_id), config.name, config.logs.format, config.logs.level)
        _log_to(config.dir / "logs" / f"{actor_id.replica}.log")
        # An actor rotates its own output, since it may be on a node where no supervisor does.
        self._rotation = rotation.periodically(lambda: rotation.rotate_own_output(config.logs.max_bytes))
        self._rotation.__enter__()
        tune_memory()
        self._target = build(config, actor_id, RayDirectory(config.name, run_id), gpus > 0)
        if gpus:
            self._target.gpus = {gpu.uuid: min(gpus, 1) for gpu in visible_gpus() or ()}
        self._listener = DirectListener(self.call)
        self._orphan_timeout = config.scheduler.orphan_timeout
        self._watchdog: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        if actor_id.replica.role == "runner":
            on_sigterm(self._leave)

    def _leave(self) -> None:
        """Have a runner save its work at once, and ask to be drained. This runs in a signal handler."""
        self._target.leaving = True
        if self._loop:
            asyncio.run_coroutine_threadsafe(self.call("drain", (), {}), self._loop)

    async def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._loop = asyncio.get_running_loop()
        self._watchdog = self._watchdog or asyncio.create_task(self._exit_when_orphaned())
        try:
            if method == "heartbeat":
                return await self._heartbeat(*args)
            if method == "endpoint":
                return await self._listener.open()
            return await getattr(self._target, method)(*args, **kwargs)
        except RollstreamError:
            raise
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed", method)
            # The caller may lack the package that the error's class comes from.
            raise RollstreamError(describe(error)) from None

    async def _heartbeat(self, wait: float) -> Heartbeat:
        """Answer a heartbeat. An actor that fails one is about to be killed, so its descendants are killed first.

        Ray would miss a grandchild with a session of its own, and that may be a hung process which holds a GPU.
        """
        try:
            return await self._target.heartbeat(wait)
        except Exception:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            raise

    async def _exit_when_orphaned(self) -> None:
        """End this process once no scheduler has asked for a heartbeat in `scheduler.orphan_timeout` seconds."""
        while (left := self._target.last_heartbeat + self._orphan_timeout - time.monotonic()) > 0:
            await asyncio.sleep(left)
        try:
            await asyncio.wait_for(self._target.close(), 10)
        finally:
            os._exit(0)


class _RollstreamRunner(_ActorWrapper):
    """A runner's actor. Ray puts this name in the process's title, by which `rollstream join` finds its runners."""


class RayActors(RayDirectory):
    """The `Factory` of a run's actors on Ray."""

    def __init__(self, config: Config, run_id: str, build: Build, report: ReportWait) -> None:
        super().__init__(config.name, run_id)
        self._config, self._run_id, self._build = config, run_id, build
        self._classes: dict[str, Any] = {"runner": ray.remote(_RollstreamRunner), "engine": ray.remote(_ActorWrapper)}
        self._placer = Placer(config, self.namespace, report)
        self._bundle = code_bundle.CodeBundle(
            code_bundle.variables(config), {} if is_loopback() else code_bundle.files(config)
        )

    async def spawn(self, actor_id: ActorId) -> RayActor:
        placement = await self._placer.place(actor_id)
        return RayActor(actor_id, await asyncio.to_thread(self._spawn, actor_id, placement))

    def _spawn(self, actor_id: ActorId, placement: Placement) -> Any:
        resources = dict(placement.need.resources)
        gpus = resources.pop("GPU", 0)
        actor_class = self._classes[actor_id.replica.role]
        return actor_class.options(
            name=str(actor_id),
            namespace=self.namespace,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=resources.pop("CPU", 0),
            num_gpus=gpus,
            memory=resources.pop("memory", None),
            resources=resources,
            # If the node dies first, so does the actor, and its successor is placed anew.
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                placement.node, soft=False
            ),
            max_restarts=0,
            max_task_retries=0,
            max_concurrency=100_000,
        ).remote(self._build, self._config, self._run_id, actor_id, gpus, self._bundle)


def _log_to(path: Path) -> None:
    """Keep an actor's output with the run where its node can see the folder. Elsewhere it stays in Ray's logs."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
