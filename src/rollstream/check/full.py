"""The whole of `rollstream check`, which goes on past each fault to find the others."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from rollstream.check.findings import Finding
from rollstream.check.leaks import leaks
from rollstream.check.prompts import check_prompts
from rollstream.check.rewards.parts import check_rewards
from rollstream.check.rows import check_rows
from rollstream.check.task_sets import read_start, sources_of, subject_of
from rollstream.check.templates import tool_schemas
from rollstream.check.workflows import check_workflows
from rollstream.config import Config
from rollstream.engines.registry import check_engine
from rollstream.episodes.grader import Graders
from rollstream.errors import RollstreamError
from rollstream.pipeline.operators.chain import Chain
from rollstream.producers.feeder import check_selectors
from rollstream.runners.executor import Executor
from rollstream.util.loading import load
from rollstream.util.private_random import redirect_global_functions

T = TypeVar("T")

_ENVIRONMENTS = "rollstream.integrations.environments.check:check_environments"
REWARD_SECONDS = 6.0
PROMPT_SECONDS = 2.0
"""The time after which the checks of rewards and of prompts take no more tasks into their samples."""


async def check(config: Config) -> list[Finding]:
    """Run every check, and return what each found."""
    findings: list[Finding] = []

    def attempt(step: Callable[[], T], kind: str = "setup", subject: str = "setup") -> T | None:
        """Return what a step returns, or record its error unless an earlier step had the same one."""
        try:
            return step()
        except RollstreamError as error:
            finding = Finding("error", kind, subject, str(error))
            if all(finding.message != other.message for other in findings):
                findings.append(finding)
            return None

    if config.environment:
        redirect_global_functions()
    graders = attempt(partial(Graders, config, ("inline", "pipeline", "scorer")))
    executor = attempt(partial(Executor, config))
    schemas = executor.tool_schemas if executor else attempt(partial(tool_schemas, config))
    for loader in (Chain, check_selectors):
        attempt(partial(loader, config))
    unchecked = list(_engines_elsewhere(config))
    for name, engine in config.engines.items():
        if name not in unchecked:
            attempt(partial(check_engine, engine, config.base))
    if not findings:
        findings.append(Finding("ok", "setup", "setup", "the config is valid, and all the code that it names loads"))
    findings += [
        Finding("not_checked", "setup", "setup", f"the {name} engine, which is not here") for name in unchecked
    ]

    tasksets = []
    for source, kind in sources_of(config):
        if taskset := attempt(partial(read_start, config, source, kind), "read", subject_of(source, kind)):
            tasksets.append(taskset)
            findings += check_rows(config, taskset)
    if not config.sources:
        findings.append(Finding("not_checked", "read", "tasks", "the config has none: `tasks=FILE` checks a file"))
    findings += leaks(config, tasksets)
    if executor:
        findings += check_workflows(config, tasksets, schemas or [])
    # Rewards go first, since a scorer's call forks, which a process with the tokenizer's threads should not.
    if graders:
        rewards = await check_rewards(config, graders, tasksets, REWARD_SECONDS)
    else:
        rewards = [Finding("not_checked", "reward", "reward", "it does not load")]
    if executor and config.environment:
        findings += await load("check", _ENVIRONMENTS, {}, config.base)(config, tasksets)
    return [*findings, *check_prompts(config, tasksets, schemas or [], PROMPT_SECONDS), *rewards]


def _engines_elsewhere(config: Config) -> Iterator[str]:
    """Yield the models whose engine is a server, or is on other machines than this one seems to be."""
    for name, engine in config.engines.items():
        if config.ray != "local" or engine.url or (engine.kind == "vllm" and not find_spec("vllm")):
            yield name
