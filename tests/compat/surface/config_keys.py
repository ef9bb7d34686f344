"""The config's keys, with their defaults and the values that they accept, from the schema of `rs.Config`."""

import json

import rollstream as rs
from tests.compat.surface.compare import REQUIRED
from tests.compat.surface.import_paths import PATHS, resolve

_ENGINE = {"kind": "sim", "model": "m"}
_COMMON = {
    "engine": _ENGINE,
    "models": {"*": _ENGINE},
    "eval": {"tasks": [{"path": "t.jsonl", "columns": {}}]},
    "reward": {"*": [{"use": "math"}]},
    "scheduler": {"dynamic_timeout": {}},
    "pipeline": {"operators": [{"use": "pass_rate"}], "advantage": {"use": "grpo"}},
    "training": {"max_staleness": 0},
    "gateway": {},
}
# Between them they have every section, since `tasks` and `stages` exclude each other.
_WITH_TASKS = _COMMON | {"tasks": [{"path": "t.jsonl"}]}
_WITH_STAGES = _COMMON | {"stages": [{"tasks": [{"path": "t.jsonl"}]}]}

_SHORT_FORMS = {
    "tasks": ["t.jsonl", {"path": "t.jsonl"}, ["t.jsonl", "u.jsonl"]],
    "eval.tasks": ["t.jsonl", {"path": "t.jsonl"}],
    "stages[].tasks": ["t.jsonl", {"path": "t.jsonl"}],
    "reward": ["math", {"use": "math"}, ["math", "length"], {"a": "math", "b": ["exact"]}],
    "workflow": ["flow.py:solve", {"a": "chat", "b": "flow.py:solve"}],
    "pipeline.operators": [["pass_rate"]],
    "pipeline.advantage": ["rloo"],
    "pipeline.max_bytes": ["2GiB"],
    "reward.*[].memory": ["2GiB"],
    "redis": ["redis://localhost", "rediss://localhost", "unix:///redis.sock"],
}


def describe():
    facts = {}
    for key, field, required in _fields():
        section, _, name = key.rpartition(".")
        facts.setdefault(section or "top level", {})[name] = REQUIRED if required else _default(field)
    for use in ("code", "exact", "format", "judge", "length", "math", "symbolic"):
        (part,) = _load({"engine": _ENGINE, "reward": use}).reward[use]
        facts[f"reward: {use}"] = {"where": part.where, "timeout": part.timeout}
    return facts


def section_classes():
    """The pinned classes that each section is an instance of."""
    classes = {path: resolve(path) for path in PATHS if path.startswith("rollstream.config.")}
    sections = {key.rpartition(".")[0] for key, _, _ in _fields()} - {""}
    return {
        section: [path for path, cls in classes.items() if isinstance(value, cls)]
        for section in sorted(sections)
        if (value := _read(_load(_example(section)), section)) is not None
    }


def accepted_values():
    """Each key's choices, inclusive bounds and short forms, as JSON, where they make a valid config."""
    found = {}
    for key, field, _ in _fields():
        values = list(_SHORT_FORMS.get(key, ()))
        for option in field.get("anyOf", [field]):
            values += option.get("enum", []) + [option[k] for k in ("const", "minimum", "maximum") if k in option]
            values += [None] * (option.get("type") == "null")
        if accepted := [json.dumps(value) for value in values if not refusal(key, value)]:
            found[key] = accepted
    return found


def refusal(key, value):
    """Why a config with this value at this key is refused, or None."""
    raw = node = json.loads(json.dumps(_example(key)))
    *parents, last = _steps(key)
    for step in parents:
        node = node[step] if step == 0 else node.setdefault(step, {})
    node[last] = value
    if value == "openai":
        node["url"] = "http://127.0.0.1:8000/v1"
    try:
        _load(raw)
    except ValueError as error:
        return str(error)
    return None


def _fields():
    """Every dotted key, with `[]` for a list's items and `*` for a map's, its schema, and whether it is required."""
    schema = rs.Config.model_json_schema()

    def walk(node, place):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for name, field in node.get("properties", {}).items():
            key = f"{place}.{name}".removeprefix(".")
            yield key, field, name in node.get("required", ())
            yield from walk(field, key)
        for option in node.get("anyOf", ()):
            yield from walk(option, place)
        for inner, mark in ((node.get("items"), "[]"), (node.get("additionalProperties"), ".*")):
            if isinstance(inner, dict):
                yield from walk(inner, place + mark)

    return list(walk(schema, ""))


def _default(field):
    if "default" not in field:
        return "a section"
    # As text, since an empty list or map would otherwise be free to grow.
    return json.dumps(field["default"]) if isinstance(field["default"], list | dict) else field["default"]


def _example(key):
    return _WITH_STAGES if key.startswith("stages") else _WITH_TASKS


def _steps(key):
    return [0 if step == "[]" else step for step in key.replace("[]", ".[]").split(".")]


def _load(raw):
    named = {section: {"any": raw[section]["*"]} for section in ("models", "reward") if "*" in (raw.get(section) or ())}
    return rs.Config.model_validate(raw | named)


def _read(config, key):
    """None for a section that the examples lack, which a later release has added."""
    for step in _steps(key):
        if step in (0, "*"):
            config = next(iter(config.values() if step == "*" else config), None) if config else None
        else:
            config = getattr(config, step, None)
    return config
