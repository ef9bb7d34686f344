"""Checks each model's chat template: its settings, its variables, and its round trip with tools."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollstream.check.findings import Finding, Status
from rollstream.config import Config
from rollstream.config.engine import EngineConfig
from rollstream.config.root import workflow_named, workflows_of
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError, PermanentError
from rollstream.rendering.renderer import Renderer, check_settings, load_renderer
from rollstream.rendering.template import QUESTION
from rollstream.workflows.configured_tools import ConfiguredTools

Schemas = list[dict[str, Any]]


class NoTokenizerError(InputError):
    """A model's tokenizer cannot be loaded here, which does not show that its engine could not."""


def tool_schemas(config: Config) -> Schemas:
    """Load the config's tools, and return their schemas. Raises InputError."""
    return ConfiguredTools(config).schemas


def renderer_of(config: Config, engine: EngineConfig) -> Renderer:
    """Load a model's renderer. Raises InputError for a bad setting, and NoTokenizerError for its tokenizer."""
    _check_settings(config, engine)
    if ":" in engine.kind and not engine.tokenizer:
        raise NoTokenizerError("your own engine names its tokenizer only once it runs: set `engine.tokenizer`")
    try:
        return load_renderer(engine, config.base)
    except InputError as error:
        raise NoTokenizerError(str(error)) from None


def _check_settings(config: Config, engine: EngineConfig) -> None:
    """Check the template's file and the tool format, unless they may be only on another cluster's nodes."""
    path = Path(engine.chat_template or "")
    if config.ray == "local" or not (":" in engine.tool_format or (path.is_absolute() and not path.exists())):
        check_settings(engine, config.base)


def round_trip(renderer: Renderer, tools: Schemas, kwargs: Mapping[str, Any], *, offered: bool) -> Finding:
    """Prove a template with these tools and variables. `offered` says that the model is certain to get the tools."""
    status: Status = "error"
    try:
        renderer.template.check_variables(kwargs)
        # A template that refuses a made-up conversation may still take the real ones.
        status = "warning"
        renderer.render([QUESTION], None, kwargs)
        status = "error" if tools and offered else "warning"
        return Finding("ok", "template", "template", renderer.check(tools or None, kwargs))
    except PermanentError as error:
        return Finding(status, "template", "template", str(error))


def configured_round_trips(config: Config, renderer: Renderer, schemas: Schemas) -> Iterator[Finding]:
    """Yield the policy's round trip with the config's tools, under the variables of each task set."""
    sources: Sequence[SourceConfig | None] = config.sources or [None]
    for source in sources:
        kwargs = source.chat_template_kwargs if source else {}
        yield round_trip(renderer, schemas, kwargs, offered=_offers_tools(config, source))


def _offers_tools(config: Config, source: SourceConfig | None) -> bool:
    """Return whether a set's tasks get the config's tools. Your own workflow may call them without offering them."""
    if source and source.workflow:
        return workflow_named(config, source.workflow) == "tools"
    return set(workflows_of(config).values()) == {"tools"}


def check_templates_quickly(config: Config) -> Iterator[Finding]:
    """Yield the findings on each template that the config gives a file, variables or tools. Raises InputError.

    Other templates are passed over, since loading a tokenizer would add seconds to every start.
    """
    for engine in config.engines.values():
        _check_settings(config, engine)
        is_policy, schemas = engine is config.engine, []
        # On another cluster, the tools may need packages that only its nodes have.
        if is_policy and config.ray == "local" and any(_offers_tools(config, s) for s in (None, *config.sources)):
            schemas = tool_schemas(config)
        variables = [engine.chat_template_kwargs, *(s.chat_template_kwargs for s in config.sources if is_policy)]
        if not (schemas or any(variables) or engine.chat_template):
            continue
        try:
            renderer = renderer_of(config, engine)
        except NoTokenizerError:
            continue
        if is_policy:
            yield from configured_round_trips(config, renderer, schemas)
        else:
            yield round_trip(renderer, [], {}, offered=False)
