"""The scenarios that bring a run to the state in which it is stored.

Each takes the run's config, and returns what a test needs beside the run's folder, by the name of its file.
"""

from contextlib import contextmanager
from itertools import islice

import numpy as np
import redis
from safetensors.numpy import save_file

import rollstream as rs
from tests.compat import web
from tests.compat.background import background
from tests.compat.stored import as_json
from tests.support.command import rollstream


def finished(config):
    rollstream("run", config)
    return {}


def training(config):
    """Steps 1 and 2 are in the trainer's checkpoint, 3 is acknowledged, 4 and 5 are ready, and 6 is being generated."""
    late = _gates(config, "hold-t8-0", "hold-t8-1", "hold-t9-0", "hold-t9-1")
    _gates(config, "hold-t10-1", "hold-t11-0", "hold-t11-1")
    (weights := config.parent.parent / "weights").mkdir()
    save_file({"weight": np.ones(2, np.float32)}, weights / "model.safetensors")
    with _killed_at_the_end(config) as (stack, run):
        stack.until(lambda: run.status()["sealed"] == 4)
        reader = run.reader()
        steps = reader.steps(timeout=120)
        for step in islice(steps, 2):
            run.publish_weights(weights, step=step.number, timeout=120)
            step.ack()
        state = reader.state_dict()
        next(steps).ack()
        for gate in late:
            gate.unlink()
        seen = [as_json(step.groups) for step in islice(run.reader("audit").steps(timeout=120), 5)]
        stack.until(lambda: _leases(run.status()) == [("t10", 1), ("t11", 1), ("t11", 1)])
    return {"reader_state.json": state, "steps.jsonl": seen}


def gateway(config):
    """One group is delivered. Of another, one sample is rewarded and the other is open after its first turn."""
    with _killed_at_the_end(config) as (stack, run):
        url = stack.until(lambda: web.gateway_url(run.status()))

        def first_turn(group, n):
            sample = web.post(f"{url}/samples", {"group": {"id": group, "n": n, "reference": "4"}, "wait": 120})
            request = {"model": sample["model"], "messages": [{"role": "user", "content": "2+2?"}]}
            answer = web.post(f"{sample['base_url']}/chat/completions", request)
            return {"url": url, "sample": sample, "request": request, "answer": answer}

        web.post(first_turn("done", 1)["sample"]["reward_url"], {"reward": 1.0})
        run.batch("gateway/done").wait(120)
        run.reader("audit").state_dict()
        web.post(first_turn("open", 2)["sample"]["reward_url"], {"reward": 0.25})
        agent = first_turn("open", 2)
    return {"agent.json": agent}


def dead(config):
    """t1 died in its workflow and t2 in its reward. Of the two jobs that score t3, one runs and one is queued."""
    late = _gates(config, "hold-t3-0")
    _gates(config, "fail-t1", "fail-reward-t2", "hold-reward-t3")
    with _killed_at_the_end(config) as (stack, run), redis.Redis.from_url(run.config.redis, protocol=2) as client:
        stack.until(lambda: (status := run.status())["submitted"] and status["pending"] == 1)
        run.reader("audit").state_dict()
        late[0].unlink()
        stack.until(lambda: run.status()["scoring"] == 1 and client.llen("rq:queue:rollstream-dead") == 1)
    return {}


SCENARIOS = [finished, training, gateway, dead]


def _gates(config, *names):
    (folder := config.with_name("gates")).mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch()
    return [folder / name for name in names]


def _leases(status):
    runners = [process["detail"] for process in status["processes"] if process["role"] == "runner"]
    return sorted((attempt["task"], attempt["attempt"]) for runner in runners for attempt in runner.get("oldest", ()))


@contextmanager
def _killed_at_the_end(config):
    with background("up", config, log=config.parent.parent / f"{config.parent.name}.log") as stack:
        with rs.connect(config, timeout=120) as run:
            yield stack, run
        stack.kill()
