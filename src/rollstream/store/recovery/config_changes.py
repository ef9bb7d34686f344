"""The copy of the config that a run keeps, and which changes to it a resumed run refuses."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollstream.config.root import Config
from rollstream.store.recovery.model_folders import is_same
from rollstream.util.formatting import one_line
from rollstream.util.logs import redact

HIDDEN = "***"
"""What a run's copy of its config has in place of a secret."""
_SECRET = re.compile(r"(^|[_-])(api_?key|key|token|secret|password|credentials?|auth|authorization|headers|env)$", re.I)
# These keys of a task set may change. The feeder checks the rows themselves, so a file may move or grow, and a run may
# be made longer.
_CHANGEABLE_KEYS = {"path", "limit", "epochs", "skip_bad_rows", "encoding", "reading", "columns.images"}
_VALUE_LENGTH = 200
_OPEN_MAPS = ("args", "sampling", "reward", "environment", "reset", "mcp_servers")
"""The endings of the settings whose keys the user chooses, so that a new key is a change and not a newer setting."""
_PLACE_KEYS = ("name", "dir", "base", "redis", "ray")
# Release 0.1 stored none of these keys of a task set, and its runs had these values.
_ADDED_KEYS: dict[str, Any] = {"chat_template_kwargs": {}, "columns.tools": None}
_BATCH_SETTINGS: dict[str, Any] = {"routed_experts": False, "processor_kwargs": {}}
"""The engine's settings on which the groups of a trainer's batch must agree, with their values in release 0.1."""


def public_copy(config: Config) -> dict[str, Any]:
    """Return the config as JSON values, without the passwords of URLs or the values of keys named like secrets."""
    copy: dict[str, Any] = _hide_secrets(config.model_dump(mode="json"))
    # These only look like secrets, and a run that was set aside needs them to resume.
    copy["cluster"]["env"] = [re.sub("=.*", f"={HIDDEN}", entry, flags=re.S) for entry in config.cluster.env]
    for stored, operator in zip(copy["pipeline"]["operators"], config.pipeline.operators, strict=True):
        if operator.use == "shape":
            stored["args"] = dict(operator.args)
    return copy


def is_secret(key: str) -> bool:
    """Return whether a key is named like a secret, so that the text under it is hidden."""
    return bool(_SECRET.search(key))


def _hide_secrets(value: Any, secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _hide_secrets(inner, secret or is_secret(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_hide_secrets(inner, secret) for inner in value]
    if isinstance(value, str):
        return HIDDEN if secret else redact(value)
    return value


def differences(before: Mapping[str, Any], config: Config, *, generated: bool) -> list[str]:
    """Describe each change from the config `before` that would alter what the run's data means.

    The model, its tokenizer and `_BATCH_SETTINGS` may still be corrected as long as nothing has been `generated`.
    """
    now = public_copy(config)
    old = dict(_fixed_settings(before))
    changes = [(key, old[key], value) for key, value in _fixed_settings(now) if old.get(key, value) != value]
    changes += _model_changes(before, now) if generated else ()
    for key, default in _BATCH_SETTINGS.items() if generated else ():
        if (had := before["engine"].get(key, default)) != now["engine"][key]:
            changes.append((f"engine.{key}", had, now["engine"][key]))
    return [_describe(*change) for change in changes]


def all_differences(before: Mapping[str, Any], config: Config) -> list[str]:
    """Describe each change from the config `before`, but for those of the run's name and place."""
    now = {key: value for key, value in public_copy(config).items() if key not in _PLACE_KEYS}
    return [_describe(*change) for change in _changes("", before, now)]


def _changes(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values of each innermost difference. A setting that `old` lacks is a newer one."""
    if isinstance(old, dict) and isinstance(new, dict) and (not key or (old and old.keys() <= new.keys())):
        for name in (name for name in new if name in old or key.endswith(_OPEN_MAPS)):
            yield from _changes(f"{key}.{name}".lstrip("."), old.get(name), new[name])
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{key}.{index}" if len(old) > 1 else key, *pair)
    elif old != new:
        yield key, old, new


def _describe(key: str, was: Any, value: Any) -> str:
    old, new = (one_line(json.dumps(one, ensure_ascii=False), _VALUE_LENGTH) for one in (was, value))
    return f"{key} was {old} and is now {new}"


def _model_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, and the old and the new value, if the model or its tokenizer is another one."""
    old, new = before["engine"], now["engine"]
    if not is_same("model", before, now):
        yield "engine.model", old["model"], new["model"]
    has_own_tokenizer = any(engine.get("tokenizer") not in (None, engine["model"]) for engine in (old, new))
    if has_own_tokenizer and not is_same("tokenizer", before, now):
        yield "engine.tokenizer", old.get("tokenizer"), new["tokenizer"]


def _fixed_settings(raw: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each setting that a resumed run may not change.

    A name that only one of two configs yields is no difference: a stage may be added, or the tasks left out.
    """
    yield "seed", raw["seed"]
    yield "a step", "groups_per_step" if (raw.get("training") or {}).get("groups_per_step") else "one batch"
    stages = [(f"stages.{index}.", stage) for index, stage in enumerate(raw.get("stages", ()))]
    if stages or raw["tasks"]:
        yield "the plan", "stages" if stages else "tasks"
    for prefix, stage in stages or [("", raw)]:
        if stage["tasks"]:
            yield f"the number of {prefix}tasks", len(stage["tasks"])
        for index, taskset in enumerate(stage["tasks"]):
            section = f"{prefix}tasks.{index}" if len(stage["tasks"]) > 1 else f"{prefix}tasks"
            settings = _ADDED_KEYS | taskset | {f"columns.{role}": name for role, name in taskset["columns"].items()}
            del settings["columns"]
            yield from ((f"{section}.{key}", value) for key, value in settings.items() if key not in _CHANGEABLE_KEYS)
