"""A configured environment, loaded: how to make one, and how replies and observations are translated for it."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollstream.config.environment import EnvironmentConfig
from rollstream.errors import InputError, PermanentError
from rollstream.integrations.environments import observations
from rollstream.integrations.environments.session import (
    EnvCaller,
    GymSession,
    InvalidActionError,
    Transition,
    misfit,
    opened,
)
from rollstream.util.loading import load

BUILT_IN = {"openenv": "openenv.core:GenericEnvClient", "textarena": "textarena:make"}
"""Each is named as its package and its extra are."""


class Environment:
    """One entry of the config's `environment`."""

    def __init__(self, settings: EnvironmentConfig, base: Path) -> None:
        """Import the code that the settings name, and check what can be without running it. Raises InputError."""
        self.settings, use = settings, settings.use
        if (package := use.partition(":")[0].partition(".")[0]) in BUILT_IN and not find_spec(package):
            raise InputError(f"environment {use!r} needs `pip install 'rollstream[{package}]'`")
        self._factory = _load_callable("environment", use, base)
        if problem := misfit(self._factory, settings.args):
            raise InputError(f"environment {use!r} does not fit its `args`: {problem}")
        if "seed" in settings.reset:
            raise InputError("`environment.reset` has a `seed`, which each task gives: use a row's `seed` column")
        self._to_action = _function_in("action", settings.action, base)
        self._to_content = _function_in("observation", settings.observation, base)
        if BUILT_IN.get(use, use) == BUILT_IN["textarena"]:
            from rollstream.integrations.environments.textarena import check_game

            check_game(settings.args["env_id"])
        if inspect.isclass(self._factory):
            try:
                self._check_class(self._factory)
            except PermanentError as error:
                raise InputError(str(error)) from None

    def open(self, seed: int) -> AbstractAsyncContextManager[GymSession]:
        """Make an environment for one episode."""
        return opened(partial(self._factory, **deepcopy(self.settings.args)), seed, self._adapt)

    async def step(self, session: GymSession, reply: str) -> Transition:
        """Take the action that a reply stands for. Raises InvalidActionError if it stands for none."""
        try:
            action = await session.call(self._to_action, reply) if self._to_action else session.action(reply)
        except ValueError as error:
            raise InvalidActionError(_for_the_model(error)) from error
        return await session.step(action)

    async def show(self, session: GymSession, transition: Transition) -> observations.Parts:
        """Return what the model is shown of an observation. This runs off the event loop, since it encodes images."""
        if self._to_content:
            content = await session.call(self._to_content, transition.observation)
            parts: observations.Parts | None = await session.call(observations.as_parts, content)
            if parts is None:
                raise PermanentError(f"`environment.observation` returned {content!r:.80}, not text or images")
            return parts
        names = self.settings.observation
        convert = partial(observations.selected, [names] if isinstance(names, str) else names) if names else None
        parts = await session.call(convert or observations.whole, transition)
        return parts or []

    def _adapt(self, env: Any, call: EnvCaller) -> GymSession:
        kind = self._check_class(type(env), env)
        return kind(env, call, None if self._to_action else self.settings.action)

    def _check_class(self, cls: type, instance: Any = None) -> type[GymSession]:
        """Return the adapter for a class of environments. Raises PermanentError if the settings cannot work with it."""
        label = f"environment {self.settings.use!r}"
        if _inherits(cls, "openenv.core.sync_client", "SyncEnvClient"):
            raise PermanentError(f"{label} gives OpenEnv's blocking client: return the client without `.sync()`")
        if _inherits(cls, "openenv.core.env_server.interfaces", "Environment"):
            raise PermanentError(f"{label} is the server's side of an OpenEnv environment: serve it, and name a client")
        if _inherits(cls, "openenv.core.env_client", "EnvClient"):
            from rollstream.integrations.environments.openenv import OpenEnvSession

            if not (self.settings.action and self.settings.observation):
                raise PermanentError(
                    f"{label} has objects for actions and observations: set `action` to the field that takes the "
                    "reply and `observation` to the fields that the model is to see, or either to a function"
                )
            return OpenEnvSession
        if _inherits(cls, "textarena.core", "Env"):
            from rollstream.integrations.environments.textarena import TextArenaSession

            return TextArenaSession
        # A wrapper's instances may get their methods from `__getattr__`.
        if instance is not None or not hasattr(cls, "__getattr__"):
            for method in ("reset", "step"):
                if not callable(getattr(cls if instance is None else instance, method, None)):
                    raise PermanentError(f"{label} gives a {cls.__name__}, which has no method `{method}`")
        return GymSession


def _inherits(cls: type, module: str, name: str) -> bool:
    """Return whether a class derives from another package's, without importing that package."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def _load_callable(what: str, spec: str, base: Path) -> Callable[..., Any]:
    code: Callable[..., Any] = load(what, spec, BUILT_IN, base)
    if not callable(code):
        raise InputError(f"{what} {spec!r} is neither a class nor a function")
    return code


def _function_in(key: str, setting: object, base: Path) -> Callable[[Any], Any] | None:
    """Return the function that a setting names, or None if it names fields."""
    return _load_callable(f"environment.{key}", setting, base) if isinstance(setting, str) and ":" in setting else None


def _for_the_model(error: ValueError) -> str:
    """Return an error's message, and of pydantic's only the causes: its text has class names and a link."""
    return "; ".join(one["msg"] for one in error.errors()) if isinstance(error, ValidationError) else str(error)
