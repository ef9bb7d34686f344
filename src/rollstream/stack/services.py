"""The entry point of each service's process.

A supervisor reaches `main` through `python -m rollstream.stack`, and passes the config in an environment variable.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from rollstream.client.connect import open_store
from rollstream.cluster.address import read_address, resolve
from rollstream.cluster.devices import check_cluster
from rollstream.cluster.ray.environment import is_loopback
from rollstream.config import Config
from rollstream.config.invocation import Invocation
from rollstream.errors import RollstreamError, UnavailableError
from rollstream.stack import health
from rollstream.stack.actors import build
from rollstream.stack.liveness import activity, limits, probe
from rollstream.stack.liveness.service import answering, probe_socket
from rollstream.stack.supervision.supervisor import error_file
from rollstream.store import Store
from rollstream.store.client import RedisClient
from rollstream.store.registry import this_process
from rollstream.store.server import hazards
from rollstream.util import logs
from rollstream.util.aio import race

CONFIG_VARIABLE = "ROLLSTREAM_CONFIG_JSON"
_START_TIMEOUT = 30.0
_IS_SUPERVISED = CONFIG_VARIABLE in os.environ
"""Whether a stack started this process. It then sends the feeder's heartbeats, with its count of restarts."""
_IS_WATCHED = bool(os.environ.get(probe.VARIABLE)) and activity.is_visible()
"""Whether a watchdog will replace this process if its event loop is blocked."""

Stop = Awaitable[signal.Signals]
"""An awaitable that resolves to the signal that asks the service to stop."""


async def _keep_healthy(store: Store) -> None:
    await health.keep_touching(lambda: store.client.call("PING"))


async def _scheduler(config: Config, store: Store, stop: Stop) -> None:
    check_cluster(config)
    async with AsyncExitStack() as exits:
        joined = await race(_join_ray(config, exits), asyncio.shield(stop))
        if isinstance(joined, Config):
            await race(_schedule(joined, store, stop), _keep_healthy(store))


async def _schedule(config: Config, store: Store, stop: Stop) -> None:
    from rollstream.cluster.ray.factory import RayActors
    from rollstream.scheduler.service import Scheduler

    actors = RayActors(config, store.cluster_id, build, store.notes.placement.set)
    scheduler, kill_actors = Scheduler(config, store, actors), False
    try:
        # SIGTERM is a rolling restart, so the actors stay for the next leader. Ctrl-C is the end of the run.
        kill_actors = await race(scheduler.run(), stop) == signal.SIGINT
    except RollstreamError:
        kill_actors = True
        raise
    finally:
        with suppress(RollstreamError, TimeoutError):
            await asyncio.wait_for(scheduler.step_down(kill_actors=kill_actors), 8)


async def _join_ray(config: Config, exits: AsyncExitStack) -> Config:
    """Connect this process to the run's Ray cluster, and return the config with its addresses resolved."""
    if config.ray == "local":
        # Ray reads these variables as it is imported, and without them this process would listen beyond loopback.
        if not (environment := read_address(config).ray_environment):
            raise UnavailableError("this run's Ray is not running: start it with `rollstream up`, or set `ray:`")
        os.environ.update(environment)
    from rollstream.cluster.ray.connection import join

    for _ in range(3000):
        if (config := resolve(config)).ray != "local":
            break
        await asyncio.sleep(0.1)
    if config.ray != "local" and not is_loopback():
        from rollstream.stack.ray.join import temporary_node

        node = temporary_node(config.ray, _START_TIMEOUT, config.logs, config.scheduler.heartbeat)
        await exits.enter_async_context(node)
    await asyncio.to_thread(join, config.ray)
    return config


async def _pipeline(config: Config, store: Store, stop: Stop) -> None:
    from rollstream.pipeline.service import run_pipeline

    async def run() -> None:
        engines = None
        if config.models:  # Rewards and operators may call auxiliary models, whose engines are on Ray.
            await _join_ray(config, exits)
            from rollstream.cluster.ray.connection import RayDirectory

            engines = RayDirectory(config.name, store.cluster_id)
        await run_pipeline(
            config, store, engines, exit_if_blocked=None if _IS_WATCHED else limits.pipeline_blocking(config)
        )

    async with AsyncExitStack() as exits:
        await race(run(), stop, _keep_healthy(store))


