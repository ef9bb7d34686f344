"""The `ray` transport: weights in Ray's object store, for nodes that share no disk.

A Ray object dies with the process that created it, so a detached actor creates them, and they outlive the trainer.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.cluster.ray.connection import RayDirectory, actors_in, ray
from rollstream.errors import UnavailableError, describe
from rollstream.weights.transports.leftovers import temporary_folder
from rollstream.weights.transports.protocol import ORPHAN_AGE

_CHUNK_BYTES = 64 << 20
_OWNER_NAME = "keeper"
"""The name in Ray of the actor that owns the objects."""
_LINGER = 120.0
"""Seconds for which the owner outlives the run's last actor."""
_CALL_TIMEOUT = 600.0
"""Seconds that one call or one chunk may take."""


class _ObjectOwner:
    """The detached actor that owns each publication's chunks."""

    def __init__(self, run_namespace: str) -> None:
        self._chunks: dict[str, list[tuple[str, Any]]] = {}
        self._touched: dict[str, float] = {}
        threading.Thread(target=_exit_when_empty, args=(run_namespace,), daemon=True).start()

    def add(self, name: str, file: str, chunk: Any) -> None:
        self._chunks.setdefault(name, []).append((file, ray.put(chunk)))
        self._touched[name] = time.monotonic()

    def chunks(self, name: str) -> list[tuple[str, Any]]:
        """Return a publication's chunks in order, each as its file's name and an object reference."""
        return self._chunks.get(name, [])

    def has(self, names: Collection[str]) -> bool:
        return all(name in self._chunks for name in names)

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        for name, touched in list(self._touched.items()):
            if name in drop or (name not in keep and touched < time.monotonic() - ORPHAN_AGE):
                del self._chunks[name], self._touched[name]


def _exit_when_empty(namespace: str) -> None:
    """End this process once the namespace has had no actor for `_LINGER` seconds."""
    seen = time.monotonic()
    while time.monotonic() - seen < _LINGER:
        time.sleep(_LINGER / 4)
        if actors_in(namespace):
            seen = time.monotonic()
    os._exit(0)


class RayTransport:
    """A `Transport` that sends files through the object store in chunks, with a temporary folder at each end."""

    def __init__(self, run: str, run_id: str) -> None:
        if not ray.is_initialized():
            raise UnavailableError("the `ray` transport needs the run's Ray: connect by config, or call ray.init first")
        self._run_id, self._run_namespace = run_id, RayDirectory(run, run_id).namespace
        # The owner needs its own namespace, since the run's is for its runners and engines.
        self._namespace = f"{self._run_namespace}-weights"

    @contextmanager
    def sending(self, name: str) -> Iterator[Path]:
        with temporary_folder(self._run_id) as folder:
            yield folder
            actor: Any = ray.remote(_ObjectOwner)
            owner = actor.options(
                name=_OWNER_NAME, namespace=self._namespace, lifetime="detached", get_if_exists=True, num_cpus=0
            ).remote(self._run_namespace)
            for path in folder.iterdir():
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        _get(owner.add.remote(name, path.name, np.frombuffer(chunk, np.uint8)))

    @contextmanager
    def fetching(self, name: str) -> Iterator[Path]:
        owner = self._find_owner()
        if not (chunks := owner and _get(owner.chunks.remote(name))):
            raise UnavailableError("they are no longer in Ray's object store, which does not survive a restart of Ray")
        with temporary_folder(self._run_id) as folder:
            for file_name, reference in chunks:
                with (folder / file_name).open("ab") as file:
                    file.write(_get(reference))
            yield folder

    def has(self, names: Collection[str]) -> bool:
        return bool((owner := self._find_owner()) and _get(owner.has.remote(names)))

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        if owner := self._find_owner():
            _get(owner.prune.remote(drop, keep))

    def _find_owner(self) -> Any:
        try:
            return ray.get_actor(_OWNER_NAME, self._namespace)
        except ValueError:
            return None


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=_CALL_TIMEOUT)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Ray's object store failed: {describe(error).splitlines()[0]}") from None
