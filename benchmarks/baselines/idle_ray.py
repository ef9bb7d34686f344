"""Measures the CPU that Ray alone uses when idle: a head, a driver, and as many actors as a default stack has."""

import asyncio
import json

from benchmarks import baselines
from benchmarks.baselines.bare import ray_cluster

ACTORS = 3


class Idle:
    """An actor that does nothing."""

    async def ping(self) -> None:
        """Do nothing. An async method makes this an async actor, like rollstream's."""


def main() -> None:
    with baselines.scratch() as folder, ray_cluster(folder):
        import ray

        actors = [ray.remote(Idle).options(num_cpus=0).remote() for _ in range(ACTORS)]
        ray.get([actor.ping.remote() for actor in actors])
        print(json.dumps({"percent_of_a_core": asyncio.run(baselines.idle_shares())}))


if __name__ == "__main__":
    main()
