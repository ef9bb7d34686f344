"""Times Ray's own start: from launching a head as rollstream does, to the first answer of one empty actor."""

import json
import time

from benchmarks import baselines
from benchmarks.baselines.bare import ray_cluster


class Empty:
    """An actor that does nothing. Since this module is `__main__`, the actor is sent its class and imports nothing."""

    async def ping(self) -> None:
        """Do nothing. An async method makes this an async actor, like rollstream's."""


def main() -> None:
    with baselines.scratch() as folder:
        began = time.perf_counter()
        with ray_cluster(folder):
            import ray

            ray.get(ray.remote(Empty).options(num_cpus=0).remote().ping.remote())
            print(json.dumps({"seconds": [time.perf_counter() - began]}))


if __name__ == "__main__":
    main()
