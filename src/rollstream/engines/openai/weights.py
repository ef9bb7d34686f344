"""Swaps the weights of a `vllm serve`. Their version is kept on the server, which may outlive a run, or restart."""

from pathlib import Path

from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.vllm.worker import EXTENSION
from rollstream.errors import InputError, PermanentError, UnavailableError

_OURS = "rollstream-"


class ServerWeights:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._allowed = False
        self._method: str | None = None
        self.version = 0

    async def open(self) -> None:
        try:
            label = await self._label()
        except (ServerRefusedError, KeyError, TypeError):
            return
        self._allowed = True
        if label.startswith(_OURS):
            # An engine that was killed in mid-swap has left the server paused.
            await self._server.control("POST", "/resume")

    async def confirm(self) -> None:
        """Raise unless the server has the version that replies are about to be labelled with."""
        if not self._allowed:
            return
        label, url = await self._label(), self._server.url
        if self.version and label != f"{_OURS}{self.version}":
            raise UnavailableError(f"{url} no longer has version {self.version} of the weights: was it restarted?")
        if not self.version and label.startswith(_OURS):
            raise PermanentError(f"{url} has the weights that another run gave it, not the model's: restart it")

    async def prepare(self) -> None:
        """Raise unless the server can take weights."""
        self.require("take weights")
        if self._method:
            return
        settings = (await self._server.control("GET", "/server_info?config_format=json"))["vllm_config"]
        extended = settings["parallel_config"].get("worker_extension_cls") == EXTENSION
        if not extended and settings["device_config"]["device_type"] == "cpu":
            raise InputError(
                f"{self._server.url} is vLLM's CPU build, whose own reload can leave the output layer stale: "
                f"start it with --worker-extension-cls {EXTENSION}"
            )
        self._method = "reload_published" if extended else "reload_weights"

    async def swap(self, folder: Path, version: int) -> None:
        control, before = self._server.control, await self._label()
        await self._relabel(f"{_OURS}loading")
        await control("POST", "/pause?mode=keep&clear_cache=true")
        call = {"method": self._method, "kwargs": {"weights_path": str(folder)}}
        refusals = [text for text in (await control("POST", "/collective_rpc", call))["results"] if text]
        await self._relabel(before if refusals else f"{_OURS}{version}")
        await control("POST", "/resume")
        if refusals:
            raise InputError(f"{refusals[0]}: the server must see that folder at the same path")
        self.version = version

    def require(self, action: str) -> None:
        if not self._allowed:
            raise InputError(
                f"{self._server.url} cannot {action}: only a `vllm serve` started with VLLM_SERVER_DEV_MODE=1 can"
            )

    async def _label(self) -> str:
        return str((await self._server.control("GET", "/weight_info"))["weight_version"])

    async def _relabel(self, label: str) -> None:
        await self._server.control("POST", "/update_weight_version", {"new_version": label})
