"""A call on every runner, whose answers can be collected now or later."""

from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.util.bridge import Bridge
from rollstream.wire.calls import Answer


class AsyncRunnerCall:
    def __init__(self, store: Store, number: int) -> None:
        self._store, self._number = store, number

    async def wait(self, timeout: float | None = None) -> dict[str, Answer]:
        """Each runner's answer, by its name: a `value`, or an `error`."""
        wait = Wait(self._store, "the runners' answers", timeout)
        while (answers := await self._store.calls.answers(self._number, wait.slice)) is None:
            await wait.check()
        return answers


class RunnerCall:
    """The blocking form of `AsyncRunnerCall`."""

    def __init__(self, inner: AsyncRunnerCall, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge

    def wait(self, timeout: float | None = None) -> dict[str, Answer]:
        return self._bridge.run(self._inner.wait(timeout))
