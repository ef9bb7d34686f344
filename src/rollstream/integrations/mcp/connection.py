"""One session with an MCP server. All that it returns is the protocol's JSON, which no release of mcp renames."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from typing import Any, NoReturn

from rollstream.errors import RollstreamError, describe
from rollstream.integrations.mcp.transport import McpTransport
from rollstream.util.aio import race
from rollstream.workflows.tools import ToolError

# These come second, so that the transport is the one to report a missing package.
# isort: split
import anyio
from mcp import ClientSession
from mcp.types import CONNECTION_CLOSED, INTERNAL_ERROR, INVALID_PARAMS, PaginatedRequestParams

Json = dict[str, Any]

_TOOL_ERRORS = (INVALID_PARAMS, INTERNAL_ERROR, 0)
"""The JSON-RPC codes by which servers refuse arguments, or report a tool's exception. Python's SDK uses 0 for that."""
_REASON_SECONDS = 1.0
"""How long a failed call waits for the transport's own error, which says more than that the connection is closed."""


class McpConnection:
    """A session that opens at once, and that stays ended once it has ended.

    A task of its own holds the session, since mcp's context managers must be left by the task that entered them, and
    cancel that task when the transport fails.
    """

    def __init__(self, transport: McpTransport) -> None:
        self._transport = transport
        self.tools: list[Json] = []
        self._session: Any = None
        self._stderr: Callable[[], str] = str
        self._opened, self._ended = asyncio.Event(), asyncio.Event()
        self._reason = ""
        self._probe: asyncio.Task[None] | None = None
        # A shared connection must not keep the context variables, and so the journal, of the sample that opened it.
        self.task = asyncio.create_task(self._run(), context=Context())
        """It is done once the server's process, if there is one, has ended."""

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def wait_for_ping(self) -> None:
        """Wait for the ping that follows a failed or cancelled call, which ends the session if it gets no answer."""
        if self._probe:
            await asyncio.wait([self._probe])

    async def opened(self) -> None:
        """Wait until the server has listed its tools. Raises RollstreamError if it never does."""
        if not self._opened.is_set():
            await race(self._opened.wait(), self._ended.wait())
        if self.has_ended:
            self._fail(self._why())

    async def call(self, tool: str, arguments: Json) -> Json:
        """Return a tool's result. Raises ToolError if the server refuses the call, or else RollstreamError."""
        await self.opened()
        try:
            return _json(await self._request(self._session.call_tool(tool, arguments)))
        except BaseException as error:
            reply = getattr(error, "error", None)
            if reply and reply.code in _TOOL_ERRORS:
                raise ToolError(reply.message) from None
            # A hung server would otherwise fail every later episode that shares it.
            self._probe = self._probe or asyncio.create_task(self._ping())
            if not isinstance(error, Exception):
                raise
            if reply and reply.code == CONNECTION_CLOSED:
                await asyncio.wait([self.task], timeout=_REASON_SECONDS)
            self._fail(f"failed in a call of {tool!r}: {f'it {self._why()}' if self.has_ended else _cause(error)}")

    @staticmethod
    async def close_all(connections: Collection["McpConnection"]) -> None:
        """End these sessions, even if the caller is cancelled, and wait until their processes are gone."""
        for connection in connections:
            connection._end("was closed")
        if connections:
            await asyncio.wait([connection.task for connection in connections])

    async def _request(self, request: Awaitable[Any]) -> Any:
        """Return the answer to a request, unless the timeout or the session's end comes first."""

        async def give_up() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._transport.timeout):
                    await self._ended.wait()
            raise RollstreamError(
                f"it {self._why()}" if self.has_ended else f"no answer within {self._transport.timeout:g} s"
            )

        return await race(request, give_up())

    async def _ping(self) -> None:
        try:
            await self._request(self._session.send_ping())
        except Exception:
            self._ended.set()
        self._probe = None

    async def _run(self) -> None:
        """Hold the session until it ends. Nothing may cancel this, since mcp would then not stop a hung server."""
        timeout = self._transport.timeout
        timer = asyncio.get_running_loop().call_later(
            timeout, self._end, f"did not list its tools within {timeout:g} s"
        )
        try:
            async with AsyncExitStack() as stack:
                incoming, outgoing, self._stderr = await self._transport.open(stack)
                # The session would not tell that its server is gone before the next call, so messages pass by here.
                sender, receiver = anyio.create_memory_object_stream[Any]()
                stack.enter_context(sender)
                self._session = await stack.enter_async_context(ClientSession(receiver, outgoing))
                await race(_forward(incoming, sender), self._handshake(timer), self._ended.wait())
                self._ended.set()
        except Exception as error:
            self._end(f"{'is lost' if self._opened.is_set() else 'could not be opened'}: {_cause(error)}")
        finally:
            timer.cancel()
            self._ended.set()

    async def _handshake(self, timer: asyncio.TimerHandle) -> None:
        """Open the session and read every page of its tools. This returns only when the session ends."""
        await self._session.initialize()
        cursor = None
        while True:
            page = _json(await self._session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
            self.tools += page["tools"]
            if not (cursor := page.get("nextCursor")):
                break
        timer.cancel()
        self._opened.set()
        await self._ended.wait()

    def _end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._ended.set()

    def _why(self) -> str:
        return self._reason or "closed the connection or stopped answering"

    def _fail(self, reason: str) -> NoReturn:
        message = self._transport.without_secrets(reason) + self._stderr()
        # The cause is left out, since its text may have a secret.
        raise RollstreamError(f"the MCP server {self._transport.name!r} {message}") from None


async def _forward(incoming: Any, sender: Any) -> None:
    async for message in incoming:
        await sender.send(message)


def _json(result: Any) -> Json:
    plain: Json = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return plain


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)
