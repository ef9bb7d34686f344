"""A Ray head on loopback. Run as `python -m`, with the environment that `head_environment` gives."""

import os
import signal
import site
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from rollstream.cluster.environment import ACTOR_HOME, loopback_environment, private_home
from rollstream.files import atomic


def joining_environment() -> dict[str, str]:
    """For all who use a new cluster, with a new token."""
    return loopback_environment() | {ACTOR_HOME: str(Path.home())}


def head_environment(runtime: Path, joining: Mapping[str, str]) -> dict[str, str]:
    home = {"HOME": str(private_home(runtime / "home")), "PYTHONUSERBASE": site.getuserbase()}
    return {name: value for name, value in (os.environ | joining | home).items() if name != "RAY_ADDRESS"}


def head_command(runtime: Path) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, str(runtime)]


def address_file(runtime: Path) -> Path:
    """It appears once the head is ready."""
    return runtime / "ray-address"


def main(runtime: Path) -> None:
    if not (Path.home() / "ray_bootstrap_config.yaml").exists() or "RAY_AUTH_TOKEN" not in os.environ:
        sys.exit("refusing to start a Ray head without the environment that keeps it to this machine")
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        # Our actors ask for no CPUs, and Ray would start an idle worker for each that it is told of.
        num_cpus=0,
        object_store_memory=min(psutil.virtual_memory().total // 4, psutil.disk_usage(_shared()).free // 2),
        log_to_driver=False,
        _temp_dir=str(runtime / "ray"),
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    vital = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
    with atomic(address_file(runtime)) as file:
        file.write(ray.get_runtime_context().gcs_address.encode())
    while all(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in vital):
        time.sleep(1)
    os._exit(1)


def _shared() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
