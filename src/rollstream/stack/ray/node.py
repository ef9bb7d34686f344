"""Runs a node that joins a Ray cluster. It is started with the command and environment from `node_service`."""

import ipaddress
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from rollstream.errors import InputError, UnavailableError
from rollstream.stack.ray import head as ray_head
from rollstream.stack.ray.sessions import remove_old_sessions
from rollstream.stack.supervision.supervisor import Service, error_file

NO_ACTORS = {"CPU": 0.0, "GPU": 0.0}
"""The resources of a node on which no runner or engine is placed."""


def node_service(
    runtime: Path, address: str, joining: Mapping[str, str], resources: Mapping[str, float], host: str | None = None
) -> Service:
    """Return the service that runs a node. `ray_head.address_file(runtime)` exists while the node is in the cluster."""

    def forget_last_start() -> None:
        remove_old_sessions(runtime)
        ray_head.address_file(runtime).unlink(missing_ok=True)
        _started_file(runtime).unlink(missing_ok=True)

    command = [sys.executable, "-P", "-m", __name__, str(runtime), address, json.dumps(dict(resources)), host or ""]
    return Service("ray", command, ray_head.head_environment(runtime, joining), before_start=forget_last_start)


def probe(address: str) -> str:
    """Check that something listens at a Ray address, and return the local IP address that the connection used."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise InputError(f"{address!r} is not a Ray cluster's address: write HOST:PORT, as given to `ray start`")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise UnavailableError(f"cannot reach Ray at {address}: {error.strerror or error}") from None


def has_local_node(address: str) -> bool:
    """Return whether this machine runs a node of that cluster, without which no process here can use the cluster."""
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            for argument in process.cmdline() if process.info["name"] == "raylet" else []:
                option, _, head = argument.partition("=")
                if option == "--gcs-address" and _endpoints(head) & _endpoints(address):
                    return True
    return False


def _endpoints(address: str) -> set[tuple[str, str]]:
    """Resolve an address to (IP, port) pairs, in which every address of this machine is `localhost`.

    Addresses cannot be compared as text: Ray rewrites a head's name as an IP, and `localhost` as an external one.
    """
    host, _, port = address.rpartition(":")
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return {(host, port)}
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return {("localhost" if ip in own or ipaddress.ip_address(ip).is_loopback else ip, port) for ip in found}


def _started_file(runtime: Path) -> Path:
    """Return the path of the file that `ray start` writes once the node has started."""
    return runtime / "ray" / "ray_current_cluster"


def main(runtime: Path, address: str, resources: dict[str, float], host: str) -> None:
    ray_head.check_environment()
    from ray.exceptions import AuthenticationError
    from ray.scripts.scripts import start

    def watch() -> None:
        # `ray start --block` does not end when its raylet exits because the head has declared it dead.
        while not _started_file(runtime).exists():
            time.sleep(0.1)
        ray_head.announce_and_watch(runtime, address, is_head=False)

    threading.Thread(target=watch, daemon=True).start()
    counts = {"--num-cpus": resources.pop("CPU", None), "--num-gpus": resources.pop("GPU", None)}
    options = [
        *(f"{option}={count:.0f}" for option, count in counts.items() if count is not None),
        f"--address={address}",
        f"--node-ip-address={host or probe(address)}",
        f"--resources={json.dumps(resources)}",
        f"--object-store-memory={ray_head.object_store_memory()}",
        f"--temp-dir={runtime / 'ray'}",
        # The ports are any free ones rather than fixed ones, so that one machine can serve several runs.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        "--include-log-monitor=false",
        "--block",
    ]
    try:
        start.main(options)
    except AuthenticationError:
        error_file(runtime, "ray").write_text(f"Ray at {address} refuses us: put its token in RAY_AUTH_TOKEN")
        os._exit(InputError.exit_status)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), sys.argv[4])
