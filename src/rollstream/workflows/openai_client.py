"""The official OpenAI clients, answered by the recorder in this process. No request leaves it."""

import asyncio
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from rollstream.config.root import POLICY
from rollstream.episodes.completions import complete
from rollstream.episodes.experiences import Reward, experiences
from rollstream.episodes.recorder import Recorder
from rollstream.errors import InputError, PermanentError
from rollstream.protocols import openai_chat
from rollstream.util.bridge import Bridge, running_loop
from rollstream.wire import Experience, Sampling

try:
    import openai
except ImportError:
    raise PermanentError("ctx.openai() needs the openai package: pip install 'rollstream[openai]'") from None

# Releases of the openai package are built on different HTTP libraries, so find the one that it uses.
_http: Any = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]
# The sample's deadline is the only time limit, and a retry would sample a turn twice.
_OPTIONS: dict[str, Any] = {
    "base_url": "http://rollstream.invalid/v1",
    "api_key": "-",
    "max_retries": 0,
    "timeout": None,
}


class Recording:
    """The official OpenAI clients, answered inside the runner by the model that is being trained.

    `Context.openai` returns one. The clients serve chat completions, have no timeout and never retry.
    """

    def __init__(self, recorder: Recorder, sampling: Sampling, bridge: Bridge) -> None:
        self._recorder, self._sampling, self._bridge = recorder, sampling, bridge

    @cached_property
    def client(self) -> openai.OpenAI:
        """The client for blocking code. It cannot be used on an event loop."""

        def handle(request: Any) -> Any:
            if running_loop():
                raise PermanentError("this client would block the event loop: use async_client")
            return self._bridge.call(self._respond(request))

        return openai.OpenAI(http_client=_http.Client(transport=_http.MockTransport(handle)), **_OPTIONS)

    @cached_property
    def async_client(self) -> openai.AsyncOpenAI:
        """The client for async code."""
        transport = _http.MockTransport(lambda request: self._bridge.call(self._respond(request)))
        return openai.AsyncOpenAI(http_client=_http.AsyncClient(transport=transport), **_OPTIONS)

    def experiences(
        self,
        reward: Reward = None,
        *,
        per_turn: bool = False,
        metrics: Mapping[str, float] = {},
        info: Mapping[str, Any] = {},
    ) -> list[Experience]:
        """Return all that both clients sampled as trainable sequences, as `Chat.experiences` does.

        Args:
            reward: One reward for all the experiences, or a list with one for each reply. By default, the config's
                `reward` scores the last reply and all get that score.
            per_turn: Whether to make one experience for each reply.
            metrics: Numbers to report, as the last experience's `metrics`.
            info: Other values to keep, as each experience's `info`.
        """
        return experiences(self._recorder.turns, reward, per_turn, metrics, info)

    async def _respond(self, http: Any) -> Any:
        await asyncio.sleep(0)  # Yield, so that the deadline can cancel an agent that retries a refusal for ever.
        if http.url.path == "/v1/models":
            return _http.Response(200, json=openai_chat.model_list(POLICY))
        if http.url.path != "/v1/chat/completions":
            return _http.Response(404, json=openai_chat.error_response(404, "not_found", "only chat completions").body)
        try:
            request = await openai_chat.read_request(http.content)
        except InputError as error:
            return _http.Response(400, json=openai_chat.error_response(400, "invalid_request", str(error)).body)
        answer, turn = await complete(request, self._recorder, self._sampling)
        if turn and request.stream:
            content = b"".join(openai_chat.events(request, answer.body))
            return _http.Response(200, content=content, headers={"content-type": "text/event-stream"})
        return _http.Response(answer.status, json=answer.body)
