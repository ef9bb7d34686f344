"""One episode's environment: the calls into it, and the API of Gym, which the other APIs are translated to."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, NamedTuple

from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.util import user_code
from rollstream.util.private_random import PrivateRandom
from rollstream.util.seeds import derive

log = logging.getLogger(__name__)


class Transition(NamedTuple):
    """What a reset or a step gave."""

    observation: Any
    info: Mapping[str, Any] = {}
    reward: Any = None
    terminated: bool = False
    truncated: bool = False


class InvalidActionError(RollstreamError):
    """A reply is no action of the environment, which has not stepped. The message is for the model."""


class ServerFullError(RollstreamError):
    """An environment's server has no session free. `reset` may be called again."""


class EnvCaller:
    """Calls one environment's code: with its own random generators, and if it blocks, always on the same thread."""

    def __init__(self, seed: int) -> None:
        self.seed, self._thread = seed, user_code.UserThread()
        # With the episode's own stream, `reset` would draw the very numbers that the constructor had.
        self._random = PrivateRandom(derive(seed, "constructor"))

    def reseed(self) -> None:
        self._random = PrivateRandom(self.seed)

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._random.active():
            return await user_code.call(partial(function, *args, **kwargs), thread=self._thread)

    def close(self) -> None:
        self._thread.close()


class GymSession:
    """An environment with the API of Gym, Gymnasium or gem-llm, blocking or async."""

    rewards_only_at_end = False
    """Whether an episode that is cut short has no reward."""

    def __init__(self, env: Any, call: EnvCaller, action_field: str | None) -> None:
        self.env, self.call, self._action_field = env, call, action_field

    async def check_action(self) -> None:
        """Raise PermanentError if the environment's actions are known not to have the configured field."""

    def action(self, reply: str) -> Any:
        """Return the action for a reply, where the config names no function for that."""
        return {self._action_field: reply} if self._action_field else reply

    async def reset(self, args: Mapping[str, Any]) -> Transition:
        env, seed = self.env, self.call.seed
        if not misfit(env.reset, {"seed": seed}, allow_more=True):
            args = {**args, "seed": seed}
        elif callable(getattr(env, "seed", None)):  # Gym before 0.26 is seeded in this way.
            await self.call(env.seed, seed)
        if problem := misfit(env.reset, args):
            raise PermanentError(f"the environment's reset does not fit its arguments: {problem}")
        match result := await self.call(env.reset, **args):
            case tuple((observation, Mapping() as info)):
                return Transition(observation, info)
        return Transition(result)

    async def step(self, action: Any) -> Transition:
        match result := await self.call(self.env.step, action):
            case (observation, reward, terminated, truncated, Mapping() | None as info):
                return Transition(observation, info or {}, reward, bool(terminated), bool(truncated))
            case (observation, reward, done, Mapping() | None as info):
                cut = bool(info and info.get("TimeLimit.truncated"))
                return Transition(observation, info or {}, reward, bool(done) and not cut, cut)
        raise PermanentError(
            f"the environment's step returned {result!r:.120}, which is neither (observation, reward, terminated, "
            "truncated, info) nor (observation, reward, done, info)"
        )

    async def close(self) -> None:
        if hasattr(self.env, "close"):
            await self.call(self.env.close)


@asynccontextmanager
async def opened(
    make: Callable[[], Any], seed: int, adapt: Callable[[Any, EnvCaller], GymSession]
) -> AsyncIterator[GymSession]:
    """Make an environment, and close it however the block ends."""
    session: GymSession | None = None
    with closing(EnvCaller(seed)) as call:

        def construct() -> Any:
            nonlocal session  # The thread assigns it, so that it is closed even if the deadline passes meanwhile.
            if inspect.isawaitable(made := make()):
                return made
            session = adapt(made, call)
            return None

        try:
            made = await call(construct)
            session = session or adapt(made, call)
            call.reseed()  # The first environment of a process may have drawn more numbers, in its imports.
            yield session
        finally:
            try:
                if session:
                    await session.close()
            except Exception as error:
                log.warning("an environment failed to close: %s", describe(error))


def misfit(function: Callable[..., Any], arguments: Mapping[str, Any], allow_more: bool = False) -> str | None:
    """Return why a function cannot take these keyword arguments, or None if it can or has no signature.

    With `allow_more`, it may need further ones.
    """
    try:
        signature = inspect.signature(function)
        (signature.bind_partial if allow_more else signature.bind)(**arguments)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass
    return None
