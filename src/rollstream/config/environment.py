"""Settings of the environments that the `env` workflow plays."""

from typing import Any, Literal

from pydantic import Field, model_validator

from rollstream.config.section import Section


class EnvironmentConfig(Section):
    """The `environment` section: [something with `reset` and `step`](environments.md), and how to talk to it."""

    use: str
    """A class or a factory, as `package.module:name` or `file.py:name`; or `textarena` or `openenv`."""
    args: dict[str, Any] = {}
    """Keyword arguments for it. Each episode makes its own environment."""
    reset: dict[str, Any] = {}
    """Keyword arguments for `reset`, besides the seed. A row's `reset` column overrides them."""
    action: str | None = None
    """The action's field that takes the reply, or a function of the reply. By default, the action is the reply."""
    observation: str | list[str] | None = Field(None, min_length=1)
    """The fields that the model is shown, or a function of the observation. By default, it must be text or images."""
    max_turns: int | None = Field(None, ge=1)
    """The most replies. By default an episode goes on until the environment ends it or the context is full."""
    rewards: Literal["sum", "last", "per_turn", "to_go", "config"] = "sum"
    """[What is trained on](environments.md#rewards): one reward for the episode, or one for each turn."""
    missing_reward: float | None = None
    """The reward of a step that gives None, or of a TextArena game that is cut short. By default the task is dead."""
    invalid_action_reward: float | None = None
    """The reward of a reply that is no valid action, after which the model is told why. By default the task is dead."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value


def named_environments(value: Any) -> Any:
    """Return `environment` as a map of names to environments, in which a single one is called `default`."""
    is_single = isinstance(value, dict) and not value.keys().isdisjoint(EnvironmentConfig.model_fields)
    return {"default": value} if is_single or isinstance(value, str | EnvironmentConfig) else value or {}
