"""Rewrites the modules of our vLLM engine so that mypy can check their use of vLLM. Line numbers stay the same.

- `Any` becomes vLLM's type, by the name of what it annotates.
- `**arguments` in a call of vLLM's becomes the keywords that our source puts in that dict.
- The method that `collective_rpc` names is also called on the worker.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import PurePath

PACKAGE = PurePath("rollstream/engines/vllm")
TYPES = {
    "vllm.v1.engine.async_llm.AsyncLLM": ["llm", "_llm"],
    "vllm.config.VllmConfig": ["settings", "engine_config"],
    "vllm.outputs.CompletionOutput": ["output", "outputs", "_unsent"],
    "vllm.outputs.RequestOutput": ["_run"],
    "vllm.logprobs.LogprobsOnePosition": ["logprobs"],
    "vllm.inputs.MultiModalInput": ["result"],
    "vllm.multimodal.inputs.MultiModalKwargsItem": ["inputs"],
    "vllm.multimodal.processing.BaseProcessingInfo": ["processing"],
    "vllm.multimodal.inputs.PlaceholderRange": ["placeholder"],
    "vllm.lora.request.LoRARequest": ["lora", "request"],
    "vllm.v1.worker.gpu_worker.Worker": ["worker", "self"],
}
"""The names of the parameters, attributes and functions whose `Any` or `list[Any]` stands for each type."""

_TYPE_OF = {name: path for path, names in TYPES.items() for name in names}
_WORKER = _TYPE_OF["worker"]
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_STARS = {"args": "*", "kwargs": "**"}
_FOOTER = "\n".join(
    [
        *(f"import {path.rpartition('.')[0]}" for path in TYPES),
        "import typing",
        "import rollstream.engines.vllm.worker",
        "UNKNOWN: typing.Any",
        "WORKER: rollstream.engines.vllm.worker.Extension",
    ]
)


def typed_copies(sources: dict[str, str]) -> dict[str, str]:
    """Return the rewritten text of each module, by its file's name."""
    trees = {name: ast.parse(text) for name, text in sources.items()}
    dicts = DictContents(list(trees.values()))
    copies = {}
    for name, tree in trees.items():
        text = _replace(sources[name], [*_annotations(tree), *_keywords(tree, dicts), *_worker_calls(tree)])
        # vLLM makes the extension a base of its worker's class.
        copies[name] = f"{text.replace('class Extension:', f'class Extension({_WORKER}):')}\n{_FOOTER}\n"
    return copies


def _annotations(tree: ast.Module) -> Iterator[tuple[ast.AST, str]]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.arg(arg=name, annotation=annotation)
                | ast.FunctionDef(name=name, returns=annotation)
                | ast.AsyncFunctionDef(name=name, returns=annotation)
                | ast.AnnAssign(target=ast.Name(name) | ast.Attribute(attr=name), annotation=annotation)
            ) if annotation and name in _TYPE_OF and not _is_double_starred(node, tree):
                if (text := ast.unparse(annotation)) in ("Any", "list[Any]"):
                    yield annotation, text.replace("Any", _TYPE_OF[name])


def _is_double_starred(node: ast.AST, tree: ast.Module) -> bool:
    return any(isinstance(each, ast.arguments) and each.kwarg is node for each in ast.walk(tree))


def _keywords(tree: ast.Module, dicts: "DictContents") -> Iterator[tuple[ast.AST, str]]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    theirs = {alias.name for node in imports if re.match(r"vllm\b", node.module or "") for alias in node.names}
    for call in _calls(tree):
        for keyword in call.keywords:
            if keyword.arg is None and _name(call.func) in theirs:
                entries = dicts.entries(keyword.value)
                if not entries:
                    raise SystemExit(f"Cannot tell which keywords are passed in {ast.unparse(call)}.")
                constants = {key: ast.unparse(value) for key, value in entries if isinstance(value, ast.Constant)}
                yield keyword, ", ".join(f"{key}={constants.get(key, 'UNKNOWN')}" for key in dict(entries))


