"""Generates api.md from the signatures and docstrings of the public Python API."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import griffe

from generators.markdown import NOTICE, flat, link, table
from generators.public_api import (
    Member,
    Public,
    definition,
    load_exports,
    members,
    parameters,
    problems,
    sections,
    twin_of,
)

SOURCE = Path(__file__).resolve().parents[2] / "src"

INTRODUCTION = """
```python
import rollstream as rs  # Every name below is under `rs`: rs.connect, rs.Task, rs.rewards.math, rs.errors.InputError.
```

The public interface is this page, the [config](config.md), the [commands](cli.md), the HTTP routes of the
[gateway](gateway.md) and of [monitoring](monitoring.md), and what the pages on [TRL](trl.md) and [verl](verl.md) name.
**Everything else is internal** and may change in any release:
other modules, names that start with `_`, and the constructors of the objects that you are handed, such as `Run`.

The import paths that these names had in 0.1.0 keep working, and so does `rollstream.engines.vllm_worker.Extension`.
"""

TOPICS = {
    "Start and connect": "start connect Run Config RunnerCall Answer",
    "Submit": "read_tasks Run.submit Run.batch Run.end_of_data Closing Batch BatchStatus Outcome Summary",
    "Read and train": "Run.reader Reader Step MicroBatch StepDataset collate sampler_logprobs mismatch Run.for_trl",
    "Weights": "Run.publish_weights Delivery Publication",
    "Evals": "Run.evaluations Evaluation Score",
    "Workflows": "Context Chat Reply ToolCall Recording AgentResult Models Model Scores recorded",
    "Images": "image Media ProcessorSpec",
    "Mixtures of experts": "replay_routes",
    "Rewards": "rewards.math rewards.exact rewards.format rewards.length rewards.symbolic rewards.code rewards.judge",
    "Your own engine": "Engine EngineInfo Request Constraint Tokens",
    "Data types": "Task Sampling Experience Group",
    "Errors": "RollstreamError",
    "Asyncio": "Opening",
}
"""The entries under each heading. The other errors and the asyncio twins are tables under the last two headings."""

_BUILT_BY_USERS = ("Closing", "EngineInfo", "Experience", "Group", "Sampling", "Task", "Tokens")
_LINE_LENGTH = 100


def api_page(source: Path = SOURCE, topics: Mapping[str, str] = TOPICS) -> Iterator[str]:
    """Yield the page's paragraphs. Exits with a list of all that is wrong if the API is not fully described."""
    page = _Page(load_exports(source), {topic: names.split() for topic, names in topics.items()})
    paragraphs = [] if page.problems else list(page.paragraphs())
    if page.problems:
        raise SystemExit("\n".join(["docs/api.md cannot be written:", *dict.fromkeys(page.problems)]))
    yield from paragraphs


