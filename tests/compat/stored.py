"""The stored runs: where they are, copies of them to work on, and comparisons with what their release reported."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np

from tests.compat import cli
from tests.support.servers import RedisServer

RELEASES = sorted(Path(__file__).with_name("releases").glob("[0-9]*"))

HOST = "recorder"
"""The host name under which runs are recorded."""

_LEDGER = "state submitted pending outcomes queued running scoring samples tokens mean_reward sealed acked version"
_FIELDS = {
    "Group": "batch_id task experiences kind",
    "Task": "id prompt messages reference n data workflow reward workflow_args reward_args sampling taskset row",
    "Experience": "prompt_ids response_ids logprobs action_mask spans arrays reward advantage sample turn seed "
    "sampling finish_reason response messages metrics info",
    "Sampling": "max_tokens temperature top_p top_k ignore_eos",
}


def copy_run(source, folder, *, with_redis=True):
    """Copy a stored run as if this machine had written it, and return its config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if not with_redis:
        shutil.rmtree(folder / "data/redis")
    # A run that another host held is taken over only after 20 s.
    for path in (folder / "data/owner", folder / "data/address.json"):
        if path.exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | {"host": socket.gethostname()}))
    return folder / "run.yaml"


def redis_with(data):
    """A server, not yet started, that has a copy of a run's `redis` folder."""
    server = RedisServer(durable=True)
    shutil.copytree(data, server.folder / "data", dirs_exist_ok=True)
    return server


def expected(source, name):
    path = source / "expected" / name
    text = path.read_text()
    return [json.loads(line) for line in text.splitlines()] if path.suffix == ".jsonl" else json.loads(text)


def reports(config):
    """What the commands say of a stopped run, by the name of the file that keeps it. None of it depends on the time."""
    status = cli.status(config)
    dead = cli.json_lines("dead", "list", config)
    return {
        "status.json": {key: status[key] for key in _LEDGER.split()},
        "export.jsonl": cli.exported(config),
        "export_chat.jsonl": cli.exported(config, "--chat"),
        "export_evals.jsonl": cli.exported(config, "--evals"),
        "evals.jsonl": cli.json_lines("eval", config, "--past"),
        "dead.jsonl": sorted(dead, key=lambda row: row["task_id"]),
    }


def as_json(value):
    """Groups as plain data, with every field that is stored."""
    if fields := _FIELDS.get(type(value).__name__):
        return {name: as_json(getattr(value, name)) for name in fields.split()}
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def without_additions(new, old):
    """`new` with only the keys that `old` has, at any depth, since a later release may add columns and fields."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list):
        return [*map(without_additions, new, old), *new[len(old) :]]
    return new
