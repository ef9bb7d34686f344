"""The LoRA adapters in a vLLM: the current one, and earlier ones for as long as a request runs on them."""

import asyncio
import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollstream.engines.adapters import AdaptedLayer, read_adapter
from rollstream.errors import InputError
from rollstream.weights.transports.leftovers import temporary_folder

# fmt: off
_LINEAR_LAYERS = [
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba", "out_proj",
    "gate_proj", "up_proj", "down_proj", "gate_up_proj",
]
# fmt: on


def adapter_arguments(args: dict[str, Any]) -> dict[str, Any]:
    """Return our defaults for a vLLM that takes adapters, given the user's `engine.args`."""
    if not args.get("enable_lora", True):
        raise InputError("engine.args.enable_lora must be true with `training.weights: adapter`")
    # A request waits while `max_loras` other versions are running. The host's cache holds only those still in use.
    slots = args.get("max_loras", 4)
    return {"enable_lora": True, "max_lora_rank": 64, "max_loras": slots, "max_cpu_loras": max(slots, 64)}


def leave_experts_unadapted(settings: Any) -> None:
    """Keep vLLM from preparing a mixture's experts for adapters, unless the user has chosen the layers.

    No published adapter is on them. Their slots would take gigabytes of a GPU, and the CPU build would not start.
    """
    from vllm.platforms import current_platform

    if current_platform.is_cuda() and current_platform.is_device_capability_family(100):
        return  # The experts' kernel that vLLM picks on a Blackwell GPU fails without those slots.
    if settings.model_config.is_moe and settings.lora_config.target_modules is None:
        settings.lora_config.target_modules = list(_LINEAR_LAYERS)


@dataclass(eq=False)
class LoraVersion:
    """One version of the policy."""

    version: int
    request: Any = None
    """vLLM's `LoRARequest`, or None for the model without an adapter."""
    files: ExitStack = field(default_factory=ExitStack)
    users: int = 0


class Adapters:
    """Adds adapters to a running `AsyncLLM`, and removes each once it has been replaced and has no request."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._current = LoraVersion(0)
        self._numbers = itertools.count(1)
        self._added: set[LoraVersion] = set()
        self._removals: set[asyncio.Task[None]] = set()

    @contextmanager
    def use(self) -> Iterator[LoraVersion]:
        """Yield the current adapter, which stays in vLLM for the length of the block."""
        adapter = self._current
        adapter.users += 1
        try:
            yield adapter
        finally:
            adapter.users -= 1
            self._remove_if_unused(adapter)

    async def replace(self, folder: Path, version: int) -> None:
        """Make the adapter in `folder` the current one. Raises InputError unless vLLM applies all of it."""
        from vllm.lora.request import LoRARequest

        await self._check(await asyncio.to_thread(read_adapter, folder))
        # The prefix cache tells adapters apart by name, and a run that rolls back may use a version's number twice.
        number = next(self._numbers)
        name = f"adapter-{number}"
        with ExitStack() as files:
            # vLLM reads an adapter again from its request's path if it has dropped it, when `folder` may be gone.
            copy = files.enter_context(temporary_folder("adapter"))
            await asyncio.to_thread(shutil.copytree, folder, copy / name)
            refusals = await self._llm.collective_rpc("add_published_adapter", args=(name, number, str(folder)))
            if any(refusals):
                await self._llm.remove_lora(number)
                raise InputError(f"vLLM refuses the adapter: {next(filter(None, refusals))}")
            adapter = LoraVersion(version, LoRARequest(name, number, str(copy / name)), files.pop_all())
        self._added.add(adapter)
        old, self._current = self._current, adapter
        self._remove_if_unused(old)

    async def _check(self, layers: dict[str, AdaptedLayer]) -> None:
        settings = self._llm.vllm_config.lora_config
        if (rank := next(iter(layers.values())).rank) > settings.max_lora_rank:
            raise InputError(
                f"the adapter has rank {rank}, and vLLM was started for at most {settings.max_lora_rank}: "
                "raise engine.args.max_lora_rank"
            )
        names = {layer.a: name for name, layer in layers.items()}
        # Each stage of a pipeline has only some of the layers.
        by_worker = await self._llm.collective_rpc("unadapted_layers", args=(list(names),))
        if skipped := sorted(set(names).intersection(*by_worker)):
            more = f" and {len(skipped) - 1} more layers" if len(skipped) > 1 else ""
            listed = ", or list them in engine.args.lora_target_modules" if settings.target_modules else ""
            raise InputError(
                f"vLLM would not apply the adapter to {names[skipped[0]]}{more}: take such layers out of its "
                f"target_modules{listed}, or publish `full` or `delta` weights"
            )

    def _remove_if_unused(self, adapter: LoraVersion) -> None:
        if adapter is not self._current and not adapter.users and adapter in self._added:
            self._removals.add(removal := asyncio.create_task(self._remove(adapter)))
            removal.add_done_callback(self._removals.discard)

    async def _remove(self, adapter: LoraVersion) -> None:
        with suppress(Exception):  # These calls fail only if vLLM has died, which the engine's `check` reports.
            # The core hears of a request's stop string after we do, and until then it needs the adapter.
            await self._llm.get_weight_version()
            await self._llm.remove_lora(adapter.request.lora_int_id)
        self._added.discard(adapter)
        adapter.files.close()

    def close(self) -> None:
        for removal in self._removals:
            removal.cancel()
        while self._added:
            self._added.pop().files.close()
