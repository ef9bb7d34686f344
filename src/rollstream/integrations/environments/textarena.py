"""TextArena's single-player games, as environments."""

from collections.abc import Mapping
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from rollstream.errors import InputError, PermanentError
from rollstream.integrations.environments.session import GymSession, Transition
from rollstream.util.loading import suggest

_PLAYER = 0


def check_game(env_id: Any) -> None:
    """Raise InputError unless TextArena has a game of this name."""
    if not isinstance(env_id, str) or env_id not in ENV_REGISTRY:
        games = {name.partition("-v0")[0] + "-v0" for name in ENV_REGISTRY} & ENV_REGISTRY.keys()
        raise InputError(f"TextArena has no game {env_id!r}: {suggest(str(env_id), games)}")


class TextArenaSession(GymSession):
    """A game, whose observations are asked for apart from its steps, and whose reward comes from `close`."""

    rewards_only_at_end = True
    _is_open = False

    async def reset(self, args: Mapping[str, Any]) -> Transition:
        transition: Transition = await self.call(self._reset, args)
        return transition

    async def step(self, action: Any) -> Transition:
        transition: Transition = await self.call(self._step, action)
        return transition

    async def close(self) -> None:
        if self._is_open:  # A game's `close` raises before its `reset`.
            await super().close()

    def _reset(self, args: Mapping[str, Any]) -> Transition:
        refusal = "this TextArena game is for several players, and the `env` workflow plays only single-player games"
        try:
            self.env.reset(num_players=1, seed=self.call.seed, **args)
        except (AssertionError, ValueError) as error:
            if "player" not in str(error).lower():
                raise
            raise PermanentError(f"{refusal} ({error})") from None
        except TypeError as error:
            if not args:
                raise
            raise PermanentError(f"the environment's reset does not fit its arguments: {error}") from None
        self._is_open = True
        # Some games for several players accept one.
        if not isinstance(self.env.state, textarena.SinglePlayerState):
            raise PermanentError(refusal)
        return Transition(self._new_messages())

    def _step(self, action: Any) -> Transition:
        done, info = self.env.step(action=action)
        if not done:
            return Transition(self._new_messages(), info, 0.0)
        self._is_open = False
        rewards, _ = self.env.close()
        return Transition("", info, (rewards or {}).get(_PLAYER), terminated=True)

    def _new_messages(self) -> str:
        """Return what the game has said since the last call. Its wrappers would repeat what the chat already has."""
        game = self.env
        while isinstance(game, textarena.Wrapper):
            game = game.env
        _, messages = game.get_observation()
        action = textarena.ObservationType.PLAYER_ACTION
        # Countdown and a few others echo the action with their arguments out of order, so its kind is the sender.
        return "\n".join(
            text for sender, text, kind in messages if (sender, kind) != (_PLAYER, action) and sender is not action
        )
