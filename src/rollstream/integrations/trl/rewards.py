"""What TRL's reward functions see of a run's rollouts."""

from collections.abc import Callable, Sequence
from typing import Any

from trl.trainer.utils import is_async_callable

from rollstream.errors import InputError
from rollstream.integrations.trl.rollouts import Rollout, Rollouts
from rollstream.wire import Message
from rollstream.wire.messages import normalize, parts_of

RUN_REWARD = "rollstream"
"""The name under which TRL logs the run's own reward."""
_NOT_COLUMNS = ("image", "images", "prompts", "completions")
"""Names that TRL would take for a row's images, or that it gives arguments of its own."""


def check_scored(rollouts: Rollouts) -> None:
    """Raise InputError if a group has no reward at all, for a trainer that has no reward function of its own."""
    for group in (rollout.group for rollout in rollouts if rollout):
        if all(experience.reward is None for experience in group.experiences):
            raise InputError(
                f"task {group.task_id!r} has no reward: set `reward` in the run's config, or pass `reward_funcs`"
            )


def task_rows(rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    """Return the run's own tasks as rows of a TRL data set, all with the same columns."""
    tasks = [rollout.group.task for rollout in rollouts]
    absent = dict.fromkeys(name for task in tasks for name in task.data if name not in _NOT_COLUMNS)
    return [
        {name: task.data.get(name) for name in absent}
        | {"prompt": as_trl_messages(task.messages), "reference": task.reference, "task_id": task.id}
        for task in tasks
    ]


def conversation_after_prompt(rollout: Rollout) -> list[Message] | None:
    """Return the messages of an episode of several turns, as TRL gives them in `completions`, or None for one turn."""
    messages, prompt = normalize(rollout.experiences[-1].messages), normalize(rollout.group.task.messages)
    if messages[: len(prompt)] == prompt:
        start = len(prompt)
    else:  # The workflow wrote its own prompt.
        start = next((index for index, message in enumerate(messages) if message["role"] == "assistant"), 0)
    return as_trl_messages(messages[start:]) if len(messages) > start + 1 else None


def as_trl_messages(messages: Sequence[Message]) -> list[Message]:
    """Return messages with PIL images, and with a tool's name on its result in place of the ids of calls."""
    names: dict[str | None, str] = {}
    converted = normalize(messages)
    for message in converted:
        if not isinstance(message["content"], str):
            message["content"] = parts_of(message["content"], lambda media: {"type": "image", "image": media.to_pil()})
        for call in message.get("tool_calls", ()):
            names[call.pop("id", None)] = call["function"]["name"]
        if name := names.get(message.pop("tool_call_id", "")):
            message["name"] = name
    return converted


def skipping_padding(function: Callable[..., Any], is_real: Sequence[bool], filler: float | None) -> Callable[..., Any]:
    """Wrap a reward function so that it sees no padding row, for each of which the result has `filler`."""
    real = [row for row, flag in enumerate(is_real) if flag]

    def spread(values: Sequence[Any], filler: Any) -> list[Any]:
        if len(values) != len(real):
            raise InputError(f"the reward function {function!r:.80} gave {len(values)} values for {len(real)} rows")
        by_row = dict(zip(real, values, strict=True))
        return [by_row.get(row, filler) for row in range(len(is_real))]

    def call(columns: dict[str, Any]) -> Any:
        cut = {name: [column[row] for row in real] for name, column in columns.items() if isinstance(column, list)}
        cut_log = {"log_extra": lambda column, values: columns["log_extra"](column, spread(values, None))}
        return function(**columns | cut | cut_log)

    def score(**columns: Any) -> list[float | None]:
        return spread(call(columns) if real else (), filler)

    async def score_async(**columns: Any) -> list[float | None]:
        return spread(await call(columns) if real else (), filler)

    return score_async if is_async_callable(function) else score
