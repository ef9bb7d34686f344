"""A real `vllm serve` on loopback."""

import json
import os
import socket
import sys
import urllib.request
from contextlib import contextmanager

from rollstream.engines.vllm.worker import EXTENSION
from rollstream.stack.supervision import processes
from tests.support.waiting import until

KEY = "a-key-for-tests"
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_API_KEY": KEY,
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return response.read().decode()
    except OSError:
        return None


def reset(url, model):
    """Make the server as it was when it started, which is quicker than starting it again."""
    for path, body in (
        ("collective_rpc", {"method": "reload_published", "args": [str(model)]}),
        ("reset_prefix_cache", {}),
        ("update_weight_version", {"new_version": "default"}),
    ):
        request = urllib.request.Request(
            f"{url}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=120).close()


@contextmanager
def vllm_serve(model, log, *options):
    """Run the server for the length of a block, and yield its root URL."""
    port = free_port()
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--host=127.0.0.1", f"--port={port}"),
        *("--dtype=float32", "--enforce-eager", "--no-enable-chunked-prefill", f"--kv-cache-memory-bytes={32 << 20}"),
        '--structured-outputs-config={"backend": "guidance", "enable_in_reasoning": true}',
        *("--logprobs-mode=processed_logprobs", f"--worker-extension-cls={EXTENSION}", *options),
    ]
    process, url = processes.spawn(command, os.environ | ENVIRONMENT, log), f"http://127.0.0.1:{port}"
    try:
        until(lambda: process.poll() is not None or get(f"{url}/health") is not None, 550)
        assert process.poll() is None, log.read_text()[-5000:]
        yield url
    finally:
        processes.kill(processes.family(process.pid))
        process.wait()
