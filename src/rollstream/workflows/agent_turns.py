"""What `Context.openai` and `Context.run_agent` both return: the turns of an agent that is not a `Chat`."""

from collections.abc import Mapping
from typing import Any

from rollstream.episodes.experiences import Reward, experiences
from rollstream.wire import Experience
from rollstream.workflows.agent_model import AgentModel


class AgentTurns:
    """The turns that an agent has sampled through an API."""

    _model: AgentModel
    _metrics: Mapping[str, float]

    def experiences(
        self,
        reward: Reward = None,
        *,
        per_turn: bool = False,
        metrics: Mapping[str, float] = {},
        info: Mapping[str, Any] = {},
    ) -> list[Experience]:
        """Return all that the agent sampled as trainable sequences, as `Chat.experiences` does.

        Args:
            reward: One reward for all the experiences, or a list with one for each reply. By default, the config's
                `reward` scores the last reply and all get that score.
            per_turn: Whether to make one experience for each reply.
            metrics: Numbers to report, as the last experience's `metrics`.
            info: Other values to keep, as each experience's `info`.

        Raises:
            RollstreamError: The engine failed in one of the agent's calls, whatever the agent made of that.
        """
        if self._model.failure:
            raise self._model.failure
        return experiences(self._model.recorder.turns, reward, per_turn, {**self._metrics, **metrics}, info)
