"""A vLLM's weights and GPU memory: reloading, sleeping and waking."""

from pathlib import Path
from typing import Any

from rollstream.engines.vllm.worker import reload_obstacle
from rollstream.errors import InputError, RollstreamError


def sleep_level(settings: Any, colocate: bool) -> int:
    """Return 2 if a vLLM of these settings may discard its weights to sleep, or 1 if it must move them to the host.

    A reload restores neither adapters nor a draft model. Only under `engine.colocate` does the last folder stay.
    """
    model = settings.model_config
    loses = settings.lora_config or settings.speculative_config
    obstacle = reload_obstacle(
        model.quantization, settings.load_config.load_format, settings.parallel_config.enable_eplb
    )
    return 2 if colocate and not loses and not obstacle else 1


class VllmWeights:
    """The weights of a running `AsyncLLM`. Any error but InputError may leave them half replaced."""

    def __init__(self, llm: Any, colocate: bool) -> None:
        self._llm, self._level = llm, sleep_level(llm.vllm_config, colocate)
        self._folder: Path | None = None
        """The folder of the current weights, or None for the model's own."""
        self._asleep = False
        self.version = 0

    async def check(self, folder: Path) -> None:
        """Raise InputError if a worker cannot load this folder. It changes nothing, and wakes nothing."""
        for refusal in filter(None, await self._llm.collective_rpc("check_published", args=(str(folder),))):
            raise InputError(refusal)

    async def reload(self, folder: Path, version: int) -> None:
        """Load a checked folder, while vLLM is paused and has no cache."""
        for refusal in filter(None, await self._llm.collective_rpc("reload_published", args=(str(folder),))):
            raise RollstreamError(refusal)
        await self._llm.update_weight_version(str(version))
        self._folder, self.version = folder, version

    async def sleep(self) -> None:
        if not self._asleep:
            await self._llm.sleep(level=self._level)
            self._asleep = True

    async def wake(self) -> None:
        """Wake with the weights that vLLM had when it went to sleep."""
        if self._level == 2 and self._folder:
            return await self.wake_with(self._folder, self.version)
        await self._llm.wake_up(tags=["weights"])
        if self._level == 2:
            await self._llm.collective_rpc("reload_initial")
        await self._wake_cache()

    async def wake_with(self, folder: Path, version: int) -> None:
        """Wake with the weights in a checked folder. The KV cache comes last, so that loading can use its memory."""
        await self._llm.wake_up(tags=["weights"])
        await self.reload(folder, version)
        await self._wake_cache()

    async def _wake_cache(self) -> None:
        await self._llm.wake_up(tags=["kv_cache"])
        self._asleep = False
