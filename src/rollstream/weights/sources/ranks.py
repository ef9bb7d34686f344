"""Gathers the tensors of a sharded model on rank 0, one at a time, as rank 0 asks for them.

Rank 0 also waits for engines, for evals and for its disk, any of which may outlast the timeout of the trainer's process
group. So the other ranks wait for its next message in a gloo group that has no timeout to speak of, and enter a
collective of the trainer's only when rank 0 does. If rank 0 dies, its closed connection ends their wait.
"""

import math
import sys
import threading
from collections.abc import Collection, Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from rollstream.errors import RollstreamError, describe
from rollstream.util.gpus import free_gpu_cache

T = TypeVar("T")

_PIECE_BYTES = 32 << 20
"""The size above which a tensor is gathered in pieces, since a collective needs several times its result's memory."""


def is_sharded(source: Any) -> bool:
    """Return whether a model or state dict is sharded, so that no single rank has all of it."""
    if not (torch := sys.modules.get("torch")) or not torch.distributed.is_available():
        return False
    if not torch.distributed.is_initialized() or not isinstance(source, torch.nn.Module | Mapping):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if isinstance(source, Mapping):
        return any(_is_shard(tensor) for tensor in source.values())
    wrapped = any(isinstance(module, FullyShardedDataParallel | FSDPModule) for module in source.modules())
    return wrapped or is_sharded(source.state_dict())


def _is_shard(tensor: Any) -> bool:
    """Return whether a tensor is a DTensor, or the ShardedTensor of FSDP1."""
    return hasattr(tensor, "full_tensor") or hasattr(tensor, "local_shards")


@lru_cache(1)
def _message_group(world: object) -> Any:
    """Return the gloo group that goes with the trainer's default group. The first call is a collective."""
    import torch.distributed

    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=365))


class Ranks:
    """One rank's part in one publication. Rank 0 calls its methods on any thread, and last all call `finish`."""

    def __init__(self, shards: Mapping[str, Any]) -> None:
        import torch.distributed

        self._shards, self._group = shards, _message_group(torch.distributed.group.WORLD)
        self.is_sender = torch.distributed.get_rank() == 0
        self._lock, self._finished = threading.Lock(), False
        self._dtype = ""
        self._uncast: Collection[tuple[int, ...]] = ()
        self._in_hand: WeakValueDictionary[object, Any] = WeakValueDictionary()

    def narrow(self, dtype: str, unless: Collection[tuple[int, ...]]) -> None:
        """From now on cast wider matrices to `dtype` before they are gathered, unless they have one of these shapes."""
        self._dtype, self._uncast = dtype, unless

    def gather(self, name: str) -> Any:
        """Return the whole of a tensor."""
        if not _is_shard(shard := self._shards[name]):
            return shard
        shape = tuple(shard.shape)
        # A tied tensor is not gathered again while its twin is in hand.
        key = (shard.to_local().data_ptr() if hasattr(shard, "to_local") else 0) or name, shape
        if (whole := self._in_hand.get(key)) is None:
            dtype = self._dtype if len(shape) > 1 and shape not in self._uncast else ""
            whole = self._in_hand[key] = self._on_every_rank("_whole", name, dtype)
        return whole

    def free_gpu_caches(self) -> None:
        """Return once every rank has freed the GPU memory that torch has cached."""
        self._on_every_rank("_free_gpu_cache")

    def finish(self, outcome: T | Exception) -> T | Exception:
        """Return rank 0's outcome. The other ranks first do their part in each of its calls."""
        if self.is_sender:
            with self._lock:
                self._finished = True
                # Another package's error may not survive pickling.
                is_foreign = isinstance(outcome, Exception) and not isinstance(outcome, RollstreamError)
                self._broadcast(RollstreamError(describe(outcome)) if is_foreign else outcome)  # type: ignore[arg-type]
            return outcome
        while isinstance(message := self._broadcast(None), tuple):
            getattr(self, message[0])(*message[1:])
        return message  # type: ignore[no-any-return]

    def _on_every_rank(self, method: str, *args: str) -> Any:
        with self._lock:
            if self._finished:
                raise RollstreamError("the publication has ended")
            self._broadcast((method, *args))
            return getattr(self, method)(*args)

    def _free_gpu_cache(self) -> None:
        import torch.distributed

        free_gpu_cache()
        torch.distributed.barrier(self._group)

    def _broadcast(self, message: object) -> Any:
        import torch.distributed

        torch.distributed.broadcast_object_list(shared := [message], src=0, group=self._group)
        return shared[0]

    def _whole(self, name: str, dtype: str) -> Any:
        import torch

        shard, device = self._shards[name], "cuda" if torch.cuda.is_initialized() else "cpu"
        with torch.no_grad():
            if not hasattr(shard, "full_tensor"):
                whole = torch.empty(shard.shape, dtype=shard.dtype, device=device) if self.is_sender else None
                shard.gather(0, whole, dtype=shard.dtype)
                return whole
            target = getattr(torch, dtype, shard.dtype)
            if not shard.is_floating_point() or target.itemsize > shard.element_size():
                target = shard.dtype
            count = math.ceil(shard.numel() * target.itemsize / _PIECE_BYTES)
            unsharded = set(range(shard.ndim)) - {getattr(placement, "dim", None) for placement in shard.placements}
            if count < 2 or not unsharded:
                return _gathered(shard, target)
            dim = min(unsharded)
            size, whole = shard.shape[dim], torch.empty(shard.shape, dtype=target) if self.is_sender else None
            for start in range(0, size, step := math.ceil(size / count)):
                index = (*[slice(None)] * dim, slice(start, start + step))
                piece = _gathered(shard[index], target)
                if whole is not None:
                    whole[index].copy_(piece)
            return whole


def _gathered(shard: Any, dtype: Any) -> Any:
    # NCCL cannot gather shards that the trainer has offloaded to the CPU.
    whole = shard.to(shard.device_mesh.device_type, dtype).contiguous().full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole
