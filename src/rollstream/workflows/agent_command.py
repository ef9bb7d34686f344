"""Runs a command-line agent against its sample's own endpoint, for `Context.run_agent`."""

import asyncio
import errno
import os
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from rollstream.errors import PermanentError, RollstreamError
from rollstream.util.aio import race
from rollstream.util.commands import OutputPipe, guarded, quote_stderr, search_path
from rollstream.workflows.agent_endpoint import AgentEndpoint
from rollstream.workflows.agent_model import AgentModel
from rollstream.workflows.agent_turns import AgentTurns

Words = Sequence[str | os.PathLike[str]]
Variables = Mapping[str, str | os.PathLike[str]]

_OUTPUT_BYTES = 1 << 20
_INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "LOGNAME", "SHELL", "TMPDIR", "TZ", "USER")
"""The runner's variables that an agent gets. A list of those to hide would miss some provider's key."""
_DEFAULTS = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
"""Without this, openai-agents uploads each episode to OpenAI."""


@dataclass
class AgentResult(AgentTurns):
    """A command-line agent that has ended, which `Context.run_agent` returns."""

    returncode: int
    """The command's exit status, which is 128 + N after signal N."""
    stdout: str
    """The last MiB of its standard output."""
    stderr: str
    """The last MiB of its standard error."""
    truncated: bool
    """Whether `stdout` lacks its beginning."""
    _model: AgentModel = field(repr=False)
    _metrics: dict[str, float] = field(repr=False)

    if TYPE_CHECKING:  # This lets `run_agent()` type-check both with and without `await`.

        def __await__(self) -> Generator[Any, None, Self]: ...


async def run_agent(
    model: AgentModel,
    command: Words | Callable[[dict[str, str]], Words],
    cwd: str | os.PathLike[str] | None,
    env: Variables | Callable[[dict[str, str]], Variables],
    stdin: str,
    check: bool,
) -> AgentResult:
    """Run the command to its end. `Context.run_agent` describes the arguments."""
    if cwd is not None and not os.path.isdir(cwd):
        raise PermanentError(f"run_agent's `cwd` {cwd} is not a folder")
    endpoint = AgentEndpoint(model)
    async with AsyncExitStack() as stack:
        access = await stack.enter_async_context(endpoint.serving())
        words = _checked_words(command(dict(access)) if callable(command) else command)
        variables = _environment(env(dict(access)) if callable(env) else env, access)
        stdout, stderr = (stack.enter_context(closing(OutputPipe(_OUTPUT_BYTES))) for _ in range(2))
        process = await _start(words, cwd, variables, stdin, stdout, stderr)
        try:
            await race(process.wait(), model.failed.wait())
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            status = await process.wait()
    if model.failure:
        raise model.failure
    turns = model.recorder.turns
    if not turns or (check and status):
        message = f"the agent {words[0]!r} exited with status {status}"
        if endpoint.last_refusal:
            message += f"; the last call that was refused: {endpoint.last_refusal}"
        elif not turns:
            message += " and never called the model: it must use OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
        raise RollstreamError((message + quote_stderr(stderr.text())).replace(access["OPENAI_API_KEY"], "***"))
    metrics = {"refused_calls": float(endpoint.refused_calls)}
    return AgentResult(status, stdout.text(), stderr.text(), stdout.is_cut, model, metrics)


async def _start(
    words: list[str],
    cwd: str | os.PathLike[str] | None,
    env: dict[str, str],
    stdin: str,
    stdout: OutputPipe,
    stderr: OutputPipe,
) -> asyncio.subprocess.Process:
    # A file, unlike a pipe, takes any amount whether or not the agent reads it.
    with tempfile.TemporaryFile() as given:
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        files: dict[str, Any] = {"stdin": given, "stdout": stdout.writer, "stderr": stderr.writer}
        try:
            return await asyncio.create_subprocess_exec(
                *guarded(words), cwd=cwd, env=env, start_new_session=True, **files
            )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno != errno.E2BIG:
                raise
            raise PermanentError(f"run_agent cannot pass its arguments ({error}): give the text as `input`") from None


def _checked_words(command: Words) -> list[str]:
    is_list = isinstance(command, list | tuple) and all(isinstance(word, str | os.PathLike) for word in command)
    if not is_list or not command:
        raise PermanentError(f"run_agent takes a list of strings, the program and its arguments, not {command!r:.80}")
    return [os.fspath(word) for word in command]


def _environment(env: Variables, access: dict[str, str]) -> dict[str, str]:
    """Return the agent's whole environment, or raise PermanentError if `env` would hand it the runner's keys."""
    if env.keys() >= os.environ.keys():
        raise PermanentError("run_agent's `env` has the runner's whole environment, keys too: give only what is needed")
    for name, value in env.items():
        if not isinstance(value, str | os.PathLike):
            raise PermanentError(f"run_agent's `env` needs a string for {name}, not {type(value).__name__}")
        if access.get(name, value) != value:
            raise PermanentError(f"run_agent sets {name} itself, to reach the model: leave it out of `env`")
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"PATH": search_path()}
    return inherited | _DEFAULTS | {name: os.fspath(value) for name, value in env.items()} | access
