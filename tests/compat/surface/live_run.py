"""The surface that only a running stack shows, from one run of `project/`."""

import asyncio
import json
import re
import secrets
import shutil
from pathlib import Path

import pyarrow.parquet
import redis

import rollstream as rs
from tests.compat import cli, web
from tests.compat.background import background
from tests.compat.surface import routes
from tests.compat.surface.compare import key_paths
from tests.compat.surface.python_api import instances
from tests.support.command import read_jsonl

_ROLES = {"engine", "gateway", "pipeline", "runner", "scheduler", "scorer"}


def describe(folder, ray_address):
    """Several sections of the snapshot, by name."""
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    config, key = folder / "run.yaml", secrets.token_hex(16)
    environment = {
        "ROLLSTREAM_OVERRIDES": f"ray={ray_address}",
        "ROLLSTREAM_GATEWAY_KEY": key,
        "ROLLSTREAM_HEALTH_FILE": str(folder / "healthy"),
    }
    with background("run", config, log=folder / "run.log", environment=environment) as stack:
        stack.until((folder / "data/address.json").exists)
        with rs.connect(config, timeout=120) as run:
            # Only the task `held` is left, so from here on the run stands still.
            stack.until(lambda: _has_settled(run.status()))
            facts = _client(run, config) | _servers(config, web.gateway_url(run.status()), key)
            stack.until(lambda: _has_settled(run.status()))
            facts["status --json"] = _status_keys(cli.status(config, "--batch", "train-1"))
            facts["built-ins in a run"] = _built_ins(run.config)
            facts["Redis keys"] = _redis_keys(run.config)
        assert (folder / "healthy").exists(), "no service touched ROLLSTREAM_HEALTH_FILE"
        (folder / "finish").touch()
        facts["exit statuses of a run"] = {"done, with a dead task": stack.process.wait(120)}
    facts["status --json"]["of a stopped run"] = key_paths(cli.status(config))
    return facts | {"export columns": _columns(config), "JSON output": _json_output(config), "files": _files(folder)}


def _has_settled(status):
    details = {process["role"]: process["detail"] for process in status["processes"] if process["state"] == "up"}
    # All twelve training tasks and both eval tasks are in, and the processes' heartbeats have caught up.
    if status["submitted"] < 14 or status["pending"] != 1 or not details.keys() >= _ROLES:
        return False
    assert status["outcomes"]["delivered"] == 10, status["outcomes"]
    return len(details["runner"].get("oldest", ())) == 1 and details["engine"]


def _client(run, config):
    reader, batch, call = run.reader(), run.batch("train-1"), run.call_runners("echo", "text")
    steps = reader.steps(timeout=120)
    seen = [next(steps) for _ in range(5)]
    step, outcome, evaluation = seen[0], next(batch.outcomes(timeout=120)), run.evaluations(timeout=120)[0]
    step.ack()
    reader.state_dict()
    handed = instances(
        Run=run,
        Reader=reader,
        StepDataset=reader.dataset(),
        Step=step,
        MicroBatch=step.micro_batches(4096)[0],
        Group=step.groups[0],
        Sampling=step.experiences[0].sampling,
        Batch=batch,
        BatchStatus=batch.status(),
        Outcome=outcome,
        Summary=outcome.summary,
        Evaluation=evaluation,
        Score=evaluation.scores["mean@2"],
        Publication=run.publish_weights(None, step=1, timeout=120),
        RunnerCall=call,
        Answer=next(iter(call.wait(120).values())),
    )
    return {
        "objects handed to a client": handed | asyncio.run(_async_client(config)),
        "step.metrics": sorted({name for step in seen for name in step.metrics}),
        "step arrays": {
            layout: {name: str(array.dtype) for name, array in step.to_numpy(packed=layout == "packed").items()}
            for layout in ("padded", "packed")
        },
    }


async def _async_client(config):
    async with (opening := rs.connect_async(config)) as run:
        return instances(
            Opening=opening,
            AsyncRun=run,
            AsyncReader=run.reader("other"),
            AsyncBatch=run.batch("train-1"),
            AsyncPublication=await run.publish_weights(None, step=1, timeout=120),
            AsyncRunnerCall=await run.call_runners("echo", "text"),
        )


def _servers(config, gateway_url, key):
    with background("ui", config, "--port", 0, log=config.with_name("ui.log")) as ui:
        gateway = routes.gateway(gateway_url, key)
        url = ui.until(lambda: re.search(r"(http://\S+)\n", ui.output()))[1]
        return {"gateway routes": gateway, "dashboard routes": routes.dashboard(url), "Prometheus": routes.metrics(url)}


def _status_keys(status):
    """Each role has its own `detail`, so its keys are kept apart from those of the others."""
    facts = {"of a running run": key_paths(status | {"processes": []})}
    for process in status["processes"]:
        facts[f"processes[] with the role {process['role']}"] = key_paths(process)
    return facts


def _built_ins(config):
    """The names and arguments with which the run has delivered its tasks."""
    operators = [*config.pipeline.operators, config.pipeline.advantage]
    workflows = {name: [] for name in config.workflow.values() if ":" not in name}
    return {
        "operators": {operator.use: sorted(operator.args) for operator in operators},
        "selectors": {tasks.selector: sorted(tasks.selector_args) for tasks in config.tasks},
        "workflows": workflows | {t.workflow: sorted(t.workflow_args) for t in config.tasks if t.workflow in workflows},
    }


def _redis_keys(config):
    prefix = f"rs:{{{config.name}}}:"
    with redis.Redis.from_url(config.redis, protocol=2, decode_responses=True) as client:
        # Whether a key with an expiry is there is a matter of timing.
        keys = {key: client.type(key) for key in client.keys(f"{prefix}*") if client.ttl(key) == -1}
        assert keys, f"no key starts with {prefix}"
        return {
            "types": {key.removeprefix(prefix): kind for key, kind in sorted(keys.items())},
            "fields of meta": sorted(client.hkeys(f"{prefix}meta")),
        }


def _columns(config):
    facts = {}
    for flags in ([], ["--chat"], ["--evals"]):
        facts[" ".join([".jsonl", *flags])] = sorted({name for row in cli.exported(config, *flags) for name in row})
        cli.output("export", config, path := config.with_name("out.parquet"), *flags)
        schema = pyarrow.parquet.read_schema(path)
        facts[" ".join([".parquet", *flags])] = {field.name: str(field.type) for field in schema}
    return facts


def _json_output(config):
    tasks = config.with_name("gated.jsonl")
    return {
        "dead list": key_paths(*cli.json_lines("dead", "list", config)),
        "eval --past": key_paths(*cli.json_lines("eval", config, "--past")),
        "tasks": key_paths(*cli.json_lines("tasks", tasks)),
        "tasks --full": key_paths(*cli.json_lines("tasks", tasks, "--full")),
    }


def _files(folder):
    """The field names in the files of the run's folder that the docs describe."""
    data = folder / "data"
    facts = {path.name: key_paths(json.loads(path.read_text())) for path in sorted(data.glob("*_meta.json"))}
    # Which batches are still open when a run ends is a matter of timing.
    facts["explorer_meta.json"] = [path for path in facts["explorer_meta.json"] if not path.startswith("open[]")]
    facts["raw/*.jsonl"] = key_paths(*(row for path in data.glob("raw/*.jsonl") for row in read_jsonl(path)))
    return facts | {"names": sorted(path.name for path in data.iterdir() if not path.name.startswith("."))}
