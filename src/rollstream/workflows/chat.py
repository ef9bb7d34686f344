"""A workflow's conversation with the model that is being trained."""

import asyncio
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rollstream.engines.models import with_overrides
from rollstream.engines.protocol import Constraint
from rollstream.episodes.experiences import Reward, experiences
from rollstream.episodes.recorder import Recorder
from rollstream.errors import ContextFullError, PermanentError
from rollstream.rendering.conversation import checked
from rollstream.rendering.tool_calls import ToolCall
from rollstream.util.bridge import Bridge, running_loop
from rollstream.wire import Experience, Ids, Message, Sampling
from rollstream.wire.experience import NO_IDS
from rollstream.wire.media import Media, is_image
from rollstream.wire.messages import Content, labelled_text
from rollstream.workflows.constraints import constraint_of
from rollstream.workflows.tools import Toolbox


@dataclass(slots=True)
class Reply:
    """One turn of the model, which `Chat.generate` returns."""

    text: str
    """The reply as the model wrote it, tool calls included, after any text that it was made to continue."""
    ids: Ids
    """The sampled token ids."""
    finish_reason: str
    """`stop`, or `length` if the reply was cut. If the context was already full, `text` and `ids` are empty too."""
    tool_calls: Sequence[ToolCall] = ()
    """The well-formed tool calls in the text, if the chat has tools."""
    content: str = ""
    """The reply without its reasoning and its tool calls: the answer that a user would see."""
    reasoning: str = ""
    """The reply's thought, without its markers. A thought that the model never closed is all reasoning."""

    if TYPE_CHECKING:  # This lets `generate()` type-check both with and without `await`.

        def __await__(self) -> Generator[Any, None, Self]: ...


