"""Checks what tasks ask of their workflows: arguments that fit, and tools that exist and are offered."""

import inspect
from collections.abc import Iterator, Sequence

from rollstream.check.findings import Finding, by_cause
from rollstream.check.task_sets import TaskSet, workflow_of
from rollstream.check.templates import Schemas
from rollstream.config import Config
from rollstream.config.root import workflows_of
from rollstream.runners.executor import load_workflow
from rollstream.util.loading import suggest
from rollstream.wire import Task


def check_workflows(config: Config, tasksets: Sequence[TaskSet], schemas: Schemas) -> Iterator[Finding]:
    """Yield the findings on workflows that are known to load. `schemas` are the config's tools."""
    specs = set(workflows_of(config).values())
    signatures, tools = {spec: _signature(config, spec) for spec in specs}, _names(schemas)
    if tools and specs <= {"chat", "env"}:
        key = "tools" if config.tools else "mcp_servers"
        message = f"the config lists `{key}`, but the `{min(specs)}` workflow runs none"
        yield Finding("warning", "unused_tools", "setup", message, remedy="Set `workflow: tools`.")

    def fault(task: Task) -> str | None:
        spec, args = workflow_of(config, task), task.workflow_args
        try:
            signatures[spec].bind(task, None, **args)
        except TypeError as error:
            return f"its workflow_args do not fit the workflow {spec!r}: {error}"
        wanted = _names(task.tools) if args.get("only") is None else args["only"]
        if spec == "tools" and isinstance(wanted, list) and (absent := [name for name in wanted if name not in tools]):
            return f"the config's `tools` has no {absent[0]!r}: {suggest(str(absent[0]), tools)}"
        return None

    for taskset in tasksets:
        for task, cause, count in by_cause((task, cause) for task in taskset.tasks if (cause := fault(task))):
            message = f"{taskset.some(count)} will die at once, since their workflow cannot run them"
            remedy = "Mend `workflow_args` or `tools`, in the config or in those rows."
            yield Finding("error", "workflow_args", taskset.subject, message).at(task, cause, remedy, count)


def _signature(config: Config, spec: str) -> inspect.Signature:
    """Return the signature that a workflow is called by, which for a class is that of `run` without `self`."""
    code = load_workflow(config, spec)
    if not inspect.isclass(code):
        return inspect.signature(code)
    signature = inspect.signature(code.run)  # type: ignore[attr-defined]
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _names(schemas: Schemas) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]
