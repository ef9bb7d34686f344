"""Runs a Ray head, on loopback unless it is given a host. Start it with `head_command` and `head_environment`."""

import asyncio
import os
import re
import resource
import signal
import site
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from rollstream.cluster.ray.environment import ACTOR_HOME, QUIET, loopback_environment, private_home
from rollstream.stack.liveness import probe
from rollstream.stack.liveness.ray_node import NodeServers
from rollstream.util.files import atomic

_WORKER_SETTINGS = {
    # By default Ray starts an idle Python process for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # By default Ray starts one worker for each CPU at a time, so on two CPUs a run's third actor would start late.
    "RAY_worker_maximum_startup_concurrency": str(max(4, os.cpu_count() or 1)),
    # By default actors run at nice 15, and beside a busy trainer they starve until they are taken for frozen.
    "RAY_worker_niceness": "0",
    # By default a batch of replies over 100 KiB goes through the object store, which costs a busy engine time.
    "RAY_max_direct_call_object_size": "4000000",
}
_SYSTEM_CONFIG: dict[str, Any] = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
"""Settings for every process of the cluster. Each would collect and send these reports for the dashboard alone."""
_OPEN_FILES = 65_536
_REGISTRATION_WAIT = 10
_TORCHRUN_VARIABLES = re.compile(r"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)")
"""The variables of a trainer's rank that calls `rs.start`. With them, vLLM would wait to join the trainer's group."""


def joining_environment() -> dict[str, str]:
    """Return the environment variables that every process of a new loopback cluster needs, with a new token."""
    return loopback_environment()


def head_environment(runtime: Path, joining: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a head or any other node that rollstream starts.

    The node gets a private HOME with a cluster config, since Ray otherwise asks cloud metadata addresses who hosts it.
    """
    home = {
        "HOME": str(private_home(runtime / "home")),
        "PYTHONUSERBASE": site.getuserbase(),
        ACTOR_HOME: str(Path.home()),
    }
    if (token := Path.home() / ".ray" / "auth_token").exists():
        home["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    merged = {**_WORKER_SETTINGS, **os.environ, **QUIET, **joining, **home}
    merged.pop("RAY_ADDRESS", None)
    return {name: value for name, value in merged.items() if not _TORCHRUN_VARIABLES.fullmatch(name)}


def head_command(runtime: Path, host: str | None = None, gpus: int | None = None) -> list[str]:
    """Return the command of a head that offers this many GPUs, or by default all that Ray detects."""
    return [sys.executable, "-P", "-m", __name__, str(runtime), host or "", "" if gpus is None else str(gpus)]


def address_file(runtime: Path) -> Path:
    """Return the path of the file with the cluster's address, which appears once the node is ready."""
    return runtime / "ray-address"


def probe_socket(runtime: Path) -> Path:
    """Return where a head or any other node answers liveness probes."""
    return runtime / "ray.sock"


def check_environment() -> None:
    """Exit unless this process has the environment that keeps Ray from contacting outside addresses."""
    if not (Path.home() / "ray_bootstrap_config.yaml").exists() or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        sys.exit("refusing to start Ray without the environment that keeps it from calling out")


def object_store_memory() -> int:
    """Return the size in bytes for Ray's object store."""
    shared = "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"
    minimum = 80 << 20  # Ray accepts no less, and falls back to a file where shared memory is that small.
    return max(minimum, min(psutil.virtual_memory().total // 4, psutil.disk_usage(shared).free // 2))


def announce_and_watch(runtime: Path, address: str, *, is_head: bool) -> NoReturn:
    """Write the address file to show that the node is ready, and exit once its GCS server or raylet has died.

    Until then it answers liveness probes.
    """
    essential = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
    answering = probe.answer_probes(probe.listen(probe_socket(runtime)), NodeServers(address, is_head=is_head).answer)
    threading.Thread(target=asyncio.run, args=[answering], daemon=True).start()
    with atomic(address_file(runtime)) as file:
        file.write(address.encode())
    try:
        while essential and all(child.status() != psutil.STATUS_ZOMBIE for child in essential):
            time.sleep(0.25)
        address_file(runtime).unlink()
    finally:
        os._exit(1)


def _start_servers(runtime: Path, host: str, gpus: int | None) -> str:
    """Start the GCS server and the raylet, and return the cluster's address.

    `ray.init` would also start the autoscaler's monitor, the log monitor and the dashboard's process, and make this
    process a driver. A run uses none of them, and they take about half of the CPU time of a head's start.
    """
    # Ray imports a web server only to learn whether its agent can export metrics, which nothing here would read.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.services import resolve_ip_for_localhost

    class Head(Node):
        def start_api_server(self, **_: object) -> None:
            """Start no dashboard process. Ray starts one even with `include_dashboard=False`."""

        def start_ray_processes(self) -> None:
            """Start the raylet, and wait briefly for it to register. Ray would look for it only once a second."""
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            gcs = self.get_gcs_client()  # type: ignore[no-untyped-call]
            deadline = time.monotonic() + _REGISTRATION_WAIT
            while not gcs.get_all_node_info(_REGISTRATION_WAIT) and time.monotonic() < deadline:
                time.sleep(0.02)

    parameters = RayParams(
        node_ip_address=resolve_ip_for_localhost(host) if host else None,
        num_gpus=gpus,
        object_store_memory=object_store_memory(),
        temp_dir=str(runtime / "ray"),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config=dict(_SYSTEM_CONFIG),
    )
    return str(Head(parameters, head=True, shutdown_at_exit=False).gcs_address)


def _allow_open_files() -> None:
    """Raise the limit on open files as `ray.init` does. The raylet and every actor inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS refuses more than a limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(runtime: Path, host: str = "", gpus: str = "") -> None:
    check_environment()
    if "RAY_AUTH_TOKEN" not in os.environ:
        sys.exit("refusing to start a Ray head without a token")
    _allow_open_files()
    address = _start_servers(runtime, host, int(gpus) if gpus else None)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    announce_and_watch(runtime, address, is_head=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
