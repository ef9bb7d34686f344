"""Measures Redis memory for each token that waits for the trainer, and for each task that waits for a runner.

python benchmarks/redis_memory.py
"""

import tempfile
import time

import redis

import rollstream as rs
from rollstream.cluster.address import resolve
from rollstream.config import load_config

GROUPS, N = 200, 8
SHAPES = [(64, 64), (256, 1024), (1024, 8192)]
"""Pairs of prompt length in bytes, each of which is a token to `sim`, and reply length in tokens."""


def used(server: redis.Redis) -> int:
    """Return the bytes that Redis's keys take. `used_memory` would also count buffers that come and go."""
    return sum(server.memory_usage(key, samples=0) or 0 for key in set(server.scan_iter()))


def main(folder: str) -> None:
    settings = {
        "dir": folder,
        "engine": {"kind": "sim"},
        "runners": {"count": 1},
        "pipeline": {"keep_text": False},
        "training": {},  # This declares a trainer that never reads, so every group stays in Redis.
    }
    with rs.start(settings) as run:
        server = redis.Redis.from_url(resolve(load_config(settings)).redis)
        print(f"{server.info()['mem_allocator']}, groups of {N}")

        def run_tasks(count: int, prompt: int, reply: int) -> None:
            tasks = [rs.Task(id=str(i), prompt="x" * prompt, n=N, sampling={"max_tokens": reply}) for i in range(count)]
            run.submit(tasks).wait(timeout=600)

        run_tasks(8, 8, 8)
        for prompt, reply in SHAPES:
            before = used(server)
            run_tasks(GROUPS, prompt, reply)
            each = (used(server) - before) / GROUPS
            print(f"prompt {prompt}, reply {reply}: {each / 1024:.1f} KiB a group, {each / N / reply:.1f} B a token")

        run.scale(0)
        while any(process["role"] == "runner" for process in run.status()["processes"]):
            time.sleep(0.5)
        before = used(server)
        run.submit([rs.Task(id=str(index), prompt="x" * 1000, n=N) for index in range(10_000)])
        print(f"a queued task with 1,000 bytes of prompt: {(used(server) - before) / 10_000:.0f} B")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
