"""The ids of runners and engines. Their text forms name Ray's actors and are stored in Redis, so they never change."""

import re
from functools import lru_cache
from typing import Literal, Self

import msgspec

from rollstream.config import Config
from rollstream.errors import FormatError

_REPLICA = re.compile(r"quarantine|runner-(?P<runner>\d+)|engine-(?P<model>.+)-(?P<engine>\d+)")
_ACTOR = re.compile(r"(?P<replica>.+)\.(?P<incarnation>\d+)")


class ReplicaId(msgspec.Struct, frozen=True, order=True):
    """One runner or engine of a run, across restarts: `runner-0`, `engine-policy-1` or `quarantine`."""

    role: Literal["runner", "engine"]
    index: int
    model: str = ""
    """The config's name for the model that an engine serves."""
    quarantine: bool = False
    """Whether this is the extra runner for slices that are suspected of crashing their runners."""

    @classmethod
    def runner(cls, index: int) -> Self:
        return cls("runner", index)

    @classmethod
    def engine(cls, model: str, index: int) -> Self:
        return cls("engine", index, model)

    @staticmethod
    def parse(text: str) -> "ReplicaId":
        if not (match := _REPLICA.fullmatch(text)):
            raise FormatError(f"{text!r} is not the name of a runner or an engine")
        if match["model"]:
            return ReplicaId.engine(match["model"], int(match["engine"]))
        return ReplicaId.runner(int(match["runner"])) if match["runner"] else QUARANTINE

    def __str__(self) -> str:
        if self.role == "engine":
            return f"engine-{self.model}-{self.index}"
        return "quarantine" if self.quarantine else f"runner-{self.index}"


QUARANTINE = ReplicaId("runner", 0, quarantine=True)


def replicas_of(config: Config, runners: int | None = None) -> list[ReplicaId]:
    """List the runners and engines that a config asks for. `runners` overrides its number of runners."""
    engines = [
        ReplicaId.engine(model, index) for model, engine in config.engines.items() for index in range(engine.count)
    ]
    return [*map(ReplicaId.runner, range(config.runners.count if runners is None else runners)), *engines]


class ActorId(msgspec.Struct, frozen=True, order=True):
    """One process that has served as a replica, such as `runner-0.3`. Each replacement has the next incarnation."""

    replica: ReplicaId
    incarnation: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> "ActorId":
        if not (match := _ACTOR.fullmatch(text)):
            raise FormatError(f"{text!r} is not the name of a runner's or an engine's actor")
        return ActorId(ReplicaId.parse(match["replica"]), int(match["incarnation"]))

    def __str__(self) -> str:
        return f"{self.replica}.{self.incarnation}"