class Chat:
    """A conversation with the model that is being trained, whose tokens are recorded. `Context.chat` starts one.

    Await `generate` and `run_tools` in an async workflow, and call them without `await` in a blocking one.
    """

    def __init__(
        self, messages: Sequence[Message], toolbox: Toolbox, recorder: Recorder, sampling: Sampling, bridge: Bridge
    ) -> None:
        self._messages: list[Message] = [dict(message) for message in messages]
        self._recorded: list[Message] | None = []
        """The recorder's copy of the messages up to the last reply. It is None once the workflow may edit either."""
        self._toolbox = toolbox
        self._recorder, self._sampling, self._bridge = recorder, sampling, bridge

    @property
    def messages(self) -> list[Message]:
        """The conversation so far. You may edit it: changing or removing an earlier message starts a new experience."""
        self._recorded = None
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._messages, self._recorded = messages, None

    def add(self, role: str, content: str | Media | Sequence[str | Media | Mapping[str, Any]], **fields: Any) -> None:
        """Add a message that the model did not write. Its tokens are masked out.

        Args:
            role: The message's role, such as `user` or `tool`. If the last message is an added `assistant` one,
                `generate` continues it.
            content: The message's text, or a list of texts, [images](images.md) from `rs.image`, and parts such as
                `{"type": "text", "text": ...}`.
            **fields: Further fields of the message, such as `tool_call_id`.
        """
        if not isinstance(content, str | list | tuple) and not is_image(content):
            raise PermanentError(f"a message's content is text, not {content!r:.80}")
        self._messages += checked([{"role": role, "content": content, **fields}])

    def generate(
        self,
        *,
        stop: str | Sequence[str] = (),
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        **sampling: Any,
    ) -> Reply:
        """Sample the model's next reply, and add it to the conversation.

        Args:
            stop: One or more strings that end the reply, instead of the task's. Its text ends before the string, and
                its ids with the token that completes it.
            schema: Constrain the reply to JSON of this schema: a dict, or a type such as a pydantic model.
            regex: Constrain the reply to match this regular expression.
            choices: Constrain the reply to be one of these texts.
            **sampling: Fields of `Sampling` to override for this reply. A change to the distribution, such as of
                `temperature`, starts a new experience.

        Raises:
            ContextFullError: The first prompt fills the model's context. If a later one does, the reply is empty.
        """
        if stop and (strings := list(filter(None, [stop] if isinstance(stop, str) else stop))):
            sampling["stop"] = strings
        settings, constraint = with_overrides(self._sampling, sampling), constraint_of(schema, regex, choices)
        reply: Reply = self._bridge.call(self._generate(settings, constraint))
        return reply

    def run_tools(self, reply: Reply) -> Any:
        """Run a reply's tool calls in order, and add each result to the conversation.

        An unknown tool, invalid arguments or a tool's exception gives the model the result `Error: ...`. Only a
        RollstreamError from a tool is raised, which fails the attempt.

        Args:
            reply: The reply whose `tool_calls` to run.

        Returns:
            A list with the text of each result, in which an image is `<image>`.
        """
        if running_loop():
            return self._bridge.call(self._run_tools(reply.tool_calls))
        return [self._add_result(call, self._toolbox.run_blocking(call, self._bridge)) for call in reply.tool_calls]

    def experience(
        self, reward: float | None = None, *, metrics: Mapping[str, float] = {}, info: Mapping[str, Any] = {}
    ) -> Experience:
        """Return the conversation up to its last reply as one trainable sequence.

        Args:
            reward: The reward. By default, the config's `reward` scores the last reply.
            metrics: Numbers to report, as the experience's `metrics`.
            info: Other values to keep, as the experience's `info`.

        Raises:
            PermanentError: The model has not replied, or the conversation is several sequences because its history or
                sampling changed. `experiences` returns those.
        """
        sequences = self.experiences(reward, metrics=metrics, info=info)
        if len(sequences) > 1:
            raise PermanentError(
                f"this chat is {len(sequences)} sequences, as its history or temperature changed on the way"
                " or its rewards are for each turn: return chat.experiences()"
            )
        return sequences[0]

    def experiences(
        self,
        reward: Reward = None,
        *,
        per_turn: bool = False,
        metrics: Mapping[str, float] = {},
        info: Mapping[str, Any] = {},
    ) -> list[Experience]:
        """Return the conversation as the fewest trainable sequences that contain it, or as one for each reply.

        Args:
            reward: One reward for all the experiences, or a list with one for each reply, which implies `per_turn`. By
                default, the config's `reward` scores the last reply and all get that score.
            per_turn: Whether to make one experience for each reply.
            metrics: Numbers to report, as the last experience's `metrics`.
            info: Other values to keep, as each experience's `info`.

        Raises:
            PermanentError: The model has not replied, or the list does not have one reward for each reply.
        """
        self._recorded = None  # The experience of a single turn has the recorder's own messages.
        return experiences(self._recorder.turns, reward, per_turn, self._toolbox.metrics() | dict(metrics), info)

    def _step_identity(self) -> list[Message]:
        """Return what a recorded step that is given this chat depends on."""
        return self._messages

    async def _generate(self, sampling: Sampling, constraint: Constraint | None) -> Reply:
        messages = self._messages
        if self._recorded:
            # The recorder knows its own messages by identity, and would have to compare each copy.
            messages = self._recorded + messages[len(self._recorded) :]
        try:
            turn = await self._recorder.reply(messages, sampling, self._toolbox.schemas or None, constraint=constraint)
        except ContextFullError:
            if not self._recorder.turns:
                raise
            await asyncio.sleep(0)  # Yield, so that the deadline can cancel a loop that ignores the empty reply.
            return Reply("", NO_IDS, "length")
        # The reply's calls are copied too, or an edit to one would change what the recorder compares it with.
        self._messages[len(turn.messages) - 1 :] = checked(turn.messages[-1:])
        if self._recorded is not None:
            self._recorded = turn.messages
        completion, parsed = turn.completion, turn.parsed
        return Reply(
            turn.text, completion.ids, completion.finish_reason, parsed.calls, parsed.content, parsed.reasoning
        )

    async def _run_tools(self, calls: Sequence[ToolCall]) -> list[str]:
        return [self._add_result(call, await self._toolbox.run(call)) for call in calls]

    def _add_result(self, call: ToolCall, result: Content) -> str:
        self.add("tool", result, tool_call_id=call.id)
        return labelled_text(result, "<image>")
