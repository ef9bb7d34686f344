"""Which of a machine's GPUs the engines may use, and how several engines share one."""

import asyncio
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.util.gpus import BUS_ORDER, DEVICE_ORDER, VISIBLE_DEVICES, installed_gpus, visible_gpus

log = logging.getLogger(__name__)


def check_cluster(config: Config) -> None:
    """Refuse `engine.devices` on a Ray cluster whose nodes someone else has started."""
    if config.engine.devices is not None and config.ray != "local":
        raise InputError(
            f"engine.devices cannot apply to the Ray cluster at {config.ray}, whose nodes choose their own GPUs: "
            f"leave it out, and start those nodes with {VISIBLE_DEVICES}"
        )


def offered_devices(devices: Sequence[int] | None, *, is_only_node: bool) -> list[int] | None:
    """Check `engine.devices` against this machine, and return the GPUs that it offers, or None for all that it sees.

    One node of several may have no GPU at all, and then offers none. It may block for seconds.
    """
    if not devices:
        return None if devices is None else []
    setting = os.environ.get(VISIBLE_DEVICES)
    allowed = installed_gpus() if setting is None else visible_gpus()
    if allowed is None:
        raise InputError(
            f"engine.devices: cannot tell which GPUs {VISIBLE_DEVICES}={setting} means. Unset it, or with unlike GPUs "
            f"set {DEVICE_ORDER}={BUS_ORDER}. For MIG instances, leave out engine.devices"
        )
    if not allowed and not is_only_node:
        log.warning("this node offers the engines none of engine.devices, since it sees no GPU")
        return []
    numbers = sorted(gpu.number for gpu in allowed)
    if missing := [device for device in devices if device not in numbers]:
        source = "nvidia-smi lists" if setting is None else f"with {VISIBLE_DEVICES}={setting!r} this process sees"
        found = f"only {numbers}" if numbers else "no GPU"
        raise InputError(f"engine.devices names GPU {missing[0]}, by nvidia-smi's numbers, and {source} {found}")
    return list(devices)


def device_environment(devices: Sequence[int] | None) -> dict[str, str]:
    """Return the variables that confine a process and its children to these GPUs, if it has not initialised CUDA."""
    return {} if devices is None else {VISIBLE_DEVICES: ",".join(map(str, devices)), DEVICE_ORDER: BUS_ORDER}


def confine_process(config: Config) -> None:
    """Keep this process to `engine.devices`, for a command that runs the engines itself. Call it before any CUDA."""
    os.environ.update(device_environment(offered_devices(config.engine.devices, is_only_node=True)))


@asynccontextmanager
async def exclusive_start(gpus: float | None) -> AsyncIterator[None]:
    """Have the engines that each take a fraction of one GPU run this block one at a time.

    vLLM sizes its cache by how the card's free memory changes while it starts, so it would count what a neighbour loads
    meanwhile as its own. The lock is a file's, so it ends with a killed holder.
    """
    if not gpus or gpus >= 1:
        yield
        return
    visible = await asyncio.to_thread(visible_gpus)
    card = visible[0].uuid if visible else os.environ.get(VISIBLE_DEVICES, "")
    name = f"rollstream-{os.getuid()}-gpu-{hashlib.sha256(card.encode()).hexdigest()[:16]}.lock"
    descriptor = os.open(Path(tempfile.gettempdir(), name), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        if not _try_lock(descriptor):
            log.info("waiting for another engine on this GPU to finish starting")
            while not _try_lock(descriptor):
                await asyncio.sleep(0.1)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave the lock with any child that was forked.
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
