"""The context that a workflow gets beside its task."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rollstream.engines.models import Models
from rollstream.episodes.journal.journal import Journal
from rollstream.episodes.journal.steps import run_step
from rollstream.episodes.recorder import Recorder
from rollstream.episodes.sampler import AttemptContext, Deadline, Sampler
from rollstream.errors import PermanentError
from rollstream.wire import Message
from rollstream.workflows.agent_model import AgentModel
from rollstream.workflows.chat import Chat
from rollstream.workflows.tools import Tool, Toolbox

if TYPE_CHECKING:
    from rollstream.workflows.agent_command import AgentResult
    from rollstream.workflows.openai_client import Recording

_NO_TOOLS = Toolbox(())


class Context:
    """A workflow's second argument: one sample's access to the run's models and tools."""

    def __init__(self, attempt: AttemptContext, sample: int, seed: int, deadline: Deadline, journal: Journal) -> None:
        # The runner uses these private attributes too. Workflows must not.
        self._attempt, self._deadline, self._sampler = attempt, deadline, Sampler(attempt, seed, journal)
        self._journal, self._bridge = journal, journal.bridge
        self._models: Models | None = None
        self._tools = attempt.tools
        self.sample: int = sample
        """The index of this sample among the task's `n`, from 0."""
        self.seed: int = seed
        """This sample's seed, which is the same on every attempt."""
        self.published: dict[str, Any] = {}
        """Entries to show in the runner's live state. `rollstream status` quotes the one called `waiting_for`."""

    @property
    def attempt_id(self) -> str:
        """An id unique to this attempt at this sample, such as for naming a sandbox. The `cleanup` hook gets it."""
        lease = self._attempt.lease
        return f"{lease.token if lease else 'debug'}-{self.sample}"

    @property
    def episode_id(self) -> str:
        """An id that stays the same while this sample is resumed, and is new whenever it starts over.

        Use it to name a sandbox that outlives its runner. The `episode_cleanup` hook gets it.
        """
        return self._journal.episode_id

    @property
    def time_left(self) -> float:
        """The seconds until this attempt is cancelled."""
        return self._deadline.time_left()

    @property
    def models(self) -> Models:
        """The config's auxiliary models by name, and as `policy` the one that is being trained."""
        if self._models is None:
            self._models = Models(self._attempt.models, self._bridge, self._sampler)
        return self._models

    @property
    def tools(self) -> Mapping[str, Callable[..., Any]]:
        """The functions of the config's `tools`, and the tools of its [`mcp_servers`](mcp.md), by name."""
        return self._tools

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        chat_template_kwargs: Mapping[str, Any] = {},
    ) -> Chat:
        """Start a conversation with the model that is being trained.

        Args:
            messages: The first messages, such as `task.messages`, or the text of one user message. They are copied.
            tools: The tools to offer. Each is a function, of which the model is told the name, docstring and typed
                parameters, or an OpenAI-style schema, whose calls you answer with `Chat.add`. By default they are the
                task's `tools`, and `[]` offers none.
            chat_template_kwargs: Variables for the chat template, on top of the task's and the config's.
        """
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        attempt, toolbox = self._attempt, Toolbox(tools) if tools else _NO_TOOLS
        if tools == () and attempt.task_tools:
            toolbox = Toolbox(attempt.task_tools, self._tools)
        recorder = Recorder(self._sampler, {**attempt.template_kwargs, **chat_template_kwargs})
        return Chat(messages, toolbox, recorder, attempt.sampling, self._bridge)

    def step(self, function: Callable[..., Any], /, *args: Any, once: bool = False, **kwargs: Any) -> Any:
        """Call a function and [record its result](episodes.md#recorded-steps), so that a rerun does not call it again.

        Await this in async code, and call it without `await` in blocking code.

        Args:
            function: A function, blocking or async.
            *args: Its arguments.
            once: Whether it must never run twice. If a crash interrupts it, the episode starts over.
            **kwargs: Its keyword arguments.

        Returns:
            The result as it is stored, also on the first run: a tuple as a list, and a dataclass as a dict.

        Raises:
            PermanentError: The result cannot be stored, or takes more than 4 MiB.
        """
        if not callable(function):
            raise PermanentError(f"ctx.step takes a function and then its arguments, not {function!r:.80}")
        return run_step(self._sampler.scope(), partial(function, *args, **kwargs), once)

    def run_agent(
        self,
        command: Sequence[str | os.PathLike[str]] | Callable[[dict[str, str]], Sequence[str | os.PathLike[str]]],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | Callable[[dict[str, str]], Mapping[str, str]] | None = None,
        input: str = "",
        check: bool = True,
    ) -> "AgentResult":
        """Run a [command-line agent](workflows.md#command-line-agents), whose model is the one being trained.

        Await this in async code, and call it without `await` in blocking code.

        Args:
            command: The program and its arguments, or a function that makes them from the endpoint's variables, such
                as `OPENAI_BASE_URL`.
            cwd: The folder to run in. By default, the runner's.
            env: Further environment variables, or a function that makes them. Few of the runner's are inherited.
            input: The text of its standard input.
            check: Whether an exit status other than 0 is an error.

        Raises:
            RollstreamError: The command failed or got no reply from the model, or the engine failed.
        """
        # aiohttp is imported only by a runner that needs it.
        from rollstream.workflows.agent_command import run_agent

        result: AgentResult = self._bridge.call(run_agent(self._agent_model(), command, cwd, env or {}, input, check))
        return result

    def openai(self) -> "Recording":
        """Return OpenAI clients that record what they sample, for agent code. This needs the `openai` extra."""
        from rollstream.workflows.openai_client import Recording

        return Recording(self._agent_model(), self._bridge)

    def _agent_model(self) -> AgentModel:
        return AgentModel(self._sampler, self._attempt.sampling, self._attempt.template_kwargs)
