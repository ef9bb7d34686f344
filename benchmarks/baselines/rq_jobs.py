"""A baseline with one RQ job for each task, on a Redis with the same settings as rollstream's.

RQ gets its cheapest ordinary set-up: jobs enqueued in bulk, workers that neither fork nor log, and no stored results.
Each job pushes its group on a list, which the reader empties a page at a time.
"""

import json
import os
import sys
from contextlib import ExitStack
from typing import Any

from redis import Redis
from rq import Queue, Worker, get_current_job
from rq.serializers import JSONSerializer

from benchmarks import baselines
from benchmarks.baselines import QUESTION, SAMPLES, Meter
from benchmarks.baselines.bare import PAGE, READ_TIMEOUT_MS, encoded_group, read_group

JOB = "benchmarks.baselines.rq_jobs.work"


def work(task: dict[str, Any]) -> None:
    job = get_current_job()
    assert job, "only a worker calls this"
    job.connection.rpush("groups", encoded_group())


def run_tasks(redis: Any, tasks: int) -> None:
    """Enqueue `tasks` jobs, and return once all their groups have been read."""
    jobs = [
        Queue.prepare_data(JOB, [{"id": number, "prompt": QUESTION, "n": SAMPLES}], result_ttl=0, description="task")
        for number in range(tasks)
    ]
    Queue("tasks", connection=redis, serializer=JSONSerializer).enqueue_many(jobs)
    while tasks:
        if not (found := redis.blmpop(READ_TIMEOUT_MS / 1000, 1, "groups", direction="LEFT", count=PAGE)):
            raise TimeoutError(f"{tasks} groups never arrived")
        for payload in found[1]:
            read_group(payload)
        tasks -= len(found[1])


def main() -> None:
    parser = baselines.parser(__doc__, None)
    parser.add_argument("--durable", action="store_true", help="sync every write to disk")
    parser.add_argument("--workers", type=baselines.positive, help="2; or 4 if durable, since they then wait for disk")
    given = parser.parse_args()
    tasks, workers = given.tasks or (300 if given.durable else 1000), given.workers or (4 if given.durable else 2)
    meter = Meter()
    with baselines.scratch() as folder, baselines.redis_server(folder, given.durable) as url, ExitStack() as exits:
        redis = exits.enter_context(Redis.from_url(url, protocol=2, socket_timeout=None))
        command = [sys.executable, "-m", "rq.cli", "worker", "tasks", "--url", url, "--quiet"]
        command += ["--worker-class", "rq.SimpleWorker", "--serializer", "rq.serializers.JSONSerializer"]
        log = folder / "workers.log"
        started = [exits.enter_context(baselines.child(command, os.environ, log)) for _ in range(workers)]
        baselines.wait_for(lambda: Worker.count(connection=redis) == workers, started[0], log)
        # A worker imports the job's code with its first job.
        while not all(worker.successful_job_count for worker in Worker.all(redis, serializer=JSONSerializer)):
            run_tasks(redis, min(tasks, 100))
        for _ in range(given.repeats):
            with meter.repeat(tasks):
                run_tasks(redis, tasks)
    print(json.dumps(meter.figures))


if __name__ == "__main__":
    main()
