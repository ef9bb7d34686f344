"""Weights in Ray's object store, for nodes that share no disk.

An object dies with the process that made it, so a detached keeper makes them: they outlive the trainer.
"""

import os
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.cluster.ray.connection import RayDirectory, actors_in, ray
from rollstream.errors import UnavailableError, describe
from rollstream.weights.transports.protocol import ORPHAN_AGE

_CHUNK = 64 << 20
_KEEPER = "keeper"
_LINGER = 120.0
"""Seconds for which the keeper outlasts the run's last actor."""
_CALL_TIMEOUT = 600.0
"""Seconds that one call or one chunk may take."""


class _ObjectOwner:
    def __init__(self, fleet_namespace: str) -> None:
        self._chunks: dict[str, list[tuple[str, Any]]] = {}
        self._touched: dict[str, float] = {}
        threading.Thread(target=_exit_after, args=(fleet_namespace,), daemon=True).start()

    def add(self, name: str, file: str, chunk: Any) -> None:
        self._chunks.setdefault(name, []).append((file, ray.put(chunk)))
        self._touched[name] = time.monotonic()

    def chunks(self, name: str) -> list[tuple[str, Any]]:
        return self._chunks.get(name, [])

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        for name, touched in list(self._touched.items()):
            if name in drop or (name not in keep and touched < time.monotonic() - ORPHAN_AGE):
                del self._chunks[name], self._touched[name]


def _exit_after(namespace: str) -> None:
    seen = time.monotonic()
    while time.monotonic() - seen < _LINGER:
        time.sleep(_LINGER / 4)
        if actors_in(namespace):
            seen = time.monotonic()
    os._exit(0)


class RayTransport:
    def __init__(self, run: str, run_id: str) -> None:
        if not ray.is_initialized():
            raise UnavailableError("the `ray` transport needs the run's Ray: connect by config, or call ray.init first")
        self._fleet = RayDirectory(run, run_id).namespace
        # A namespace of its own, since the scheduler ends every actor of the run's that fills no post.
        self._namespace = f"{self._fleet}-weights"

    @contextmanager
    def sending(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="rollstream-") as folder:
            yield Path(folder)
            actor: Any = ray.remote(_ObjectOwner)
            keeper = actor.options(
                name=_KEEPER, namespace=self._namespace, lifetime="detached", get_if_exists=True, num_cpus=0
            ).remote(self._fleet)
            for path in Path(folder).iterdir():
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK):
                        _get(keeper.add.remote(name, path.name, np.frombuffer(chunk, np.uint8)))

    @contextmanager
    def fetching(self, name: str) -> Iterator[Path]:
        keeper = self._find()
        if not (chunks := keeper and _get(keeper.chunks.remote(name))):
            raise UnavailableError("they are no longer in Ray's object store, which does not survive a restart of Ray")
        with tempfile.TemporaryDirectory(prefix="rollstream-") as folder:
            for file_name, reference in chunks:
                with Path(folder, file_name).open("ab") as file:
                    file.write(_get(reference))
            yield Path(folder)

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        if keeper := self._find():
            _get(keeper.prune.remote(drop, keep))

    def _find(self) -> Any:
        try:
            return ray.get_actor(_KEEPER, self._namespace)
        except ValueError:
            return None


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=_CALL_TIMEOUT)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Ray's object store failed: {describe(error).splitlines()[0]}") from None