class _Page:
    """Renders the page, and collects the problems that it meets."""

    def __init__(self, exports: dict[str, Public], topics: Mapping[str, Sequence[str]]) -> None:
        self._exports, self._topics = exports, topics
        self._entries = [name for names in topics.values() for name in names]
        self._errors = [name for name in exports if name.startswith("errors.")]
        self._twins = sorted(name for name in exports if twin_of(name) in exports)
        self._headings = {*self._entries}
        for name in self._headings & exports.keys():
            if exports[name].is_class:
                self._headings |= {f"{name}.{member.name}" for member in members(exports[name]) if member.is_function}
        unlisted = exports.keys() - {*self._entries, *self._errors, *self._twins}
        self.problems = [*problems(exports), *(f"{name} is exported and is not in TOPICS" for name in sorted(unlisted))]

    def paragraphs(self) -> Iterator[str]:
        yield from ("# Python reference", NOTICE, INTRODUCTION)
        yield table(("Topic", "Entries"), [(topic, self._contents(topic)) for topic in self._topics])
        for topic, names in self._topics.items():
            yield f"## {topic}"
            for name in names:
                yield from self._entry(name)
            if topic == "Errors":
                yield "### `errors`"
                yield table(("Error", "Is a", "Meaning"), map(self._error_row, self._errors))
            if topic == "Asyncio":
                yield "### Twins"
                yield "Each has the arguments and attributes of the blocking function or class that it names."
                yield table(("Name", "How it differs"), [(f"`{n}`", self._text(self._exports[n])) for n in self._twins])

    def _contents(self, topic: str) -> str:
        tables = {"Errors": [link("errors")], "Asyncio": ["[the twins of the blocking API](#twins)"]}
        return ", ".join([*map(link, self._topics[topic]), *tables.get(topic, ())])

    def _entry(self, name: str) -> Iterator[str]:
        owner, _, method = name.partition(".")
        found = self._exports[name] if name in self._exports else self._exports[owner][method]
        yield f"### `{name}`"
        yield from self._class(name, found) if found.is_class else self._function(found)

    def _class(self, name: str, cls: griffe.Class) -> Iterator[str]:
        attributes = [member for member in members(cls) if member.is_attribute]
        methods = {f"{name}.{member.name}": member for member in members(cls) if member.is_function}
        if name in _BUILT_BY_USERS:
            yield self._constructor(cls, [field for field in attributes if "property" not in field.labels])
        yield self._text(cls)
        if attributes:
            yield table(("Attribute", "Type", "Meaning"), map(self._attribute_row, attributes))
        if elsewhere := [method for method in methods if method in self._entries]:
            yield f"Methods under other topics: {', '.join(map(link, elsewhere))}."
        for heading, method in methods.items():
            if heading not in elsewhere:
                yield f"#### `{heading}`"
                yield from self._function(method)

    def _attribute_row(self, attribute: griffe.Attribute) -> tuple[str, str, str]:
        if attribute.annotation is None:
            self.problems.append(f"{attribute.parent.name}.{attribute.name} has no type annotation")
        return f"`{attribute.name}`", f"`{self._type(attribute.annotation, attribute)}`", self._text(attribute)

    def _error_row(self, name: str) -> tuple[str, str, str]:
        error = self._exports[name]
        return f"`{error.name}`", ", ".join(f"`{base}`" for base in error.bases), self._text(error)

    def _constructor(self, cls: griffe.Class, fields: Sequence[griffe.Attribute]) -> str:
        """Return a struct's constructor, without the types, which the table of its attributes has."""
        star = ["*"] if cls.keywords.get("kw_only") else []
        arguments = [field.name if field.value is None else f"{field.name}={_default(field.value)}" for field in fields]
        return _call(cls.name, [*star, *arguments])

    def _function(self, function: griffe.Function) -> Iterator[str]:
        yield self._signature(function)
        yield self._text(function)
        items = []
        for section in sections(function):
            if isinstance(section, griffe.DocstringSectionParameters):
                items += [f"`{argument.name}`: {argument.description}" for argument in section.value]
            elif isinstance(section, griffe.DocstringSectionReturns):
                items += [f"*Returns:* {result.description}" for result in section.value]
            elif isinstance(section, griffe.DocstringSectionRaises):
                items += [f"*Raises* `{error.annotation}`: {error.description}" for error in section.value]
        if items:
            yield "\n".join(f"- {self._linked(flat(item))}" for item in items)

    def _signature(self, function: griffe.Function) -> str:
        arguments: list[str] = []
        for name, parameter in parameters(function).items():
            if parameter.kind is griffe.ParameterKind.keyword_only and not any(a.startswith("*") for a in arguments):
                arguments.append("*")
            default = "" if parameter.default is None or name.startswith("*") else f" = {_default(parameter.default)}"
            arguments.append(f"{name}: {self._type(parameter.annotation, function)}{default}")
        name = f"async {function.name}" if "async" in function.labels else function.name
        return _call(name, arguments, f" -> {self._type(function.returns, function)}")

    def _type(self, annotation: griffe.Expr | str | None, user: Member) -> str:
        """Return an annotation as text in which each of rollstream's type aliases is replaced by what it stands for."""
        if not isinstance(annotation, griffe.Expr):
            return str(annotation)
        text = ""
        for part in annotation.iterate(flat=True):
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("rollstream."):
                found = definition(user, part.canonical_path)
                if found.is_attribute:
                    text += self._type(found.value, user)
                    continue
                # The classes of the config's sections are public through config.md.
                if found not in self._exports.values() and not found.path.startswith("rollstream.config."):
                    self.problems.append(f"{user.path} uses the type {found.name}, which is not exported")
            text += part.name if isinstance(part, griffe.ExprName) else str(part)
        return text.replace("'", '"')

    def _text(self, documented: Public | Member) -> str:
        """Return the paragraphs of a docstring that come before its `Args:`, each on one line."""
        paragraphs = sections(documented)[0].value.split("\n\n")
        return "\n\n".join(self._linked(flat(paragraph)) for paragraph in paragraphs)

    def _linked(self, text: str) -> str:
        """Turn mentions of this page's classes and methods, and of other pages, into links."""
        text = re.sub(
            r"`([A-Z][\w.]+)`", lambda match: link(match[1]) if match[1] in self._headings else match[0], text
        )
        return re.sub(r"\bdocs/(\w+\.md)", r"[\1](\1)", text)


def _default(value: griffe.Expr | str) -> str:
    """Return a default value as text. One that is an internal constant is `...`, and its description says more."""
    return "..." if isinstance(value, griffe.ExprName) else str(value).replace("'", '"')


def _call(name: str, arguments: Sequence[str], result: str = "") -> str:
    """Return a signature as a code block, wrapped between its arguments."""
    lines = [f"{name}("]
    for index, argument in enumerate(arguments):
        piece = argument + ("," if index + 1 < len(arguments) else f"){result}")
        if index and len(lines[-1]) + 1 + len(piece) > _LINE_LENGTH:
            lines.append(" " * len(name))
        lines[-1] += (" " if index else "") + piece
    return "```python\n" + ("\n".join(lines) if arguments else f"{name}(){result}") + "\n```"
