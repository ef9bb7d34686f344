"""rollstream's data path with no features: what Redis, Ray and Python cost by themselves.

A scheduler leases tasks from a stream to two Ray actors. They commit each group if its lease is still valid, a third
actor decodes it and passes it on, and a reader turns it into arrays. There is no ledger, retry, advantage or archive.
"""

import asyncio
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from redis.asyncio import Redis

from benchmarks import baselines
from benchmarks.baselines import PROMPT_TOKENS, QUESTION, RESPONSE_TOKENS, SAMPLES, VOCABULARY, Meter
from rollstream.stack.ray import head as ray_head

RUNNERS, IN_FLIGHT, PAGE = 2, 128, 64
READ_TIMEOUT_MS = 60_000

LEASE = """
local found = redis.call('XREADGROUP', 'GROUP', 'all', 'scheduler', 'COUNT', ARGV[1], 'STREAMS', KEYS[1], '>')
local leased = {}
for place, entry in ipairs(found and found[1][2] or {}) do
  redis.call('SADD', KEYS[2], entry[1])
  leased[place] = {entry[1], entry[2][2]}
end
return leased
"""
COMMIT = """
if redis.call('SREM', KEYS[2], ARGV[1]) == 0 then return 0 end
redis.call('XADD', KEYS[3], '*', 'group', ARGV[2])
redis.call('XACK', KEYS[1], 'all', ARGV[1])
return redis.call('XDEL', KEYS[1], ARGV[1])
"""
PASS_ON = """
if redis.call('XACK', KEYS[1], 'all', ARGV[1]) == 0 then return 0 end
redis.call('XADD', KEYS[2], '*', 'group', ARGV[2])
return redis.call('XDEL', KEYS[1], ARGV[1])
"""

Group = tuple[memoryview, list[tuple[memoryview, memoryview, float]]]
"""The prompt's ids, and each sample's ids, logprobs and reward."""


@cache
def _arrays() -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
    random, shape = np.random.default_rng(0), (SAMPLES, RESPONSE_TOKENS)
    prompt, responses = (random.integers(VOCABULARY, size=size, dtype=np.int32) for size in ((PROMPT_TOKENS,), shape))
    return prompt, responses, -random.random(shape, np.float32)


def encoded_group() -> bytes:
    prompt, responses, logprobs = _arrays()
    samples = [(responses[row].data, logprobs[row].data, float(row % 2)) for row in range(SAMPLES)]
    return msgspec.msgpack.encode((prompt.data, samples))


def read_group(payload: bytes) -> None:
    """Decode a group into arrays, as a reader would, and check that it is complete."""
    prompt, samples = msgspec.msgpack.decode(payload, type=Group)
    sizes = [np.frombuffer(prompt, np.int32).size]
    for ids, logprobs, _ in samples:
        sizes += np.frombuffer(ids, np.int32).size, np.frombuffer(logprobs, np.float32).size
    if sum(sizes) != PROMPT_TOKENS + 2 * SAMPLES * RESPONSE_TOKENS:
        raise RuntimeError("a group arrived incomplete")


def connect(url: str) -> Any:
    return Redis.from_url(url, protocol=2, socket_timeout=None, socket_read_size=1 << 20)


class Runner:
    """An actor that answers each lease at once with the same group, and commits its groups in batches."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._finished: asyncio.Queue[tuple[bytes, bytes]] = asyncio.Queue()

    async def take(self, leases: list[tuple[bytes, bytes]]) -> None:
        for lease, _task in leases:
            self._finished.put_nowait((lease, encoded_group()))

    async def serve(self) -> None:
        commit = await self._redis.script_load(COMMIT)
        while True:
            ready = [await self._finished.get()]
            ready += [self._finished.get_nowait() for _ in range(self._finished.qsize())]
            writes = self._redis.pipeline(transaction=False)
            for lease, group in ready:
                writes.evalsha(commit, 3, "tasks", "leases", "results", lease, group)
            await writes.rpush("freed", len(ready)).execute()


class Pipeline:
    """An actor that decodes each result, encodes it again and adds it to the reader's stream."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)

    async def serve(self) -> None:
        pass_on = await self._redis.script_load(PASS_ON)
        while True:
            [(_, entries)] = await self._redis.xreadgroup("all", "pipeline", {"results": ">"}, count=PAGE, block=0)
            writes = self._redis.pipeline(transaction=False)
            for entry, fields in entries:
                group = msgspec.msgpack.decode(fields[b"group"], type=Group)
                writes.evalsha(pass_on, 2, "results", "groups", entry, msgspec.msgpack.encode(group))
            await writes.execute()


