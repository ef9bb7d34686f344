"""The routes of a running gateway and dashboard: each one's status and the keys of its answer, and the metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.compat.surface.compare import key_paths
from tests.compat.web import request
from tests.support.waiting import until

_CHAT = {"model": "sim", "messages": [{"role": "user", "content": "2+2?"}], "max_tokens": 8, "stop": ["never"]}
_GROUP = {
    "id": "agent",
    "n": 3,
    "kind": "eval",
    "reference": "4",
    "reward": "by_sample",
    "data": {},
    "sampling": {"temperature": 0.5},
}


def gateway(url, key):
    facts = {}

    def call(route, body=None, sample=None, headers=None):
        path = route.split()[1].replace("ID", sample or "0")
        response = request(url + path, body, {"Authorization": f"Bearer {key}"} | (headers or {}))
        facts[route] = _answer(response)
        return response

    call("GET /health")
    call("GET /v1/models")
    call("GET /v1/models with a wrong key", headers={"Authorization": "Bearer wrong"})
    call("POST /samples with no task waiting", {"wait": 0})
    call("POST /samples with a bad body", {"group": 1})
    call("POST /samples/ID/reward of an unknown sample", {"reward": 1})
    opened = [call("POST /samples", {"group": _GROUP, "wait": 100}, headers={"Idempotency-Key": n}) for n in "abc"]
    if any(response.status != 200 for response in opened):
        return facts
    first, second, third = (response.json()["id"] for response in opened)
    call("GET /samples/ID/v1/models", sample=first)
    call("POST /samples/ID/v1/chat/completions", _CHAT, first)
    call("POST /v1/chat/completions", _CHAT, headers={"Rollstream-Sample": first})
    call("POST /samples/ID/v1/chat/completions as a stream", _CHAT | {"stream": True}, second)
    call("POST /samples/ID/reward", {"reward": 1.0, "per_turn": True, "metrics": {"m": 1}, "info": {"i": 1}}, first)
    call("POST /samples/ID/reward with another reward", {"reward": 0.0}, first)
    call("POST /samples/ID/v1/chat/completions after the reward", _CHAT, first)
    call("POST /samples/ID/reward with a list", {"reward": [1.0]}, second)
    call("POST /samples/ID/reward with an error", {"error": "the sandbox broke"}, third)
    return facts


def dashboard(url):
    until(lambda: _has_read_the_journal(request(f"{url}/api/overview")))
    facts = {f"GET {path}": _answer(request(url + path)) for path in ("/", "/health", "/metrics", "/api/overview")}
    found = request(f"{url}/api/outcomes?outcome=delivered&text=a/t0&before=100000")
    facts["GET /api/outcomes"] = _answer(found)
    if found.status == 200:
        (row,) = found.json()["rows"]
        facts["GET /api/outcomes/POSITION"] = _answer(request(f"{url}/api/outcomes/{row['position']}"))
    # It holds the run's status, whose keys are pinned by themselves.
    overview = facts["GET /api/overview"]
    overview["keys"] = [path for path in overview.get("keys", ()) if not path.startswith("status.")]
    return facts


def metrics(url):
    """Each Prometheus series without its value, by name."""
    facts = {}
    for family in text_string_to_metric_families(request(f"{url}/metrics").text):
        for sample in family.samples:
            series = facts.setdefault(sample.name, {"type": family.type, "labels": []})["labels"]
            series.append(",".join(f"{label}={value}" for label, value in sorted(sample.labels.items())))
            series.sort()
    return facts


def _has_read_the_journal(overview):
    """True also where the route or its keys are gone, which the comparison then reports."""
    if overview.status != 200:
        return overview.status != 503
    return all(overview.json().get(key, True) for key in ("points", "dead"))


def _answer(response):
    facts = {"status": response.status, "type": response.content_type}
    if response.content_type == "text/event-stream":
        events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: {")]
        facts["keys"] = key_paths(*map(json.loads, events))
    elif response.content_type == "application/json":
        facts["keys"] = key_paths(response.json())
        if isinstance(error := response.json().get("error"), dict):
            facts["code"] = error["code"]
    return facts
