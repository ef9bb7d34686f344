"""What `rollstream debug` shows: the objects that a workflow is handed, the built-in rewards and engines' arguments."""

import json
import re
import socket
from pathlib import Path

from tests.compat import cli
from tests.compat.surface.python_api import instances
from tests.support.command import write_config, write_jsonl

_REWARDS = {
    "math": {"tolerance": 0.1},
    "exact": {"ignore_case": True},
    "format": {"pattern": "4"},
    "length": {"limit": 200, "free": 100},
    "symbolic": {},
    "code": {"field": "checks", "partial": True, "seconds": 60, "megabytes": 512},
    "judge": {"model": "critic", "prompt": "{response}", "scale": 5, "max_tokens": 16, "temperature": 1},
}
_ENGINES = {
    "sim": {"latency": 0, "spread": 0, "replies": ["4"]},
    "openai": {"served_name": "m", "api_key_env": "KEY", "trust_remote_code": False},
    "transformers": {
        "max_batch": 1,
        "dtype": "float32",
        "device": "cpu",
        "threads": 1,
        "attn_implementation": "eager",
        "trust_remote_code": False,
    },
}
_TOOL_CALL = '<tool_call>{"name": "double", "arguments": {"number": 2}}</tool_call>'


def double(number: int) -> str:
    """Double a number."""
    return str(2 * number)


async def look_around(task, ctx, report):
    chat = ctx.chat(task.messages, tools=[double])
    reply = await chat.generate()
    experience = chat.experience(0.0)
    handed = instances(
        Task=task,
        Context=ctx,
        Chat=chat,
        Reply=reply,
        ToolCall=reply.tool_calls[0],
        Models=ctx.models,
        Model=ctx.models["policy"],
        Recording=ctx.openai(),
        Experience=experience,
    )
    Path(report).write_text(json.dumps(handed))
    return experience


def workflow_objects(folder):
    report = folder / "handed.json"
    tasks = write_jsonl(folder / "tasks.jsonl", [{"prompt": "2+2?", "workflow_args": {"report": str(report)}}])
    engine = {"kind": "sim", "args": {"replies": [_TOOL_CALL]}}
    cli.output("debug", write_config(folder, engine=engine, tasks=str(tasks), workflow=f"{__name__}:look_around"))
    return json.loads(report.read_text())


def rewards(folder):
    """The arguments that each built-in reward took under its name, and the metrics that it gave."""
    tasks = write_jsonl(folder / "tasks.jsonl", [{"prompt": "2+2?", "answer": "4", "checks": ["assert x == 4"]}])
    facts = {}
    for name, args in _REWARDS.items():
        config = write_config(
            folder,
            engine={"kind": "sim", "args": {"replies": ["4"]}},
            models={"critic": {"kind": "sim", "args": {"replies": ["Score: 5"]}}},
            tasks=str(tasks),
            reward={"use": name, "args": args},
        )
        metrics = re.findall(r"(?m)^  (\S+) = ", cli.output("debug", config))
        facts[name] = {"arguments": sorted(args), "metrics": sorted(metrics)}
    return facts


def engine_arguments(folder):
    """The keys of `engine.args` that each kind knows. An unknown key after them stops it before it loads anything."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        for kind, args in _ENGINES.items():
            engine = {"kind": kind, "model": str(folder), "args": args | {"zz_unknown": 1}}
            config = write_config(folder, engine=engine | ({"url": url} if kind == "openai" else {}))
            errors = cli.attempt("debug", config, "--prompt", "2+2?").errors
            assert re.findall(r"unknown key '(\w+)'", errors) == ["zz_unknown"], f"{kind}: {errors}"
    return {kind: sorted(args) for kind, args in _ENGINES.items()}
