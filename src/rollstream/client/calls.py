"""A call on every runner, whose answers can be collected now or later."""

from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.util.bridge import Bridge
from rollstream.wire.calls import Answer


class AsyncRunnerCall:
    """The asyncio twin of `RunnerCall`. Await `wait`."""

    def __init__(self, store: Store, number: int) -> None:
        self._store, self._number = store, number

    async def wait(self, timeout: float | None = None) -> dict[str, Answer]:
        """Return every runner's answer. See `RunnerCall.wait`."""
        wait = Wait(self._store, "the runners' answers", timeout)
        while (answers := await self._store.calls.answers(self._number, wait.read_timeout)) is None:
            await wait.check()
        return answers


class RunnerCall:
    """A call that `Run.call_runners` has sent to every runner. It runs whether or not you wait for it."""

    def __init__(self, inner: AsyncRunnerCall, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge

    def wait(self, timeout: float | None = None) -> dict[str, Answer]:
        """Wait until every runner has answered or failed to, and return the answers by runner name.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The call goes on.
            RollstreamError: The answers are gone, since only those of the last 64 calls are kept.
        """
        return self._bridge.run(self._inner.wait(timeout))
