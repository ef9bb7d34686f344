"""A conversation with the model that is being trained, as a workflow holds it."""

import asyncio
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rollstream.engines.models import ContextFullError, with_overrides
from rollstream.episodes.experiences import Reward, experiences
from rollstream.episodes.recorder import Recorder
from rollstream.errors import PermanentError
from rollstream.rendering.tool_calls import ToolCall
from rollstream.util.bridge import Bridge, running_loop
from rollstream.wire import Experience, Ids, Message, Sampling
from rollstream.wire.experience import NO_IDS
from rollstream.workflows.tools import Tool, Toolbox

_NO_TOOLS = Toolbox(())


@dataclass(slots=True)
class Reply:
    text: str
    """As written, with any tool calls in it."""
    ids: Ids
    finish_reason: str
    """`stop`, or `length` where it was cut. With no room left for a reply at all, `text` is empty too."""
    tool_calls: Sequence[ToolCall] = ()

    if TYPE_CHECKING:  # So that `generate()` type-checks both with and without `await`.

        def __await__(self) -> Generator[Any, None, Self]: ...


class Chat:
    """Await `generate` and `run_tools` in an async workflow, and just call them in a blocking one."""

    def __init__(
        self, messages: Sequence[Message], tools: Sequence[Tool], recorder: Recorder, sampling: Sampling, bridge: Bridge
    ) -> None:
        self.messages = [dict(message) for message in messages]
        """The conversation so far. Where an earlier message is changed or removed, a new experience starts."""
        self._toolbox = Toolbox(tools) if tools else _NO_TOOLS
        self._recorder, self._sampling, self._bridge = recorder, sampling, bridge

    def add(self, role: str, content: str, **fields: Any) -> None:
        """Add a message that the model did not write; its tokens are masked out. An assistant's is continued."""
        if not isinstance(content, str):
            raise PermanentError(f"a message's content is text, not {content!r:.80}")
        self.messages.append({"role": role, "content": content, **fields})

    def generate(self, *, stop: str | Sequence[str] = (), **sampling: Any) -> Reply:
        """The model's next turn, with any overrides of the sampling settings."""
        settings = with_overrides(self._sampling, sampling)
        reply: Reply = self._bridge.call(self._generate(settings, [stop] if isinstance(stop, str) else stop))
        return reply

    def run_tools(self, reply: Reply) -> Any:
        """Run the reply's tool calls in order, and add what each gives to the conversation. Returns those texts."""
        if running_loop():
            return self._bridge.call(self._run_tools(reply.tool_calls))
        return [self._answer(call, self._toolbox.run_blocking(call, self._bridge)) for call in reply.tool_calls]

    def experience(
        self, reward: float | None = None, *, metrics: Mapping[str, float] = {}, info: Mapping[str, Any] = {}
    ) -> Experience:
        """The conversation up to the last reply, as one sequence. Without a reward, the config's scores it."""
        made = experiences(self._recorder.turns, reward, False, metrics, info)
        if len(made) > 1:
            raise PermanentError(
                f"this chat is {len(made)} sequences, as its history or temperature changed on the way"
                " or its rewards are for each turn: return chat.experiences()"
            )
        return made[0]

    def experiences(
        self,
        reward: Reward = None,
        *,
        per_turn: bool = False,
        metrics: Mapping[str, float] = {},
        info: Mapping[str, Any] = {},
    ) -> list[Experience]:
        """As few sequences as hold it, or one for each reply. They share one reward, or a list has one a reply."""
        return experiences(self._recorder.turns, reward, per_turn, metrics, info)

    async def _generate(self, sampling: Sampling, stop: Sequence[str]) -> Reply:
        try:
            turn = await self._recorder.reply(self.messages, sampling, self._toolbox.schemas or None, stop)
        except ContextFullError:
            if not self._recorder.turns:
                raise
            await asyncio.sleep(0)  # A loop that never looks at the reply must still meet its deadline.
            return Reply("", NO_IDS, "length")
        self.messages[len(turn.messages) - 1 :] = [dict(turn.messages[-1])]
        return Reply(turn.text, turn.completion.ids, turn.completion.finish_reason, turn.calls)

    async def _run_tools(self, calls: Sequence[ToolCall]) -> list[str]:
        return [self._answer(call, await self._toolbox.run(call)) for call in calls]

    def _answer(self, call: ToolCall, result: str) -> str:
        self.add("tool", result, tool_call_id=call.id)
        return result
