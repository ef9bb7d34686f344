"""What a workflow is given beside its task."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from rollstream.config.root import POLICY
from rollstream.engines.models import Models, fitted
from rollstream.engines.pool import Affinity, EnginePool
from rollstream.engines.protocol import Completion
from rollstream.engines.tokenizer import Tokenizer, Tools
from rollstream.store.outside import Outside
from rollstream.tasking import Bridge
from rollstream.wire import Ids, Message, Sampling
from rollstream.wire.leases import Lease
from rollstream.workflows import tool_calls
from rollstream.workflows.chat import Chat
from rollstream.workflows.recorder import Recorder
from rollstream.workflows.seeds import derive
from rollstream.workflows.tools import Tool

if TYPE_CHECKING:
    from rollstream.workflows.openai_client import Recording


class Deadline:
    """This one never comes. A runner's samples have real ones."""

    def time_left(self) -> float:
        return math.inf

    def suspend(self) -> None:
        """Let no time run out until `restart`."""

    def restart(self) -> None:
        """Allow the whole time again, from now."""


@dataclass
class Setting:
    """What the samples of one attempt share."""

    models: Mapping[str, EnginePool]
    sampling: Sampling
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    lease: Lease | None = None
    outside: Outside | None = None
    """Like `lease`, only on a runner."""
    affinity: Affinity = field(default_factory=Affinity)
    opening: tuple[object, Ids] | None = None


class Sampler:
    """The model that is being trained, as one sample sees it."""

    __slots__ = ("calls", "seed", "setting", "tokenizer")

    def __init__(self, setting: Setting, seed: int) -> None:
        self.setting, self.seed, self.calls = setting, seed, 0
        self.tokenizer: Tokenizer = setting.models[POLICY].tokenizer

    def opening_ids(self, messages: list[Message], tools: Tools, begun: str) -> Ids:
        """The samples of a task mostly open with the same messages, which are then tokenized once."""
        setting = self.setting
        if not setting.opening or setting.opening[0] != (messages, tools, begun):
            ids = self.tokenizer.encode(tool_calls.render(self.tokenizer, messages, tools) + begun)
            setting.opening = (list(messages), tools, begun), ids
        return setting.opening[1]

    async def sample(self, prompt: Ids, sampling: Sampling) -> Completion:
        pool = self.setting.models[POLICY]
        request = fitted(pool, prompt, sampling, derive(self.seed, self.calls) if self.calls else self.seed)
        self.calls += 1
        return await pool.generate(request, self.setting.affinity)


class Context:
    """One sample's view of the run. Its underscored attributes are for this package alone."""

    def __init__(self, setting: Setting, sample: int, seed: int, deadline: Deadline) -> None:
        self._setting, self._deadline, self._sampler = setting, deadline, Sampler(setting, seed)
        self._bridge = Bridge()
        self._models: Models | None = None
        self.sample = sample
        """Which of the task's `n` samples this is, from 0."""
        self.seed = seed
        """This sample's own, the same on every attempt."""
        self.published: dict[str, Any] = {}
        """Keys set here show in the runner's live state."""

    @property
    def attempt_id(self) -> str:
        """Unique to this attempt at this sample: a name for a sandbox, say."""
        lease = self._setting.lease
        return f"{lease.token if lease else 'debug'}-{self.sample}"

    @property
    def time_left(self) -> float:
        """Seconds until this attempt is cancelled."""
        return self._deadline.time_left()

    @property
    def models(self) -> Models:
        """The config's auxiliary models by name, and as `policy` the one that is being trained."""
        if self._models is None:
            seeds = map(partial(derive, self.seed, "models"), itertools.count())
            self._models = Models(self._setting.models, self._bridge, seeds)
        return self._models

    @property
    def tools(self) -> Mapping[str, Callable[..., Any]]:
        """The functions of the config's `tools`, by name."""
        return self._setting.tools

    def chat(self, messages: str | Sequence[Message], *, tools: Sequence[Tool] = ()) -> Chat:
        """Start a conversation with the model that is being trained. Tools are functions, or schemas of them."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return Chat(messages, tools, Recorder(self._sampler), self._setting.sampling, self._bridge)

    def openai(self) -> "Recording":
        """For agent code that wants an OpenAI client: `.client` or `.async_client`, and then `.experiences()`."""
        from rollstream.workflows.openai_client import Recording

        return Recording(Recorder(self._sampler), self._setting.sampling, self._bridge)