def _worker_calls(tree: ast.Module) -> Iterator[tuple[ast.AST, str]]:
    for call in _calls(tree):
        if _name(call.func) == "collective_rpc":
            if not isinstance(method := call.args[0], ast.Constant):
                raise SystemExit(f"Cannot tell which method is called in {ast.unparse(call)}.")
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            arguments = [f"{star}{ast.unparse(given[key])}" for key, star in _STARS.items() if key in given]
            yield method, f"str(lambda: WORKER.{method.value}({', '.join(arguments)}))"


class DictContents:
    """Finds all that our source may put in a dict, by following assignments, return values and arguments."""

    def __init__(self, trees: list[ast.Module]) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self._parent = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._functions = [node for node in nodes if isinstance(node, _FUNCTIONS)]
        self._calls = [node for node in nodes if isinstance(node, ast.Call)]

    def entries(self, node: ast.expr, seen: frozenset[ast.expr] = frozenset()) -> list[tuple[str, ast.expr]]:
        """Return each key that the expression may have, with an expression that may be its value."""
        if node in seen:
            return []
        seen |= {node}
        own, parts = [], []
        match node:
            case ast.Dict(keys, values):
                pairs = list(zip(keys, values, strict=True))
                own = [(key.value, value) for key, value in pairs if isinstance(key, ast.Constant)]
                parts = [value for key, value in pairs if key is None]
            case ast.BinOp(first, ast.BitOr(), second) | ast.IfExp(body=first, orelse=second):
                parts = [first, second]
            case ast.Subscript(outer, ast.Constant(wanted)):
                parts = [value for key, value in self.entries(outer, seen) if key == wanted]
            case ast.Call(callee):
                bodies = (ast.walk(function) for function in self._functions if function.name == _name(callee))
                parts = [each.value for body in bodies for each in body if isinstance(each, ast.Return) and each.value]
            case ast.Name(name):
                own, parts = self._sources(name, node)
        return own + [entry for part in parts for entry in self.entries(part, seen)]

    def _sources(self, name: str, node: ast.AST) -> tuple[list[tuple[str, ast.expr]], list[ast.expr]]:
        """Return the entries that are set in a variable, and the expressions that are assigned or passed to it."""
        own, parts = [], []
        while not (own or parts) and (node := self._parent.get(node)):
            if not isinstance(node, _FUNCTIONS | ast.Module):
                continue
            for statement in node.body if isinstance(node, ast.Module) else ast.walk(node):
                match statement:
                    case (
                        ast.Assign([target], value)
                        | ast.AnnAssign(target, value=value)
                        | ast.AugAssign(target, _, value)
                    ):
                        if isinstance(target, ast.Name) and target.id == name and value:
                            parts.append(value)
                        elif isinstance(target, ast.Subscript) and _name(target.value) == name:
                            own += [(target.slice.value, value)] if isinstance(target.slice, ast.Constant) else []
            if isinstance(node, _FUNCTIONS):
                named = [argument.arg for argument in node.args.args if argument.arg != "self"]
                for call in (call for call in self._calls if _name(call.func) == node.name):
                    passed = [*zip(named, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
                    parts += [value for key, value in passed if key == name]
                    if node.args.kwarg and node.args.kwarg.arg == name:
                        own += [(key, value) for key, value in passed if key and key not in named]
                        parts += [value for key, value in passed if key is None]
        return own, parts


def _calls(tree: ast.Module) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _name(node: ast.expr) -> str | None:
    """Return the last name of `a` or `a.b`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _replace(text: str, replacements: list[tuple[ast.AST, str]]) -> str:
    lines = text.encode().splitlines(keepends=True)  # Column offsets count bytes.
    for node, new in sorted(replacements, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        first, last = node.lineno - 1, node.end_lineno - 1
        joined = lines[first][: node.col_offset] + new.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [joined, *[b"\n"] * (last - first)]
    return b"".join(lines).decode()
