"""Weight updates for a `vllm serve` server.

The version is kept on the server, as its `weight_version` label, since the server may restart or outlive a run.
"""

from pathlib import Path

from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.vllm.worker import EXTENSION, reload_obstacle
from rollstream.errors import InputError, PermanentError, UnavailableError

_LABEL_PREFIX = "rollstream-"
DEV_MODE = "only a `vllm serve` started with VLLM_SERVER_DEV_MODE=1 can"


class ServerWeights:
    """Swaps a server's weights, and tracks which version it serves."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.dev_mode = False
        self._reload_method: str | None = None
        self.version = 0

    async def open(self) -> None:
        """Find out whether the server has the routes for weight updates, and resume it if a run has used them."""
        try:
            label = await self._label()
        except (ServerRefusedError, KeyError, TypeError):
            return
        self.dev_mode = True
        if label.startswith(_LABEL_PREFIX):
            # An engine that was killed during a swap may have left the server paused.
            await self._server.control("POST", "/resume")

    async def confirm(self) -> None:
        """Raise unless the server has the version that replies are about to be labelled with."""
        if not self.dev_mode:
            return
        label, url = await self._label(), self._server.url
        if self.version and label != f"{_LABEL_PREFIX}{self.version}":
            raise UnavailableError(f"{url} no longer has version {self.version} of the weights: was it restarted?")
        if not self.version and label.startswith(_LABEL_PREFIX):
            raise PermanentError(f"{url} has the weights that another run gave it, not the model's: restart it")

    async def prepare(self) -> None:
        """Raise unless the server can take weights."""
        self.require_dev_mode("take weights")
        if self._reload_method:
            return
        settings = (await self._server.control("GET", "/server_info?config_format=json"))["vllm_config"]
        model, eplb = settings["model_config"], settings["parallel_config"]["enable_eplb"]
        if obstacle := reload_obstacle(model["quantization"], settings["load_config"]["load_format"], eplb):
            raise InputError(f"{self._server.url}: {obstacle}")
        extended = settings["parallel_config"].get("worker_extension_cls") == EXTENSION
        on_cpu = settings["device_config"]["device"] == "cpu"
        if not extended and (on_cpu or model.get("word_embeddings_untied_by_checkpoint")):
            cause = "is vLLM's CPU build" if on_cpu else "has untied its model's output layer"
            raise InputError(
                f"{self._server.url} {cause}, so its own reload can leave layers stale: "
                f"start it with --worker-extension-cls {EXTENSION}"
            )
        self._reload_method = "reload_published" if extended else "reload_weights"

    async def swap(self, folder: Path, version: int) -> None:
        """Pause the server, load the weights in `folder`, and resume. Raises InputError if its workers refuse them."""
        control, before = self._server.control, await self._label()
        await self._relabel(f"{_LABEL_PREFIX}loading")
        await control("POST", "/pause?mode=keep&clear_cache=true")
        call = {"method": self._reload_method, "kwargs": {"weights_path": str(folder)}}
        refusals = [text for text in (await control("POST", "/collective_rpc", call))["results"] if text]
        await self._relabel(before if refusals else f"{_LABEL_PREFIX}{version}")
        await control("POST", "/resume")
        if refusals:
            raise InputError(f"{self._server.url}: {refusals[0]}")
        self.version = version

    def require_dev_mode(self, action: str) -> None:
        """Raise InputError, naming `action`, unless the server has vLLM's development routes."""
        if not self.dev_mode:
            raise InputError(f"{self._server.url} cannot {action}: {DEV_MODE}")

    async def _label(self) -> str:
        return str((await self._server.control("GET", "/weight_info"))["weight_version"])

    async def _relabel(self, label: str) -> None:
        await self._server.control("POST", "/update_weight_version", {"new_version": label})