async def schedule(redis: Any, runners: list[Any], tasks: int) -> None:
    """Lease `tasks` tasks to the runners, with at most IN_FLIGHT at once."""
    lease, running = await redis.script_load(LEASE), 0
    while tasks or running:
        if tasks:
            leases = await redis.evalsha(lease, 2, "tasks", "leases", IN_FLIGHT - running)
            tasks, running = tasks - len(leases), running + len(leases)
            for index, runner in enumerate(runners):
                if share := leases[index :: len(runners)]:
                    runner.take.remote(share)
        _, counts = await redis.blmpop(0, 1, "freed", direction="LEFT", count=IN_FLIGHT)
        running -= sum(map(int, counts))


async def read(redis: Any, tasks: int) -> None:
    while tasks:
        if not (found := await redis.xread({"groups": "0"}, count=PAGE, block=READ_TIMEOUT_MS)):
            raise TimeoutError(f"{tasks} groups never arrived")
        entries = found[0][1]
        for _, fields in entries:
            read_group(fields[b"group"])
        tasks -= await redis.xdel("groups", *(entry for entry, _ in entries))


async def run_tasks(redis: Any, runners: list[Any], tasks: int) -> None:
    """Submit `tasks` tasks, and return once all their groups have been read."""
    writes = redis.pipeline(transaction=False)
    for number in range(tasks):
        writes.xadd("tasks", {"task": msgspec.msgpack.encode({"id": number, "prompt": QUESTION, "n": SAMPLES})})
    await writes.execute()
    await asyncio.gather(schedule(redis, runners, tasks), read(redis, tasks))


async def measure(url: str, tasks: int, repeats: int) -> dict[str, list[float]]:
    import ray

    meter = Meter()
    async with connect(url) as redis:
        for stream in ("tasks", "results"):
            await redis.xgroup_create(stream, "all", mkstream=True)
        kinds: list[Any] = [Pipeline, *[Runner] * RUNNERS]
        actors = [ray.remote(kind).options(num_cpus=0).remote(url) for kind in kinds]
        await asyncio.gather(*(actor.__ray_ready__.remote() for actor in actors))
        for actor in actors:
            actor.serve.remote()
        await run_tasks(redis, actors[1:], min(tasks, 500))
        for _ in range(repeats):
            with meter.repeat(tasks):
                await run_tasks(redis, actors[1:], tasks)
    return meter.figures


@contextmanager
def ray_cluster(folder: Path) -> Iterator[None]:
    """Start a Ray head like rollstream's own, which listens only on loopback, and connect to it."""
    os.environ.update(ray_head.joining_environment())  # Ray reads it on import.
    address, log = ray_head.address_file(folder), folder / "ray.log"
    with baselines.child(ray_head.head_command(folder), ray_head.head_environment(folder, {}), log) as head:
        import ray

        baselines.wait_for(address.exists, head, log)
        with ray.init(address=address.read_text(), logging_level=logging.ERROR, log_to_driver=False):
            yield


def main() -> None:
    parser = baselines.parser(__doc__, 4096)
    parser.add_argument("--durable", action="store_true", help="sync every write to disk")
    given = parser.parse_args()
    with baselines.scratch() as folder, baselines.redis_server(folder, given.durable) as url, ray_cluster(folder):
        figures = asyncio.run(measure(url, given.tasks, given.repeats))
    print(json.dumps(figures))


if __name__ == "__main__":
    # The module is imported under its own name, so that the actors import their code and are not sent a copy.
    from benchmarks.baselines import bare

    bare.main()
