"""Reads and writes weight versions. Redis holds only their records: the tensors travel by a transport."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire.journal import Published
from rollstream.wire.weights import ModelSpec, Pacing, Serving, Version


@dataclass(frozen=True)
class WeightsView:
    """A consistent snapshot of the publications and of what the engines serve."""

    kept: list[tuple[Published, Version]]
    """The publications whose files have not been pruned, oldest first."""
    serving: Serving
    cursor: bytes
    """A cursor to pass to `Weights.changed`, to wait for the next change after this snapshot."""
    sealed: int
    """The last step that has been sealed."""
    step: int
    """The trainer step of the oldest weights that any engine serves."""
    writing: bool
    """Whether a publisher is preparing files that it has yet to announce."""

    @property
    def loading(self) -> list[Published]:
        return [publication for publication, version in self.kept if version.state == "loading"]

    def target(self, engine: int) -> Published | None:
        """Return the publication that the engine with this index should serve, or None for the initial weights."""
        accepted = [publication for publication, version in self.kept if version.state != "refused"]
        return next((p for p in reversed(accepted) if p.engines is None or engine in p.engines), None)

    def chain(self, publication: Published) -> list[Published]:
        """Return the publications that loading this one needs, oldest first: for a delta, all since the last full one.

        If one of those has been pruned, the list begins with a delta.
        """
        by_name, chain = {kept.name: kept for kept, _ in self.kept}, [publication]
        while base := by_name.get(chain[0].base or ""):
            chain.insert(0, base)
        return chain

    def can_extend(self, names: Sequence[str]) -> bool:
        """Return whether a delta may follow the chain of these names: it is the latest, and engines can load it."""
        sound = [publication.name for publication, version in self.kept if version.state != "refused"]
        return bool(names) and names[-1:] == sound[-1:] and set(names) <= set(sound) and not self.serving.lost


class Weights:
    """A run's weight versions. The trainer publishes them, and the leader reports what became of them."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def publish(
        self,
        step: int,
        name: str | None = None,
        transport: str | None = None,
        *,
        engines: Sequence[int] | None = None,
        in_flight: bool = False,
        rolling: bool = False,
        kind: str = "full",
        base: str | None = None,
    ) -> int:
        """Announce the weights of the trainer's `step`, and return their version. With no transport it has no files."""
        options = {"transport": transport, "engines": engines, "in_flight": in_flight, "rolling": rolling}
        publication = {"step": step, "name": name or secrets.token_hex(8), "kind": kind, "base": base} | options
        return int(await self._client.run("weights/publish", {"publication": publication}))

    async def view(self) -> WeightsView:
        kept, serving, cursor, sealed, step, writing = await self._client.run("weights/view", {})
        decode = msgspec.msgpack.decode
        pairs = [(decode(publication, type=Published), decode(version, type=Version)) for publication, version in kept]
        pairs.sort(key=lambda pair: pair[0].version)
        return WeightsView(
            pairs, decode(serving, type=Serving) if serving else Serving(), cursor, sealed, step, writing
        )

    async def changed(self, cursor: bytes, wait: float) -> None:
        """Wait up to `wait` seconds for a publication or a report later than the cursor `cursor`."""
        await self._client.read(Key.WEIGHTS_NEWS, cursor, count=1, wait=wait)

    async def versions(self, numbers: Collection[int]) -> dict[int, Version]:
        """Return the records of these versions, leaving out any that was never published."""
        found = await self._client.call("HMGET", self._client.key(Key.VERSIONS), *numbers) if numbers else []
        return {n: msgspec.msgpack.decode(v, type=Version) for n, v in zip(numbers, found, strict=True) if v}

    async def report(
        self,
        epoch: int,
        serving: Serving,
        *,
        step: int | None = None,
        loaded: Sequence[int] = (),
        refused: Mapping[int, str] | None = None,
        pruned: Sequence[int] = (),
    ) -> None:
        """Store the leader's report of what the engines serve. Pacing admits by `step` from now on."""
        refusals = list((refused or {}).items())
        args = {"epoch": epoch, "step": step, "loaded": loaded, "refused": refusals, "pruned": pruned}
        await self._client.run_as_leader("weights/serving", args, [msgspec.msgpack.encode(serving)])

    async def model_spec(self) -> ModelSpec | None:
        """Return the engines' description of their model, or None until an engine of the run has started."""
        found = await self._client.call("HGET", self._client.key(Key.WEIGHTS), "intake")
        return msgspec.msgpack.decode(found, type=ModelSpec) if found else None

    async def set_model_spec(self, model_spec: ModelSpec) -> None:
        await self._client.run("weights/model_spec", {}, [msgspec.msgpack.encode(model_spec)])

    async def mark_writing(self, seconds: float, *, held: bool = False) -> None:
        """Tell readers, for this long, that a publication is on its way. `held` says that it waits for evals."""
        await self._client.run("weights/writing", {"phase": "held" if held else "writing", "ms": int(seconds * 1000)})

    async def pacing(self) -> Pacing:
        packed = await self._client.call("HGET", self._client.key(Key.META), "pacing")
        return msgspec.msgpack.decode(packed, type=Pacing)
