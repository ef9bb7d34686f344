"""GRPO in plain torch: python train.py run.yaml. Kill it at any moment, and start it again to resume.

It needs a run that is up and has tasks: run.yaml has the commands.
Under torchrun the model is sharded with FSDP. A checkpoint resumes on any number of ranks.
"""

import argparse
import json
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import rollstream as rs

CLIP = 0.2
WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)


def action_logprobs(model, batch, temperature):
    """Position t predicts token t + 1, and rollstream's arrays are about the token at their own position."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    acted = batch["action_mask"][:, 1:]
    tokens = batch["input_ids"][:, 1:][acted]
    return (logits[:, :-1][acted].float() / temperature).log_softmax(-1).gather(-1, tokens[:, None])[:, 0]


def summed_loss(logprobs, batch):
    sampled, advantages = (batch[name][batch["action_mask"]] for name in ("logprobs", "advantages"))
    ratio = (logprobs - sampled).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).sum()


def save(path, model, optimizer, reader, rank):
    """One file, renamed into place, so that the model and the reader's state cannot disagree."""
    weights, moments = get_state_dict(model, optimizer, options=WHOLE)
    if rank == 0:
        with open(draft := path.with_suffix(".draft"), "wb") as file:
            torch.save({"model": weights, "optimizer": moments, "reader": reader.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def restore(path, model, optimizer, reader):
    """Returns the last step that the model has been trained on."""
    if not path.exists():
        reader.load_state_dict(None)
        return 0
    saved = torch.load(path, weights_only=True)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=WHOLE
    )
    reader.load_state_dict(saved["reader"])
    return saved["reader"]["step"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, help="stop after this step; by default, at the end of the data")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=4096, help="in one forward pass")
    parser.add_argument("--rendezvous", help="the init_method of torch.distributed; by default, torchrun's")
    options = parser.parse_args(arguments)

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)  # FSDP and NCCL use the current device, which is otherwise 0 on every rank.
    with rs.connect(options.config, timeout=120) as run:
        config, reader = run.config, run.reader(run.config.training.reader, rank, world_size)
        revision = config.engine.args.get("revision")
        model = AutoModelForCausalLM.from_pretrained(config.engine.model, revision=revision, dtype=torch.float32)
        model.to(device)
        if world_size > 1:
            backend = "gloo" if device == "cpu" else "nccl"
            dist.init_process_group(backend, options.rendezvous, rank=rank, world_size=world_size)
            for part in (*model.model.layers, model):
                fully_shard(part)
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)

        path = Path(config.dir, "trainer.pt")
        trained = restore(path, model, optimizer, reader)
        # The engines may hold the weights of steps that were lost with the last process.
        run.publish_weights(model, step=trained)

        left = max(0, options.steps - trained) if options.steps else None
        for step in islice(reader.steps(), left):
            batches, seen = [part.to_torch(device=device) for part in step.micro_batches(options.max_tokens)], []
            for batch in batches:
                logprobs = action_logprobs(model, batch, config.sampling.temperature)
                seen.append(logprobs.detach())
                # FSDP averages the gradients over the ranks, and we want the mean over the step's tokens.
                (summed_loss(logprobs, batch) * world_size / max(step.total_tokens, 1)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step.number % config.training.sync_every == 0:
                run.publish_weights(model, step=step.number, wait=False)
            step.ack()

            rewards = [experience.reward for experience in step.experiences]
            report = {"step": step.number, "reward": sum(rewards) / max(len(rewards), 1), "staleness": step.staleness}
            report |= rs.mismatch(batches, seen)
            print(json.dumps(report | {"tasks": [f"{g.batch_id}/{g.task_id}" for g in step.groups]}), flush=True)
            if step.number % options.save_every == 0:
                save(path, model, optimizer, reader, rank)
        save(path, model, optimizer, reader, rank)
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
