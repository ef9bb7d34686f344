"""What a workflow is given beside its task."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rollstream.engines.models import Models
from rollstream.episodes.recorder import Recorder
from rollstream.episodes.sampler import AttemptContext, Deadline, Sampler
from rollstream.episodes.seeds import derive
from rollstream.util.bridge import Bridge
from rollstream.wire import Message
from rollstream.workflows.chat import Chat
from rollstream.workflows.tools import Tool

if TYPE_CHECKING:
    from rollstream.workflows.openai_client import Recording


class Context:
    """One sample's view of the run. Its underscored attributes are for this package alone."""

    def __init__(self, attempt: AttemptContext, sample: int, seed: int, deadline: Deadline) -> None:
        self._attempt, self._deadline, self._sampler = attempt, deadline, Sampler(attempt, seed)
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
        lease = self._attempt.lease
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
            self._models = Models(self._attempt.models, self._bridge, seeds)
        return self._models

    @property
    def tools(self) -> Mapping[str, Callable[..., Any]]:
        """The functions of the config's `tools`, by name."""
        return self._attempt.tools

    def chat(self, messages: str | Sequence[Message], *, tools: Sequence[Tool] = ()) -> Chat:
        """Start a conversation with the model that is being trained. Tools are functions, or schemas of them."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return Chat(messages, tools, Recorder(self._sampler), self._attempt.sampling, self._bridge)

    def openai(self) -> "Recording":
        """For agent code that wants an OpenAI client: `.client` or `.async_client`, and then `.experiences()`."""
        from rollstream.workflows.openai_client import Recording

        return Recording(Recorder(self._sampler), self._attempt.sampling, self._bridge)
