"""The benchmarks of weight updates: their time, size and memory for a model of 1 GB, and what an optimiser changes."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import psutil

import rollstream as rs
from benchmarks.baselines import scratch
from benchmarks.harness import Figures, peak_bytes, stack
from rollstream.client.run import AsyncRun
from rollstream.util.files import sync
from rollstream.weights.checkpoint import SHARD_BYTES, write_shards
from rollstream.weights.delta import sizes, write_delta

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 7
CHANGED = 0.02
# The shape of Qwen2.5-0.5B, which is 0.99 GB in bf16.
_SHAPE = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151_936}
_HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}


def _model(dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**_SHAPE, **_HEADS), dtype=dtype)


@asynccontextmanager
async def _serving(model: Any, weights: str) -> AsyncIterator[tuple[AsyncRun, Path]]:
    """Yield a stack whose transformers engine has the model in bf16, and a scratch folder on the same disk."""
    with scratch() as folder:
        model.save_pretrained(folder / "model")
        engine = {"model": str(folder / "model"), "tokenizer": PRETRAINED, "args": {"dtype": "bfloat16"}}
        async with stack(engine=engine | {"kind": "transformers"}, training={"weights": weights}) as run:
            await run.publish_weights(model, step=0)
            yield run, folder


@contextmanager
def _measured(figures: Figures, name: str) -> Iterator[None]:
    """Record the block's seconds, and this process's peak memory above what it had before, in shards."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    yield
    figures.setdefault(f"{name}_s", []).append(time.perf_counter() - began)
    figures.setdefault(f"{name}_shards", []).append((peak_bytes(os.getpid()) - before) / SHARD_BYTES)


async def full_weights() -> Figures:
    """Time a full publication until the engine serves it, in turns with a plain save, sync and load."""
    import torch
    from safetensors.torch import load_file, save_file

    figures: Figures = {}
    model, in_float32 = _model("bfloat16"), _model("float32")
    tensors = {name: tensor.detach() for name, tensor in model.named_parameters()}
    copies = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    async with _serving(model, "full") as (run, folder):
        for _ in range(REPEATS):
            with _measured(figures, "plain"):
                save_file(tensors, path := folder / "plain.safetensors")
                sync(path)
                for name, tensor in load_file(path).items():
                    copies[name].copy_(tensor)
                del tensor
                path.unlink()
            for name, source in {"publish": model, "publish_float32": in_float32}.items():
                with _measured(figures, name):
                    await run.publish_weights(source, step=0)
    del figures["plain_shards"]
    return figures


async def delta_weights() -> Figures:
    """Measure deltas in which 2% of the weights, chosen at random, get new random values."""
    import torch

    figures: Figures = {}
    model = _model("bfloat16").requires_grad_(False)
    full = sum(tensor.nbytes for tensor in model.parameters())
    async with _serving(model, "delta") as (run, _):
        for _ in range(REPEATS):
            for tensor in model.parameters():
                chosen = torch.rand(tensor.shape) < CHANGED
                tensor[chosen] = (0.02 * torch.randn(int(chosen.sum()))).to(tensor)
            with _measured(figures, "publish"):
                publication = await run.publish_weights(model, step=0)
            assert publication.kind == "delta"
            figures.setdefault("percent_of_bytes", []).append(100 * publication.bytes / full)
    return figures


async def sharded_weights() -> Figures:
    """Measure rank 0's memory while two FSDP2 ranks on gloo publish the model from float32."""
    import torch.multiprocessing

    async with _serving(_model("bfloat16"), "full") as (run, folder):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        await asyncio.to_thread(torch.multiprocessing.spawn, _rank, (run.config, folder, results), 2)
        figures: Figures = results.get()
    return figures


def _rank(rank: int, config: Any, folder: Path, results: Any) -> None:
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    figures: Figures = {}
    model, mesh = _model("float32"), dist.init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    with rs.connect(config) as run:
        for _ in range(3):
            with _measured(figures, "publish"):
                run.publish_weights(model, step=0)
    if rank == 0:
        results.put(figures)
    dist.destroy_process_group()


async def optimiser_step() -> Figures:
    """Measure what each of 20 policy-gradient steps of AdamW in float32 changes in a pretrained model as bf16."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    figures: Figures = {}
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    for rate in (1e-6, 1e-5):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype="float32")
        optimizer, before = torch.optim.AdamW(model.parameters(), lr=rate), None
        with scratch() as folder:
            for step in range(21):
                now = {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}
                for name in (str(step), "delta"):
                    (folder / name).mkdir(exist_ok=True)
                write_shards(now.items(), folder / str(step))
                if before:
                    write_delta(folder / str(step - 1), folder / str(step), folder / "delta")
                    shutil.rmtree(folder / str(step - 1))
                    changed = sum(int((now[name] != before[name]).sum()) for name in now) / model.num_parameters()
                    share = sum(sizes(folder / "delta").values()) / sum(sizes(folder / str(step)).values())
                    figures.setdefault(f"percent_of_weights_at_{rate:g}", []).append(100 * changed)
                    figures.setdefault(f"percent_of_bytes_at_{rate:g}", []).append(100 * share)
                before = now
                _policy_gradient(model, tokenizer, f"What is {17 + 3 * step} + {5 + 7 * step}?").backward()
                optimizer.step()
                optimizer.zero_grad()
    return figures


def _policy_gradient(model: Any, tokenizer: Any, question: str) -> Any:
    """Return the loss of four sampled replies, each rewarded for its digits."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    start = prompt["input_ids"].shape[1]
    ids = model.generate(**prompt, do_sample=True, min_new_tokens=12, max_new_tokens=12, num_return_sequences=4)
    logits = model(ids).logits[:, start - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, start:, None]).mean((1, 2))
    rewards = logprobs.new_tensor([sum(map(str.isdigit, text)) for text in tokenizer.batch_decode(ids[:, start:])])
    return -((rewards - rewards.mean()) / (rewards.std() + 1e-6) * logprobs).mean()
