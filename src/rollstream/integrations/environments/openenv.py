"""OpenEnv's clients, typed or generic, as environments. One connection is one environment on the server."""

import re
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

import aiohttp
from openenv.core.env_client import EnvClient
from pydantic import BaseModel

from rollstream.errors import PermanentError, RollstreamError
from rollstream.integrations.environments.session import GymSession, InvalidActionError, ServerFullError, Transition
from rollstream.util.loading import suggest

_SCHEMA_SECONDS = 10


class OpenEnvSession(GymSession):
    """A client, which is called on the event loop: on any other thread it would start a loop of its own."""

    _socket: object = None

    async def check_action(self) -> None:
        if self._action_field and (fields := await self._action_fields()) and self._action_field not in fields:
            choices = suggest(self._action_field, set(fields) - {"metadata"})
            raise PermanentError(f"the environment's actions have no field {self._action_field!r}: {choices}")

    def action(self, reply: str) -> Any:
        fields, kind = super().action(reply), _action_type(type(self.env))
        return kind(**fields) if kind else fields

    async def reset(self, args: Mapping[str, Any]) -> Transition:
        try:
            result = await self.env.reset(seed=self.call.seed, **args)
        except RuntimeError as error:
            if _code(error) != "CAPACITY_REACHED":
                raise
            await self.env.disconnect()
            raise ServerFullError(f"a free session on the OpenEnv server {self.env.base_url}") from None
        self._socket = self.env._ws
        return _transition(result)

    async def step(self, action: Any) -> Transition:
        try:
            result = await self.env.step(action)
        except Exception as error:
            self._require_same_connection()
            if _code(error) == "VALIDATION_ERROR":
                raise InvalidActionError("the environment does not accept this action") from error
            raise
        self._require_same_connection()
        return _transition(result)

    async def close(self) -> None:
        await self.env.close()

    def _require_same_connection(self) -> None:
        """Raise if the client has reconnected, which it does without a word and which gives it a new environment."""
        if self.env._ws is not None and self.env._ws is not self._socket:
            raise RollstreamError(
                f"the connection to the OpenEnv server {self.env.base_url} was lost in mid-episode, and with it the "
                "environment's state"
            )

    async def _action_fields(self) -> Collection[str]:
        """Return the fields of the client's type of action, or else of the server's, or none if they are unknown."""
        if kind := _action_type(type(self.env)):
            return kind.model_fields.keys() if issubclass(kind, BaseModel) else ()
        url, timeout = re.sub("^ws", "http", self.env.base_url), aiohttp.ClientTimeout(_SCHEMA_SECONDS)
        try:
            async with aiohttp.request("GET", f"{url}/schema", headers=self.env._headers, timeout=timeout) as response:
                return list((await response.json())["action"]["properties"])
        except (aiohttp.ClientError, TimeoutError, KeyError, ValueError):
            return ()


def _action_type(client: type) -> type | None:
    """Return the class of a typed client's actions, which it declares as in `EnvClient[Move, Board, State]`."""
    for base in getattr(client, "__orig_bases__", ()):
        if get_origin(base) is EnvClient and isinstance(kind := get_args(base)[0], type) and kind is not Any:
            return kind
    return None


def _code(error: Exception) -> str | None:
    """Return the code of a server's error, which the client gives only at the end of its message."""
    match = re.search(r"\(code: (\w+)\)$", str(error))
    return match[1] if match else None


def _transition(result: Any) -> Transition:
    return Transition(result.observation, result.metadata or {}, result.reward, bool(result.done))