async def _scorer(config: Config, store: Store, stop: Stop) -> None:
    from rollstream.pipeline.scoring.scorer import run_scorer

    await race(run_scorer(config, store), stop, _keep_healthy(store))


async def _feeder(config: Config, store: Store, stop: Stop, *, stay: bool = False) -> None:
    """With `stay`, as in a stack that has a trainer, the feeder does not exit, since the run may be rewound."""
    from rollstream.producers.feeder import feed_after_rewinds, run_feeder

    async def feed() -> None:
        await run_feeder(config, store)
        if stay or (_IS_SUPERVISED and config.training):
            await feed_after_rewinds(config, store)

    if not config.sources:
        if stay:
            await race(stop, _keep_healthy(store))
        return
    process = this_process("feeder")
    heartbeats = [] if _IS_SUPERVISED else [store.registry.send_heartbeats(lambda: process)]
    await store.notes.feeding.set(True)
    ended = await race(feed(), stop, _keep_healthy(store), *heartbeats)
    if isinstance(ended, signal.Signals):
        sys.exit(1)  # The feeder was stopped early, which the supervisor must not take for the end of the files.
    await store.notes.feeding.set(None)
    await store.registry.heartbeat([], [process.name])


async def _gateway(config: Config, store: Store, stop: Stop) -> None:
    from rollstream.gateway.service import run_gateway

    await race(run_gateway(config, store), stop, _keep_healthy(store))


ROLES: dict[str, Callable[[Config, Store, Stop], Awaitable[None]]] = {
    "scheduler": _scheduler,
    "pipeline": _pipeline,
    "scorer": _scorer,
    "feeder": _feeder,
    "gateway": _gateway,
}


async def inspect_redis(config: Config, retry_timeout: float) -> None:
    """Log a warning for each setting of the Redis server that could lose data."""
    client = RedisClient(config.redis, config.name, retry_timeout)
    try:
        for hazard in await hazards(client):
            logging.getLogger("rollstream.stack").warning("%s", hazard)
    finally:
        await client.close()


async def serve(role: str, config: Config, *, stay: bool = False) -> None:
    """Run one service until it ends, or SIGINT or SIGTERM comes. `stay` is for the feeder."""
    logs.configure(role, config.name, config.logs.format, config.logs.level)
    config = config.model_copy(update={"redis": resolve(config).redis})
    if config.redis == "embedded":
        raise UnavailableError(f"run {config.name!r} is not up, and a service by itself needs a `redis:` URL")
    socket = probe_socket()
    if role == "scheduler":
        await inspect_redis(config, _START_TIMEOUT)
    store = await open_store(config.redis, config.name, _START_TIMEOUT, config)
    store.client.retry_timeout = None
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[signal.Signals] = loop.create_future()

    def on_signal(number: signal.Signals) -> None:
        if not stop.done():
            stop.set_result(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    try:
        # The feeder sets itself up on threads, and every other service on its event loop.
        async with answering(socket, lambda: role == "feeder" or store.registry.is_sending_heartbeats):
            await (partial(_feeder, stay=True) if stay else ROLES[role])(config, store, stop)
    finally:
        await store.close()


def main(role: str, name: str) -> None:
    """Run a supervised service. An error that a restart would not mend is left in a file for the supervisor."""
    config = Config.model_validate_json(os.environ.pop(CONFIG_VARIABLE))
    config._invocation = Invocation.from_environment()
    try:
        asyncio.run(serve(role, config))
    except UnavailableError:
        raise  # Redis or Ray may be back by the next start.
    except RollstreamError as error:
        error_file(config.dir, name).write_text(str(error), "utf-8")
        sys.exit(error.exit_status)
    if ray := sys.modules.get("ray"):
        ray.shutdown()  # Left to its exit hook, Ray would first sleep for half a second.
