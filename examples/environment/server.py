"""The game of guess.py behind an OpenEnv server. openenv.yaml says how to start it."""

from guess import Guess
from openenv.core import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    text: str


class Hint(Observation):
    hint: str


class GuessServer(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **_):
        self.game = Guess()
        return Hint(hint=self.game.reset(seed)[0])

    def step(self, action, **_):
        hint, reward, done, _, _ = self.game.step(action.text)
        return Hint(hint=hint, reward=reward, done=done)


app = create_fastapi_app(GuessServer, Move, Hint, max_concurrent_envs=16)
